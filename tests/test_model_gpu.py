"""What only a GPU runs: FlexAttention for the baselines' masks, and the fused loss. Most of the time is compiling."""

import pytest
import torch
import torch.nn.functional as F

from nanocope.kernels import flex
from nanocope.kernels import loss as loss_module
from nanocope.model import GPT, GPTConfig, plain_attention

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
pytestmark = pytest.mark.skipif(not has_gpu, reason="needs an NVIDIA GPU, from Ampere on")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss_module, "GPU_LOGITS", 2**25)


def error(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


def with_peak(function):
    """Its result, and the most bytes that it added."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(), torch.cuda.max_memory_allocated() - before


def test_flex_equals_the_masked_softmax():
    """Shared heads, documents and a window, more keys than queries, and lengths that no tile divides."""
    torch.manual_seed(0)
    T, Tk = 300, 700
    q, k, v = (torch.randn(2, n, H, 64).cuda().half().transpose(1, 2) for n, H in [(T, 4), (Tk, 2), (Tk, 2)])
    inputs, upstream = [x.requires_grad_() for x in (q, k, v)], torch.randn_like(q)
    index = torch.arange(Tk, device="cuda")
    first_key = torch.stack([index // 230 * 230, (index - 389).clamp(min=0)])[:, -T:]

    out = flex.attention(q, k, v, first_key)
    assert out is not None
    visible = (first_key[:, None, :, None] <= index) & (index <= index[-T:, None])
    wide = [x.detach().double().requires_grad_() for x in inputs]
    exact = F.scaled_dot_product_attention(*wide, visible, enable_gqa=True)
    got = out, *torch.autograd.grad(out, inputs, upstream)
    expected = exact, *torch.autograd.grad(exact, wide, upstream.double())
    assert max(map(error, got, expected)) < 3e-3


def test_a_biased_baseline_needs_no_square():
    T = 16384
    q = torch.randn(1, 4, T, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def bias(rows, end):
        return -0.1 * (torch.arange(end - rows.size(2), end, device="cuda")[:, None] - torch.arange(end, device="cuda"))

    _, peak = with_peak(lambda: plain_attention(q, q, q, None, bias, None, 0).sum().backward())
    assert peak < 2 * T * T and q.grad.isfinite().all()


class Edited(GPT):
    """A soft cap, with a parameter of its own, and a z-loss."""

    def __init__(self, config):
        super().__init__(config)
        self.cap = torch.nn.Parameter(torch.tensor(5.0))

    def logits(self, hidden):
        return self.cap * torch.tanh(super().logits(hidden) / self.cap)

    def token_loss(self, logits, targets):
        return super().token_loss(logits, targets) + 1e-2 * logits.logsumexp(1) ** 2


def step(model, x, y, dtype, scale=1.0, **options):
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        output, loss = model(x, y, **options)
    gradients = torch.autograd.grad(scale * loss, list(model.parameters()))
    return output, [loss, *(gradient / scale for gradient in gradients)]


def small_model(kind, **keys):
    torch.manual_seed(0)
    config = GPTConfig(n_layer=1, n_head=1, n_embd=64, n_tokens=50257, eot=0, pos="rope", init_std=0.1, **keys)
    x = torch.randint(50257, (2, 1025), device="cuda")
    x = x.masked_fill(x < 200, 0)  # documents of about 250 tokens
    return kind(config).cuda(), x[:, :-1].contiguous(), x[:, 1:].masked_fill(x[:, 1:] < 1000, -1)


def test_a_compiled_step_with_documents_and_an_edited_loss(monkeypatch):
    """As train.py runs it. The reference is float32, with whole logits and a mask."""
    model, x, y = small_model(Edited, mask_documents=True)
    with monkeypatch.context() as patch:
        patch.setattr(flex, "_failed", True)
        logits, expected = step(model, x, y, None)
    cross_entropy = F.cross_entropy(logits.detach().flatten(0, 1)[:, :50257], y.flatten(), ignore_index=-1)
    del logits

    compiled = torch.compile(model)
    step(compiled, x, y, torch.bfloat16, return_logits=False)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        (figures, got), peak = with_peak(lambda: step(compiled, x, y, torch.bfloat16, return_logits=False))
    assert max(map(error, got, expected)) < 3e-2
    assert error(figures["loss"], cross_entropy) < 1e-3
    assert error(figures["loss"] + figures["extra_token_loss"], expected[0]) < 1e-3

    chunk = 2 * loss_module.chunk_rows(50304, x.device) * 50304
    assert peak < 6 * chunk  # bytes a logit: at most two tensors in bfloat16, and none in float32
    unfused = {"aten::_log_softmax", "aten::tanh", "aten::_scaled_dot_product_efficient_attention"}
    assert not unfused & {event.name for event in profile.events()} and not flex._failed


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_in_float16(fused):
    model, x, y = small_model(GPT)
    _, expected = step(model, x, y, None)
    with torch.autocast("cuda", torch.float16):
        hidden, _ = model(x, return_logits=False)
        figures, loss = loss_module._chunked_loss(model, hidden, y, {}, fused)
    gradients = torch.autograd.grad(2**12 * loss, list(model.parameters()))
    assert max(map(error, [loss, *(gradient / 2**12 for gradient in gradients)], expected)) < 5e-3
    assert figures["extra_token_loss"] == 0
