"""The eager path's own branches: its blocks and windows, the flash kernel, decoding, and what each costs."""

import math
import random
from functools import partial

import pytest
import torch
from op_cases import BOUNDS, GATES, attention, both_passes, check, doubled, draw, error, peak_mb, random_case, rounded
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from nanocope import cope
from nanocope.kernels import eager, eager_blocks, gate


@pytest.fixture
def sigmoid():
    return gate.translate(torch.sigmoid)


def check_in_float64(x, **options):
    x, dout = doubled(x), torch.randn(x["q"].shape)
    got, ref = (both_passes(x, dout, impl=impl, **options) for impl in ("eager", "reference"))
    assert all((got[name] - ref[name]).abs().max() < 1e-10 for name in ref)


def check_forward_in_float64(x, **options):
    got, ref = (attention(doubled(x), impl, **options) for impl in ("eager", "reference"))
    assert (got - ref).abs().max() < 1e-10


def shrink(monkeypatch, rows, tile, step=1):
    """Small blocks, windows and tiles bring every branch into a short text."""
    monkeypatch.setattr(eager_blocks, "block_rows", lambda _: rows)
    monkeypatch.setattr(eager_blocks, "FLASH_TILE", tile)
    monkeypatch.setattr(eager_blocks, "STEP", step)


def results_of(monkeypatch, name, x, **options):
    """What the function `name` of kernels/eager.py returns in a forward pass."""
    results, function = [], getattr(eager, name)

    def recorded(*arguments, **keywords):
        results.append(function(*arguments, **keywords))
        return results[-1]

    with monkeypatch.context() as patch:
        patch.setattr(eager, name, recorded)
        attention(x, "eager", **options)
    return results


# The same function as the equations


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(n, marks=pytest.mark.heavy) for n in range(40, 200))])
def test_any_block_size_gives_the_same_function(monkeypatch, seed):
    """Other devices take larger blocks than a CPU, and never its flash kernel."""
    rng = random.Random(-seed)
    shrink(monkeypatch, rng.choice([3, 7, 16, 1024]), rng.choice([1, 20, 10**9]), rng.choice([1, 8]))
    monkeypatch.setattr(eager, "KEEP_BYTES", rng.choice([0, 1e9]))
    x, masks = random_case(seed, longest=120)
    check_in_float64(x, **masks)
    check_forward_in_float64(x, train_length=rng.choice([1, 8, 50]), **masks)


@pytest.mark.parametrize("separate, dtype", [(False, torch.float32), (True, torch.float16)], ids=str)
def test_far_keys_go_to_the_flash_kernel(monkeypatch, separate, dtype):
    x = draw(200, 1100, D=16, npos=5, H=2, H_kv=1, separate=separate)
    assert results_of(monkeypatch, "flash", x) and results_of(monkeypatch, "flash", x, train_length=64)
    check(x, dtype, "eager", "cpu")
    x = rounded(x, dtype)
    got, ref = attention(x, "eager", train_length=64), attention(doubled(x), "reference", train_length=64)
    assert error(got, ref) <= BOUNDS[dtype]


@pytest.mark.parametrize("separate, scale", [(False, None), (True, 0.3), (False, -0.25), (False, 0.0)])
def test_rows_with_wide_windows_beside_the_flash_kernel(monkeypatch, separate, scale):
    shrink(monkeypatch, rows=8, tile=24)
    x = draw(200, D=16, npos=5, H=2, H_kv=1, logits=GATES["mostly open"], separate=separate)
    x["q"][0, 1, 140, 0] = -9  # never reaches the cap
    x["q"][0, 0, 190, 0] = -2.5  # needs a wider window than the rest
    if scale and scale < 0:
        x["q"].neg_()
    assert results_of(monkeypatch, "flash", x, scale=scale)
    check_in_float64(x, scale=scale)
    check_forward_in_float64(x, scale=scale, train_length=16)


@pytest.mark.parametrize("count", [3.0, 3.6, 3.85, 3.99, 4.01])
def test_a_window_that_just_misses_the_cap_is_widened(count):
    x = draw(40, 200, D=16, npos=5, separate=True)
    x["k_gate"].zero_()[..., 0] = 4
    x["q"][..., 0] = torch.tensor(count / eager_blocks.STEP).logit()  # the first try comes to this count
    check_in_float64(x)


@pytest.mark.parametrize(
    "edited",
    [
        lambda x: torch.sigmoid(-x) ** 2,  # wide open at -inf
        lambda x: (x / (1 + x.abs()) + 1) / 2,  # NaN there
        lambda x: (0.3 * x + 0.4).clamp(0, 1),
        lambda x: 0.125 + 0.625 * (x > 0).float(),  # without a slope, and in float32
    ],
    ids=["reversed", "softsign", "ramp", "step"],
)
def test_any_gate_is_computed_with_its_slope_and_masked_afterwards(monkeypatch, edited):
    shrink(monkeypatch, rows=16, tile=32)
    x = draw(100, D=16, npos=5, H=2)
    paper = attention(x, "eager")
    monkeypatch.setattr(cope, "gate", edited)
    assert error(attention(x, "eager"), paper) > 0.05
    check_in_float64(x)
    monkeypatch.setattr(eager, "KEEP_BYTES", 0)
    x, first_key = draw(100, D=16, npos=40, separate=True), torch.arange(100)[None] // 70 * 70
    check_in_float64(x, first_key=first_key, reach=20)
    check_forward_in_float64(x | {"q": x["q"][:, :, -1:]}, first_key=first_key[:, -1:], train_length=8)


@pytest.mark.parametrize("npos, size", [(1, 1), (2, 1), (5, 300), (64, 300)])
def test_the_correction_with_nothing_on_one_side_of_the_cap_or_with_huge_logits(monkeypatch, npos, size):
    shrink(monkeypatch, rows=16, tile=32)
    x = draw(100, D=16, npos=npos)
    x["q"] *= size
    check_forward_in_float64(x, train_length=4)


def test_a_nan_in_a_hidden_key_changes_nothing():
    x, first_key = draw(40, D=16, separate=True), torch.full((1, 40), 3)
    first_key[0, 0] = 0
    before = attention(x, "eager", first_key)
    for name in "k", "k_gate":
        x[name][:, :, [2, 30]] = math.nan
    after = attention(x, "eager", first_key)
    assert torch.equal(after[:, :, :30], before[:, :, :30]) and after[:, :, 30:].isnan().all()


def test_nothing_is_scattered_into_a_view(sigmoid):
    """On MPS, scatter_add_ does nothing to a view with an offset (pytorch/pytorch#163327)."""
    targets = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            if "scatter" in function.__name__:
                targets.append(arguments[0])
            return function(*arguments, **keywords or {})

    call = cope.make_call(**draw(200, D=16, npos=5, H=2))
    with Watch():
        eager.backward(call, sigmoid, call.q, *eager.forward(call, sigmoid))
    assert targets and all(t.storage_offset() == 0 and t.is_contiguous() for t in targets)


# Work


def counted(monkeypatch, x, **masks):
    return sum(counts.positions.numel() for _, counts in results_of(monkeypatch, "_logits", x, **masks))


@pytest.mark.parametrize("row", [1000, 2047])
def test_one_shut_row_widens_only_its_own_block(monkeypatch, row):
    x = draw(2048, D=16, npos=5, logits=(1, 1))
    before = counted(monkeypatch, x)
    x["q"][0, 0, row, 0] = -20
    assert before < 2048 * 64 and before < counted(monkeypatch, x) <= before + 128 * 2048


def test_a_short_last_document_does_not_widen_the_others(monkeypatch):
    first_key = torch.tensor([[0] * 768 + list(range(768, 1024))])
    assert counted(monkeypatch, draw(1024, D=16, npos=5, logits=(1, 1)), first_key=first_key) <= 1024 * 80


def test_reach_bounds_the_counting_whatever_the_gates(monkeypatch):
    assert counted(monkeypatch, draw(1024, D=16, logits=GATES["shut"]), reach=50) < 1024 * 64


def test_hidden_keys_are_skipped(monkeypatch):
    blocks = results_of(monkeypatch, "_logits", draw(1024, D=16), first_key=torch.arange(1024)[None] // 128 * 128)
    assert 0 < sum(logits.numel() for logits, _ in blocks) <= 1024 * 128


# Decoding


@pytest.mark.parametrize("seed", range(24))
def test_decoding_equals_the_reference(monkeypatch, seed):
    monkeypatch.delattr(eager, "forward")
    x, options = random_case(seed, longest=90)
    x = rounded(x, list(BOUNDS)[seed % 3])
    x |= {name: x[name][:, :, -1:] for name in ("q", "q_pos") if name in x}
    if options["first_key"] is not None:
        options["first_key"] = options["first_key"][:, -1:]
    options["train_length"] = 8 if seed % 2 else None
    got, ref = attention(x, "eager", **options), attention(doubled(x), "reference", **options)
    assert got.dtype == x["q"].dtype and error(got, ref) <= BOUNDS[got.dtype]


def test_a_nan_gate_shows_when_decoding():
    x = draw(1, 9, H=2, separate=True)
    x["k_gate"][0, 0, -2, 3] = math.nan
    out = attention(x, "eager")
    assert out[0, 0].isnan().all() and out[0, 1].isfinite().all()


def test_decoding_does_not_copy_the_cache():
    x = draw(1, 4096, B=2, H=4, H_kv=2)
    x |= {name: x[name][:, :, :4000] for name in "kv"}
    assert peak_mb(lambda: attention(x, "eager", train_length=64)) < x["k"].nbytes / 1e6 / 2


@pytest.mark.parametrize("Tq", [1, eager_blocks.FEW_QUERIES])
def test_a_few_queries_never_wait_for_the_device(sigmoid, Tq):
    """A meta tensor has no values, so reading one raises."""
    x = {name: t.to("meta") for name, t in draw(Tq, 500, npos=5).items()}
    call = cope.make_call(**x, first_key=x["q"].new_empty(1, Tq, dtype=torch.long), reach=200, train_length=64)
    out, stats = eager.forward(call, sigmoid)
    assert eager.backward(call._replace(power=None), sigmoid, out, out, stats)[1].shape == x["k"].shape
    assert Tq > 1 or eager.one_query(call, sigmoid).shape == out.shape


# Memory


def peak(x, **options):
    if options:
        return peak_mb(lambda: attention(x, "eager", **options))
    x = {name: t.requires_grad_() for name, t in x.items()}
    return peak_mb(lambda: attention(x, "eager").sum().backward())


@pytest.mark.parametrize("options", [{}, {"train_length": 64}], ids=["both passes", "corrected"])
@pytest.mark.parametrize("gates", ["typical", "shut"])
def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch, gates, options):
    monkeypatch.setattr(eager, "KEEP_BYTES", 0)
    short, long = (peak(draw(T, D=16, logits=GATES[gates]), **options) for T in (2048, 4096))
    assert 0 < long < min(2.5 * short, 4096**2 * 4 / 1e6 / 2)


def test_grouped_queries_do_not_repeat_the_keys():
    x = draw(2, 4096, D=128, H=8, H_kv=1)
    assert peak(x) < 8 * x["k"].nbytes / 1e6


def kept_bytes(x):
    """What the graph holds beyond the call's eight tensors, the output and the row statistics."""
    out = attention({name: t.requires_grad_() for name, t in x.items()}, "eager")
    return sum(t.untyped_storage().nbytes() for t in out.grad_fn.saved_tensors[10:])


@pytest.mark.parametrize("gates", ["typical", "shut"])
@pytest.mark.parametrize("Tk, dtype", [(300, torch.float64), (300, torch.bfloat16), (1200, torch.float32)], ids=str)
def test_a_call_keeps_its_blocks_up_to_the_bound_and_no_further(monkeypatch, gates, Tk, dtype):
    x = {name: t.to(dtype) for name, t in draw(300, Tk, D=16, npos=5, H=2, H_kv=1, logits=GATES[gates]).items()}
    size = kept_bytes(x)
    monkeypatch.setattr(eager, "KEEP_BYTES", size)
    assert kept_bytes(x) == size > 0
    monkeypatch.setattr(eager, "KEEP_BYTES", size - 1)
    assert kept_bytes(x) == 0


@pytest.mark.parametrize("Tk", [200, 1200])
def test_kept_blocks_are_not_computed_again_and_give_the_same_bits_every_time(monkeypatch, Tk):
    x = [t.requires_grad_() for t in draw(200, Tk, D=16, npos=5).values()]
    loss = cope.cope_attention(*x, impl="eager").square().sum()
    monkeypatch.setattr(eager, "KEEP_BYTES", 0)
    recomputed = torch.autograd.grad(cope.cope_attention(*x, impl="eager").square().sum(), x)
    monkeypatch.delattr(eager, "_logits")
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
    x = [t.requires_grad_() for t in draw(256, D=16, logits=GATES["shut"]).values()]

    def layers(call):
        return lambda: sum(call(*x).sum() for _ in range(12)).backward()

    checkpointed = partial(checkpoint, cope.cope_attention, use_reentrant=False)
    plain, dropped = (peak_mb(layers(call)) for call in (cope.cope_attention, checkpointed))
    assert dropped < plain / 4
