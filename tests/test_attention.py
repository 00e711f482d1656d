"""cope_attention: the same tests for every back end, against the equations in float64."""

import itertools
import math
import random

import pytest
import torch

from nanocope.cope import Inputs, attend, cope_attention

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


def draw(Tq, Tk=None, D=64, npos=16, B=1, H=1, logits=(0, 0), separate=False, per_head=False, seed=0, H_kv=None):
    """Arguments for cope_attention, with a random table: one of zeros would hide every mistake."""
    torch.manual_seed(seed)
    x = {"q": torch.randn(B, H, Tq, D)}
    x |= {name: torch.randn(B, H_kv or H, Tk or Tq, D) for name in ["k", "v"] + ["k_gate"] * separate}
    x["pos_emb"] = torch.randn(*[H] * per_head, npos, D) * 2 * D**-0.5
    if any(logits):  # one channel shifts each query's gate logits, and changes nothing else
        x["q"][..., 0] = torch.empty(B, H, Tq).uniform_(*logits) * D**0.5 / 4
        x["k"][..., 0] = x["pos_emb"][..., 0] = 0
        x["k_gate" if separate else "k"][..., 0] = 4
    return x


def rounded(x, dtype):
    return {name: t if name in ("pos_emb", "z_extra") else t.to(dtype) for name, t in x.items()}


def attention(x, impl, scale=None, first_key=None, reach=None):
    """cope_attention, or for a variant's z_extra the function behind it."""
    first_key = None if first_key is None else first_key.to(x["q"].device)
    if "z_extra" not in x:
        return cope_attention(**x, scale=scale, impl=impl, first_key=first_key, reach=reach)
    z_extra, scale = x["z_extra"] - x["z_extra"][..., -1:], scale or x["q"].size(3) ** -0.5
    inputs = Inputs(x["q"], x["k"], x["v"], x.get("k_gate"), x.get("pos_emb"), z_extra, first_key, scale, reach)
    return attend(inputs, impl)


def both_passes(x, dout, device="cpu", **options):
    leaves = {name: t.detach().to(device).requires_grad_() for name, t in x.items()}
    out = attention(leaves, **options)
    assert out.dtype == x["q"].dtype and out.shape == x["q"].shape
    grads = torch.autograd.grad(out, list(leaves.values()), dout.to(out))
    return {name: t.detach().cpu().double() for name, t in zip(["out", *x], [out, *grads], strict=True)}


def error(got, ref):
    """Relative, unless the true value is zero, as are the gradients of q and k with a single key."""
    assert ref.isfinite().all()
    return ((got - ref).norm() / (ref.norm() if ref.norm() > 1e-9 else ref.numel() ** 0.5)).item()


def npos_of(x):
    return x["pos_emb"].size(-2) if "pos_emb" in x else x["z_extra"].size(-1)


def rows_on_a_jump(x, scale):
    """The slope jumps at whole counts, so a count within rounding of one has no single right gradient."""
    q, k = x["q"].double(), x.get("k_gate", x["k"]).double()
    k = k.repeat_interleave(q.size(1) // k.size(1), 1)
    gates = (q @ k.mT * (q.size(3) ** -0.5 if scale is None else scale)).sigmoid().tril(k.size(2) - q.size(2))
    counts = gates.flip(-1).cumsum(-1)
    close = ((counts - counts.round()).abs() < 1e-4) & (counts > 0.5) & (counts < npos_of(x) - 0.5)
    return close.any(-1, keepdim=True)


def check(x, dtype, impl, device, scale=None, skip_jumps=True, **masks):
    x = rounded(x, dtype)
    dout = torch.randn(x["q"].shape).to(dtype)
    if skip_jumps:
        jumps = rows_on_a_jump(x, scale)
        assert jumps.sum() < jumps.numel() / 2
        dout = dout * ~jumps
    options = {"scale": scale, "impl": "reference", **masks}
    ref = both_passes({name: t.double() for name, t in x.items()}, dout, **options)
    bounds = dict.fromkeys(ref, BOUNDS[dtype])
    if npos_of(x) > 64:  # long sums round more in any float32 code
        single = both_passes(rounded(x, torch.float32), dout, **options)
        bounds = {name: max(BOUNDS[dtype], 10 * error(single[name], ref[name])) for name in ref}
    got = both_passes(x, dout, device, scale=scale, impl=impl, **masks)
    errors = {name: error(got[name], ref[name]) for name in ref}
    print(*(f"{name} {value:.1e}" for name, value in errors.items()), sep=", ")
    assert all(errors[name] <= bounds[name] for name in ref)


def literal_loop(x, scale, first_key, reach):
    """The paper's words, one query and one key at a time. It shares no code with cope.py."""
    (B, H, Tq, D), (_, H_kv, Tk, _) = x["q"].shape, x["k"].shape
    out, cap = torch.zeros(B, H, Tq, D, dtype=torch.float64), npos_of(x) - 1
    for b, h, row in itertools.product(range(B), range(H), range(Tq)):
        q, i = x["q"][b, h, row], Tk - Tq + row
        k, v, k_gate = (t[b, h // (H // H_kv)] for t in (x["k"], x["v"], x.get("k_gate", x["k"])))
        z = x["pos_emb"].expand(H, -1, -1)[h] @ q + x["z_extra"].expand(B, H, Tq, -1)[b, h, row]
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
    x = draw(6, 10, D=4, npos=4, B=2, H=4, H_kv=2, separate=separate, per_head=separate)
    x["z_extra"], dout = torch.randn(2, 1, 6, 4), torch.randn(x["q"].shape)
    options = {"scale": 0.7, "first_key": torch.tensor([[-3, 0, 0, 2, 2, 9], [6, 6, 6, 6, 7, 50]]), "reach": reach}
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


def random_case(seed, longest):
    """Tensors and masks, with each optional argument there or not."""
    rng = random.Random(seed)
    Tk, B, H_kv = rng.randint(2, longest), rng.randint(1, 2), rng.randint(1, 2)
    Tq, H = rng.choice([Tk, Tk, rng.randint(1, Tk), 1]), H_kv * rng.choice([1, 1, 2, 3])
    npos, logits = rng.choice([2, 5, 12, 64, 4 * Tk]), rng.choice(list(GATES.values()))
    x = draw(Tq, Tk, 16, npos, B, H, logits, rng.random() < 0.4, rng.random() < 0.3, seed, H_kv)
    if rng.random() < 0.5:
        x["z_extra"] = torch.randn(*(rng.choice([1, size]) for size in (B, H, Tq)), npos)
        if rng.random() < 0.3:
            del x["pos_emb"]
    index = torch.arange(Tk - Tq, Tk).expand(B, Tq)
    documents = (index * (torch.rand(B, Tq) < 0.03)).cummax(1).values
    padding = torch.randint(Tk, (B, 1), dtype=torch.int32).expand(B, Tq)
    window = index - rng.randint(1, Tk)
    anything = torch.randint(-9, Tk + 9, (B, Tq)).sort().values
    first_key = rng.choice([None, None, documents, padding, window, anything])
    return x, {"first_key": first_key, "reach": rng.choice([None, rng.randint(1, 20), rng.randint(1, Tk + 9)])}


@pytest.mark.parametrize("seed", range(12))
def test_random_groups_masks_and_variants(impl, device, seed):
    x, masks = random_case(seed, longest=170)
    check(x, list(BOUNDS)[seed % 3], impl, device, **masks)


def test_packed_documents_equal_each_alone(impl, device):
    x, ends = draw(150, D=16, logits=GATES["rare"]), [0, 1, 70, 150]
    first_key = torch.tensor([[start for start, end in itertools.pairwise(ends) for _ in range(start, end)]])
    packed = attention({name: t.to(device) for name, t in x.items()}, impl, first_key=first_key).cpu()
    for start, end in itertools.pairwise(ends):
        alone = cope_attention(*(x[name][:, :, start:end] for name in "qkv"), x["pos_emb"], impl="reference")
        assert error(packed[:, :, start:end], alone) < 1e-5


def test_padding_gives_zeros_and_takes_no_gradient(impl, device):
    x, first_key = draw(90, D=16, B=2, separate=True), torch.tensor([[70], [90]]).expand(2, 90)
    got = both_passes(x, torch.randn(x["q"].shape), device, impl=impl, first_key=first_key)
    for name in "out", "q", "k", "v", "k_gate":
        assert not got[name][0, :, :70].any() and not got[name][1].any() and got[name][0, :, 71:].all()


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
