"""Training's loss has the value and the gradients of whole logits, for any edit, and never holds those logits."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import LOOPBACK, curve, prepare
from torch import nn

from nanocope.kernels import loss as loss_module
from nanocope.model import GPT, GPTConfig
from nanocope.training import parallel
from nanocope.training.runtime import DeviceOptions, Runtime

pytest_plugins = ["support"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_LOGITS", 50 * 32)


class Edited(GPT):
    """A soft cap, label smoothing and a z-loss, with a new parameter in each method and one that nothing reads."""

    def __init__(self, config):
        super().__init__(config)
        self.cap, self.z_weight, self.unused = (nn.Parameter(torch.tensor(x)) for x in (2.0, 0.1, 0.0))

    def logits(self, hidden):
        return self.cap * torch.tanh(super().logits(hidden) / self.cap)

    def token_loss(self, logits, targets):
        smoothed = F.cross_entropy(logits, targets, ignore_index=-1, reduction="none", label_smoothing=0.1)
        return smoothed + self.z_weight * logits.logsumexp(1) ** 2


def build(kind=GPT, T=35, **keys):
    torch.manual_seed(0)
    model = kind(GPTConfig(**dict(n_layer=1, n_head=1, n_embd=8, vocab_size=50, init_std=0.5, pos="rope") | keys))
    return model, torch.randint(9, (2, T)), torch.randint(-1, 9, (2, T))


def step(model, x, y, scale=1.0, dtype=None, return_logits=False):
    """The loss, and each parameter's gradient or None."""
    model.zero_grad()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = model(x, y, return_logits=return_logits)[1]
    (scale * loss).backward()
    return [loss.detach(), *(None if p.grad is None else p.grad.clone() for p in model.parameters())]


@pytest.mark.parametrize("kind, T", [(GPT, 1), (GPT, 16), (GPT, 35), (Edited, 35)])
def test_the_loss_and_gradients_are_those_of_whole_logits(kind, T):
    model, x, y = build(kind, T)
    expected = step(model.double(), x, y, 0.3, return_logits=True)
    torch.testing.assert_close(step(model, x, y, 0.3), expected)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            torch.testing.assert_close(model(x, y, return_logits=False)[1], expected[0])


@pytest.mark.parametrize("head", ["untied", "biased", "deep", "normed", "frozen"])
def test_any_output_layer(head):
    model, x, y = build(tie_embeddings=False)
    if head == "biased":
        model.lm_head = nn.Linear(8, 50)
    elif head == "deep":
        model.lm_head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), model.lm_head)
    elif head == "normed":
        nn.utils.parametrizations.weight_norm(model.lm_head)
    elif head == "frozen":
        model.lm_head.requires_grad_(False)
    before = list(model.named_parameters())
    torch.testing.assert_close(step(model, x, y), step(model, x, y, return_logits=True))
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in before]


@pytest.mark.parametrize("kind", [GPT, Edited])
def test_the_reported_loss_is_plain_cross_entropy_without_the_padding(kind):
    model, x, y = build(kind, n_tokens=9)
    logits, whole_loss = model(x, y)
    real, padded = (F.cross_entropy(logits[..., :n].mT, y, ignore_index=-1) for n in (9, 50))
    figures, loss = model(x, y, return_logits=False)
    torch.testing.assert_close(figures, {"loss": real, "extra_token_loss": whole_loss - padded})
    assert (figures["extra_token_loss"] == 0) == (kind is GPT)
    assert torch.autograd.grad(loss, model.wte.weight)[0][9:].all()  # training pushes the padding down


def test_the_report_holds_where_the_padding_outweighs_every_real_token():
    model, x, y = build(n_tokens=9)
    expected = model(x, y, return_logits=False)[0]["loss"]
    model.logits = lambda hidden: GPT.logits(model, hidden) + 50 * (torch.arange(50) >= 9)
    torch.testing.assert_close(model(x, y, return_logits=False)[0]["loss"], expected)


def test_a_padded_run_reports_the_loss_of_its_real_vocabulary(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_LOGITS", 2**24)
    text = "".join(chr(0x4E00 + i) for i in range(1025)) * 5
    out = fit(dataset=prepare(tmp_path / "wide", text), init_std=0, max_iters=1)
    assert [curve(out, key)[0][1] for key in ("loss", "val_loss")] == pytest.approx([math.log(1025)] * 2)
    assert not curve(out, "extra_token_loss")


def loss_alone(model, hidden, y, scale=1.0, dtype=None, return_logits=False):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = loss_module.mean_loss(model, hidden, y, {}, return_logits)[1]
    return [loss, *torch.autograd.grad(scale * loss, [hidden, model.wte.weight])]


@pytest.mark.parametrize("dtype, scale", [(torch.bfloat16, 1.0), (torch.float16, 2.0**16), (torch.float16, 2.0**-16)])
def test_autocast_and_loss_scaling_cost_no_more_than_rounding(dtype, scale):
    model, _, y = build()
    inputs = model, torch.randn(2, 35, 8, requires_grad=True), y, scale
    for got, expected in zip(loss_alone(*inputs, dtype), loss_alone(*inputs, return_logits=True), strict=True):
        assert got.dtype == torch.float32
        assert 0 < (got - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("weight", [1, 1000])
def test_a_sum_over_many_tokens_does_not_overflow_float16(monkeypatch, weight):
    """No lower loss scale would help, since the gradients are made before it is known."""
    monkeypatch.setattr(loss_module, "CPU_LOGITS", 50 * 1024)
    model, _, y = build(T=500)
    model.token_loss = lambda *arguments: weight * GPT.token_loss(model, *arguments)
    hidden = torch.randn(2, 500, 8)
    hidden[..., 0], model.wte.weight.data[:, 0], y[0] = 200, 0, 3  # a channel as large as GPT-2's, a frequent token
    inputs = model, hidden.requires_grad_(), y
    got, expected = loss_alone(*inputs, dtype=torch.float16)[2], loss_alone(*inputs, return_logits=True)[2]
    assert ((got - expected).norm(dim=0) < 2 * torch.finfo(torch.float16).eps * expected.norm(dim=0)).all()


@pytest.mark.parametrize("kind", [GPT, Edited])
def test_no_tensor_holds_more_than_a_chunk_of_logits(kind, monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_LOGITS", 1000 * 2)
    model, x, y = build(kind, T=4, vocab_size=1000, n_embd=2)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step(model, x, y)
    assert max(event.self_cpu_memory_usage for event in profile.function_events) == 4 * 1000 * 2


@pytest.mark.heavy
def test_an_edit_under_ddp_and_the_compiler(monkeypatch, tmp_path):
    """As on GPUs, the model and the chunk are each compiled, and neither again in a later step."""
    model, x, y = build(Edited, T=64, n_tokens=9)
    expected = step(model, x, y, return_logits=True)
    graphs, chunked = [], loss_module._chunked_loss

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    chunk = torch.compile(loss_module._chunk, fullgraph=True, backend=backend)
    monkeypatch.setattr(loss_module, "_compiled_chunk", lambda: chunk)
    monkeypatch.setattr(loss_module, "_chunked_loss", torch.compiler.disable(lambda *a, fused: chunked(*a, True)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        wrapped = torch.compile(parallel.distribute(model, Runtime(DeviceOptions(device="cpu"))), backend=backend)
        torch.testing.assert_close(step(wrapped, x, y), expected)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(step(wrapped, x, y), expected)
    finally:
        dist.destroy_process_group()
    assert [sum(op in graph.code for graph in graphs) for op in ("scaled_dot_product", "logsumexp")] == [1, 1]
