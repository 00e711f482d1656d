"""CoPE attention in plain PyTorch, a block of queries at a time, in memory linear in T.

Only a window of recent keys needs counts: before it, every count is capped and the bias is zero. Those far
keys form a smaller causal attention. When it is long, a CPU hands it to PyTorch's flash kernel, and the two
parts merge by their log-sum-exp. Backward recomputes each block, unless the call was small enough to keep them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanocope.kernels import eager_blocks
from nanocope.kernels.eager_blocks import Block, Heads, band, gates, product

aten = torch.ops.aten


class Scores(NamedTuple):
    """A block's M queries against its K keys, and against the W keys of each row's band."""

    weights: Tensor  # (N, G, M, K), after the softmax
    gate: Tensor  # (N, G, M, W), as are the rest
    whole: Tensor  # the count's whole part,
    fraction: Tensor  # and what is left
    slope: Tensor  # z[whole + 1] - z[whole], and 0 at the cap


class Gradients(NamedTuple):
    """Shaped as in `Heads`."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_gate: Tensor
    table: Tensor | None
    z_extra: Tensor | None


def one_query(
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
    first_key: Tensor | None, scale: float, reach: int | None,
) -> Tensor:  # fmt: skip
    """Decoding: one row of the equations. It needs no blocks and no host sync."""
    (B, H, _, D), (_, H_kv, Tk, _) = q.shape, k.shape
    like, dtype = q, torch.promote_types(q.dtype, torch.float32)
    q = q.to(dtype)
    z = _position_logits(q, pos_emb, z_extra).reshape(B * H_kv, H // H_kv, -1)  # (N, G, P)
    q = (q * scale).reshape(B * H_kv, H // H_kv, D)
    scores = logits = q.bmm(k.to(dtype).flatten(0, 1).mT)  # (N, G, Tk)
    if k_gate is not None:
        logits = q.bmm(k_gate.to(dtype).flatten(0, 1).mT)

    cap = z.size(2) - 1
    count = gates(logits).flip(2).cumsum(2).flip(2).clamp(max=cap)
    if reach is not None and reach < Tk:
        count = F.pad(count[..., -reach:], (Tk - reach, 0), value=cap)
    whole = count.long().clamp(0, cap)  # a NaN must not become a wild index
    scores = scores + torch.lerp(z.gather(2, whole), z.gather(2, (whole + 1).clamp(max=cap)), count.frac())

    if first_key is None:
        weights = scores.softmax(2)
    else:
        hidden = torch.arange(Tk, device=q.device) < first_key.repeat_interleave(H_kv, 0)[:, None]
        weights = scores.masked_fill(hidden, torch.finfo(dtype).min).softmax(2).masked_fill(hidden, 0)
    return _shaped_like(like, weights.bmm(v.to(dtype).flatten(0, 1)))


def forward(
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
    first_key: Tensor | None, scale: float, reach: int | None, keep: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The output, four numbers for each query, and with `keep`, the tensors of all blocks' Scores if they fit.

    The numbers are its block's window, the distance from which keys went to the flash kernel, and if any did, the
    log-sum-exp and the share of the weight that the other keys have.
    """
    x = _as_heads(q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach)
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
    return out, stats.view(*q.shape[:2], 4, -1), *kept


def backward(
    dout: Tensor, out: Tensor, stats: Tensor,
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
    first_key: Tensor | None, scale: float, reach: int | None, needs_dz: bool, kept: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    x = _as_heads(q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach)
    if first_key is not None:
        dout = dout.masked_fill(_sees_nothing(first_key, k.size(2)), 0)
    dout = dout.to(x.q.dtype).contiguous().view(x.q.shape)
    blocks, far = eager_blocks.cut(x), k.size(2)
    if q.size(2) > eager_blocks.FEW_QUERIES:  # the forward pass's plan
        windows, distances = stats[0, 0, :2].long().tolist()
        blocks, far = [block._replace(window=windows[block.rows.start]) for block in blocks], distances[0]

    dk, dv = x.k.new_zeros(x.k.shape), x.v.new_zeros(x.v.shape)
    dk_gate = dk if k_gate is None else torch.zeros_like(dk)
    dpos_emb = None if pos_emb is None else torch.zeros_like(pos_emb)
    dz = x.q.new_empty(*q.shape[:3], x.cap + 1) if needs_dz else None
    grads = Gradients(x.q.new_empty(x.q.shape), dk, dv, dk_gate, dpos_emb, dz)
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

    if dpos_emb is not None:  # the last row was taken from every other
        dpos_emb[..., -1, :] = -dpos_emb.sum(-2)
    dq, dk, dv = _shaped_like(q, grads.q), _shaped_like(k, dk), _shaped_like(v, dv)
    return dq, dk, dv, None if k_gate is None else _shaped_like(k_gate, dk_gate), dpos_emb, dz


def _differentiate(
    x: Heads, block: Block, far: int, kept: Scores | None, dout: Tensor, out: Tensor | None, grads: Gradients
) -> None:
    """Write a block's rows of dq and dz, and add to the other gradients. `out` is needed beside the flash kernel.

    What was kept must not change, since retain_graph reads it again.
    """
    queries, dout = x.q[:, :, block.rows].contiguous(), dout[:, :, block.rows]
    weights, gate, whole, fraction, slope = kept or _score(x, block, far, queries, None)
    _add_to_keys(grads.v[:, block.keys], weights, dout)
    dscores = product(dout, x.v[:, block.keys].mT).mul_(weights)
    mean = (dscores if out is None else dout * out[:, :, block.rows]).sum(3, keepdim=True)
    dscores.addcmul_(weights, mean, value=-1)
    dbias = band(dscores, block.window)

    # Entry `whole` of z gets dbias · (1 - fraction), and the next one dbias · fraction.
    to_upper = fraction * dbias if kept else fraction.mul_(dbias)
    dz, upper = dbias.new_zeros(2, *dbias.shape[:3], x.cap + 1)
    dz.scatter_add_(3, whole, dbias)
    upper.scatter_add_(3, whole, to_upper)
    upper[..., -1] = 0  # so that nothing, not even a NaN, passes to the next row
    dz.sub_(upper).view(-1)[1:].add_(upper.view(-1)[:-1])
    dz[..., -1] = 0  # that column of z is the constant 0

    # A gate is in the count of its own key and of every older one.
    dgate = torch.mul(slope, dbias, out=to_upper).cumsum_(3)
    dlogits = aten.sigmoid_backward.grad_input(dgate, gate, grad_input=dgate)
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

    # z = q · table + z_extra
    if x.table is not None and grads.table is not None:
        _through_table(_ungrouped(x, dz), _ungrouped(x, queries), _ungrouped(x, dq), x.table, grads.table)
    if grads.z_extra is not None:
        grads.z_extra[:, :, block.rows] = _ungrouped(x, dz)
    grads.q[:, :, block.rows] = dq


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

    gate = gates(band(logits, block.window))
    count = gate.flip(3).cumsum_(3).flip(3)
    _add_from_distance(count, block.window, math.inf)  # a band that is not slanted may pass the reach
    if x.k_gate is not x.k:
        scores[..., -block.M].add_(count[..., 0].clamp(max=0))  # a NaN gate must show in the output,
    count = count.nan_to_num_(x.cap).clamp_(max=x.cap)  # and must not become a wild index

    z_extra = None if x.z_extra is None else x.z_extra[:, :, block.rows]
    z = _position_logits(_ungrouped(x, queries), x.table, z_extra)
    z = z.contiguous().view(*queries.shape[:3], -1)  # (N, G, M, cap + 1)
    slopes = torch.empty_like(z)
    torch.sub(z.view(-1)[1:], z.view(-1)[:-1], out=slopes.view(-1)[:-1])  # one long row is faster than many short
    slopes[..., -1] = 0

    whole, fraction = count.long(), count.frac_()
    below = z.gather(3, whole)
    near_scores = band(scores, block.window).add_(below)
    slope = torch.gather(slopes, 3, whole, out=below)
    near_scores.addcmul_(fraction, slope)

    if lse is not None:
        lse[..., block.rows] = scores.amax(3)
    weights = torch.softmax(scores, 3, out=scores if scores.is_cpu else None)
    if lse is not None:
        lse[..., block.rows].sub_(weights.amax(3).log_())
    return Scores(weights, gate, whole, fraction, slope)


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


def _as_heads(
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
    first_key: Tensor | None, scale: float, reach: int | None,
) -> Heads:  # fmt: skip
    (B, H, Tq, D), (_, H_kv, Tk, _) = q.shape, k.shape
    N, G, dtype = B * H_kv, H // H_kv, torch.promote_types(q.dtype, torch.float32)
    q = q.to(dtype).contiguous()
    k, v = k.to(dtype).flatten(0, 1).contiguous(), v.to(dtype).flatten(0, 1).contiguous()
    k_gate = k if k_gate is None else k_gate.to(dtype).flatten(0, 1).contiguous()
    table, cap = None, 0
    if pos_emb is not None:  # softmax ignores a constant, so let z be 0 at the cap
        table, cap = pos_emb - pos_emb[..., -1:, :], pos_emb.size(-2) - 1
    if z_extra is not None:
        z_extra, cap = z_extra.expand(B, H, Tq, -1), z_extra.size(3) - 1
    if first_key is not None:  # a query that sees no key is given its own, and its result is dropped
        own = torch.arange(Tk - Tq, Tk, device=q.device)
        first_key = first_key.clamp(min=0).minimum(own).repeat_interleave(H_kv, 0)[:, None, :, None]
    return Heads(q.view(N, G, Tq, D), k, v, k_gate, table, z_extra, first_key, scale, reach or Tk, cap, H)


def _ungrouped(x: Heads, rows: Tensor) -> Tensor:
    """(N, G, M, C) as (B, H, M, C)."""
    return rows.view(-1, x.H, *rows.shape[2:])


def _position_logits(q: Tensor, pos_emb: Tensor | None, z_extra: Tensor | None) -> Tensor:
    """z, (B, H, Tq, P)."""
    if pos_emb is None:
        assert z_extra is not None
        return z_extra.to(q.dtype).expand(*q.shape[:3], -1)
    z = q @ pos_emb.mT
    return z if z_extra is None else z + z_extra


def _sees_nothing(first_key: Tensor, Tk: int) -> Tensor:
    """(B, 1, Tq, 1)."""
    own = torch.arange(Tk - first_key.size(1), Tk, device=first_key.device)
    return (first_key > own)[:, None, :, None]


def _shaped_like(like: Tensor, x: Tensor) -> Tensor:
    return x.view(like.shape).to(like.dtype)
