"""Both fast paths as one differentiable custom op, which torch.compile takes whole.

z (B, H, Tq, P) holds each query's bias at the whole positions, less its bias at the cap. Its last column is
therefore the constant 0, and a pair whose count has reached the cap is plain attention.
"""

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nanocope.kernels import eager
from nanocope.kernels.layout import empty_heads


def no_autocast(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def _backend(impl: str) -> ModuleType:
    if impl == "eager":
        return eager
    from nanocope.kernels import triton_launch

    return triton_launch


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_gate: Tensor | None,
    pos_emb: Tensor | None,
    z_extra: Tensor | None,
    first_key: Tensor | None,
    scale: float,
    reach: int | None,
    impl: str,
) -> Tensor:
    if first_key is not None or reach is not None or k.size(1) != q.size(1):
        raise NotImplementedError("first_key, reach and grouped queries need impl='reference'")
    z = z_extra
    if pos_emb is not None:
        wide = torch.promote_types(q.dtype, torch.float32)
        pos_emb = pos_emb.to(wide)
        z = q.to(wide) @ (pos_emb - pos_emb[..., -1:, :]).mT
        z = z if z_extra is None else z + z_extra
    assert z is not None
    return attention_forward(q, k, v, z.expand(*q.shape[:3], -1), k_gate, scale, impl)[0]


@torch.library.custom_op("nanocope::attention", mutates_args=())
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None, scale: float, impl: str
) -> tuple[Tensor, Tensor]:
    """The output, and the row statistics (B, H, 4, Tq) that the same back end's backward pass reads."""
    with no_autocast(q.device):
        return _backend(impl).forward(q, k, v, z.contiguous(), k_gate, scale)


@torch.library.custom_op("nanocope::attention_backward", mutates_args=())
def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    k_gate: Tensor | None,
    out: Tensor,
    stats: Tensor,
    scale: float,
    impl: str,
) -> list[Tensor]:
    with no_autocast(q.device):
        grads = _backend(impl).backward(dout, q, k, v, z.contiguous(), k_gate, out, stats, scale)
    return [grad for grad in grads if grad is not None]


def _empty(x: Tensor, impl: str) -> Tensor:
    return empty_heads(x) if impl == "triton" else x.new_empty(x.shape)


@attention_forward.register_fake
def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, z: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _empty(q, rest[-1]), z.new_empty(*q.shape[:2], 4, q.size(2))


@attention_backward.register_fake
def _gradient_shapes(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None, *rest: Any
) -> list[Tensor]:
    dq, dk, dv, *dk_gate = (_empty(x, rest[-1]) for x in (q, k, v, k_gate) if x is not None)
    return [dq, dk, dv, z.new_empty(z.shape), *dk_gate]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.impl = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv, dz, *dk_gate = attention_backward(dout, *ctx.saved_tensors, ctx.scale, ctx.impl)
    return dq, dk, dv, dz, dk_gate[0] if dk_gate else None, None, None


attention_forward.register_autograd(_differentiate, setup_context=_save)
