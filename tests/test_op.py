"""cope_attention as a library: its errors, torch.func, torch.compile and meta tensors."""

from functools import partial

import numpy as np
import pytest
import torch
from op_cases import draw, error, peak_mb
from torch._subclasses import FakeTensorMode

from nanocope.cope import cope_attention, make_call
from nanocope.kernels import gate

TENSORS = ["q", "k", "v", "pos_emb", "k_gate", "q_pos"]


@pytest.fixture(params=["eager", pytest.param("triton", marks=pytest.mark.heavy)])
def impl(request):
    if request.param == "triton":
        request.getfixturevalue("launcher")
    return request.param


def on(device, x):
    return [t.to(device) for t in x.values()]


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("q", lambda t: t[0], r"q must have shape .* \(2, 4, 64\)"),
        ("q", lambda t: t[:, [0, 1, 1]], "3 heads must be a multiple of the 2 heads of k"),
        ("q", lambda t: t[:, :1], "1 heads must be a multiple of the 2 heads of k"),
        ("k", lambda t: t[:, :, :3], r"Tk >= Tq.*k \(1, 2, 3, 64\)"),
        ("v", lambda t: t[..., :8], r"v must be \(1, 2, 4, 64\) .* not \(1, 2, 4, 8\)"),
        ("k_gate", lambda t: t[:, :1], r"k_gate must be .* not \(1, 1, 4, 64\)"),
        ("q_pos", lambda t: t[:, :, 1:], r"q_pos must be .* not \(1, 2, 3, 64\)"),
        *[(name, lambda t: t.numpy(), f"{name} must be a tensor, not a ndarray") for name in TENSORS],
        *[(name, lambda t: None, f"{name} must be a tensor, not a NoneType") for name in TENSORS[:4]],
        ("v", lambda t: t.half(), "v must be .*float32.* not .*float16"),
        ("k", lambda t: t.to("meta"), "k must be .*cpu, not .*meta"),
        ("pos_emb", lambda t: t.T, r"pos_emb .*\(64, 16\)"),
        ("pos_emb", lambda t: t[:0], r"pos_emb .*\(0, 64\)"),
        ("pos_emb", lambda t: t.expand(3, 16, 64), r"pos_emb .*\(3, 16, 64\)"),
        ("pos_emb", lambda t: t.long(), "pos_emb .*int64"),
        ("first_key", lambda t: t.tolist(), "first_key .*list"),
        ("first_key", lambda t: t.float(), "first_key .*float32"),
        ("first_key", lambda t: t.bool(), "first_key .*bool"),
        ("first_key", lambda t: t[0], r"first_key .*\(1, 4\) .* not \(4,\)"),
        ("first_key", lambda t: t.to("meta"), "first_key .*cpu, not .*meta"),
        *[
            (name, lambda _, bad=bad: bad, f"{name} must be a positive integer")
            for name in ("reach", "train_length")
            for bad in (0, -1, True, 2.0, "2", torch.tensor(2))
        ],
        ("scale", lambda _: torch.ones((), requires_grad=True), "scale must be a number.*k_gate"),
    ],
)
def test_wrong_arguments_are_named(name, change, message):
    x = draw(4, H=2, separate=True, q_pos=True) | {"first_key": torch.tensor([[0, 0, 2, 2]])}
    with pytest.raises(ValueError, match=message):
        cope_attention(**x | {name: change(x.get(name))})


def test_any_kind_of_integer_will_do(impl, device):
    x, first_key = on(device, draw(20, D=16)), torch.arange(20, device=device)[None] // 8 * 8
    ref = cope_attention(*x, impl=impl, first_key=first_key, reach=3)
    assert torch.equal(cope_attention(*x, impl=impl, first_key=first_key.to(torch.uint8), reach=np.int64(3)), ref)
    huge = cope_attention(*x, impl=impl, reach=10**30, train_length=10**30)
    assert error(huge, cope_attention(*x, impl=impl)) < 1e-6
    assert torch.equal(*(cope_attention(*x, impl=impl, train_length=n) for n in (4, np.int64(4))))


@pytest.mark.parametrize(
    "name, D, dtype, message",
    [
        ("flash", 64, torch.float32, "flash"),
        ("triton", 256, torch.float32, "256"),
        ("triton", 64, torch.float64, "float64"),
    ],
)
def test_a_back_end_that_cannot_run_raises(launcher, device, name, D, dtype, message):
    with pytest.raises(ValueError, match=message):
        cope_attention(**{key: t.to(device, dtype) for key, t in draw(4, D=D).items()}, impl=name)


@pytest.mark.parametrize("B, H, T", [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_empty_inputs(B, H, T):
    q = torch.randn(B, H, T, 8, requires_grad=True)
    cope_attention(q, q, q, torch.randn(4, 8), first_key=torch.zeros(B, T, dtype=torch.long)).sum().backward()
    assert q.grad.shape == q.shape


def test_tensors_without_values():
    def shapes(device):
        q, k = (torch.empty(2, H, 30, 8, device=device, requires_grad=True) for H in (4, 2))
        first_key = torch.empty(2, 30, dtype=torch.long, device=device)
        out = cope_attention(q, k, k, torch.empty(5, 8, device=device), first_key=first_key, reach=4)
        return [t.shape for t in (out, *torch.autograd.grad(out.sum(), [q, k]))]

    with FakeTensorMode():
        fake = shapes("cpu")
    assert shapes("meta") == fake == [(2, 4, 30, 8), (2, 4, 30, 8), (2, 2, 30, 8)]


def test_per_sample_gradients(impl, device):
    q, k, v, pos_emb = on(device, draw(20, D=16, npos=5, B=2, H=2, H_kv=1))
    first_key = torch.tensor([[0], [7]], device=device).expand(2, 20)

    def gradients(impl):
        def loss(pos_emb, q, k, v, first_key):
            out = cope_attention(q[None], k[None], v[None], pos_emb, impl=impl, first_key=first_key[None])
            return out.square().sum()

        return torch.vmap(torch.func.grad(loss, (0, 1, 2, 3)), (None, 0, 0, 0, 0))(pos_emb, q, k, v, first_key)

    assert all(error(got, ref) < 1e-4 for got, ref in zip(gradients(impl), gradients("reference"), strict=True))


@pytest.mark.parametrize("Tq", [1, 20])
def test_vmap_without_gradients(Tq):
    q, k, v, pos_emb = draw(Tq, 30, D=16, npos=5, B=3, H=2).values()
    got = torch.vmap(lambda q: cope_attention(q[None], k[:1], v[:1], pos_emb, reach=9, train_length=8)[0])(q)
    k, v = k[:1].expand_as(k), v[:1].expand_as(v)
    assert error(got, cope_attention(q, k, v, pos_emb, reach=9, train_length=8, impl="reference")) < 1e-5


def test_the_correction_has_the_gradients_of_the_equations():
    leaves = [t.double().requires_grad_() for t in draw(7, D=2, npos=3).values()]
    corrected = partial(cope_attention, train_length=2)
    assert error(corrected(*leaves), cope_attention(*leaves)) > 1e-3
    assert torch.autograd.gradcheck(corrected, leaves)


@pytest.mark.heavy
def test_a_compiled_correction_follows_the_length(impl, device):
    torch.compiler.reset()
    corrected = partial(cope_attention, train_length=8, impl=impl)
    compiled = torch.compile(corrected, fullgraph=True, dynamic=True, backend="aot_eager")
    for Tq, Tk in (20, 30), (25, 41):
        x = on(device, draw(Tq, Tk, D=16, npos=5))
        assert error(compiled(*x), corrected(*x, impl="reference")) < 1e-5


def test_a_jacobian_by_rows():
    q, k, v, pos_emb = draw(3, D=2, npos=3).values()
    ref = torch.func.jacfwd(lambda q: cope_attention(q, k, v, pos_emb, impl="reference"))(q)
    assert error(torch.func.jacrev(lambda q: cope_attention(q, k, v, pos_emb))(q), ref) < 1e-5


def test_a_batch_of_output_gradients():
    q, k, v, pos_emb = draw(70, D=8, npos=5).values()
    douts = torch.randn(3, *q.requires_grad_().shape)

    def gradients(impl):
        out = cope_attention(q, k, v, pos_emb, impl=impl)
        return torch.vmap(lambda dout: torch.autograd.grad(out, q, dout, retain_graph=True)[0])(douts)

    assert error(gradients("eager"), gradients("reference")) < 1e-5


def test_derivatives_that_only_the_reference_has_say_so(impl, device):
    q, k, v, pos_emb = on(device, draw(5, D=16))

    def loss(pos_emb):
        return cope_attention(q, k, v, pos_emb, impl=impl).square().sum()

    for attempt in (
        lambda: torch.func.jvp(loss, (pos_emb,), (pos_emb,)),
        lambda: torch.func.hessian(loss)(pos_emb),
        lambda: torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(pos_emb),
        lambda: torch.autograd.functional.hvp(loss, pos_emb, pos_emb),
    ):
        with pytest.raises(NotImplementedError, match='impl="reference"'):
            attempt()


@pytest.mark.heavy
def test_a_compiled_jvp_is_not_silently_zero():
    q, k, v, pos_emb = draw(5, D=16).values()
    jvp = torch.compile(lambda: torch.func.jvp(lambda q: cope_attention(q, k, v, pos_emb), (q,), (q,)), backend="eager")
    with pytest.raises(Exception, match='impl="reference"'):
        jvp()


def test_the_reference_has_second_derivatives():
    leaves = [t.double().requires_grad_() for t in draw(3, D=2, npos=3).values()]
    assert torch.autograd.gradgradcheck(lambda *x: cope_attention(*x, impl="reference"), leaves)


def test_the_output_may_be_changed_in_place(impl, device):
    x = [t.requires_grad_() for t in on(device, draw(5, D=16, H=2))]
    out = cope_attention(*x, impl=impl)
    expected = out + 1
    out += 1
    assert torch.equal(out, expected)


def test_compiled_under_autocast_the_gradients_are_the_same(impl, device):
    """torch.compile runs backward under forward's autocast, which must not round the table's gradient."""

    def attend(q, k, v, pos_emb, first_key):
        with torch.autocast(device, torch.float16):
            return cope_attention(q, k, v, pos_emb, k_gate=v, impl=impl, first_key=first_key, reach=9)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for Tq, Tk in (20, 30), (25, 41):
        x = [t.requires_grad_() for t in on(device, draw(Tq, Tk, D=16, npos=200, H=4, H_kv=2))]
        first_key = torch.arange(Tq, device=device)[None] // 8 * 8
        got, ref = (torch.autograd.grad(f(*x, first_key).float().square().sum(), x) for f in (compiled, attend))
        assert error(got[3], ref[3]) < 1e-5 and all(error(a, b) < 1e-3 for a, b in zip(got, ref, strict=True))


@pytest.mark.parametrize("every_argument", [False, True])
def test_the_ops_return_what_they_promise_the_compiler(impl, device, every_argument):
    x = draw(5, 9, D=16, H=2, H_kv=1, separate=every_argument, q_pos=every_argument)
    options = {"first_key": torch.ones(1, 5, dtype=torch.long, device=device), "reach": 3} if every_argument else {}
    inputs = *make_call(**{name: t.to(device) for name, t in x.items()}, **options), gate.translate(torch.sigmoid)
    forward, backward = (getattr(torch.ops.nanocope, f"{impl}_{name}").default for name in ("forward", "backward"))
    out, stats = forward(*inputs, False)
    for op, arguments in (forward, (*inputs, False)), (backward, (out.clone(), [out, stats], *inputs)):
        torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
        assert (torch.Tag.cudagraph_unsafe in op.tags) == (impl == "eager")  # it reads counts on the host


def test_rows_that_no_count_reaches_cost_only_their_gradient():
    def peak(npos):
        x = [t.requires_grad_() for t in draw(64, D=16, H=8, npos=npos).values()]
        return peak_mb(lambda: cope_attention(*x).sum().backward())

    assert peak(16384) < 2 * peak(65) + 16384 * 16 * 4 / 1e6
