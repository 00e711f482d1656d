"""One call of CoPE attention, as every back end takes it, and the checks of its arguments."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Variant(NamedTuple):
    """All that decides which kernels a call runs."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    npos: int
    backward: bool = True
    decoding: bool = False  # there is one query
    k_gate: bool = False  # this and the rest: is the argument given?
    q_pos: bool = False
    first_key: bool = False
    power: bool = False
    reach: bool = False


class Call(NamedTuple):
    """`cope.equations` says what each of these means."""

    q: Tensor  # (B, H, Tq, D), as is q_pos
    k: Tensor  # (B, H_kv, Tk, D), as are v and k_gate
    v: Tensor
    pos_emb: Tensor  # (npos, D) or (H, npos, D)
    k_gate: Tensor | None = None  # None: k
    q_pos: Tensor | None = None  # None: q
    first_key: Tensor | None = None  # (B, Tq), int64
    power: Tensor | None = None  # (B or 1, Tq), float32
    scale: float = 1.0
    reach: int | None = None

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """A back end returns its gradients in this order."""
        return self.q, self.k, self.v, self.pos_emb, self.k_gate, self.q_pos

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in self.differentiable)

    @property
    def decoding(self) -> bool:
        """One query that needs no gradient, outside any trace or transform. A back end's `one_query` takes it."""
        if torch.compiler.is_compiling() or self.q.size(2) != 1 or self.needs_grad:
            return False
        return type(self.q) is Tensor and not torch._C._are_functorch_transforms_active()

    def variant(self, npos: int, backward: bool = True, decoding: bool = False) -> Variant:
        given = [x is not None for x in (self.k_gate, self.q_pos, self.first_key, self.power, self.reach)]
        head_size = operator.index(self.q.size(3))  # a constant, even when compiled
        return Variant(self.q.device, self.q.dtype, head_size, npos, backward, decoding, *given)

    def to(self, dtype: torch.dtype) -> "Call":
        """With the heads in this dtype, and the table in float32 at least."""
        return self._replace(
            q=self.q.to(dtype),
            k=self.k.to(dtype),
            v=self.v.to(dtype),
            pos_emb=self.pos_emb.to(torch.promote_types(dtype, torch.float32)),
            k_gate=None if self.k_gate is None else self.k_gate.to(dtype),
            q_pos=None if self.q_pos is None else self.q_pos.to(dtype),
        )

    def widened(self) -> "Call":
        """In float32 at least. Above 32, bfloat16 would count in steps of 0.25."""
        return self.to(torch.promote_types(self.q.dtype, torch.float32))

    def block(self, rows: slice, end: int) -> "Call":
        """These queries alone, which are the last of `end` tokens."""
        return self._replace(
            q=self.q[:, :, rows],
            k=self.k[:, :, :end],
            v=self.v[:, :, :end],
            k_gate=None if self.k_gate is None else self.k_gate[:, :, :end],
            q_pos=None if self.q_pos is None else self.q_pos[:, :, rows],
            first_key=None if self.first_key is None else self.first_key[:, rows],
            power=None if self.power is None else self.power[:, rows],
        )


def checked_call(
    q: Tensor, k: Tensor, v: Tensor, pos_emb: Tensor, k_gate: Tensor | None, q_pos: Tensor | None,
    scale: float | None, first_key: Tensor | None, reach: int | None, train_length: int | None,
) -> Call:  # fmt: skip
    """Each error names the argument at fault. Nothing here waits for the device."""
    optional = {name: x for name, x in {"k_gate": k_gate, "q_pos": q_pos}.items() if x is not None}
    for name, given in {"q": q, "k": k, "v": v, "pos_emb": pos_emb, **optional}.items():
        if not isinstance(given, Tensor):
            raise ValueError(f"{name} must be a tensor, not {_described(given)}")
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale must be a number, which takes no gradient. To learn one, multiply q or k_gate by it")

    device = q.device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):  # as SDPA does
        half = torch.get_autocast_dtype(device.type)
        q, k, v = q.to(half), k.to(half), v.to(half)
        k_gate, q_pos = (None if x is None else x.to(half) for x in (k_gate, q_pos))

    if q.ndim != 4 or q.size(3) == 0 or not q.is_floating_point():
        raise ValueError(f"q must have shape (B, H, Tq, D) and a floating dtype, not {tuple(q.shape)} and {q.dtype}")
    B, H, Tq, D = q.shape
    if k.ndim != 4 or k.size(2) < Tq:
        raise ValueError(f"k must have shape (B, H_kv, Tk, D) with Tk >= Tq: q is {tuple(q.shape)}, k {tuple(k.shape)}")
    _, H_kv, Tk, _ = k.shape
    if H_kv != H and (H_kv == 0 or H % H_kv != 0):
        raise ValueError(f"q's {H} heads must be a multiple of the {H_kv} heads of k and v")
    for name, x in {"k": k, "v": v, "k_gate": k_gate, "q_pos": q_pos}.items():
        shape = (B, H, Tq, D) if name == "q_pos" else (B, H_kv, Tk, D)
        if x is not None and (x.shape != shape or x.dtype != q.dtype or x.device != device):
            raise ValueError(f"{name} must be {shape} in {q.dtype} on {device}, not {_described(x)}")

    fits = pos_emb.ndim >= 2 and pos_emb.shape[:-2] in ((), (H,)) and pos_emb.size(-1) == D and pos_emb.size(-2) > 0
    if not fits or not pos_emb.is_floating_point() or pos_emb.device != device:
        raise ValueError(
            f"pos_emb must be (npos, {D}) or ({H}, npos, {D}) floats on {device}, not {_described(pos_emb)}"
        )

    if first_key is not None:
        if not _holds_integers(first_key) or first_key.shape != (B, Tq) or first_key.device != device:
            raise ValueError(
                f"first_key must be (B, Tq) = ({B}, {Tq}) integers on {device}, not {_described(first_key)}"
            )
        first_key = first_key.long()
    for name, n in {"reach": reach, "train_length": train_length}.items():
        if n is not None and (isinstance(n, bool) or not isinstance(n, (Integral, torch.SymInt)) or n < 1):
            raise ValueError(f"{name} must be a positive integer or None, not {n!r}")

    scale = operator.index(D) ** -0.5 if scale is None else float(scale)
    reach = None if reach is None else min(int(reach), 2**30)  # as good as any larger one, and it fits 32 bits
    return Call(q, k, v, pos_emb, k_gate, q_pos, first_key, None, scale, reach)


def _holds_integers(x: object) -> bool:
    return isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def _described(x: object) -> str:
    return f"{tuple(x.shape)} in {x.dtype} on {x.device}" if isinstance(x, Tensor) else f"a {type(x).__name__}"


def no_autocast(device: torch.device) -> AbstractContextManager:
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def isolated(work: Callable[[], Any]) -> Any:
    """Run in a new thread, which none of the caller's modes reach: autocast, torch.func, a trace's fake tensors."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def empty_heads(x: Tensor) -> Tensor:
    """A (B, H, T, D) tensor like x, stored as (B, T, H, D) so that merging the heads copies nothing."""
    _, H, T, D = x.shape
    return x.new_empty_strided(x.shape, (T * H * D, D, H * D, 1))
