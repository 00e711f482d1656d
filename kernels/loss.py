"""The training loss, without the logits of a whole batch.

Each chunk of tokens runs the model's own `logits` and `token_loss`, takes its gradients at once, and drops its
logits. Backward only scales those gradients, so nothing is computed twice.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CPU_LOGITS, GPU_LOGITS = 2**24, 2**27  # in a chunk; each adds to the weight's gradient, so a GPU wants few


def mean_loss(
    model: Any, hidden: Tensor, targets: Tensor, extra_losses: dict[str, list[Tensor]], return_logits: bool
) -> tuple[Any, Tensor]:
    """The logits or else the log's figures, and the loss, from hidden (B, T, C) and targets (B, T)."""
    extras = {name: torch.stack(values).mean() for name, values in extra_losses.items()}
    if return_logits:
        logits, scored = model.logits(hidden), targets.flatten() != -1
        losses = model.token_loss(logits.flatten(0, 1), targets.flatten())
        return logits, sum(extras.values(), losses.where(scored, 0).sum() / scored.sum().clamp(min=1))
    fused = torch.compiler.is_compiling() and hidden.is_cuda
    figures, loss = chunked_loss(model, hidden.flatten(0, 1), targets.flatten(), fused)
    return figures | {name: extra.detach() for name, extra in extras.items()}, sum(extras.values(), loss)


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """Tokens in a chunk. A power of two suits the matrix products, and usually divides the batch."""
    rows = max(1, (CPU_LOGITS if device.type == "cpu" else GPU_LOGITS) // vocab_size)
    return 2 ** (rows.bit_length() - 1)


def chunk_loss(model: Any, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Sums over the scored tokens: the training loss, and the two figures that `chunked_loss` reports."""
    logits = model.logits(hidden)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = model.token_loss(logits, targets)

    # The report leaves out the vocabulary's padding. Training does not, which keeps those logits low.
    logits, scored = logits.detach(), targets != -1
    cross_entropy = F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    log_total = cross_entropy + logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    padding = logits[:, model.config.n_tokens or model.config.vocab_size :]
    padding_share = (padding - log_total[:, None]).exp().sum(1)
    figures = torch.stack([cross_entropy + (-padding_share).log1p(), loss.detach() - cross_entropy])
    return loss.where(scored, 0).sum(), figures.where(scored, 0).sum(1)


@functools.cache
def _fused_chunk_loss() -> Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]:
    return torch.compile(chunk_loss)


@torch.compiler.disable  # a compiler that saw the whole loop would keep all the logits for backward
def chunked_loss(model: Any, hidden: Tensor, targets: Tensor, fused: bool) -> tuple[dict[str, Tensor], Tensor]:
    """A GPT's figures for the log and its mean loss, from hidden (N, C) and targets (N). `fused` compiles a chunk."""
    loss_of = _fused_chunk_loss() if fused else chunk_loss
    rows = chunk_rows(model.config.vocab_size, hidden.device)
    parameters = [p for p in model.parameters() if p.requires_grad]  # an edit may read any of them
    layer = model.wte if model.lm_head is None else model.lm_head
    weight = layer.weight
    sums: dict[Tensor, Tensor] = {}  # the gradient of each parameter that has one
    losses, figures, hidden_gradients = [], [], []

    with _cast_once(layer) as cast:
        for part, wanted in zip(hidden.detach().split(rows), targets.split(rows), strict=True):
            part = part.detach().requires_grad_()
            loss, figure = loss_of(model, part, wanted)
            losses.append(loss.detach())
            figures.append(figure)
            if not torch.is_grad_enabled():
                continue

            # The loss scale is not known yet, so this one keeps a sum over the tokens within float16's range.
            scale = (2**14 / part.detach().abs().sum(0, dtype=loss.dtype).max()).clamp(max=1)
            with torch.autocast(hidden.device.type, enabled=False):
                gradients = torch.autograd.grad(loss, [part, cast, *parameters], scale, allow_unused=True)
            hidden_gradients.append(gradients[0] / scale)
            for p, gradient in zip([weight, *parameters], gradients[1:], strict=True):
                if gradient is not None:
                    if p not in sums:
                        sums[p] = torch.zeros_like(p, dtype=loss.dtype)
                    sums[p].addcdiv_(gradient, scale)

    total, count = torch.stack(losses).sum(), (targets != -1).sum().clamp(min=1)
    if hidden_gradients:
        total = _WithGradients.apply(total, [torch.cat(hidden_gradients), *sums.values()], hidden, *sums)
    cross_entropy, extra = torch.stack(figures).sum(0) / count
    return {"loss": cross_entropy, "extra_token_loss": extra}, total / count


@contextmanager
def _cast_once(layer: nn.Module) -> Iterator[Tensor]:
    """Give the layer its weight in autocast's dtype for a while. Otherwise each chunk would cast it, both ways."""
    weight: Any = layer.weight
    device = weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    layer.weight = nn.Parameter(weight.detach().to(dtype))
    try:
        yield layer.weight
    finally:
        layer.weight = weight


class _WithGradients(torch.autograd.Function):
    """A value whose gradients for `inputs` are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(factor * gradient for gradient in ctx.saved_tensors)
