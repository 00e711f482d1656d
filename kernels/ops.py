"""Both fast paths as one differentiable op, for autograd, torch.func and torch.compile.

A back end offers `forward`, which returns the output and row statistics of its own, and `backward`.
"""

import functools
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nanocope.kernels import eager
from nanocope.kernels.layout import empty_heads


def attention(
    q: Tensor,  # (B, H, Tq, D)
    k: Tensor,  # (B, H_kv, Tk, D), as are v and k_gate
    v: Tensor,
    k_gate: Tensor | None,
    pos_emb: Tensor | None,  # (P, D) or (H, P, D)
    z_extra: Tensor | None,  # (B or 1, H or 1, Tq or 1, P), with a last column of 0
    first_key: Tensor | None,  # (B, Tq)
    scale: float,
    reach: int | None,
    impl: str,
    tiles: str = "",  # as in dispatch.Choice. They travel with the call, since backward needs the same ones
) -> Tensor:
    if pos_emb is not None:
        pos_emb = readable_rows(pos_emb, -2, k.size(2)).to(torch.promote_types(q.dtype, torch.float32))
    if z_extra is not None:
        z_extra = readable_rows(z_extra, -1, k.size(2))
    tensors = q, k, v, k_gate, pos_emb, z_extra
    needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    if impl == "eager" and q.size(2) == 1 and not needs_grad:
        return eager.one_query(*tensors, first_key, scale, reach)
    if not torch.compiler.is_compiling():
        out, _ = _Attention.apply(*tensors, first_key, scale, reach, tiles, impl)
        return out
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(_NO_TANGENTS)
    return _FORWARD[impl](*tensors, first_key, scale, reach, tiles)[0]


def readable_rows(table: Tensor, dim: int, Tk: int) -> Tensor:
    """Drop rows that no count of Tk keys can come to, but keep the cap's.

    The size only ever halves, so that a growing Tk brings few new shapes to compile.
    """
    rows = npos = table.size(dim)
    while rows > 64 and rows // 2 > Tk + 1:
        rows //= 2
    if rows == npos:
        return table
    kept = torch.arange(rows, device=table.device)
    return table.index_select(dim, kept.masked_fill(kept == rows - 1, npos - 1))


def no_autocast(device: torch.device) -> AbstractContextManager:
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


# The custom ops: a forward and a backward one for each back end. A gradient that is not wanted is empty.

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? k_gate, Tensor? pos_emb, Tensor? z_extra, Tensor? first_key, "
    "float scale, SymInt? reach, str tiles"
)


@functools.cache
def _backend(impl: str, tiles: str) -> tuple[Any, dict[str, Any]]:
    """Its module, and the options of both its passes."""
    if impl == "eager":
        return eager, {}
    from nanocope.kernels import triton_launch

    return triton_launch, {"tiles": triton_launch.Tiles(*json.loads(tiles))} if tiles else {}


def _define_ops(impl: str, tags: tuple[torch.Tag, ...], empty: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    def forward(q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, *rest: Any) -> tuple:
        pos_emb = None if pos_emb is None else pos_emb.contiguous()
        z_extra, first_key, scale, reach, tiles = rest
        backend, options = _backend(impl, tiles)
        with no_autocast(q.device):
            return backend.forward(q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach, **options)

    def backward(
        dout: Tensor, out: Tensor, stats: Tensor,
        q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, *rest: Any,
    ) -> tuple:  # fmt: skip
        pos_emb = None if pos_emb is None else pos_emb.contiguous()
        z_extra, first_key, scale, reach, tiles, needs_dz = rest
        backend, options = _backend(impl, tiles)
        inputs = q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach
        with no_autocast(q.device):
            grads = backend.backward(dout, out, stats, *inputs, needs_dz, **options)
        return tuple(q.new_empty(0) if grad is None else grad for grad in grads)

    def forward_shapes(q: Tensor, *_: Any) -> tuple:
        B, H, Tq, _D = q.shape
        return empty(q), q.new_empty(B, H, 4, Tq, dtype=torch.promote_types(q.dtype, torch.float32))

    def backward_shapes(dout: Tensor, out: Tensor, stats: Tensor, *inputs: Any) -> tuple:
        q, k, v, k_gate, pos_emb, z_extra, _first_key, _scale, _reach, _tiles, needs_dz = inputs
        dk_gate = q.new_empty(0) if k_gate is None else empty(k_gate)
        dpos_emb = q.new_empty(0) if pos_emb is None else pos_emb.new_empty(pos_emb.shape)
        dz = stats.new_empty(*q.shape[:3], z_extra.size(3)) if needs_dz else q.new_empty(0)
        return empty(q), empty(k), empty(v), dk_gate, dpos_emb, dz

    schema = f"({_INPUTS}) -> (Tensor, Tensor)"
    forward_op = _define(f"{impl}_forward", schema, tags, forward, forward_shapes)
    schema = f"(Tensor dout, Tensor out, Tensor stats, {_INPUTS}, bool needs_dz) -> ({', '.join(['Tensor'] * 6)})"
    backward_op = _define(f"{impl}_backward", schema, tags, backward, backward_shapes)
    torch.library.register_autograd(
        forward_op,
        lambda ctx, *grads: _Attention.backward(ctx, *grads)[:-1],
        setup_context=lambda ctx, inputs, output: _Attention.setup_context(ctx, (*inputs, impl), output),
    )
    return forward_op, backward_op


def _define(name: str, schema: str, tags: tuple[torch.Tag, ...], run: Callable, shapes: Callable) -> Any:
    def one_by_one(info: Any, in_dims: tuple, *inputs: Any) -> tuple[tuple, tuple]:
        results = [
            op(*(x if dim is None else x.select(dim, i) for x, dim in zip(inputs, in_dims, strict=True)))
            for i in range(info.batch_size)
        ]
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0,) * len(results[0])

    torch.library.define(f"nanocope::{name}", schema, tags=tags)
    op = getattr(torch.ops.nanocope, name).default
    torch.library.impl(op.name(), "default", torch.compiler.disable(run))
    torch.library.register_fake(op, shapes)
    torch.library.register_vmap(op, one_by_one)
    return op


# Derivatives. torch.func needs autograd Functions; torch.compile takes the ops themselves.

_NO_TANGENTS = 'forward-mode derivatives of CoPE attention (jvp, jacfwd, hessian) need impl="reference"'


class _Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        out, stats = _FORWARD[inputs[-1]](*inputs[:-1])
        return out.detach(), stats  # autograd would forbid changing a view in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        *tensors, ctx.scale, ctx.reach, ctx.tiles, ctx.impl = inputs
        ctx.save_for_backward(*output, *tensors)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, _dstats: None) -> tuple[Tensor | None, ...]:
        if dout is None:
            return (None,) * 11
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        z_extra, needs_dz = saved[7], wanted[5]
        inputs = dout, *saved, ctx.scale, ctx.reach, ctx.tiles, needs_dz
        grads = _Gradients.apply(*inputs, ctx.impl) if torch.is_grad_enabled() else _BACKWARD[ctx.impl](*inputs)
        dz = grads[5].sum_to_size(z_extra.shape) if needs_dz else None
        return *(grads[i] if wanted[i] else None for i in range(5)), dz, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(_NO_TANGENTS)


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph=True, which torch.func.grad always sets."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return tuple(grad.detach() for grad in _BACKWARD[inputs[-1]](*inputs[:-1]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError('second derivatives of CoPE attention need impl="reference"')

    jvp = _Attention.jvp


_FORWARD, _BACKWARD = {}, {}
_FORWARD["triton"], _BACKWARD["triton"] = _define_ops("triton", (), empty_heads)
# The eager path reads its counts on the host, so CUDA graphs must leave it out.
_FORWARD["eager"], _BACKWARD["eager"] = _define_ops(
    "eager", (torch.Tag.cudagraph_unsafe,), lambda x: x.new_empty(x.shape)
)
