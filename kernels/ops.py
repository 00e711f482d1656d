"""Both fast paths as one differentiable op, for autograd, torch.func and torch.compile.

A back end offers `forward`, which returns the output and row statistics of its own, and `backward`. The
eager path may also keep tensors for backward. The gates decide how many, so a compiled call keeps none.
"""

import functools
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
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
        if impl == "eager" and needs_grad and _has_memory_to_spare(q):
            impl = "keeping"
        return _Attention.apply(*tensors, first_key, scale, reach, tiles, impl)[0]
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(_NO_TANGENTS)
    return _FORWARD[impl](*tensors, first_key, scale, reach, tiles)[0]


def _has_memory_to_spare(q: Tensor) -> bool:
    """A CPU has, unless ranks share it. A window split to save memory would be kept, since each part is small."""
    return q.is_cpu and not (dist.is_available() and dist.is_initialized())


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
        q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
        first_key: Tensor | None, scale: float, reach: int | None, tiles: str,
        needs_dz: bool, kept: list[Tensor] | None = None,
    ) -> tuple:  # fmt: skip
        pos_emb = None if pos_emb is None else pos_emb.contiguous()
        backend, options = _backend(impl, tiles)
        if kept:
            options = options | {"kept": kept}
        inputs = q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach
        with no_autocast(q.device):
            grads = backend.backward(dout, out, stats, *inputs, needs_dz, **options)
        return tuple(q.new_empty(0) if grad is None else grad for grad in grads)

    def forward_shapes(q: Tensor, *_: Any) -> tuple:
        B, H, Tq, _D = q.shape
        return empty(q), q.new_empty(B, H, 4, Tq, dtype=torch.promote_types(q.dtype, torch.float32))

    def backward_shapes(dout: Tensor, out: Tensor, stats: Tensor, *inputs: Any) -> tuple:
        q, k, v, k_gate, pos_emb, z_extra, _first_key, _scale, _reach, _tiles, needs_dz, *_kept = inputs
        dk_gate = q.new_empty(0) if k_gate is None else empty(k_gate)
        dpos_emb = q.new_empty(0) if pos_emb is None else pos_emb.new_empty(pos_emb.shape)
        dz = stats.new_empty(*q.shape[:3], z_extra.size(3)) if needs_dz else q.new_empty(0)
        return empty(q), empty(k), empty(v), dk_gate, dpos_emb, dz

    schema = f"({_INPUTS}) -> (Tensor, Tensor)"
    forward_op = _define(f"{impl}_forward", schema, tags, forward, forward_shapes)
    arguments = f"Tensor dout, Tensor out, Tensor stats, {_INPUTS}, bool needs_dz, Tensor[]? kept=None"
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * 6)})"
    backward_op = _define(f"{impl}_backward", schema, tags, backward, backward_shapes)
    torch.library.register_autograd(
        forward_op,
        lambda ctx, *grads: _Attention.backward(ctx, *grads)[:-1],
        setup_context=lambda ctx, inputs, output: _Attention.setup_context(ctx, (*inputs, impl), output),
    )
    return forward_op, backward_op


def _define_keeping_op() -> Any:
    """The eager path's forward op, with the kept tensors after its two results."""

    def forward(*inputs: Any) -> list[Tensor]:
        q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach, _tiles = inputs
        with no_autocast(q.device):
            return list(eager.forward(q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach, keep=True))

    def shapes(*inputs: Any) -> list[Tensor]:
        return list(_FORWARD["eager"](*inputs))

    return _define("eager_keeping", f"({_INPUTS}) -> Tensor[]", (), forward, shapes)


def _define(name: str, schema: str, tags: tuple[torch.Tag, ...], run: Callable, shapes: Callable) -> Any:
    def one_by_one(info: Any, in_dims: tuple, *inputs: Any) -> tuple[tuple, tuple]:
        each = _FORWARD["eager"] if op is _FORWARD["keeping"] else op  # what samples keep could not be stacked
        results = [
            each(*(x.select(dim, i) if isinstance(dim, int) else x for x, dim in zip(inputs, in_dims, strict=True)))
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
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        out, *rest = _FORWARD[inputs[-1]](*inputs[:-1])
        return out.detach(), *rest  # autograd would forbid changing a view in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.scale, ctx.reach, ctx.tiles, ctx.impl = inputs
        out, stats, *kept = output
        ctx.save_for_backward(out, stats, *tensors, *kept)
        ctx.mark_non_differentiable(stats, *kept)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if dout is None:
            return (None,) * 11
        out, stats, q, k, v, k_gate, pos_emb, z_extra, first_key, *kept = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        needs_dz = wanted[5]
        inputs = dout, out, stats, q, k, v, k_gate, pos_emb, z_extra, first_key, ctx.scale, ctx.reach, ctx.tiles
        if torch.is_grad_enabled():
            grads = _Gradients.apply(*inputs, needs_dz, ctx.impl)
        else:
            grads = _BACKWARD[ctx.impl](*inputs, needs_dz, kept or None)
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
_FORWARD["keeping"], _BACKWARD["keeping"] = _define_keeping_op(), _BACKWARD["eager"]
