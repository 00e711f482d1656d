"""Inputs for cope_attention, and its comparison with the equations in float64."""

import random

import torch

from nanocope import cope

BOUNDS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}

# The lowest and highest mean gate logit of a query.
GATES = {"typical": (0, 0), "shut": (-6, -6), "rare": (-3, -3), "mostly open": (3, 3), "mixed": (-7, 5)}


def draw(
    Tq, Tk=None, D=64, npos=16, B=1, H=1, logits=(0, 0), separate=False, per_head=False, seed=0, H_kv=None, q_pos=False
):
    """Arguments for cope_attention, with a random table: one of zeros would hide every mistake."""
    torch.manual_seed(seed)
    x = {"q": torch.randn(B, H, Tq, D)}
    x |= {name: torch.randn(B, H_kv or H, Tk or Tq, D) for name in ["k", "v"] + ["k_gate"] * separate}
    x["pos_emb"] = torch.randn(*[H] * per_head, npos, D) * 2 * D**-0.5
    if any(logits):  # one channel shifts each query's gate logits, and changes nothing else
        x["q"][..., 0] = torch.empty(B, H, Tq).uniform_(*logits) * D**0.5 / 4
        x["k"][..., 0] = x["pos_emb"][..., 0] = 0
        x["k_gate" if separate else "k"][..., 0] = 4
    if q_pos:
        x["q_pos"] = torch.randn(B, H, Tq, D)
    return x


def random_case(seed, longest):
    """Tensors and masks, with each optional argument there or not."""
    rng = random.Random(seed)
    Tk, B, H_kv = rng.randint(2, longest), rng.randint(1, 2), rng.randint(1, 2)
    Tq, H = rng.choice([Tk, Tk, rng.randint(1, Tk), 1]), H_kv * rng.choice([1, 1, 2, 3])
    npos, logits = rng.choice([2, 5, 12, 64, 4 * Tk]), rng.choice(list(GATES.values()))
    x = draw(Tq, Tk, 16, npos, B, H, logits, rng.random() < 0.4, rng.random() < 0.3, seed, H_kv, rng.random() < 0.4)
    index = torch.arange(Tk - Tq, Tk).expand(B, Tq)
    documents = (index * (torch.rand(B, Tq) < 0.03)).cummax(1).values
    padding = torch.randint(Tk, (B, 1), dtype=torch.int32).expand(B, Tq)
    window = index - rng.randint(1, Tk)
    anything = torch.randint(-9, Tk + 9, (B, Tq))
    first_key = rng.choice([None, None, documents, padding, window, anything])
    return x, {"first_key": first_key, "reach": rng.choice([None, rng.randint(1, 20), rng.randint(1, Tk + 9)])}


def rounded(x, dtype):
    return {name: t if name == "pos_emb" else t.to(dtype) for name, t in x.items()}


def doubled(x):
    return {name: t.double() for name, t in x.items()}


def attention(x, impl, first_key=None, **options):
    first_key = None if first_key is None else first_key.to(x["q"].device)
    return cope.cope_attention(**x, impl=impl, first_key=first_key, **options)


def both_passes(x, dout, device="cpu", **options):
    leaves = {name: t.detach().to(device).requires_grad_() for name, t in x.items()}
    out = attention(leaves, **options)
    assert out.dtype == x["q"].dtype and out.shape == x["q"].shape
    grads = torch.autograd.grad(out, list(leaves.values()), dout.to(out), materialize_grads=True)
    return {name: t.detach().cpu().double() for name, t in zip(["out", *x], [out, *grads], strict=True)}


def error(got, ref):
    """Relative, unless the true value is zero, as are the gradients of q and k with a single key."""
    assert ref.isfinite().all()
    return ((got - ref).norm() / (ref.norm() if ref.norm() > 1e-9 else ref.numel() ** 0.5)).item()


def rows_on_a_jump(x, scale):
    """The slope jumps at whole counts, so a count within rounding of one has no single right gradient."""
    q, k = x["q"].double(), x.get("k_gate", x["k"]).double()
    k = k.repeat_interleave(q.size(1) // k.size(1), 1)
    gates = cope.gate(q @ k.mT * (q.size(3) ** -0.5 if scale is None else scale)).tril(k.size(2) - q.size(2))
    counts = gates.flip(-1).cumsum(-1)
    close = ((counts - counts.round()).abs() < 1e-4) & (counts > 0.5) & (counts < x["pos_emb"].size(-2) - 0.5)
    return close.any(-1, keepdim=True)


def check(x, dtype, impl, device, scale=None, skip_jumps=True, **masks):
    x = rounded(x, dtype)
    dout = torch.randn(x["q"].shape).to(dtype)
    if skip_jumps:
        jumps = rows_on_a_jump(x, scale)
        assert jumps.sum() < jumps.numel() / 2
        dout = dout * ~jumps
    options = {"scale": scale, "impl": "reference", **masks}
    ref = both_passes(doubled(x), dout, **options)
    bounds = dict.fromkeys(ref, BOUNDS[dtype])
    if x["pos_emb"].size(-2) > 64:  # long sums round more in any float32 code
        single = both_passes(rounded(x, torch.float32), dout, **options)
        bounds = {name: max(BOUNDS[dtype], 10 * error(single[name], ref[name])) for name in ref}
    got = both_passes(x, dout, device, scale=scale, impl=impl, **masks)
    errors = {name: error(got[name], ref[name]) for name in ref}
    print(*(f"{name} {value:.1e}" for name, value in errors.items()), sep=", ")
    assert all(errors[name] <= bounds[name] for name in ref)


def peak_mb(call):
    """The most tensor memory that a call uses on the CPU, above what was in use before it."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item() / 1e6
