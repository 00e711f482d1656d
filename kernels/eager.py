"""CoPE attention in plain PyTorch, a block of queries at a time, in memory linear in T.

Softmax ignores a constant, so the table's last row is taken from all rows, and a key at the cap has no position
logit. Only a band of recent keys then needs counts. A CPU hands the far keys of a long text to PyTorch's flash
kernel, and the two parts merge by their log-sum-exps. Backward computes each block again, unless it was kept.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanocope.kernels import eager_blocks
from nanocope.kernels.call import Call
from nanocope.kernels.eager_blocks import Block, band, product
from nanocope.kernels.gate import in_torch

KEEP_BYTES = 100e6  # the most that a call keeps for its backward pass
HIDDEN = -1e30  # a masked logit. It is finite, so that a row of nothing else gives no NaN

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # SDPA itself returns no log-sum-exp
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# glibc gives free memory back to the system above twice the largest block that it has yet freed. Each block's tensors
# would then be paged in anew, which takes a third of the time. So free a large one, which is never touched.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class Counts(NamedTuple):
    """Each is (B, H, M, W), for the W keys of a row's band."""

    positions: Tensor
    z_slope: Tensor  # the position logit's derivative, which is 0 at the cap
    gate_slope: Tensor | None  # the gate's


def one_query(call: Call, gate: str) -> Tensor:
    """Decoding. It copies no keys, and never waits for the device."""
    x, block = _prepared(call, dense=False), eager_blocks.all_queries(call)
    logits, counts = _logits(x, gate, block)
    weights = logits.softmax(3) if x.power is None else _corrected_softmax(x, block, logits, counts, None)[0]
    return _without_blind_rows(x, product(weights, x.v)).to(call.q.dtype)


def forward(call: Call, gate: str, keep: bool = False) -> list[Tensor]:
    """The output, the statistics of each row, and with `keep`, each block's weights and Counts if all of them fit."""
    x = _prepared(call)
    blocks = [eager_blocks.narrowed(x, gate, block) for block in eager_blocks.cut(x)]
    blocks, far = eager_blocks.split_off_far_keys(x, blocks)
    numbers = sum(block.M * (block.K + 3 * block.W) for block in blocks)
    keep = keep and x.q.size(0) * x.q.size(1) * numbers * x.q.element_size() <= KEEP_BYTES

    out, stats = x.q.new_zeros(x.q.shape), x.q.new_full((*x.q.shape[:2], 4, x.q.size(2)), -math.inf)
    window, far_lse, lse, near_share = stats[..., None].unbind(2)  # each (B, H, Tq, 1)
    for rows, keys in far:
        queries = _queries(x, rows)[0] * (1 if x.power is None else x.power[:, None, rows, None])
        out[:, :, rows], far_lse[:, :, rows, 0] = flash(queries, x.k[:, :, keys], x.v[:, :, keys], scale=1.0)

    kept: list[Any] = []
    for block in blocks:
        rows = block.rows
        window[:, :, rows] = block.window
        logits, counts = _logits(x, gate, block, with_slope=keep)
        if x.power is not None:
            weights, near_lse = _corrected_softmax(x, block, logits, counts, far_lse[:, :, rows])
        elif far:
            weights, near_lse = _softmax_and_lse(logits)
        else:
            weights = _softmax(logits)
        if far:
            lse[:, :, rows] = torch.logaddexp(near_lse, far_lse[:, :, rows])
            near_share[:, :, rows] = (near_lse - far_lse[:, :, rows]).sigmoid()
            out[:, :, rows].lerp_(product(weights, x.v[:, :, block.keys]), near_share[:, :, rows])
        else:
            out[:, :, rows] = product(weights, x.v[:, :, block.keys])
        if keep:
            kept += [weights, *counts]
        del logits, counts, weights  # so that the next block reuses their memory
    return [_without_blind_rows(x, out).to(call.q.dtype), stats, *kept]


def backward(call: Call, gate: str, dout: Tensor, out: Tensor, stats: Tensor, *kept: Tensor) -> list[Tensor | None]:
    x = _prepared(call)
    blocks = eager_blocks.cut(x)
    window, _far_lse, lse, near_share = stats[..., None].unbind(2)
    if x.q.size(2) > eager_blocks.FEW_QUERIES:
        windows = window[0, 0, :, 0].tolist()
        blocks = [block._replace(window=int(windows[block.rows.start])) for block in blocks]
    blocks, far = eager_blocks.split_off_far_keys(x, blocks)

    dout, out = _without_blind_rows(x, dout.to(x.q.dtype)).contiguous(), out.to(x.q.dtype)
    near_dout = dout * near_share if far else dout
    zeros: list[Any] = [None if t is None else t.new_zeros(t.shape) for t in x.differentiable]
    grads = Call(*zeros)
    for i, block in enumerate(blocks):
        if kept:
            weights, counts = kept[4 * i], Counts(*kept[4 * i + 1 : 4 * i + 4])
        else:
            weights, counts = _logits(x, gate, block, with_slope=True)
            weights = _softmax(weights)
        _differentiate(x, block, weights, counts, near_dout, out if far else None, grads)
        del weights, counts

    for rows, keys in far:
        saved = _queries(x, rows)[0], x.k[:, :, keys], x.v[:, :, keys], out[:, :, rows], lse[:, :, rows, 0]
        dq, dk, dv = flash_backward(dout[:, :, rows], *saved, dropout_p=0.0, is_causal=False, scale=1.0)
        grads.q[:, :, rows].add_(dq, alpha=x.scale)
        grads.k[:, :, keys].add_(dk)
        grads.v[:, :, keys].add_(dv)
        del dk, dv

    grads.pos_emb[..., -1, :] = -grads.pos_emb[..., :-1, :].sum(-2)  # the last row was taken from every other
    return list(grads.to(call.q.dtype).differentiable)


def _logits(x: Call, gate: str, block: Block, with_slope: bool = False) -> tuple[Tensor, Counts]:
    """A block's masked attention logits (B, H, M, K), and what its band counted."""
    M, K, cap = block.M, block.K, x.pos_emb.size(-2) - 1
    queries, q_pos = _queries(x, block.rows)
    logits = product(queries, x.k[:, :, block.keys].mT)
    near = gate_logits = band(logits, block.window)
    if x.k_gate is not None:
        gate_logits = band(product(queries, x.k_gate[:, :, block.near()].mT), block.window)

    # Gates. Those that first_key hides need no mask, for they count only towards older keys, which it hides too.
    gates, gate_slope = in_torch(gate, True)(gate_logits) if with_slope else (in_torch(gate)(gate_logits), None)
    if near is logits:  # a band that is not slanted holds the future, and may pass the reach
        gates.tril_(K - M).diagonal(K - M - block.window, 2, 3).fill_(cap)
        if gate_slope is not None:
            gate_slope.tril_(K - M)
    positions = gates.to(logits.dtype).flip(3).cumsum_(3).flip(3).clamp_(max=cap)
    del gates

    # Position logits. A NaN shows through the fraction, and must not become a wild index.
    z = q_pos @ x.pos_emb.mT  # (B, H, M, npos)
    whole = positions.int().clamp_(0, cap).long()
    z_slope = z.diff(append=z[..., -1:]).gather(3, whole)
    near.addcmul_(positions.frac(), z_slope).add_(z.gather(3, whole))

    if M > 1:
        logits.tril_(K - M)[..., -M:].add_(logits.new_full((M, M), HIDDEN).triu_(1))
    if x.first_key is not None and block.seen_by_all > block.keys.start:
        index = torch.arange(block.keys.start, block.seen_by_all, device=logits.device)
        logits[..., : len(index)].masked_fill_(index < x.first_key[:, None, block.rows, None], HIDDEN)
    return logits, Counts(positions, z_slope, gate_slope)


def _softmax(logits: Tensor) -> Tensor:
    return torch.softmax(logits, 3, out=logits if logits.is_cpu else None)


def _softmax_and_lse(logits: Tensor) -> tuple[Tensor, Tensor]:
    top = logits.amax(3, keepdim=True)
    weights = _softmax(logits)
    return weights, top - weights.amax(3, keepdim=True).log()


def _corrected_softmax(
    x: Call, block: Block, logits: Tensor, counts: Counts, far_lse: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The length correction: one softmax below the cap, a sharpened one at it, and a share for each.

    `far_lse` is of the sharpened logits that the flash kernel took. The log-sum-exp returned is on that scale too.
    """
    assert x.power is not None
    power = x.power[:, None, block.rows, None]
    near, capped = band(logits, block.window), counts.positions.ge_(x.pos_emb.size(-2) - 1)  # as 0 and 1
    counted, counted_lse = _softmax_and_lse(near.add(capped, alpha=HIDDEN))
    near.add_(capped.sub_(1), alpha=-HIDDEN)
    weights, capped_lse = _softmax_and_lse(logits.mul_(power))

    total = capped_lse if far_lse is None else torch.logaddexp(capped_lse, far_lse)
    capped_lse = capped_lse - total + total / power
    weights.mul_((capped_lse - counted_lse).sigmoid())
    band(weights, block.window).addcmul_(counted, (counted_lse - capped_lse).sigmoid())
    return weights, torch.logaddexp(counted_lse, capped_lse) + total - total / power


def _differentiate(
    x: Call, block: Block, weights: Tensor, counts: Counts, dout: Tensor, out: Tensor | None, grads: Call
) -> None:
    """Add a block's part to `grads`. What was kept must not change, since retain_graph reads it again."""
    (queries, q_pos), dout = _queries(x, block.rows), dout[:, :, block.rows].contiguous()
    _add_to_keys(grads.v[:, :, block.keys], weights, dout)
    dlogits = product(dout, x.v[:, :, block.keys].mT).mul_(weights)
    # `out` may have been rounded to half precision, so it serves only where the flash kernel has some of the keys.
    mean = (dlogits if out is None else dout * out[:, :, block.rows]).sum(3, keepdim=True)
    dnear = band(dlogits.addcmul_(weights, mean, value=-1), block.window)

    # The table: z = q_pos · pos_emb
    dz = _dz(dnear, counts.positions, x.pos_emb.size(-2))
    dq_pos = grads.q if grads.q_pos is None else grads.q_pos
    dq_pos[:, :, block.rows] = dz @ x.pos_emb
    if x.pos_emb.ndim == 2:  # one product serves all heads
        grads.pos_emb.addmm_(dz.flatten(0, 2).T, q_pos.flatten(0, 2))
    else:
        grads.pos_emb.add_((dz.mT @ q_pos).sum(0))

    # A gate is in the count of its own key and of every older one.
    assert counts.gate_slope is not None
    dgates = (dnear * counts.z_slope).cumsum_(3)
    if x.k_gate is None or grads.k_gate is None:
        dnear.addcmul_(dgates, counts.gate_slope)
    else:
        keys = block.near()
        dgate_logits = queries.new_zeros(*queries.shape[:3], keys.stop - keys.start)
        band(dgate_logits, block.window).addcmul_(dgates, counts.gate_slope)
        grads.q[:, :, block.rows].add_(product(dgate_logits, x.k_gate[:, :, keys]), alpha=x.scale)
        _add_to_keys(grads.k_gate[:, :, keys], dgate_logits, queries)
    grads.q[:, :, block.rows].add_(product(dlogits, x.k[:, :, block.keys]), alpha=x.scale)
    _add_to_keys(grads.k[:, :, block.keys], dlogits, queries)


def _dz(dlogits: Tensor, positions: Tensor, npos: int) -> Tensor:
    """The entry of z below a position gets dlogit · (1 - fraction), and the one above it dlogit · fraction."""
    whole, width = positions.int().clamp_(0, npos - 1), positions.size(3)
    lanes = 4 if width > 4 * npos else 1
    if lanes > 1:  # many neighbours share an entry, and each addition would wait for the last, so they take turns
        whole.add_(torch.arange(width, dtype=whole.dtype, device=whole.device) % lanes, alpha=npos)
    index = whole.long()

    def sums(values: Tensor) -> Tensor:
        total = values.new_zeros(*values.shape[:3], lanes * npos)  # not a view, into which MPS may add nothing
        total.scatter_add_(3, index, values)
        return total if lanes == 1 else total.unflatten(3, (lanes, npos)).sum(3)

    above = sums(positions.frac().mul_(dlogits))  # 0 at the cap
    return sums(dlogits).sub_(above).add_(above.roll(1, 3))


def _add_to_keys(total: Tensor, weights: Tensor, rows: Tensor) -> None:
    """total (B, H_kv, K, D) += weights (B, H, M, K) transposed, times rows (B, H, M, D)."""
    B, H_kv, K, D = total.shape
    total.add_(weights.view(B * H_kv, -1, K).mT.bmm(rows.view(B * H_kv, -1, D)).view(total.shape))


def _prepared(call: Call, dense: bool = True) -> Call:
    """In float32 at least, and with the table's last row at 0. Keys that many blocks read are made dense first."""
    x = call.widened()
    if dense:
        k_gate = None if x.k_gate is None else x.k_gate.contiguous()
        x = x._replace(k=x.k.contiguous(), v=x.v.contiguous(), k_gate=k_gate)
    return x._replace(pos_emb=x.pos_emb - x.pos_emb[..., -1:, :])


def _queries(x: Call, rows: slice) -> tuple[Tensor, Tensor]:
    """These rows of scale · q, and of q_pos."""
    q = x.q[:, :, rows].contiguous()
    return x.scale * q, q if x.q_pos is None else x.q_pos[:, :, rows]


def _without_blind_rows(x: Call, rows: Tensor) -> Tensor:
    """Zeros in (B, H, Tq, D), for the queries that see no key."""
    if x.first_key is None:
        return rows
    own_key = torch.arange(x.k.size(2) - x.q.size(2), x.k.size(2), device=rows.device)
    return rows.masked_fill((x.first_key > own_key)[:, None, :, None], 0)
