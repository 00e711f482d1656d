"""cope_attention: the same tests for every back end, against the equations in float64."""

import itertools
import math
import random

import pytest
import torch
from op_cases import BOUNDS, GATES, attention, both_passes, check, doubled, draw, error, random_case, rounded

from nanocope import cope
from nanocope.cope import cope_attention

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in")  # NumPy, in the interpreter, on inf and NaN

every_dtype = pytest.mark.parametrize("dtype", BOUNDS, ids=str)
# Triton finds dz in one way for float32 and in another for half precision.
both_schemes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
# The interpreter takes a second or two for each case, so `make test` leaves these out for Triton.
sweep = pytest.mark.parametrize(
    "impl", ["reference", "eager", pytest.param("triton", marks=pytest.mark.heavy)], indirect=True
)


@pytest.fixture(params=["reference", "eager", "triton"])
def impl(request):
    if request.param == "triton":
        request.getfixturevalue("launcher")
    return request.param


def literal_loop(x, scale, first_key, reach):
    """The paper's words, one query and one key at a time. It shares no code with cope.py."""
    (B, H, Tq, D), (_, H_kv, Tk, _) = x["q"].shape, x["k"].shape
    out, cap = torch.zeros(B, H, Tq, D, dtype=torch.float64), x["pos_emb"].size(-2) - 1
    for b, h, row in itertools.product(range(B), range(H), range(Tq)):
        q, i = x["q"][b, h, row], Tk - Tq + row
        k, v, k_gate = (t[b, h // (H // H_kv)] for t in (x["k"], x["v"], x.get("k_gate", x["k"])))
        z = x["pos_emb"].expand(H, -1, -1)[h] @ x.get("q_pos", x["q"])[b, h, row]
        count, total, weighted = 0, 0, 0
        for j in range(i, max(int(first_key[b, row]), 0) - 1, -1):
            count = count + 1 / (1 + torch.exp(-scale * q @ k_gate[j]))
            if count >= cap or i - j >= reach:
                bias = z[cap]
            else:
                n = int(count.detach())
                bias = (n + 1 - count) * z[n] + (count - n) * z[n + 1]
            weight = torch.exp(scale * q @ k[j] + bias)
            total, weighted = total + weight, weighted + weight * v[j]
        if total:
            out[b, h, row] = weighted / total
    return out


@pytest.mark.parametrize("separate, reach", [(False, 99), (True, 4)])
def test_every_argument_at_once_against_a_literal_loop(impl, device, separate, reach):
    x = draw(6, 10, D=4, npos=4, B=2, H=4, H_kv=2, separate=separate, per_head=separate, q_pos=separate)
    dout = torch.randn(x["q"].shape)
    options = {"scale": 0.7, "first_key": torch.tensor([[-3, 0, 0, 2, 2, 9], [6, 6, 1, 6, 7, 50]]), "reach": reach}
    leaves = {name: t.double().requires_grad_() for name, t in x.items()}
    out = literal_loop(leaves, **options)
    grads = torch.autograd.grad(out, list(leaves.values()), dout.double())
    got = both_passes(x, dout, device, impl=impl, **options)
    for name, ref in zip(["out", *x], [out.detach(), *grads], strict=True):
        assert error(got[name], ref) < 1e-5, name


@pytest.mark.parametrize("impl", ["reference", "eager"])
@pytest.mark.parametrize("separate", [False, True])
def test_gradcheck(impl, separate):
    x = draw(5, 8, D=3, npos=3, H=2, H_kv=1, separate=separate, per_head=True)
    options = {"impl": impl, "first_key": torch.tensor([[0, 0, 2, 7, 7]]), "reach": 4} if separate else {"impl": impl}
    leaves = [t.double().requires_grad_() for t in x.values()]
    assert torch.autograd.gradcheck(lambda *t: attention(dict(zip(x, t, strict=True)), **options), leaves)


@every_dtype
def test_gates_of_every_kind_over_band_and_far_region(impl, device, dtype):
    x = draw(100, 230, npos=16, logits=GATES["mixed"])
    x["q"][:, :, 64:, 0].clamp_(min=-2)  # so that the second block has a far region
    check(x, dtype, impl, device)


@sweep
@every_dtype
@pytest.mark.parametrize("gates", ["typical", "shut", "mixed"])
def test_accuracy(impl, device, dtype, gates):
    check(draw(330, npos=64, logits=GATES[gates]), dtype, impl, device)


@pytest.mark.parametrize("logit", [5, -5])
@sweep
def test_counts_near_a_whole_position_keep_their_small_share(impl, device, logit):
    """With two positions, that share is all of the table's gradient."""
    check(draw(12, D=16, npos=2, B=4, logits=(logit, logit)), torch.float16, impl, device)


@every_dtype
@sweep
def test_separate_gate_keys_and_a_table_per_head(impl, device, dtype):
    check(draw(70, 200, B=2, H=2, separate=True, per_head=True), dtype, impl, device)


@pytest.mark.parametrize("seed", range(15))
@sweep
def test_random_shapes_and_gates(impl, device, seed):
    rng = random.Random(seed)
    Tk = rng.choice([rng.randint(2, 70), rng.randint(70, 260), 64 * rng.randint(1, 3) + rng.randint(-1, 1)])
    x = draw(
        Tq=rng.choice([Tk, rng.randint(1, Tk)]),
        Tk=Tk,
        D=[16, 24, 80, 128, 7][seed % 5],  # with the dtype, every pair occurs once
        npos=rng.choice([2, 3, rng.randint(4, 64), Tk + 1]),
        H=rng.randint(1, 2),
        logits=rng.choice(list(GATES.values())),
        separate=rng.random() < 0.3,
        per_head=rng.random() < 0.3,
        seed=seed,
    )
    check(x, list(BOUNDS)[seed % 3], impl, device)


@pytest.mark.parametrize("seed", range(12))
@sweep
def test_random_groups_masks_and_variants(impl, device, seed):
    x, masks = random_case(seed, longest=170)
    check(x, list(BOUNDS)[seed % 3], impl, device, **masks)


@sweep
def test_packed_documents_equal_each_alone(impl, device):
    x, ends = draw(150, D=16, logits=GATES["rare"]), [0, 1, 70, 150]
    first_key = torch.tensor([[start for start, end in itertools.pairwise(ends) for _ in range(start, end)]])
    packed = attention({name: t.to(device) for name, t in x.items()}, impl, first_key=first_key).cpu()
    for start, end in itertools.pairwise(ends):
        alone = cope_attention(*(x[name][:, :, start:end] for name in "qkv"), x["pos_emb"], impl="reference")
        assert error(packed[:, :, start:end], alone) < 1e-5


@sweep
def test_padding_gives_zeros_and_takes_no_gradient(impl, device):
    x, first_key = draw(90, D=16, B=2, separate=True), torch.tensor([[70], [90]]).expand(2, 90)
    got = both_passes(x, torch.randn(x["q"].shape), device, impl=impl, first_key=first_key)
    for name in "out", "q", "k", "v", "k_gate":
        assert not got[name][0, :, :70].any() and not got[name][1].any() and got[name][0, :, 71:].all()


@both_schemes
@pytest.mark.parametrize("Tq, Tk, npos", [(1, 1, 1), (1, 1, 2), (130, 130, 1), (1, 257, 16), (66, 129, 2)])
@sweep
def test_smallest_lengths_and_tables(impl, device, dtype, Tq, Tk, npos):
    check(draw(Tq, Tk, npos=npos), dtype, impl, device)


@pytest.mark.parametrize(
    "dtype, Tk, npos", [(torch.bfloat16, 400, 256), (torch.float16, 400, 65), (torch.float32, 1200, 1201)]
)
@sweep
def test_large_tables(impl, device, dtype, Tk, npos):
    check(draw(40, Tk, npos=npos, logits=(0, 3)), dtype, impl, device)


@pytest.mark.parametrize("npos", [64, 257])
@sweep
def test_the_table_learns_from_nearly_shut_gates(impl, device, npos):
    """Every count is near 0, so the first row's gradient is what little is left of a sum that cancels."""
    check(draw(64, npos=npos, logits=(-8, -8)), torch.float16, impl, device)


@sweep
def test_a_long_band_keeps_its_precision(impl, device):
    """Some rows never reach the cap, so their neighbours count on into the thousands."""
    check(draw(32, 4096, npos=64, logits=GATES["mixed"]), torch.float32, impl, device)


@pytest.mark.parametrize("scale", [0.3, -4.0])
@sweep
def test_scale(impl, device, scale):
    x = draw(40, 200, npos=4)
    x["k"] /= abs(scale) * 4
    check(x, torch.float32, impl, device, scale)


@every_dtype
@pytest.mark.parametrize("closed", [0.0, 0.6])
@sweep
def test_whole_number_counts(impl, device, dtype, closed):
    """Every gate is fully open or fully shut, so none has a gradient, and the jumps do no harm."""
    x = draw(70, 150, logits=(40, 40), separate=True)
    x["k_gate"][..., 0] *= torch.where(torch.rand(150) < closed, -1, 1)
    check(x, dtype, impl, device, skip_jumps=False)


def test_counts_just_below_whole_numbers(impl, device):
    """Rounding must not make a step between positions longer than 1, so that it passes two rows of the table."""
    x = rounded(draw(128, 200, npos=64, logits=(11, 18)), torch.float16)
    dout = torch.randn(x["q"].shape).half()
    ref = both_passes(doubled(x), dout, impl="reference")
    assert error(both_passes(x, dout, device, impl=impl)["pos_emb"], ref["pos_emb"]) <= BOUNDS[torch.float16]


@both_schemes
def test_the_slope_at_a_whole_count_is_that_of_the_next_segment(impl, device, dtype):
    x = draw(40, 100)
    x["k"].zero_()  # every gate is exactly one half
    check(x, dtype, impl, device, skip_jumps=False)


def test_zero_keys_and_a_linear_table_give_alibi(impl, device):
    T, slopes = 100, torch.tensor([0.5, 0.02]).view(2, 1, 1)
    x = draw(T, H=2, npos=T + 1, per_head=True)
    x["k"].zero_()
    x["q"][..., 0] = 1
    x["pos_emb"].zero_()[..., :1] = -2 * slopes * torch.arange(T + 1).view(-1, 1)  # a token counts one half
    distance = torch.arange(T).view(-1, 1) - torch.arange(T)
    alibi = (-slopes.double() * distance).masked_fill(distance < 0, -math.inf).softmax(-1) @ x["v"].double()
    out = cope_attention(**{name: t.to(device) for name, t in x.items()}, impl=impl)
    assert error(out.cpu(), alibi) <= BOUNDS[torch.float32]


@pytest.mark.parametrize("npos", [1, 16])
@sweep
def test_causality(impl, device, npos):
    x, other = (draw(140, npos=npos, separate=True, seed=seed) for seed in (0, 1))
    dout = torch.randn(x["q"].shape) * (torch.arange(140) < 90).view(-1, 1)
    before = both_passes(x, dout, device, impl=impl)
    for name in "q", "k", "v", "k_gate":
        assert not before[name][:, :, 90:].any()
        x[name][:, :, 90:] = 10 * other[name][:, :, 90:]
    after = cope_attention(**{name: t.to(device) for name, t in x.items()}, impl=impl).cpu()
    assert error(after[:, :, :90], before["out"][:, :, :90]) < 1e-6  # the band may move, and so the rounding


@pytest.mark.parametrize("layout", ["one projection", "transposed", "shared by heads"])
@sweep
def test_strided_inputs_and_a_broadcast_gradient(impl, device, layout):
    table = draw(1, npos=4)["pos_emb"].to(device)
    base = torch.randn(2, 70, 3, 2, 64).to(device)
    q, k, v = {
        "one projection": base.permute(2, 0, 3, 1, 4),
        "transposed": base.view(3, 2, 2, 64, 70).mT,
        "shared by heads": base.permute(2, 0, 3, 1, 4)[:, :, :1].expand(3, 2, 2, 70, 64),
    }[layout]
    x = {"q": q[:, :, 30:], "k": k, "v": v, "pos_emb": table}
    dout = torch.ones((), device=device).expand(x["q"].shape)
    got = both_passes(x, dout, device, impl=impl)
    dense = both_passes({name: t.contiguous() for name, t in x.items()}, dout.contiguous(), device, impl=impl)
    assert all(error(got[name], dense[name]) < 1e-5 for name in got)


@sweep
def test_values_as_gate_keys(impl, device):
    x = {name: t.to(device) for name, t in draw(70).items()}
    dout = torch.randn_like(x["q"])
    apart = both_passes(x | {"k_gate": x["v"].clone()}, dout, device, impl=impl)
    v = x["v"].requires_grad_()
    cope_attention(**x, k_gate=v, impl=impl).backward(dout)
    assert error(v.grad.cpu(), apart["v"] + apart["k_gate"]) < 1e-5


@both_schemes
@pytest.mark.parametrize("name", ["q", "k", "k_gate"])
@sweep
def test_a_nan_reaches_the_output_and_stays_in_its_head(impl, device, dtype, name):
    x = rounded(draw(40, 70, H=2, separate=True), dtype)
    x[name][0, 0, -2, 3] = math.nan
    got = both_passes(x, torch.ones(x["q"].shape), device, impl=impl)
    assert got["out"][0, 0, -2].isnan().all() and got["out"][0, 1].isfinite().all()


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.heavy), torch.float16], ids=str)
@pytest.mark.parametrize(
    "gate",
    [
        lambda x: torch.sigmoid(x - 1) ** 2,
        lambda x: 0.1 + 0.8 * torch.where(x > 0, torch.tanh(x), torch.relu(-x / 4).clamp(max=1)),  # not 0 at -inf
        pytest.param(lambda x: 1 - torch.exp(-torch.nn.functional.softplus(2 * x) / 3), marks=pytest.mark.heavy),
    ],
)
@pytest.mark.parametrize("impl", ["eager", "triton"], indirect=True)
def test_an_edited_gate_is_computed_with_its_slope(impl, device, monkeypatch, gate, dtype):
    x = draw(40, 100, D=16, npos=8)
    before = attention(doubled(x), "reference")
    monkeypatch.setattr(cope, "gate", gate)
    assert error(attention(doubled(x), "reference"), before) > 0.05
    check(x, dtype, impl, device, first_key=torch.arange(40)[None])


def literal_correction(x, train_length):
    """One query, which sees all keys."""
    q, k, v, z = x["q"][0, 0, -1], x["k"][0, 0], x["v"][0, 0], x["pos_emb"] @ x["q"][0, 0, -1]
    s = k @ q / len(q) ** 0.5
    counts = torch.stack([s[j:].sigmoid().sum() for j in range(len(k))])
    capped = counts >= len(z) - 1
    n = counts[~capped].long()
    near = (s[~capped] + torch.lerp(z[n], z[n + 1], counts[~capped] - n)).exp()
    power = 1 + 2 * math.log(len(k) / train_length, train_length)
    far = (s[capped] + z[-1]).exp() ** power
    far_mass = far.sum() ** (1 / power)
    return (near @ v[~capped] + far_mass * far @ v[capped] / far.sum()) / (near.sum() + far_mass)


@pytest.mark.parametrize("Tq", [1, 3])
def test_the_correction_is_a_power_mean_over_the_capped_keys(impl, device, Tq):
    x = draw(Tq, 200, D=16, npos=6)
    out = attention({name: t.to(device) for name, t in x.items()}, impl, train_length=16)
    assert error(out[0, 0, -1].cpu(), literal_correction(doubled(x), 16)) < 1e-5


def test_the_correction_changes_nothing_up_to_the_training_length(impl, device):
    x = {name: t.to(device) for name, t in draw(60, D=16, npos=4).items()}
    plain, corrected = attention(x, impl), attention(x, impl, train_length=30)
    assert error(corrected[:, :, :30], plain[:, :, :30]) < 1e-6 < 1e-2 < error(corrected[:, :, 40:], plain[:, :, 40:])


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(3, 12))])
@pytest.mark.parametrize("decoding", [False, True])
def test_inference_with_random_masks_and_the_correction(impl, device, seed, decoding):
    x, masks = random_case(seed, longest=150)
    if decoding:
        x |= {name: x[name][:, :, -1:] for name in ("q", "q_pos") if name in x}
        masks["first_key"] = None if masks["first_key"] is None else masks["first_key"][:, -1:]
    dtype = list(BOUNDS)[seed % 3]
    x, masks["train_length"] = rounded(x, dtype), None if seed % 4 == 3 else 8
    out = attention({name: t.to(device) for name, t in x.items()}, impl, **masks)
    assert error(out.cpu(), attention(doubled(x), "reference", **masks)) <= BOUNDS[dtype]
