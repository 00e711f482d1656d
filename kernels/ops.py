"""Both fast paths as one differentiable op, for autograd, torch.func and torch.compile.

A back end offers `forward`, which returns the output and row statistics of its own, `backward` and `one_query`.
The eager path may also keep tensors for backward. The gates decide how many, so a compiled call keeps none.
"""

import importlib
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from nanocope.kernels.call import Call, empty_heads, no_autocast

_NO_TANGENTS = 'forward-mode derivatives of CoPE attention (jvp, jacfwd, hessian) need impl="reference"'


def attention(call: Call, gate: str, backend: str) -> Tensor:
    """`gate` is from kernels/gate.py, and `backend` is triton or eager."""
    table = call.pos_emb.to(torch.promote_types(call.q.dtype, torch.float32))
    if (rows := readable_rows(call)) < table.size(-2):
        table = torch.cat([table[..., : rows - 1, :], table[..., -1:, :]], -2)
    call, needs_grad = call._replace(pos_emb=table), call.needs_grad
    if torch.compiler.is_compiling():
        if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in call.differentiable):
            raise NotImplementedError(_NO_TANGENTS)
        return _FORWARD[backend](*call, gate, False)[0]
    if call.decoding:
        with no_autocast(call.q.device):
            return module_of(backend).one_query(call, gate)
    # A CPU has memory to spare, unless ranks share it: they split a window in order to save some.
    keep = needs_grad and backend == "eager" and call.q.is_cpu and not (dist.is_available() and dist.is_initialized())
    return _Attention.apply(*call, gate, keep, backend)[0]


def module_of(backend: str) -> Any:
    """Triton is imported late."""
    return importlib.import_module(f"nanocope.kernels.{'triton_launch' if backend == 'triton' else backend}")


def readable_rows(call: Call) -> int:
    """The table's size without the rows that no count can come to, but with the cap's. It only ever halves."""
    rows = operator.index(call.pos_emb.size(-2))  # a constant, even when compiled
    while rows > 64 and rows // 2 > call.k.size(2) + 1:
        rows //= 2
    return rows


# The custom ops: a forward and a backward one for each back end. The gradient of an input that is None is empty.

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor pos_emb, Tensor? k_gate, Tensor? q_pos, Tensor? first_key, Tensor? power, "
    "float scale, SymInt? reach, str gate"
)


def _define_ops(backend: str, tags: tuple[torch.Tag, ...], empty: Callable[[Tensor], Tensor]) -> None:
    def forward(*inputs: Any) -> list[Tensor]:
        *call, gate, keep = inputs
        with no_autocast(call[0].device):
            return module_of(backend).forward(Call(*call), gate, *([keep] if keep else []))

    def backward(dout: Tensor, saved: list[Tensor], *inputs: Any) -> list[Tensor]:
        *call, gate = inputs
        with no_autocast(dout.device):
            grads = module_of(backend).backward(Call(*call), gate, dout, *saved)
        return [dout.new_empty(0) if grad is None else grad for grad in grads]

    def forward_shapes(q: Tensor, *_: Any) -> list[Tensor]:
        B, H, Tq, _D = q.shape
        return [empty(q), q.new_empty(B, H, 4, Tq, dtype=torch.promote_types(q.dtype, torch.float32))]

    def backward_shapes(dout: Tensor, saved: list[Tensor], *inputs: Any) -> list[Tensor]:
        q, k, v, pos_emb, *optional = inputs[:6]
        shapes = [empty(q), empty(k), empty(v), pos_emb.new_empty(pos_emb.shape)]
        return shapes + [q.new_empty(0) if x is None else empty(x) for x in optional]

    _FORWARD[backend] = _define(f"{backend}_forward", f"{_CALL}, bool keep", tags, forward, forward_shapes)
    arguments = f"Tensor dout, Tensor[] saved, {_CALL}"
    _BACKWARD[backend] = _define(f"{backend}_backward", arguments, tags, backward, backward_shapes)
    torch.library.register_autograd(
        _FORWARD[backend],
        lambda ctx, grads: _Attention.backward(ctx, *grads)[:-1],
        setup_context=lambda ctx, inputs, output: _Attention.setup_context(ctx, (*inputs, backend), output),
    )


def _define(name: str, arguments: str, tags: tuple[torch.Tag, ...], run: Callable, shapes: Callable) -> Any:
    def sample(x: Any, dim: Any, i: int) -> Any:
        if isinstance(x, list):
            return [sample(item, item_dim, i) for item, item_dim in zip(x, dim, strict=True)]
        if x is True:  # `keep`: what samples keep could not be stacked
            return False
        return x if dim is None else x.select(dim, i)

    def one_by_one(info: Any, in_dims: tuple, *inputs: Any) -> tuple[list, list]:
        results = [op(*sample(list(inputs), in_dims, i)) for i in range(info.batch_size)]
        return [torch.stack(parts) for parts in zip(*results, strict=True)], [0] * len(results[0])

    torch.library.define(f"nanocope::{name}", f"({arguments}) -> Tensor[]", tags=tags)
    op = getattr(torch.ops.nanocope, name).default
    torch.library.impl(op.name(), "default", torch.compiler.disable(run))
    torch.library.register_fake(op, shapes)
    torch.library.register_vmap(op, one_by_one)
    return op


# Derivatives. torch.func needs autograd Functions; torch.compile takes the ops themselves.


class _Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        out, *rest = _FORWARD[inputs[-1]](*inputs[:-1])
        return out.detach(), *rest  # autograd would forbid changing a view in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.scale, ctx.reach, ctx.gate, _keep, ctx.backend = inputs
        ctx.save_for_backward(*tensors, *output)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if dout is None:
            return (None,) * 13
        tensors = ctx.saved_tensors  # the call's eight, then the forward pass's results
        inputs = *tensors[:8], ctx.scale, ctx.reach, ctx.gate
        if torch.is_grad_enabled():
            grads = _Gradients.apply(ctx.backend, dout, *tensors[8:10], *inputs)
        else:
            grads = _BACKWARD[ctx.backend](dout, tensors[8:], *inputs)
        return *(grad if wanted else None for grad, wanted in zip(grads, ctx.needs_input_grad)), *(None,) * 7  # noqa: B905

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(_NO_TANGENTS)


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph=True, which torch.func.grad always sets."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        backend, dout, out, stats, *rest = inputs
        return tuple(grad.detach() for grad in _BACKWARD[backend](dout, [out, stats], *rest))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError('second derivatives of CoPE attention need impl="reference"')

    jvp = _Attention.jvp


_FORWARD: dict[str, Any] = {}
_BACKWARD: dict[str, Any] = {}
_define_ops("triton", (), empty_heads)
# The eager path reads its counts on the host, so CUDA graphs must leave it out.
_define_ops("eager", (torch.Tag.cudagraph_unsafe,), lambda x: x.new_empty(x.shape))
