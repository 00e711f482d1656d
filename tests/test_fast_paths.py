"""The eager path's own branches: its blocks and windows, the flash kernel, decoding, and what each costs."""

import math
import random
from functools import partial

import pytest
import torch
from test_attention import BOUNDS, GATES, attention, both_passes, check, draw, error, random_case, rounded
from torch.utils.checkpoint import checkpoint

from nanocope.analysis.measure import peak_mb
from nanocope.cope import cope_attention
from nanocope.kernels import eager, eager_blocks


@pytest.mark.parametrize(
    "gates, separate, dtype",
    [
        ("typical", False, torch.float32),
        ("typical", True, torch.float16),
        ("rare", False, torch.bfloat16),
        ("mostly open", True, torch.float32),
    ],
    ids=str,
)
def test_far_keys_go_to_the_flash_kernel(gates, separate, dtype):
    x = draw(1500, D=16, npos=5, logits=GATES[gates], separate=separate)
    with torch.autograd.profiler.profile() as profile:
        check(x, dtype, "eager", "cpu")
    assert any("flash_attention_for_cpu_backward" in event.key for event in profile.key_averages())


def check_in_float64(x, **options):
    x = {name: t.double() for name, t in x.items()}
    dout = torch.randn(x["q"].shape)
    got, ref = (both_passes(x, dout, impl=impl, **options) for impl in ("eager", "reference"))
    assert all((got[name] - ref[name]).abs().max() < 1e-10 for name in ref)


@pytest.mark.parametrize("seed", range(100))
def test_any_block_size_gives_the_same_function(monkeypatch, seed):
    """Other devices take larger blocks than a CPU, and never its flash kernel."""
    rng = random.Random(-seed)
    rows = rng.choice([3, 7, 16, 1024])
    monkeypatch.setattr(eager_blocks, "FLASH_FROM", rng.choice([1, 1, 10**9]))
    monkeypatch.setattr(eager_blocks, "STEP", rng.choice([1, 8]))
    monkeypatch.setattr(eager_blocks, "block_rows", lambda *_: rows)
    x, masks = random_case(seed, longest=120)
    check_in_float64(x, **masks)
    monkeypatch.setattr(eager_blocks, "KEEP_BYTES", 0)
    check_in_float64(x, **masks)


@pytest.mark.parametrize("separate, scale", [(False, None), (True, 0.3), (False, -0.25), (False, 0.0)])
def test_rows_that_outgrow_the_flash_kernels_distance(monkeypatch, separate, scale):
    monkeypatch.setattr(eager_blocks, "STEP", 1)
    monkeypatch.setattr(eager_blocks, "FLASH_FROM", 1)
    monkeypatch.setattr(eager_blocks, "block_rows", lambda x, keys: 8 if keys == 1 else 3)
    x = draw(300, D=16, npos=5, H=2, H_kv=1, logits=GATES["mostly open"], separate=separate)
    x["q"][0, 1, 140, 0] = -9  # never reaches the cap
    x["q"][0, 0, 200, 0] = -2.5  # needs a wider window than the rest
    if scale and scale < 0:
        x["q"].neg_()
    check_in_float64(x, scale=scale)


@pytest.mark.parametrize("count", [3.0, 3.6, 3.99, 4.01])
def test_a_window_that_just_misses_the_cap_is_widened(count):
    x = draw(200, D=16, npos=5, separate=True)
    x["k_gate"].zero_()[..., 0] = 4
    x["q"][..., 0] = torch.tensor(count / eager_blocks.STEP).logit()  # the first try comes to this count
    check_in_float64(x)


def work(monkeypatch, name, x, **masks):
    """How many numbers the function `name` returns in a forward pass."""
    results, function = [], getattr(eager, name)

    def recorded(*arguments):
        results.append(function(*arguments))
        return results[-1]

    with monkeypatch.context() as patch:
        patch.setattr(eager, name, recorded)
        attention(x, "eager", **masks)
    return sum(result.numel() for result in results)


@pytest.mark.parametrize("row", [1000, 2047])
def test_one_shut_row_widens_only_its_own_block(monkeypatch, row):
    x = draw(2048, D=16, npos=5, logits=(1, 1))
    before = work(monkeypatch, "gates", x)
    x["q"][0, 0, row, 0] = -20
    assert before < 2048 * 64 and before < work(monkeypatch, "gates", x) <= before + 192 * 2048


def test_a_short_last_document_does_not_widen_the_others(monkeypatch):
    first_key = torch.tensor([[0] * 768 + list(range(768, 1024))])
    assert work(monkeypatch, "gates", draw(1024, D=16, npos=5, logits=(1, 1)), first_key=first_key) <= 1024 * 64


def test_reach_bounds_the_counting_whatever_the_gates(monkeypatch):
    assert work(monkeypatch, "gates", draw(1024, D=16, logits=GATES["shut"]), reach=50) < 1024 * 64


def test_hidden_keys_are_skipped(monkeypatch):
    first_key = torch.arange(1024)[None] // 128 * 128
    assert 0 < work(monkeypatch, "product", draw(1024, D=16), first_key=first_key) <= 1024 * 128


@pytest.mark.parametrize("seed", range(30))
def test_decoding_equals_the_reference(seed):
    x, masks = random_case(seed, longest=90)
    x = rounded(x, list(BOUNDS)[seed % 3])
    x |= {name: x[name][:, :, -1:] for name in ("q", "z_extra") if name in x}
    if masks["first_key"] is not None:
        masks["first_key"] = masks["first_key"][:, -1:]
    got, ref = attention(x, "eager", **masks), attention({n: t.double() for n, t in x.items()}, "reference", **masks)
    assert got.dtype == x["q"].dtype and error(got, ref) <= BOUNDS[got.dtype]


def test_a_nan_gate_shows_when_decoding():
    x = draw(1, 9, H=2, separate=True)
    x["k_gate"][0, 0, -2, 3] = math.nan
    out = cope_attention(**x, impl="eager")
    assert out[0, 0].isnan().all() and out[0, 1].isfinite().all()


@pytest.mark.parametrize("Tq", [1, eager_blocks.FEW_QUERIES])
def test_a_few_queries_never_wait_for_the_device(Tq):
    """A meta tensor has no values, so reading one raises."""
    q, k, v, pos_emb = (t.to("meta") for t in draw(Tq, 500).values())
    inputs = q, k, v, None, pos_emb, None, q.new_empty(1, Tq, dtype=torch.long), 0.125, 40
    out, stats = eager.forward(*inputs)
    assert eager.backward(out, out, stats, *inputs, False)[1].shape == k.shape
    assert Tq > 1 or eager.one_query(*inputs).shape == q.shape


def peak(x):
    x = {name: t.requires_grad_() for name, t in x.items()}
    return peak_mb(lambda: cope_attention(**x).sum().backward(), torch.device("cpu"))


@pytest.mark.parametrize("gates", ["typical", "shut"])
def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch, gates):
    monkeypatch.setattr(eager_blocks, "KEEP_BYTES", 0)
    short, long = (peak(draw(T, D=16, logits=GATES[gates])) for T in (2048, 4096))
    assert 0 < long < min(2.5 * short, 4096**2 * 4 / 1e6 / 2)


def test_grouped_queries_do_not_repeat_the_keys():
    x = draw(2, 4096, D=128, H=8, H_kv=1)
    assert peak(x) < 8 * x["k"].nbytes / 1e6


def kept_bytes(x):
    """What the graph holds beyond the output, the row statistics and the inputs."""
    out = cope_attention(**{name: t.requires_grad_() for name, t in x.items()}, impl="eager")
    return sum(t.untyped_storage().nbytes() for t in out.grad_fn.saved_tensors[9:])


@pytest.mark.parametrize("gates", ["typical", "shut"])
@pytest.mark.parametrize("T, dtype", [(300, torch.float64), (300, torch.bfloat16), (1500, torch.float32)], ids=str)
def test_a_call_keeps_its_blocks_up_to_the_bound_and_no_further(monkeypatch, gates, T, dtype):
    x = {name: t.to(dtype) for name, t in draw(T, D=16, npos=5, H=2, H_kv=1, logits=GATES[gates]).items()}
    size = kept_bytes(x)
    monkeypatch.setattr(eager_blocks, "KEEP_BYTES", size)
    assert kept_bytes(x) == size > 0
    monkeypatch.setattr(eager_blocks, "KEEP_BYTES", size - 1)
    assert kept_bytes(x) == 0


@pytest.mark.parametrize("T", [200, 1500])
def test_kept_blocks_are_not_computed_again_and_give_the_same_bits_every_time(monkeypatch, T):
    x = [t.requires_grad_() for t in draw(T, D=16, npos=5).values()]
    loss = cope_attention(*x, impl="eager").square().sum()
    monkeypatch.setattr(eager_blocks, "KEEP_BYTES", 0)
    recomputed = torch.autograd.grad(cope_attention(*x, impl="eager").square().sum(), x)
    monkeypatch.delattr(eager, "gates")
    for _ in range(2):
        assert all(map(torch.equal, torch.autograd.grad(loss, x, retain_graph=True), recomputed))


def test_a_rank_keeps_nothing_so_that_splitting_a_window_saves_memory(tmp_path):
    x = draw(300, D=16)
    assert kept_bytes(x) > 0
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        assert kept_bytes(x) == 0
    finally:
        torch.distributed.destroy_process_group()


def test_activation_checkpointing_drops_what_was_kept():
    x = [t.requires_grad_() for t in draw(512, D=16, logits=GATES["shut"]).values()]

    def layers(call):
        return lambda: sum(call(*x).sum() for _ in range(8)).backward()

    checkpointed = partial(checkpoint, cope_attention, use_reentrant=False)
    plain, dropped = (peak_mb(layers(call), torch.device("cpu")) for call in (cope_attention, checkpointed))
    assert dropped < plain / 4
