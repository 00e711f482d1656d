"""cope_attention: the same tests for every back end, against the equations in float64."""

import math
import random

import pytest
import torch

from nanocope.cope import cope_attention
from nanocope.kernels import ops

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in")  # NumPy, in the interpreter, on inf and NaN

BOUNDS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
every_dtype = pytest.mark.parametrize("dtype", BOUNDS, ids=str)
# Triton finds dz in one way for float32 and in another for half precision.
both_schemes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)

# The lowest and highest mean gate logit of a query.
GATES = {"typical": (0, 0), "shut": (-6, -6), "rare": (-3, -3), "mostly open": (3, 3), "mixed": (-7, 5)}


@pytest.fixture(params=["reference", "eager", "triton"])
def impl(request):
    if request.param == "triton":
        request.getfixturevalue("launcher")
    return request.param


def draw(Tq, Tk=None, D=64, npos=16, B=1, H=1, logits=(0, 0), separate=False, per_head=False, seed=0):
    """Arguments for cope_attention, with a random table: one of zeros would hide every mistake."""
    torch.manual_seed(seed)
    x = {"q": torch.randn(B, H, Tq, D)}
    x |= {name: torch.randn(B, H, Tk or Tq, D) for name in ["k", "v"] + ["k_gate"] * separate}
    x["pos_emb"] = torch.randn(*[H] * per_head, npos, D) * 2 * D**-0.5
    if any(logits):  # one channel shifts each query's gate logits, and changes nothing else
        x["q"][..., 0] = torch.empty(B, H, Tq).uniform_(*logits) * D**0.5 / 4
        x["k"][..., 0] = x["pos_emb"][..., 0] = 0
        x["k_gate" if separate else "k"][..., 0] = 4
    return x


def rounded(x, dtype):
    return {name: t if name == "pos_emb" else t.to(dtype) for name, t in x.items()}


def both_passes(x, dout, device="cpu", **options):
    leaves = {name: t.detach().to(device).requires_grad_() for name, t in x.items()}
    out = cope_attention(**leaves, **options)
    assert out.dtype == x["q"].dtype and out.shape == x["q"].shape
    grads = torch.autograd.grad(out, list(leaves.values()), dout.to(out))
    return {name: t.detach().cpu().double() for name, t in zip(["out", *x], [out, *grads], strict=True)}


def error(got, ref):
    """Relative, unless the true value is zero, as are the gradients of q and k with a single key."""
    assert ref.isfinite().all()
    return ((got - ref).norm() / (ref.norm() if ref.norm() > 1e-9 else ref.numel() ** 0.5)).item()


def rows_on_a_jump(x, scale):
    """The slope jumps at whole counts, so a count within rounding of one has no single right gradient."""
    q, k = x["q"].double(), x.get("k_gate", x["k"]).double()
    gates = (q @ k.mT * (q.size(3) ** -0.5 if scale is None else scale)).sigmoid().tril(k.size(2) - q.size(2))
    counts = gates.flip(-1).cumsum(-1)
    close = ((counts - counts.round()).abs() < 1e-4) & (counts > 0.5) & (counts < x["pos_emb"].size(-2) - 0.5)
    return close.any(-1, keepdim=True)


def check(x, dtype, impl, device, scale=None, skip_jumps=True):
    x = rounded(x, dtype)
    dout = torch.randn(x["q"].shape).to(dtype)
    if skip_jumps:
        jumps = rows_on_a_jump(x, scale)
        assert jumps.sum() < jumps.numel() / 2
        dout = dout * ~jumps
    options = {"scale": scale, "impl": "reference"}
    ref = both_passes({name: t.double() for name, t in x.items()}, dout, **options)
    bounds = dict.fromkeys(ref, BOUNDS[dtype])
    if x["pos_emb"].size(-2) > 64:  # long sums round more in any float32 code
        single = both_passes(rounded(x, torch.float32), dout, **options)
        bounds = {name: max(BOUNDS[dtype], 10 * error(single[name], ref[name])) for name in ref}
    got = both_passes(x, dout, device, scale=scale, impl=impl)
    errors = {name: error(got[name], ref[name]) for name in ref}
    print(*(f"{name} {value:.1e}" for name, value in errors.items()), sep=", ")
    assert all(errors[name] <= bounds[name] for name in ref)


@pytest.mark.parametrize("separate", [False, True])
def test_reference_equals_a_literal_loop(separate):
    x = {name: t.double() for name, t in draw(9, 12, D=4, npos=4, separate=separate).items()}
    q, k, v, gate = (t[0, 0] for t in (x["q"], x["k"], x["v"], x.get("k_gate", x["k"])))
    out = cope_attention(**x, scale=0.7, impl="reference")[0, 0]
    for row, i in enumerate(range(3, 12)):
        logits = []
        for j in range(i + 1):
            p = min(sum(1 / (1 + math.exp(-0.7 * q[row] @ gate[t])) for t in range(j, i + 1)), 3)
            w = p - math.floor(p)
            embedding = (1 - w) * x["pos_emb"][math.floor(p)] + w * x["pos_emb"][math.ceil(p)]
            logits.append(0.7 * q[row] @ k[j] + q[row] @ embedding)
        assert error(out[row], torch.stack(logits).softmax(0) @ v[: i + 1]) < 1e-12


@pytest.mark.parametrize("impl", ["reference", "eager"])
@pytest.mark.parametrize("separate", [False, True])
def test_gradcheck(impl, separate):
    x = draw(5, 8, D=3, npos=3, H=2, separate=separate, per_head=True)
    leaves = [t.double().requires_grad_() for t in x.values()]
    assert torch.autograd.gradcheck(lambda *t: cope_attention(**dict(zip(x, t, strict=True)), impl=impl), leaves)


@every_dtype
@pytest.mark.parametrize("gates", ["typical", "shut", "mixed"])
def test_accuracy(impl, device, dtype, gates):
    check(draw(330, npos=64, logits=GATES[gates]), dtype, impl, device)


@every_dtype
def test_separate_gate_keys_and_a_table_per_head(impl, device, dtype):
    check(draw(70, 200, B=2, H=2, separate=True, per_head=True), dtype, impl, device)


@pytest.mark.parametrize("seed", range(15))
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


@both_schemes
@pytest.mark.parametrize("Tq, Tk, npos", [(1, 1, 1), (1, 1, 2), (130, 130, 1), (1, 257, 16), (66, 129, 2)])
def test_smallest_lengths_and_tables(impl, device, dtype, Tq, Tk, npos):
    check(draw(Tq, Tk, npos=npos), dtype, impl, device)


@pytest.mark.parametrize(
    "dtype, Tk, npos", [(torch.bfloat16, 400, 256), (torch.float16, 400, 257), (torch.float32, 1200, 1201)]
)
def test_large_tables(impl, device, dtype, Tk, npos):
    check(draw(40, Tk, npos=npos, logits=(0, 3)), dtype, impl, device)


@pytest.mark.parametrize("npos", [64, 257])
def test_the_table_learns_from_nearly_shut_gates(impl, device, npos):
    """Every count is near 0, so the first row's gradient is what little is left of a sum that cancels."""
    check(draw(64, npos=npos, logits=(-8, -8)), torch.float16, impl, device)


def test_a_long_band_keeps_its_precision(impl, device):
    """Some rows never reach the cap, so their neighbours count on into the thousands."""
    check(draw(32, 4096, npos=64, logits=GATES["mixed"]), torch.float32, impl, device)


@pytest.mark.parametrize("scale", [0.3, -4.0])
def test_scale(impl, device, scale):
    x = draw(40, 200, npos=4)
    x["k"] /= abs(scale) * 4
    check(x, torch.float32, impl, device, scale)


@every_dtype
@pytest.mark.parametrize("closed", [0.0, 0.6])
def test_whole_number_counts(impl, device, dtype, closed):
    """Every gate is fully open or fully shut, so none has a gradient, and the jumps do no harm."""
    x = draw(70, 150, logits=(40, 40), separate=True)
    x["k_gate"][..., 0] *= torch.where(torch.rand(150) < closed, -1, 1)
    check(x, dtype, impl, device, skip_jumps=False)


def test_counts_just_below_whole_numbers(impl, device):
    """Rounding makes some steps between positions longer than 1, so that they pass two rows of the table."""
    x = rounded(draw(128, 200, npos=64, logits=(11, 18)), torch.float16)
    dout = torch.randn(x["q"].shape).half()
    ref = both_passes({name: t.double() for name, t in x.items()}, dout, impl="reference")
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


def test_values_as_gate_keys(impl, device):
    x = {name: t.to(device) for name, t in draw(70).items()}
    dout = torch.randn_like(x["q"])
    apart = both_passes(x | {"k_gate": x["v"].clone()}, dout, device, impl=impl)
    v = x["v"].requires_grad_()
    cope_attention(**x, k_gate=v, impl=impl).backward(dout)
    assert error(v.grad.cpu(), apart["v"] + apart["k_gate"]) < 1e-5


@both_schemes
@pytest.mark.parametrize("name", ["q", "k", "k_gate"])
def test_a_nan_reaches_the_output_and_stays_in_its_head(impl, device, dtype, name):
    x = rounded(draw(40, 70, H=2, separate=True), dtype)
    x[name][0, 0, -2, 3] = math.nan
    got = both_passes(x, torch.ones(x["q"].shape), device, impl=impl)
    assert got["out"][0, 0, -2].isnan().all() and got["out"][0, 1].isfinite().all()


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("q", lambda t: t[0], r"q must have shape .* \(1, 4, 64\)"),
        ("k", lambda t: t[:, :, :3], r"Tk >= Tq.*k is \(1, 1, 3, 64\)"),
        ("v", lambda t: t[..., :8], r"v is \(1, 1, 4, 8\)"),
        ("k_gate", lambda t: t.expand(1, 2, 4, 64), r"k_gate is \(1, 2, 4, 64\)"),
        ("v", lambda t: t.half(), "q and v .*float32 and torch.float16"),
        ("k", lambda t: t.to("meta"), "q and k .*cpu and meta"),
        ("pos_emb", lambda t: t.T, r"pos_emb .*\(64, 16\)"),
        ("pos_emb", lambda t: t[:0], r"pos_emb .*\(0, 64\)"),
        ("pos_emb", lambda t: t.expand(3, 16, 64), r"pos_emb .*\(3, 16, 64\)"),
        ("pos_emb", lambda t: t.long(), "pos_emb .*int64"),
    ],
)
def test_wrong_arguments_are_named(impl, name, change, message):
    x = draw(4, separate=True)
    with pytest.raises(ValueError, match=message):
        cope_attention(**x | {name: change(x[name])}, impl=impl)


@pytest.mark.parametrize(
    "impl, D, dtype, message",
    [
        ("flash", 64, torch.float32, "flash"),
        ("triton", 256, torch.float32, "256"),
        ("triton", 64, torch.float64, "float64"),
    ],
)
def test_a_back_end_that_cannot_run_raises(launcher, device, impl, D, dtype, message):
    with pytest.raises(ValueError, match=message):
        cope_attention(**{name: t.to(device, dtype) for name, t in draw(4, D=D).items()}, impl=impl)


@pytest.mark.parametrize("impl", ["eager", "triton"], indirect=True)
@pytest.mark.parametrize("separate", [False, True])
def test_custom_op_registration(impl, device, separate):
    x = draw(5, 9, H=2, separate=separate)
    z = x["q"] @ (x["pos_emb"] - x["pos_emb"][-1]).T
    tensors = [t if t is None else t.to(device).requires_grad_() for t in (x["q"], x["k"], x["v"], z, x.get("k_gate"))]
    torch.library.opcheck(ops.attention, (*tensors, 0.125, impl))
