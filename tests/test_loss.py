"""The loss-only step gives the loss and the gradients of whole logits, and never holds those."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import curve, prepare
from torch.fx.experimental.proxy_tensor import make_fx

from nanocope.kernels import loss as loss_module
from nanocope.kernels.loss import head_loss

pytest_plugins = ["support"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_LOGITS", 50 * 16)


def draw(N=70, V=50, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(n, 8, generator=generator, dtype=dtype).requires_grad_() for n in (N, V))
    return hidden, weight, torch.randint(-1, 9, (N,), generator=generator)


def whole(hidden, weight, targets, n_tokens):
    return F.cross_entropy(F.linear(hidden, weight)[:, :n_tokens], targets, ignore_index=-1)


def with_gradients(function, hidden, weight, targets, scale=1.0, dtype=None, n_tokens=50):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = function(hidden, weight, targets, n_tokens)
    return [loss, *torch.autograd.grad(scale * loss, [hidden, weight])]


@pytest.mark.parametrize("N", [1, 16, 70])
def test_the_loss_and_gradients_are_those_of_whole_logits(N):
    inputs = draw(N, dtype=torch.float64)
    inputs[2][0] = 4
    torch.testing.assert_close(with_gradients(head_loss, *inputs, 0.3), with_gradients(whole, *inputs, 0.3))
    with torch.no_grad():
        torch.testing.assert_close(head_loss(*inputs, 50), whole(*inputs, 50))


@pytest.mark.parametrize("dtype, scale", [(torch.bfloat16, 1.0), (torch.float16, 2.0**16), (torch.float16, 2.0**-16)])
def test_under_autocast_and_loss_scaling_it_is_as_exact_as_whole_logits(dtype, scale):
    inputs = draw()
    exact = with_gradients(whole, *inputs, scale)
    for got, expected in zip(with_gradients(head_loss, *inputs, scale, dtype), exact, strict=True):
        assert got.dtype == torch.float32
        assert 0 < (got - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()


def test_padding_ids_are_left_out_of_the_value_and_still_pushed_down():
    inputs = draw(dtype=torch.float64)
    loss, *gradients = with_gradients(head_loss, *inputs, n_tokens=9)
    torch.testing.assert_close(loss, whole(*inputs, 9))
    torch.testing.assert_close(gradients, with_gradients(whole, *inputs)[1:])


def test_a_padded_run_reports_the_loss_of_its_real_vocabulary(fit, tmp_path):
    text = "".join(chr(0x4E00 + i) for i in range(1025)) * 5
    out = fit(dataset=prepare(tmp_path / "wide", text), init_std=0, max_iters=1)
    n_tokens = torch.load(out / "ckpt.pt")["tokenizer"]["vocab_size"]
    assert n_tokens == 1025
    assert [curve(out, key)[0][1] for key in ("loss", "val_loss")] == pytest.approx([math.log(1025)] * 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_tensor_holds_all_the_logits(compiled):
    inputs = draw(N=640)
    function = torch.compile(head_loss, fullgraph=True, backend="aot_eager") if compiled else head_loss
    torch.testing.assert_close(with_gradients(function, *inputs), with_gradients(whole, *inputs))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        with_gradients(function, *inputs)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.function_events) <= 640 * 8 * 4


def test_a_sum_over_many_tokens_does_not_overflow_float16(monkeypatch):
    """No lower loss scale would help, since the gradients are made before it is known."""
    monkeypatch.setattr(loss_module, "CPU_LOGITS", 50 * 1000)
    hidden, weight, targets = draw(N=1000)
    with torch.no_grad():  # one channel is as large as in GPT-2, and one token is frequent
        hidden[:, 0], weight[:, 0], targets[::2] = 200, 0, 3
    _, _, expected = with_gradients(whole, hidden, weight, targets)
    _, _, got = with_gradients(head_loss, hidden, weight, targets, dtype=torch.float16)
    assert ((got - expected).norm(dim=0) < 2 * torch.finfo(torch.float16).eps * expected.norm(dim=0)).all()


def test_the_compiled_chunks_give_the_same_and_stay_out_of_cuda_graphs(monkeypatch):
    """They compile again in the step's second call, which is the one that a CUDA graph captures."""
    compiled = torch.compile(loss_module.chunk_loss, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(loss_module, "_fused_chunk_loss", lambda: compiled)
    op = torch.ops.nanocope.summed_loss.default

    def summed(hidden, weight, targets, n_tokens, fused):
        return op(hidden, weight, targets, n_tokens, torch.float32, True, fused)[0]

    step = torch.compile(partial(summed, fused=True), fullgraph=True, backend="aot_eager")
    inputs = draw(N=32)
    expected = with_gradients(partial(summed, fused=False), *inputs, n_tokens=9)
    for _ in range(2):
        torch.testing.assert_close(with_gradients(step, *inputs, n_tokens=9), expected)
    assert torch.Tag.cudagraph_unsafe in op.tags


def test_the_scatter_comes_after_the_cast():
    """Inductor stores whatever a scatter changes, and in float32 that would triple the bytes written."""
    graph = make_fx(loss_module.chunk_loss)(torch.randn(4, 50).bfloat16(), torch.arange(4), 47).graph
    assert [node.meta["val"].dtype for node in graph.nodes if "scatter" in node.name] == [torch.bfloat16]
