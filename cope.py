"""Contextual Position Encoding (Golovneva et al., arXiv 2405.18719).

A query opens a gate on each earlier token, and a token's position is the sum of the gates from it up to the
query. `_reference` is the definition. The fast paths in kernels/ are separate code: editing it does not
change them.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from nanocope.kernels import dispatch, ops

__all__ = ["cope_attention"]


def count(q: Tensor, k_gate: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The gates and the uncapped positions, each (B, H, Tq, Tk)."""
    gates = torch.sigmoid(scale * q @ k_gate.mT).tril(k_gate.size(2) - q.size(2))
    return gates, gates.flip(-1).cumsum(-1).flip(-1)


def _interpolate(z: Tensor, positions: Tensor) -> Tensor:
    """Read each query's row of z (B, H, Tq, npos) at fractional positions."""
    cap = z.size(-1) - 1
    positions = positions.clamp(max=cap)
    whole = positions.detach().nan_to_num().long()
    low, high = z.gather(-1, whole), z.gather(-1, (whole + 1).clamp(max=cap))
    return low + (positions - whole) * (high - low)


def attention_weights(q: Tensor, k: Tensor, k_gate: Tensor | None, scale: float, bias: Callable) -> Tensor:
    """The attention (B, H, Tq, Tk), where `bias` turns positions into logits."""
    _, positions = count(q, k if k_gate is None else k_gate, scale)
    logits = scale * q @ k.mT + bias(positions)
    future = torch.ones(logits.shape[2:], dtype=torch.bool, device=q.device).triu(k.size(2) - q.size(2) + 1)
    return logits.masked_fill(future, -math.inf).softmax(-1)


def _reference(q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, scale: float, bias: Callable) -> Tensor:
    weights = attention_weights(
        at_least_float32(q), at_least_float32(k), None if k_gate is None else at_least_float32(k_gate), scale, bias
    )
    return (weights @ at_least_float32(v)).to(v.dtype)


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()  # above 32, bfloat16 counts in steps of 0.25


def cope_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pos_emb: Tensor,
    *,
    k_gate: Tensor | None = None,
    scale: float | None = None,
    impl: str = "auto",
) -> Tensor:
    """Causal attention with CoPE; returns (B, H, Tq, D).

    q is (B, H, Tq, D), the last Tq of Tk tokens. k, v and k_gate (by default k) are (B, H, Tk, D).
    pos_emb is (npos, D), or (H, npos, D) for a table per head. Positions are capped at npos - 1.
    scale (by default D ** -0.5) multiplies q·k and q·k_gate, but not q·pos_emb.
    impl is "auto", "triton", "eager" (tiled, linear memory) or "reference" (the equations, T × T).
    """
    if q.device.type != "meta" and torch.is_autocast_enabled(q.device.type):  # as SDPA does
        half = torch.get_autocast_dtype(q.device.type)
        q, k, v, k_gate = q.to(half), k.to(half), v.to(half), None if k_gate is None else k_gate.to(half)
    _validate(q, {"k": k, "v": v} | ({} if k_gate is None else {"k_gate": k_gate}), pos_emb)
    with ops.no_autocast(q.device):
        return _attend(q, k, v, _table_logits(q, pos_emb), k_gate, scale, impl)


def _table_logits(q: Tensor, pos_emb: Tensor) -> Tensor:
    """z (B, H, Tq, npos). Softmax ignores a constant, so make it 0 at the cap, as the fast paths need."""
    q = at_least_float32(q)
    pos_emb = pos_emb.to(q.dtype)
    return q @ (pos_emb - pos_emb[..., -1:, :]).mT


def _attend(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None, scale: float | None, impl: str
) -> Tensor:
    D, npos = operator.index(q.size(3)), operator.index(z.size(3))  # constants, even under torch.compile
    scale = D**-0.5 if scale is None else float(scale)
    impl, _ = choose(impl, q.device, q.dtype, D, npos, k_gate is not None)
    if impl == "reference" or q.numel() == 0:
        return _reference(q, k, v, k_gate, scale, partial(_interpolate, z))
    return ops.attention(q, k, v, z, k_gate, scale, impl)[0]


@torch.compiler.assume_constant_result
def choose(
    impl: str, device: torch.device, dtype: torch.dtype, head_size: int, npos: int, separate: bool
) -> tuple[str, str]:
    """The back end, and the reason for it."""
    if impl not in ("auto", "triton", "eager", "reference"):
        raise ValueError(f"impl must be auto, triton, eager or reference, not {impl!r}")
    obstacle = dispatch.obstacle(device, dtype, head_size)
    if impl == "triton" and obstacle:
        raise ValueError(f"triton attention cannot run: {obstacle}. Use auto or eager")
    if impl != "auto":
        return impl, "as asked" + (", in the interpreter" if impl == "triton" and dispatch.interpreting() else "")
    if not obstacle and dispatch.interpreting():
        obstacle = "Triton's interpreter is for tests"
    obstacle = obstacle or dispatch.fault(device, dtype, head_size, npos, separate)
    return ("eager", obstacle) if obstacle else ("triton", "it matched the eager path on this GPU")


def _validate(q: Tensor, keys: dict[str, Tensor], pos_emb: Tensor) -> None:
    if q.ndim != 4 or q.size(3) == 0:
        raise ValueError(f"q must have shape (B, H, Tq, D), not {tuple(q.shape)}")
    B, H, Tq, D = q.shape
    for name, x in keys.items():
        if x.ndim != 4 or x.shape != (B, H, keys["k"].size(2), D) or x.size(2) < Tq:
            raise ValueError(
                f"k, v and k_gate must share a shape (B, H, Tk, D) with Tk >= Tq: "
                f"q is {tuple(q.shape)}, k is {tuple(keys['k'].shape)} and {name} is {tuple(x.shape)}"
            )
        if x.dtype != q.dtype or not x.is_floating_point():
            raise ValueError(f"q and {name} must share a floating dtype, not {q.dtype} and {x.dtype}")
    if pos_emb.ndim < 2 or pos_emb.shape[:-2] not in ((), (H,)) or pos_emb.size(-1) != D or not pos_emb.size(-2):
        raise ValueError(f"pos_emb must have shape (npos, {D}) or ({H}, npos, {D}), not {tuple(pos_emb.shape)}")
    if not pos_emb.is_floating_point():
        raise ValueError(f"pos_emb must have a floating dtype, not {pos_emb.dtype}")
    for name, x in (keys | {"pos_emb": pos_emb}).items():
        if x.device != q.device:
            raise ValueError(f"q and {name} must be on one device, not {q.device} and {x.device}")


def alibi_slopes(n_head: int, device: torch.device) -> Tensor:
    """(H, 1, 1), as in Press et al.: a geometric series, with in-between values if H is no power of two."""
    n = 2 ** (n_head.bit_length() - 1)
    head = torch.arange(n_head, device=device)
    return torch.exp2(-8 / n * torch.where(head < n, head + 1, head - n + 0.5)).view(-1, 1, 1)


class CoPE(nn.Module):
    """Owns what turns a count into a logit: a "table", "alibi" (a slope per head) or an "mlp"."""

    def __init__(self, head_size: int, npos: int, kind: str, scaled: bool) -> None:
        super().__init__()
        self.npos, self.kind, self.gain = npos, kind, head_size**-0.5 if scaled else 1.0
        if kind == "table":
            self.pos_emb = nn.Parameter(torch.zeros(npos, head_size))
        if kind == "mlp":  # 64 ramps that start at knots spread over the positions
            self.ramp = nn.Parameter(torch.ones(64))
            self.knot = nn.Parameter(torch.linspace(0, 1, 64) ** 2)
            self.pos_emb = nn.Parameter(torch.zeros(64, head_size))

    def z(self, q: Tensor) -> Tensor:
        if self.kind == "table":
            return _table_logits(q, self.gain * self.pos_emb)
        below_cap = torch.arange(self.npos - 1, -1, -1, device=q.device)
        return at_least_float32(q.new_zeros(*q.shape[:3], 1)) + alibi_slopes(q.size(1), q.device) * below_cap

    def bias(self, q: Tensor, positions: Tensor) -> Tensor:
        if self.kind != "mlp":
            return _interpolate(self.z(q), positions)
        p = positions.clamp(max=self.npos - 1).unsqueeze(-1) / self.npos
        hidden = torch.relu(self.ramp * p - self.knot)  # (B, H, Tq, Tk, 64)
        return torch.einsum("bhijn,bhin->bhij", hidden, self.gain * at_least_float32(q) @ self.pos_emb.mT)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, plain_q: Tensor, rel: Tensor | None, impl: str
    ) -> Tensor:
        """The table reads `plain_q`, which RoPE has not turned. `rel` is a further bias (B, H, Tq, Tk)."""
        with ops.no_autocast(q.device):
            if rel is None and self.kind != "mlp":
                return _attend(q, k, v, self.z(plain_q), k_gate, None, impl)
            extra = 0 if rel is None else rel
            return _reference(q, k, v, k_gate, q.size(3) ** -0.5, lambda p: self.bias(plain_q, p) + extra)
