"""The output layer and its cross-entropy as one op, which never holds the logits of a whole batch.

Each chunk of tokens makes its logits, takes its loss and its gradients from them, and drops them. Backward
only scales those gradients, so nothing is computed twice. It is a custom op because a compiler that could see
inside would keep the logits for backward.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CPU_LOGITS, GPU_LOGITS = 2**25, 2**27  # in a chunk; each adds to the weight's gradient, so a GPU wants few


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, n_tokens: int) -> Tensor:
    """The mean loss of hidden (N, C) through weight (V, C), over the targets (N) that are not -1.

    Rows of weight from n_tokens up are padding. They are left out of the value. The gradient is that of the whole
    softmax, which keeps their logits low for whoever reads all V of them.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    with_gradients = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    fused = torch.compiler.is_compiling() and hidden.is_cuda
    total = _summed_loss(hidden, weight, targets, n_tokens, dtype, with_gradients, fused)[0]
    return total / (targets != -1).sum().clamp(min=1)


def chunk_loss(logits: Tensor, targets: Tensor, n_tokens: int) -> tuple[Tensor, Tensor]:
    """The summed loss of logits (M, V), and its gradient."""
    scored = (targets != -1)[:, None]
    column = targets.clamp(min=0)[:, None]
    log_probs = F.log_softmax(logits, 1, dtype=torch.promote_types(logits.dtype, torch.float32))
    of_target = log_probs.gather(1, column)  # (M, 1)
    loss = -of_target
    if n_tokens < logits.size(1):
        loss += log_probs[:, n_tokens:].exp().sum(1, keepdim=True).neg().log1p()

    # The probabilities, less 1 at the target. A compiler cannot fuse across a scatter, so that comes last.
    gradient = log_probs.exp_().mul_(scored).to(logits.dtype)
    gradient.scatter_(1, column, (of_target.expm1() * scored).to(logits.dtype))
    return loss.where(scored, 0).sum(), gradient


@functools.cache
def _fused_chunk_loss() -> Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]:
    return torch.compile(chunk_loss)


def _safe_divisor(hidden: Tensor) -> Tensor:
    """A power of two for each channel, (C,), that keeps a sum over the tokens within float16's range."""
    largest_sum = hidden.abs().sum(0, dtype=torch.float32)
    return (largest_sum / 2**15).clamp(min=1).log2().ceil().exp2().to(hidden.dtype)


# Any call may compile `chunk_loss` anew, as the second does, and that must not happen while a CUDA graph is captured.
@torch.library.custom_op("nanocope::summed_loss", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _summed_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    n_tokens: int,
    dtype: torch.dtype,
    with_gradients: bool,
    fused: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, and its gradients for hidden and weight. The products are in `dtype`, and the sums in float32."""
    total, dhidden, dweight = _outputs(hidden, weight, targets, n_tokens, dtype, with_gradients, fused)
    rows = max(1, (CPU_LOGITS if hidden.is_cpu else GPU_LOGITS) // len(weight))
    loss_of = _fused_chunk_loss() if fused else chunk_loss
    with torch.autocast(hidden.device.type, enabled=False):
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        shrink = _safe_divisor(hidden)
        for first in range(0, len(hidden), rows):
            chunk = slice(first, first + rows)
            loss, dlogits = loss_of(hidden[chunk] @ weight.T, targets[chunk], n_tokens)
            total += loss
            if with_gradients:
                dhidden[chunk] = dlogits @ weight
                dweight.addcmul_(dlogits.T @ (hidden[chunk] / shrink), shrink)
            del dlogits  # before the next chunk's logits are made
    return total, dhidden, dweight


@_summed_loss.register_fake
def _outputs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    n_tokens: int,
    dtype: torch.dtype,
    with_gradients: bool,
    fused: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    total = hidden.new_zeros((), dtype=torch.promote_types(dtype, torch.float32))
    if not with_gradients:
        return total, total.new_zeros(0), total.new_zeros(0)
    return total, total.new_empty(hidden.shape), total.new_zeros(weight.shape)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dtotal: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    dhidden, dweight = ctx.saved_tensors
    return dtotal * dhidden, dtotal * dweight, None, None, None, None, None


_summed_loss.register_autograd(_backward, setup_context=_save)
