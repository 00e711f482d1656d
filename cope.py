"""Contextual Position Encoding (Golovneva et al., arXiv 2405.18719).

A query opens a gate on each earlier token, and a token's position is the sum of the gates from it up to the
query. `equations` is the definition. The fast paths in kernels/ are separate code: editing it does not
change them.
"""

import operator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nanocope.kernels import arguments, dispatch, ops

__all__ = ["cope_attention"]


def equations(
    q: Tensor,  # (B, H, Tq, D), the last Tq of Tk tokens
    k: Tensor,  # (B, H, Tk, D), as are v and k_gate
    v: Tensor,
    k_gate: Tensor,  # the paper's gates read k itself
    pos_emb: Tensor,  # (npos, D), a vector for each whole position
    scale: float,
    visible: Tensor,  # (Tq, Tk), the keys that each query sees
    beyond_reach: Tensor,  # (Tq, Tk), the keys that are at the cap whatever their count; none in the paper
    z_extra: Tensor | float = 0.0,  # (B, H, Tq, npos), a variant's own logit for each whole position
    bias: Tensor | float = 0.0,  # (B, H, Tq, Tk), another encoding's logits
) -> "Terms":
    # Gates: which keys does each query count?
    gates = torch.sigmoid(scale * q @ k_gate.mT).masked_fill(~visible, 0)  # (B, H, Tq, Tk)

    # Positions: sum the gates from each key up to the query, as far as the table's last row.
    cap = pos_emb.size(-2) - 1
    positions = gates.flip(-1).cumsum(-1).flip(-1)  # (B, H, Tq, Tk)
    positions = positions.clamp(max=cap).masked_fill(beyond_reach, cap)

    # A logit for each whole position, interpolated at the fractional ones.
    z = q @ pos_emb.mT + z_extra  # (B, H, Tq, npos)
    whole = positions.detach().nan_to_num().long()  # a NaN must not become a wild index
    below = z.gather(-1, whole)
    above = z.gather(-1, (whole + 1).clamp(max=cap))
    position_logits = below + (positions - whole) * (above - below)  # (B, H, Tq, Tk)

    # Attention, as ever. A query that sees no key gives zeros.
    logits = scale * q @ k.mT + position_logits + bias
    logits = logits.masked_fill(~visible, torch.finfo(logits.dtype).min)
    attention = logits.softmax(-1).masked_fill(~visible, 0)
    return Terms(gates, positions, position_logits, attention, attention @ v)


class Terms(NamedTuple):
    gates: Tensor
    positions: Tensor
    position_logits: Tensor
    attention: Tensor
    out: Tensor


class Inputs(NamedTuple):
    """What every back end takes. A whole position p has the logit q · pos_emb[p] + z_extra[p]."""

    q: Tensor  # (B, H, Tq, D)
    k: Tensor  # (B, H_kv, Tk, D), as are v and k_gate
    v: Tensor
    k_gate: Tensor | None  # None: the gates read k
    pos_emb: Tensor | None  # (npos, D) or (H, npos, D)
    z_extra: Tensor | None  # (B or 1, H or 1, Tq or 1, npos), at least float32; its last column must be 0
    first_key: Tensor | None  # (B, Tq)
    scale: float
    reach: int | None

    @property
    def npos(self) -> int:
        if self.pos_emb is not None:
            return self.pos_emb.size(-2)
        assert self.z_extra is not None
        return self.z_extra.size(-1)


def reference(inputs: Inputs, bias: Tensor | float = 0.0) -> Terms:
    """The equations, with their masks and shared heads spelt out. Memory grows with Tq × Tk."""
    (_, H, Tq, D), (_, H_kv, Tk, _) = inputs.q.shape, inputs.k.shape
    q = at_least_float32(inputs.q)
    k, v, k_gate = (
        at_least_float32(x).repeat_interleave(H // max(H_kv, 1), 1)
        for x in (inputs.k, inputs.v, inputs.k if inputs.k_gate is None else inputs.k_gate)
    )
    pos_emb = q.new_zeros(inputs.npos, D) if inputs.pos_emb is None else inputs.pos_emb.to(q.dtype)
    pos_emb = ops.readable_rows(pos_emb, -2, Tk)
    z_extra = 0.0 if inputs.z_extra is None else ops.readable_rows(inputs.z_extra, -1, Tk)
    visible = visible_keys(Tq, Tk, inputs.first_key, q.device)
    beyond_reach = distances(Tq, Tk, q.device) >= min(inputs.reach or Tk, Tk)
    return equations(q, k, v, k_gate, pos_emb, inputs.scale, visible, beyond_reach, z_extra, bias)


def distances(Tq: int, Tk: int, device: torch.device) -> Tensor:
    """How many tokens each key lies before each query, (Tq, Tk). Negative for the future."""
    index = torch.arange(Tk, device=device)
    return index[Tk - Tq :, None] - index


def visible_keys(Tq: int, Tk: int, first_key: Tensor | None, device: torch.device) -> Tensor:
    """The causal mask (Tq, Tk), or (B, 1, Tq, Tk) where each query sees back only to its first_key."""
    index = torch.arange(Tk, device=device)
    visible = index[Tk - Tq :, None] >= index
    if first_key is not None:
        visible = visible & (index >= first_key[:, None, :, None])
    return visible


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()  # above 32, bfloat16 counts in steps of 0.25


# The op, and its choice of a back end


def cope_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pos_emb: Tensor,
    *,
    k_gate: Tensor | None = None,
    scale: float | None = None,
    impl: str = "auto",
    first_key: Tensor | None = None,
    reach: int | None = None,
) -> Tensor:
    """Causal attention with CoPE; returns (B, H, Tq, D).

    q is (B, H, Tq, D), the last Tq of Tk tokens. k, v and k_gate (by default k) are (B, H_kv, Tk, D), and each
    of their heads serves H / H_kv neighbouring heads of q.
    pos_emb is (npos, D), or (H, npos, D) for a table per head. Positions are capped at npos - 1.
    scale (by default D ** -0.5) multiplies q·k and q·k_gate, but not q·pos_emb.
    impl is "auto", "triton", "eager" (tiled, linear memory) or "reference" (the equations, T × T).
    first_key is (B, Tq), integers that never fall along a row: the oldest key that each query sees. A query
    that sees no key gives zeros.
    reach puts a key that is so many tokens back, or more, at the cap, whatever its count.
    """
    if q.device.type != "meta" and torch.is_autocast_enabled(q.device.type):  # as SDPA does
        half = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(half), k.to(half), v.to(half)
        k_gate = None if k_gate is None else k_gate.to(half)
    arguments.check_tensors(q, k, v, k_gate, pos_emb)
    first_key, reach = arguments.checked_first_key(first_key, q), arguments.checked_reach(reach)
    scale = operator.index(q.size(3)) ** -0.5 if scale is None else float(scale)
    return attend(Inputs(q, k, v, k_gate, pos_emb, None, first_key, scale, reach), impl)


def attend(inputs: Inputs, impl: str) -> Tensor:
    q, k, _, k_gate, pos_emb, z_extra, first_key, _, reach = inputs
    impl, tiles = dispatch.backend_for(impl, q, k, k_gate, pos_emb, z_extra, first_key, reach, inputs.npos)
    with ops.no_autocast(q.device):
        if impl == "reference" or q.numel() == 0:
            return reference(inputs).out.to(q.dtype)
        return ops.attention(*inputs, impl, tiles)


# The variants: what turns a count into a logit


class CoPE(nn.Module):
    """A layer's CoPE attention. `plain_q` is the queries before RoPE turned them, and `bias` another encoding's."""

    def __init__(self, npos: int, head_size: int, scaled: bool) -> None:
        super().__init__()
        self.npos, self.head_size = npos, head_size
        self.gain = head_size**-0.5 if scaled else 1.0

    def add_logits(self, inputs: Inputs, plain_q: Tensor) -> Inputs:
        """Each variant puts its logit for the whole positions into pos_emb or z_extra."""
        raise NotImplementedError

    def terms(self, inputs: Inputs, plain_q: Tensor, bias: Tensor | None) -> Terms:
        terms = reference(self.add_logits(inputs, plain_q), 0.0 if bias is None else bias)
        if inputs.reach is None:
            return terms
        at_cap = terms.positions > inputs.k.size(2)  # of a table that was cut to the rows that can be read
        return terms._replace(positions=terms.positions.masked_fill(at_cap, self.npos - 1))

    def forward(self, inputs: Inputs, plain_q: Tensor, bias: Tensor | None, impl: str) -> Tensor:
        with ops.no_autocast(plain_q.device):
            if bias is not None or isinstance(self, Ramps):  # no fast path fits these
                return self.terms(inputs, plain_q, bias).out.to(plain_q.dtype)
            return attend(self.add_logits(inputs, plain_q), impl)


class Table(CoPE):
    """The paper's: a learnt vector for each whole position."""

    def __init__(self, npos: int, head_size: int, scaled: bool) -> None:
        super().__init__(npos, head_size, scaled)
        self.pos_emb = nn.Parameter(torch.zeros(npos, head_size))

    def add_logits(self, inputs: Inputs, plain_q: Tensor) -> Inputs:
        return with_table(inputs, plain_q, self.pos_emb if self.gain == 1 else self.gain * self.pos_emb)


class Sinusoidal(CoPE):
    """A table that is not learnt: the first Transformer's sines and cosines, of the count."""

    def add_logits(self, inputs: Inputs, plain_q: Tensor) -> Inputs:
        count = torch.arange(self.npos, dtype=torch.float32, device=plain_q.device)
        channel = torch.arange(0, self.head_size, 2, dtype=torch.float32, device=plain_q.device)
        angles = count[:, None] * 10000.0 ** (-channel / self.head_size)  # (npos, D / 2)
        table = torch.cat([angles.sin(), angles.cos()], 1)[:, : self.head_size]
        return with_table(inputs, plain_q, self.gain * table)


class Slopes(CoPE):
    """CoPE-ALiBi: each head's logit falls with the count, by a fixed slope."""

    def add_logits(self, inputs: Inputs, plain_q: Tensor) -> Inputs:
        below_cap = torch.arange(self.npos - 1, -1, -1, device=plain_q.device)
        return with_z(inputs, alibi_slopes(plain_q.size(1), plain_q.device) * below_cap)  # (1, H, 1, npos)


class Ramps(CoPE):
    """CoPE-MLP: a 64-wide MLP makes the vector of each fractional position, in place of the interpolation."""

    def __init__(self, npos: int, head_size: int, scaled: bool) -> None:
        super().__init__(npos, head_size, scaled)
        self.ramp = nn.Parameter(torch.ones(64))
        self.knot = nn.Parameter(torch.linspace(0, 1, 64) ** 2)  # where each ramp starts
        self.pos_emb = nn.Parameter(torch.zeros(64, head_size))

    def add_logits(self, inputs: Inputs, plain_q: Tensor) -> Inputs:
        return with_z(inputs, plain_q.new_zeros(1, 1, 1, self.npos))

    def terms(self, inputs: Inputs, plain_q: Tensor, bias: Tensor | None) -> Terms:
        positions = super().terms(inputs, plain_q, None).positions
        hidden = torch.relu(self.ramp * (positions[..., None] / self.npos) - self.knot)  # (B, H, Tq, Tk, 64)
        weights = self.gain * at_least_float32(plain_q) @ at_least_float32(self.pos_emb).mT  # (B, H, Tq, 64)
        logits = torch.einsum("bhijn,bhin->bhij", hidden, weights)
        terms = super().terms(inputs, plain_q, logits if bias is None else logits + bias)
        return terms._replace(position_logits=terms.position_logits + logits)


KINDS: dict[str, type[CoPE]] = {"table": Table, "sinusoidal": Sinusoidal, "alibi": Slopes, "mlp": Ramps}


def with_table(inputs: Inputs, plain_q: Tensor, pos_emb: Tensor) -> Inputs:
    if plain_q is inputs.q:
        return inputs._replace(pos_emb=pos_emb)
    q = at_least_float32(plain_q)  # turned queries would tell the table their absolute position
    pos_emb = ops.readable_rows(pos_emb, -2, inputs.k.size(2)).to(q.dtype)
    return with_z(inputs, q @ (pos_emb - pos_emb[-1]).T)  # 0 at the cap: softmax ignores a constant


def with_z(inputs: Inputs, z: Tensor) -> Inputs:
    z = ops.readable_rows(z, -1, inputs.k.size(2)).to(torch.promote_types(inputs.q.dtype, torch.float32))
    return inputs._replace(z_extra=z if inputs.z_extra is None else inputs.z_extra + z)


def length_correction(keys_seen: Tensor, train_length: int, npos: int) -> Tensor:
    """A z (B, 1, Tq, npos) for queries that see keys_seen (B, Tq) keys. It is 0 up to the training length.

    All capped keys share one position, so their total weight grows with their number, and in a long text it
    drowns the near keys. Raising those by the same factor keeps the balance that the model learnt.
    """
    boost = (keys_seen.float() / train_length).clamp(min=1).log()
    below_cap = torch.arange(npos, device=keys_seen.device) < npos - 1
    return boost[:, None, :, None] * below_cap


def alibi_slopes(n_head: int, device: torch.device) -> Tensor:
    """(1, H, 1, 1), as in Press et al.: a geometric series, with in-between values if H is no power of two."""
    n = 2 ** (operator.index(n_head).bit_length() - 1)
    head = torch.arange(n_head, dtype=torch.float32, device=device)
    return torch.exp2(-8 / n * torch.where(head < n, head + 1, head - n + 0.5)).view(1, -1, 1, 1)
