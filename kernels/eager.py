"""CoPE attention in plain PyTorch, a block of queries at a time, in memory linear in T.

Only a window of recent keys needs counts: before it, every count is capped and the bias is zero. Those far
keys form a smaller causal attention. When it is long, a CPU hands it to PyTorch's flash kernel, and the two
parts merge by their log-sum-exp. Backward recomputes each block, unless the call was small enough to keep them.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanocope.kernels import eager_blocks
from nanocope.kernels.call import Call
from nanocope.kernels.eager_blocks import Block, Heads, band, product
from nanocope.kernels.gate import in_torch

aten = torch.ops.aten


class Scores(NamedTuple):
    """A block's M queries against its K keys, and against the W keys of each row's band."""

    weights: Tensor  # (N, G, M, K), after the softmax
    gate_slope: Tensor  # (N, G, M, W), as are the rest
    whole: Tensor  # the count's whole part,
    fraction: Tensor  # and what is left
    slope: Tensor  # z[whole + 1] - z[whole], and 0 at the cap


class Gradients(NamedTuple):
    """Shaped as in `Heads`."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_gate: Tensor
    q_pos: Tensor
    table: Tensor


def one_query(call: Call, gate: str) -> Tensor:
    return forward(call, gate)[0]


def forward(call: Call, gate: str, keep: bool = False) -> list[Tensor]:
    """The output, four numbers for each query, and with `keep`, the tensors of all blocks' Scores if they fit.

    The numbers are its block's window, the distance from which keys went to the flash kernel, and if any did, the
    log-sum-exp and the share of the weight that the other keys have.
    """
    x, q, k, first_key, scale = _as_heads(call, gate), call.q, call.k, call.first_key, call.scale
    blocks = eager_blocks.narrow_windows(x, eager_blocks.cut(x))
    far = eager_blocks.flash_distance(x, blocks)
    flash = far < k.size(2)
    out, stats = x.q.new_empty(x.q.shape), x.q.new_full((*x.q.shape[:2], 4, q.size(2)), far)
    window, _far, lse, near_share = stats.unbind(2)  # each (N, G, Tq)
    for block in blocks:
        window[..., block.rows] = block.window

    blocks = list(eager_blocks.without_far_keys(x, blocks, far))
    keep = keep and eager_blocks.fit_to_keep(x, blocks)
    kept: list[Tensor] = []
    for block in blocks:
        scores = _score(x, block, far, x.q[:, :, block.rows].contiguous(), lse if flash else None)
        out[:, :, block.rows] = product(scores.weights, x.v[:, block.keys])
        if keep:
            kept += scores
        del scores  # so that the next block reuses its memory

    if flash:
        far_out, far_lse = aten._scaled_dot_product_flash_attention_for_cpu(
            x.q[:, :, far:], x.k[:, None, :-far], x.v[:, None, :-far], is_causal=True, scale=scale
        )
        far_lse = F.pad(far_lse, (far, 0), value=-math.inf)
        far_lse.masked_fill_(window > far, -math.inf)  # these blocks have done their own far keys
        torch.sigmoid(lse - far_lse, out=near_share)
        out[:, :, far:].lerp_(far_out, (far_lse - lse)[..., far:, None].sigmoid_())
        torch.logaddexp(lse, far_lse, out=lse)

    out = _shaped_like(q, out)
    if first_key is not None:
        out.masked_fill_(_sees_nothing(first_key, k.size(2)), 0)
    return [out, stats.view(*q.shape[:2], 4, -1), *kept]


def backward(call: Call, gate: str, dout: Tensor, out: Tensor, stats: Tensor, *kept: Tensor) -> list[Tensor | None]:
    x = _as_heads(call, gate)
    q, k, v, pos_emb, k_gate, q_pos, first_key, _, scale, _ = call
    if first_key is not None:
        dout = dout.masked_fill(_sees_nothing(first_key, k.size(2)), 0)
    dout = dout.to(x.q.dtype).contiguous().view(x.q.shape)
    blocks, far = eager_blocks.cut(x), k.size(2)
    if q.size(2) > eager_blocks.FEW_QUERIES:  # the forward pass's plan
        windows, distances = stats[0, 0, :2].long().tolist()
        blocks, far = [block._replace(window=windows[block.rows.start]) for block in blocks], distances[0]

    dk, dv = x.k.new_zeros(x.k.shape), x.v.new_zeros(x.v.shape)
    dk_gate = dk if k_gate is None else torch.zeros_like(dk)
    dpos_emb = pos_emb.new_zeros(pos_emb.shape)
    dq = x.q.new_empty(x.q.shape)
    dq_pos = dq if q_pos is None else torch.zeros_like(dq)
    grads = Gradients(dq, dk, dv, dk_gate, dq_pos, dpos_emb)
    blocks = list(eager_blocks.without_far_keys(x, blocks, far))
    n = len(Scores._fields)
    kept_scores = [Scores(*kept[i * n : (i + 1) * n]) if kept else None for i in range(len(blocks))]
    if far == k.size(2):
        for block, scores in zip(blocks, kept_scores, strict=True):
            _differentiate(x, block, far, scores, dout, None, grads)
    else:
        out = out.to(x.q.dtype).reshape(x.q.shape)
        window, _far, lse, near_share = stats.reshape(*x.q.shape[:2], 4, -1).unbind(2)
        near_dout = dout * near_share[..., None]
        for block, scores in zip(blocks, kept_scores, strict=True):
            _differentiate(x, block, far, scores, near_dout, out, grads)
        lse = lse.masked_fill(window > far, math.inf)  # leaves the kernel no weight in wide blocks
        far_dq, far_dk, far_dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dout[:, :, far:], x.q[:, :, far:], x.k[:, None, :-far], x.v[:, None, :-far], out[:, :, far:],
            lse[..., far:], dropout_p=0.0, is_causal=True, scale=scale,
        )  # fmt: skip
        grads.q[:, :, far:].add_(far_dq)
        grads.k[:, :-far].add_(far_dk[:, 0])
        grads.v[:, :-far].add_(far_dv[:, 0])

    dpos_emb[..., -1, :] = -dpos_emb.sum(-2)  # the last row was taken from every other
    optional = [
        None if like is None else _shaped_like(like, grad) for like, grad in [(k_gate, dk_gate), (q_pos, dq_pos)]
    ]
    return [_shaped_like(q, dq), _shaped_like(k, dk), _shaped_like(v, dv), dpos_emb, *optional]


def _differentiate(
    x: Heads, block: Block, far: int, kept: Scores | None, dout: Tensor, out: Tensor | None, grads: Gradients
) -> None:
    """Write a block's rows of dq and dz, and add to the other gradients. `out` is needed beside the flash kernel.

    What was kept must not change, since retain_graph reads it again.
    """
    queries, dout = x.q[:, :, block.rows].contiguous(), dout[:, :, block.rows]
    weights, gate_slope, whole, fraction, slope = kept or _score(x, block, far, queries, None)
    _add_to_keys(grads.v[:, block.keys], weights, dout)
    dscores = product(dout, x.v[:, block.keys].mT).mul_(weights)
    mean = (dscores if out is None else dout * out[:, :, block.rows]).sum(3, keepdim=True)
    dscores.addcmul_(weights, mean, value=-1)
    dbias = band(dscores, block.window)

    # Entry `whole` of z gets dbias · (1 - fraction), and the next one dbias · fraction.
    to_upper = fraction * dbias if kept else fraction.mul_(dbias)
    dz = dbias.new_zeros(*dbias.shape[:3], x.cap + 1)
    upper = torch.zeros_like(dz)
    dz.scatter_add_(3, whole, dbias)
    upper.scatter_add_(3, whole, to_upper)
    upper[..., -1] = 0  # so that nothing, not even a NaN, passes to the next row
    dz.sub_(upper).view(-1)[1:].add_(upper.view(-1)[:-1])
    dz[..., -1] = 0  # that column of z is the constant 0

    # A gate is in the count of its own key and of every older one.
    dgate = torch.mul(slope, dbias, out=to_upper).cumsum_(3)
    dlogits = dgate.mul_(gate_slope)
    if x.k_gate is x.k:
        dbias += dlogits
    dq = product(dscores, x.k[:, block.keys])
    _add_to_keys(grads.k[:, block.keys], dscores, queries, x.scale)
    if x.k_gate is not x.k:
        near = block.within(block.window)
        upright = queries.new_zeros(*queries.shape[:3], near.K)
        band(upright, block.window).copy_(dlogits)
        dq += product(upright, x.k_gate[:, near.keys])
        _add_to_keys(grads.k_gate[:, near.keys], upright, queries, x.scale)
    dq *= x.scale

    # z = q_pos · table
    q_pos = queries if x.q_pos is x.q else x.q_pos[:, :, block.rows].contiguous()
    dq_pos = dq if x.q_pos is x.q else torch.zeros_like(dq)
    _through_table(_ungrouped(x, dz), _ungrouped(x, q_pos), _ungrouped(x, dq_pos), x.table, grads.table)
    grads.q[:, :, block.rows] = dq
    grads.q_pos[:, :, block.rows] = dq_pos


def _through_table(dz: Tensor, queries: Tensor, dq: Tensor, table: Tensor, dtable: Tensor) -> None:
    """Add to dq and dtable. dz is (B, H, M, cap + 1), and queries and dq are (B, H, M, D)."""
    if table.ndim == 2:  # one product serves all heads
        dq.flatten(0, 2).addmm_(dz.flatten(0, 2), table)
        dtable.addmm_(dz.flatten(0, 2).T, queries.flatten(0, 2))
    else:
        dq += dz @ table
        dtable += (dz.mT @ queries).sum(0)


def _score(x: Heads, block: Block, far: int, queries: Tensor, lse: Tensor | None) -> Scores:
    """Also writes the block's rows of `lse`. If its window allows, keys from `far` back go to the flash kernel."""
    scores = logits = _masked_logits(x, block, queries, x.k)
    if x.k_gate is not x.k:
        logits = _masked_logits(x, block.within(block.window), queries, x.k_gate)
    if block.window <= far:
        _add_from_distance(scores, far, -math.inf)

    near_logits = band(logits, block.window)
    gate, gate_slope = (y.masked_fill(near_logits == -math.inf, 0) for y in in_torch(x.gate, True)(near_logits))
    count = gate.flip(3).cumsum_(3).flip(3)
    _add_from_distance(count, block.window, math.inf)  # a band that is not slanted may pass the reach
    if x.k_gate is not x.k:
        scores[..., -block.M].add_(count[..., 0].clamp(max=0))  # a NaN gate must show in the output,
    count = count.nan_to_num_(x.cap).clamp_(max=x.cap)  # and must not become a wild index

    z = _ungrouped(x, x.q_pos[:, :, block.rows].contiguous()) @ x.table.mT
    z = z.contiguous().view(*queries.shape[:3], -1)  # (N, G, M, cap + 1)
    slopes = torch.empty_like(z)
    torch.sub(z.view(-1)[1:], z.view(-1)[:-1], out=slopes.view(-1)[:-1])  # one long row is faster than many short
    slopes[..., -1] = 0

    whole, fraction = count.long(), count.frac_()
    below = z.gather(3, whole)
    near_scores = band(scores, block.window).add_(below)
    slope = torch.gather(slopes, 3, whole, out=below)
    near_scores.addcmul_(fraction, slope)
    if x.power is not None:
        capped = torch.ones_like(scores, dtype=torch.bool)
        band(capped, block.window).copy_(whole == x.cap)
        power = x.power[:, :, block.rows]
        total = (power * scores).masked_fill_(~capped, -math.inf).logsumexp(3, keepdim=True).nan_to_num_(neginf=0.0)
        scores = torch.where(capped, power * scores - total + total / power, scores)

    if lse is not None:
        lse[..., block.rows] = scores.amax(3)
    weights = torch.softmax(scores, 3, out=scores if scores.is_cpu else None)
    if lse is not None:
        lse[..., block.rows].sub_(weights.amax(3).log_())
    return Scores(weights, gate_slope, whole, fraction, slope)


def _masked_logits(x: Heads, block: Block, queries: Tensor, keys: Tensor) -> Tensor:
    logits = product(x.scale * queries, keys[:, block.keys].mT)
    logits[..., -block.M :].add_(block.future[: block.M, : block.M])
    if x.first_key is not None and block.seen_by_all > block.keys.start:
        index = torch.arange(block.keys.start, block.seen_by_all, device=logits.device)
        logits[..., : len(index)].masked_fill_(index < x.first_key[:, :, block.rows], -math.inf)
    return logits


def _add_from_distance(pairs: Tensor, distance: int, value: float) -> None:
    """Add to those of a block's pairs (N, G, M, K) whose key is so many tokens back, or more."""
    M, K = pairs.shape[2:]
    if distance < K:
        pairs[..., : K - distance].add_(pairs.new_full((M, K - distance), value).tril_(K - M - distance))


def _add_to_keys(total: Tensor, weights: Tensor, rows: Tensor, scale: float = 1.0) -> None:
    """total (N, K, D) += scale · weights (N, G, M, K) transposed, times rows (N, G, M, D)."""
    total.add_(weights.flatten(1, 2).mT.bmm(rows.flatten(1, 2)), alpha=scale)


def _as_heads(call: Call, gate: str) -> Heads:
    q, k, v, pos_emb, k_gate, q_pos, first_key, power, scale, reach = call
    (B, H, Tq, D), (_, H_kv, Tk, _) = q.shape, k.shape
    N, G, dtype = B * H_kv, H // H_kv, torch.promote_types(q.dtype, torch.float32)
    q = q.to(dtype).contiguous()
    k, v = k.to(dtype).flatten(0, 1).contiguous(), v.to(dtype).flatten(0, 1).contiguous()
    k_gate = k if k_gate is None else k_gate.to(dtype).flatten(0, 1).contiguous()
    q = q.view(N, G, Tq, D)
    q_pos = q if q_pos is None else q_pos.to(dtype).contiguous().view(q.shape)
    table, cap = (
        pos_emb - pos_emb[..., -1:, :],
        pos_emb.size(-2) - 1,
    )  # softmax ignores a constant, so z is 0 at the cap
    if power is not None:
        power = power.expand(B, Tq).repeat_interleave(H_kv, 0)[:, None, :, None]
    if first_key is not None:  # a query that sees no key is given its own, and its result is dropped
        own = torch.arange(Tk - Tq, Tk, device=q.device)
        first_key = first_key.clamp(min=0).minimum(own).repeat_interleave(H_kv, 0)[:, None, :, None]
    return Heads(q, k, v, k_gate, q_pos, table, power, first_key, scale, reach or Tk, cap, H, gate)


def _ungrouped(x: Heads, rows: Tensor) -> Tensor:
    """(N, G, M, C) as (B, H, M, C)."""
    return rows.view(-1, x.H, *rows.shape[2:])


def _sees_nothing(first_key: Tensor, Tk: int) -> Tensor:
    """(B, 1, Tq, 1)."""
    own = torch.arange(Tk - first_key.size(1), Tk, device=first_key.device)
    return (first_key > own)[:, None, :, None]


def _shaped_like(like: Tensor, x: Tensor) -> Tensor:
    return x.view(like.shape).to(like.dtype)
