"""Contextual Position Encoding (Golovneva et al., arXiv 2405.18719): the gate, the equations, the op and the layer.

A query opens a gate on each earlier token, and a token's position is the sum of the gates from it up to the query.
Edit freely. The fast paths in kernels/ compute whatever `gate` says, and stand aside if `equations` has changed.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanocope.kernels import dispatch, edits, ops
from nanocope.kernels.call import Call, checked_call, no_autocast

__all__ = ["cope_attention", "gate"]


def gate(logits: Tensor) -> Tensor:
    """How much each key counts, from 0 to 1."""
    return torch.sigmoid(logits)


def equations(
    q: Tensor,  # (B, H, Tq, D), the last Tq of Tk tokens
    k: Tensor,  # (B, H, Tk, D), as are v and k_gate
    v: Tensor,
    pos_emb: Tensor,  # (npos, D), a vector for each whole position
    k_gate: Tensor,  # what the gates read; k itself in the paper
    q_pos: Tensor,  # what reads the table; q itself in the paper
    scale: float,
    first_key: Tensor | None,  # (B, Tq), the oldest key that each query sees
    reach: int | None,  # a key so many tokens back is at the cap, whatever its count
    power: Tensor | None,  # (B or 1, Tq), for the length correction
    bias: Tensor | float,  # (B, H, Tq, Tk), another encoding's logits
) -> "Terms":
    distance = distances(q.size(2), k.size(2), q.device)  # (Tq, Tk)
    visible = visible_keys(q.size(2), k.size(2), first_key, q.device)

    # Gates: which keys does each query count?
    gates = gate(scale * q @ k_gate.mT).masked_fill(~visible, 0)  # (B, H, Tq, Tk)

    # Positions: sum the gates from each key up to the query, as far as the cap, which is the table's last row.
    cap = pos_emb.size(-2) - 1
    positions = gates.flip(-1).cumsum(-1).flip(-1)  # (B, H, Tq, Tk)
    positions = positions.clamp(0, cap)
    if reach is not None:
        positions = positions.masked_fill(distance >= reach, cap)

    # A logit for each whole position, interpolated at the fractional ones.
    z = q_pos @ pos_emb.mT  # (B, H, Tq, npos)
    whole = positions.detach().nan_to_num().long()  # a NaN must not become a wild index
    below = z.gather(-1, whole)
    above = z.gather(-1, (whole + 1).clamp(max=cap))
    position_logits = below + (positions - whole) * (above - below)  # (B, H, Tq, Tk)

    # Attention, as ever. A query that sees no key gives zeros.
    logits = scale * q @ k.mT + position_logits + bias
    if power is not None:
        logits = length_correction(logits, visible & (positions == cap), power)
    logits = logits.masked_fill(~visible, torch.finfo(logits.dtype).min)
    attention = logits.softmax(-1).masked_fill(~visible, 0)
    return Terms(gates, positions, position_logits, attention, attention @ v)


class Terms(NamedTuple):
    gates: Tensor
    positions: Tensor
    position_logits: Tensor
    attention: Tensor
    out: Tensor


def distances(Tq: int, Tk: int, device: torch.device) -> Tensor:
    """How many tokens each key lies before each query, (Tq, Tk). Negative for the future."""
    index = torch.arange(Tk, device=device)
    return index[Tk - Tq :, None] - index


def visible_keys(Tq: int, Tk: int, first_key: Tensor | None, device: torch.device) -> Tensor:
    """The causal mask (Tq, Tk), or (B, 1, Tq, Tk) where each query sees back only to its first_key."""
    visible = distances(Tq, Tk, device) >= 0
    if first_key is not None:
        visible = visible & (torch.arange(Tk, device=device) >= first_key[:, None, :, None])
    return visible


def length_correction(logits: Tensor, capped: Tensor, power: Tensor) -> Tensor:
    """Keys at the cap share one position, so in a long text their number alone would drown the near keys.

    Sharpen their logits by `power`, and give them together the weight exp(logsumexp(power · logits) / power).
    A crowd of equal keys then weighs no more than in training, and one far key that stands out keeps its weight.
    """
    power = power[:, None, :, None]
    sharpened = power * logits
    total = sharpened.masked_fill(~capped, torch.finfo(sharpened.dtype).min).logsumexp(-1, keepdim=True)
    return torch.where(capped, sharpened - total + total / power, logits)


def correction_power(
    Tq: int, Tk: int, first_key: Tensor | None, train_length: int | None, device: torch.device
) -> Tensor | None:
    """(B or 1, Tq): 1 for a query that sees up to L = train_length keys, and 3 if it sees L². None if all are 1."""
    if train_length is None or Tk <= train_length:
        return None
    keys_seen = torch.arange(Tk - Tq + 1, Tk + 1, device=device)[None]
    if first_key is not None:
        keys_seen = keys_seen - first_key.clamp(min=0)
    return 1 + 2 * (keys_seen / train_length).clamp(min=1).log() / math.log(max(train_length, 2))


# Running the equations


def reference(call: Call, bias: Tensor | float = 0.0) -> Terms:
    """The equations for one call, with its shared heads repeated. Memory grows with Tq × Tk."""
    call = call.widened()
    q, q_pos = call.q, call.q if call.q_pos is None else call.q_pos
    group = q.size(1) // max(call.k.size(1), 1)
    k, v = call.k.repeat_interleave(group, 1), call.v.repeat_interleave(group, 1)
    k_gate = k if call.k_gate is None else call.k_gate.repeat_interleave(group, 1)
    with no_autocast(q.device):
        return equations(q, k, v, call.pos_emb, k_gate, q_pos, call.scale, call.first_key, call.reach, call.power, bias)


def in_blocks(attend: Callable[[slice, int], Tensor], q: Tensor, Tk: int, width: int = 1) -> Tensor:
    """Attention in memory linear in T: a block of queries at a time, each computed again in the backward pass.

    `attend(rows, end)` takes those rows of q, which are the last of `end` tokens, and makes `width` numbers a pair.
    """
    B, H, Tq, _ = q.shape
    size = max(1, (2**21 if q.is_cpu else 2**24) // max(1, B * H * Tk * width))
    if size >= Tq:
        return attend(slice(0, Tq), Tk)
    if not torch._C._are_functorch_transforms_active():  # torch.func cannot recompute
        attend = partial(checkpoint, attend, use_reentrant=False)
    stops = range(Tq, 0, -size)  # the largest block first, so that the others fit into its memory
    blocks = [attend(slice(max(0, stop - size), stop), Tk - Tq + stop) for stop in stops]
    return torch.cat(blocks[::-1], 2)


def by_the_equations(terms_of: Callable[[Call], Terms], call: Call, width: int = 1) -> Tensor:
    wide, Tk = call.widened(), call.k.size(2)  # once, so that the blocks' gradients add up in float32
    width *= -(-call.pos_emb.size(-2) // max(Tk, 1))  # a table may have more rows than there are keys
    return in_blocks(lambda rows, end: terms_of(wide.block(rows, end)).out, call.q, Tk, width).to(call.q.dtype)


# The op


def cope_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pos_emb: Tensor,
    *,
    k_gate: Tensor | None = None,
    q_pos: Tensor | None = None,
    scale: float | None = None,
    impl: str = "auto",
    first_key: Tensor | None = None,
    reach: int | None = None,
    train_length: int | None = None,
) -> Tensor:
    """Causal attention with CoPE; returns (B, H, Tq, D).

    q and q_pos (by default q) are (B, H, Tq, D), the last Tq of Tk tokens. k, v and k_gate (by default k) are
    (B, H_kv, Tk, D), and each of their heads serves H / H_kv neighbouring heads of q.
    pos_emb is (npos, D), or (H, npos, D) for a table per head. Positions are capped at npos - 1.
    scale (by default D ** -0.5) multiplies q·k and q·k_gate, but not q_pos·pos_emb.
    impl is "auto", "triton", "eager" (plain PyTorch) or "reference" (the equations themselves).
    first_key is (B, Tq), integers: the oldest key that each query sees. A query that sees none gives zeros.
    reach puts a key that is so many tokens back, or more, at the cap, whatever its count.
    train_length switches the length correction on, for queries that see more keys than that.
    """
    return attend(make_call(q, k, v, pos_emb, k_gate, q_pos, scale, first_key, reach, train_length), impl)


def make_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pos_emb: Tensor,
    k_gate: Tensor | None = None,
    q_pos: Tensor | None = None,
    scale: float | None = None,
    first_key: Tensor | None = None,
    reach: int | None = None,
    train_length: int | None = None,
) -> Call:
    call = checked_call(q, k, v, pos_emb, k_gate, q_pos, scale, first_key, reach, train_length)
    return call._replace(power=correction_power(q.size(2), k.size(2), call.first_key, train_length, q.device))


def attend(call: Call, impl: str) -> Tensor:
    backend, gate_source = dispatch.backend_for(call, impl, __name__)
    if backend == "reference":
        return by_the_equations(reference, call)
    return ops.attention(call, gate_source, backend)


RELEASED = {"gate": "paper", "equations": "paper"}


def fingerprints() -> dict[str, str]:
    """What a checkpoint keeps of this file: RELEASED, with a hash for each part that has been edited."""
    return edits.fingerprints(__name__)


fingerprints()  # reads the source now, before the file can change under a running program


# The layer


class CoPE(nn.Module):
    """A layer's CoPE attention. `kind` says what turns a count into a logit:

    table        the paper's: a learnt vector for each whole position
    sinusoidal   a table that is not learnt: the first Transformer's sines and cosines, of the count
    alibi        each head's logit falls with the count, by a fixed slope
    mlp          a 64-wide MLP makes the vector of each fractional position, in place of the interpolation
    """

    def __init__(self, kind: str, npos: int, head_size: int, scaled: bool) -> None:
        super().__init__()
        self.kind, self.npos = kind, npos
        self.gain = head_size**-0.5 if scaled else 1.0
        if kind == "table":
            self.pos_emb = nn.Parameter(torch.zeros(npos, head_size))
        elif kind == "mlp":
            self.ramp = nn.Parameter(torch.ones(64))
            self.knot = nn.Parameter(torch.linspace(0, 1, 64) ** 2)  # where each ramp starts
            self.pos_emb = nn.Parameter(torch.zeros(64, head_size))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, bias: "Bias | None" = None, impl: str = "auto", **options: Any
    ) -> Tensor:
        """The options are those of `cope_attention`. `bias(q, Tk)` gives another encoding's logits."""
        call = self.call(q, k, v, **options)
        if bias is None and self.kind != "mlp":
            return attend(call, impl)
        return by_the_equations(partial(self.terms_of, bias=bias), call, width=64 if self.kind == "mlp" else 1)

    def terms(self, q: Tensor, k: Tensor, v: Tensor, *, bias: "Bias | None" = None, **options: Any) -> Terms:
        """The T × T tensors behind `forward`, to look at."""
        options.pop("impl", None)
        return self.terms_of(self.call(q, k, v, **options).widened(), bias)

    def call(self, q: Tensor, k: Tensor, v: Tensor, q_pos: Tensor | None = None, **options: Any) -> Call:
        (_, H, _, D), device = q.shape, q.device
        if self.kind == "table":
            table = self.pos_emb if self.gain == 1 else self.gain * self.pos_emb
        elif self.kind == "sinusoidal":
            table = self.gain * sinusoids(self.npos, D, device)
        elif self.kind == "alibi":  # a table per head, of which every query reads the first channel
            first_channel = torch.arange(D, device=device) == 0
            below_cap = torch.arange(self.npos - 1, -1, -1, device=device)[:, None]
            table = alibi_slopes(H, device)[0] * below_cap * first_channel  # (H, npos, D)
            q_pos = first_channel.to(q.dtype).expand_as(q)
        else:  # the MLP's logits come in as a bias
            table = q.new_zeros(self.npos, D)
        return make_call(q, k, v, table, q_pos=q_pos, **options)

    def terms_of(self, call: Call, bias: "Bias | None") -> Terms:
        with no_autocast(call.q.device):
            other_logits = 0.0 if bias is None else bias(call.q, call.k.size(2))
            if self.kind != "mlp":
                return reference(call, other_logits)
            positions = reference(call).positions
            hidden = torch.relu(self.ramp * (positions[..., None] / self.npos) - self.knot)  # (B, H, Tq, Tk, 64)
            q_pos = call.q if call.q_pos is None else call.q_pos
            weights = self.gain * q_pos @ self.pos_emb.to(q_pos.dtype).mT  # (B, H, Tq, 64)
            logits = torch.einsum("bhijn,bhin->bhij", hidden, weights)
            return reference(call, logits + other_logits)._replace(position_logits=logits)


Bias = Callable[[Tensor, int], Tensor]


def sinusoids(npos: int, D: int, device: torch.device) -> Tensor:
    count = torch.arange(npos, dtype=torch.float32, device=device)
    channel = torch.arange(0, D, 2, dtype=torch.float32, device=device)
    angles = count[:, None] * 10000.0 ** (-channel / D)  # (npos, D / 2)
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :D]


def alibi_slopes(n_head: int, device: torch.device) -> Tensor:
    """(1, H, 1, 1), as in Press et al.: a geometric series, with in-between values if H is no power of two."""
    n = 2 ** (operator.index(n_head).bit_length() - 1)
    head = torch.arange(n_head, dtype=torch.float32, device=device)
    return torch.exp2(-8 / n * torch.where(head < n, head + 1, head - n + 0.5)).view(1, -1, 1, 1)
