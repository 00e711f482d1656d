"""The training loss, without the logits of a whole batch.

Each chunk of tokens runs the model's own `logits` and `token_loss`, takes its gradients at once, and drops its
logits. Backward only scales those gradients, so nothing is computed twice.
"""

import functools
import math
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
    """A GPT's logits, or else its figures for the log, and its loss. hidden is (B, T, C) and targets (B, T)."""
    extras = {name: torch.stack(values).mean() for name, values in extra_losses.items()}
    if return_logits:
        logits, scored = model.logits(hidden), targets.flatten() != -1
        losses = model.token_loss(logits.flatten(0, 1), targets.flatten())
        return logits, sum(extras.values(), losses.where(scored, 0).sum() / scored.sum().clamp(min=1))
    return _chunked_loss(model, hidden, targets, extras, fused=torch.compiler.is_compiling() and hidden.is_cuda)


@torch.compiler.disable  # a compiler that saw the whole loop would keep all the logits for backward
def _chunked_loss(
    model: Any, hidden: Tensor, targets: Tensor, extras: dict[str, Tensor], fused: bool
) -> tuple[dict[str, Tensor], Tensor]:
    hidden, targets, device = hidden.flatten(0, 1), targets.flatten(), hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype

    # The loss scale is not known yet. In the rare step where float16 overflows, take a smaller one of our own.
    for scale in 1, 2**-8, 2**-16:
        sums, gradients = _all_chunks(model, hidden, targets, fused, dtype, scale)
        if dtype != torch.float16 or all(gradient.isfinite().all() for gradient in gradients.values()):
            break

    count = (targets != -1).sum().clamp(min=1)
    loss = _WithGradients.apply(sums[0], list(gradients.values()), scale, *gradients) / count
    cross_entropy, difference = sums[1:] / count
    figures = {"loss": cross_entropy, "extra_token_loss": difference.where(difference.abs() > 1e-5, 0)}  # or rounding
    return figures | {name: extra.detach() for name, extra in extras.items()}, sum(extras.values(), loss)


def _all_chunks(
    model: Any, hidden: Tensor, targets: Tensor, fused: bool, dtype: torch.dtype, scale: float
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """The three sums of `_token_sums`, and `scale` times the loss's gradient for each tensor that has one."""
    rows = chunk_rows(model.config.vocab_size, hidden.device) * (2 if fused else 1)  # fused, it works in place
    parameters = [p for p in model.parameters() if p.requires_grad]  # an edit may read any of them
    gradients: dict[Tensor, Tensor] = {}
    sums, hidden_gradients = [], []
    with _cast_once(model.wte if model.lm_head is None else model.lm_head, dtype) as casts:
        for part, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
            part = part.detach().requires_grad_()
            loss, figures = (_compiled_chunk() if fused else _chunk)(model, part, wanted)
            sums.append(figures)
            if not torch.is_grad_enabled():
                continue
            with torch.autocast(hidden.device.type, enabled=False):
                found = torch.autograd.grad(scale * loss, [part, *casts.values(), *parameters], allow_unused=True)
            hidden_gradients.append(found[0])
            for p, gradient in zip([*casts, *parameters], found[1:], strict=True):
                if gradient is not None and p in gradients:
                    gradients[p] += gradient
                elif gradient is not None:
                    gradients[p] = gradient.to(loss.dtype, copy=True)
            del found  # before the next chunk makes its own
    if hidden_gradients:
        gradients[hidden] = torch.cat(hidden_gradients)
    return torch.stack(sums).sum(0), gradients


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """Tokens in a chunk. A power of two suits the matrix products, and usually divides the batch."""
    rows = max(1, (CPU_LOGITS if device.type == "cpu" else GPU_LOGITS) // vocab_size)
    return 2 ** (rows.bit_length() - 1)


def _chunk(model: Any, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = model.logits(hidden)
    if torch.compiler.is_compiling():
        return _token_sums(model, logits, targets)
    # Unfused, every op makes a tensor of the logits' size. In pieces those are small, and stay in a CPU's cache.
    rows = max(1, chunk_rows(logits.size(1), logits.device) // (16 if logits.is_cpu else 4))
    pieces = [_token_sums(model, *piece) for piece in zip(logits.split(rows), targets.split(rows), strict=True)]
    losses, figures = zip(*pieces, strict=True)
    return torch.stack(losses).sum(), torch.stack(figures).sum(0)


@functools.cache
def _compiled_chunk() -> Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]:
    return torch.compile(_chunk)


def _token_sums(model: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss. Then, without gradients: the same, the plain cross-entropy, and what `token_loss` adds to it."""
    logits, scored = logits.to(torch.promote_types(logits.dtype, torch.float32)), targets != -1
    loss = model.token_loss(logits, targets)

    # The report leaves out the vocabulary's padding. Training does not, which keeps those logits low.
    logits, n_tokens = logits.detach(), model.config.n_tokens or logits.size(1)
    is_real = torch.arange(logits.size(1), device=logits.device) < n_tokens
    cross_entropy = F.cross_entropy(logits.where(is_real, -math.inf), targets, ignore_index=-1, reduction="none")
    log_total = cross_entropy + logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    with_padding = cross_entropy + F.softplus(logits[:, n_tokens:].logsumexp(1) - log_total)
    figures = torch.stack([loss.detach(), cross_entropy, loss.detach() - with_padding])
    return loss.where(scored, 0).sum(), figures.where(scored, 0).sum(1)


@contextmanager
def _cast_once(layer: nn.Module, dtype: torch.dtype) -> Iterator[dict[Tensor, Tensor]]:
    """Give the layer copies of its parameters in autocast's dtype. Otherwise each chunk would cast them, both ways."""
    own = dict(layer.named_parameters(recurse=False))
    try:
        for name, p in own.items():
            setattr(layer, name, nn.Parameter(p.detach().to(dtype), p.requires_grad))
        yield {p: getattr(layer, name) for name, p in own.items() if p.requires_grad}
    finally:
        for name, p in own.items():
            setattr(layer, name, p)


class _WithGradients(torch.autograd.Function):
    """A value whose gradients for `inputs` are known already, times `scale`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], scale: float, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        ctx.scale = scale
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(factor / ctx.scale * gradient for gradient in ctx.saved_tensors)
