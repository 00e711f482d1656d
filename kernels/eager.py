"""CoPE attention in plain PyTorch, a block of queries at a time, in memory linear in T.

Only a window of recent keys needs counts: before it, every count is capped and the bias is zero. Those far
keys form a smaller causal attention. When it is long, a CPU hands it to PyTorch's flash kernel, and the two
parts merge by their log-sum-exp. Backward recomputes each block.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nanocope.kernels import eager_blocks
from nanocope.kernels.eager_blocks import Block, Heads, band, gates, product


class Scores(NamedTuple):
    """A block's M queries against its K keys, and against the W keys of each row's band."""

    scores: Tensor  # (N, G, M, K), masked and with the bias
    gate: Tensor  # (N, G, M, W), as are the rest
    whole: Tensor  # the count's whole part,
    fraction: Tensor  # and what is left
    slope: Tensor  # z[whole + 1] - z[whole], and 0 at the cap


def forward(
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
    first_key: Tensor | None, scale: float, reach: int | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and per query: the log-sum-exp, its block's window, and the flash kernel's distance."""
    x = _as_heads(q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach)
    blocks = eager_blocks.narrow_windows(x, eager_blocks.cut(x))
    far = eager_blocks.flash_distance(x, blocks)
    stats = x.q.new_full((*x.q.shape[:2], 4, q.size(2)), far)
    out, lse, window = torch.empty_like(x.q), stats[:, :, 0, :, None], stats[:, :, 1]

    for block, s in _score_blocks(x, blocks, far):
        top = s.scores.amax(3, keepdim=True).clamp_(min=torch.finfo(lse.dtype).min)  # a row may see no key
        weights = _exp_minus(s.scores, top)
        total = weights.sum(3, keepdim=True).clamp_(min=1)
        torch.div(product(weights, x.v[block.heads, block.keys]), total, out=out[block.queries])
        torch.add(total.log_(), top, out=lse[block.queries])
        window[block.queries] = block.window

    if far < k.size(2):
        far_out, far_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            x.q[:, :, far:], x.k[:, None, :-far], x.v[:, None, :-far], is_causal=True, scale=1.0
        )
        far_lse = far_lse.masked_fill(window[:, :, far:] > far, -math.inf)[..., None]  # wide blocks did their own
        out[:, :, far:].lerp_(far_out, (far_lse - lse[:, :, far:]).sigmoid_())
        lse[:, :, far:] = lse[:, :, far:].logaddexp(far_lse)
    return _shaped_like(q, out), stats.view(*q.shape[:2], 4, -1)


def backward(
    dout: Tensor, out: Tensor, stats: Tensor,
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
    first_key: Tensor | None, scale: float, reach: int | None, needs_dz: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    x = _as_heads(q, k, v, k_gate, pos_emb, z_extra, first_key, scale, reach)
    stats = stats.reshape(*x.q.shape[:2], 4, -1)
    blocks, far = eager_blocks.cut(x), k.size(2)
    if q.size(2) > eager_blocks.FEW_QUERIES or q.is_cpu:
        plan = stats[:, 0, 1:3].cpu().numpy()
        blocks = [block._replace(window=int(plan[block.heads.start, 0, block.rows.start])) for block in blocks]
        far = int(plan[0, 1, 0])
    lse, dout = stats[:, :, 0, :, None], dout.to(x.q.dtype).reshape(x.q.shape)
    dq, dk, dv, dz = torch.empty_like(x.q), x.k.new_zeros(x.k.shape), x.v.new_zeros(x.v.shape), torch.zeros_like(x.z)
    dk_gate = dk if k_gate is None else torch.zeros_like(dk)

    flash = far < k.size(2)
    if flash:
        out = out.to(x.q.dtype).reshape(x.q.shape)
    for block, s in _score_blocks(x, blocks, far):
        keys = block.heads, block.keys
        queries, douts = x.q[block.queries], dout[block.queries]
        weights = _exp_minus(s.scores, lse[block.queries])
        _add_to_keys(dv[keys], weights, douts)
        dscores = product(douts, x.v[keys].mT).mul_(weights)
        mean = (douts * out[block.queries] if flash else dscores).sum(3, keepdim=True)  # out is rounded
        dbias = band(dscores.addcmul_(weights, mean, value=-1), block.window)

        # Entry `whole` of z gets dbias · (1 - fraction), and the next one dbias · fraction.
        dtable = dz[block.queries]
        upper = torch.zeros_like(dtable).scatter_add_(3, s.whole, s.fraction.mul_(dbias))
        dtable.scatter_add_(3, s.whole, dbias).sub_(upper)[..., 1:].add_(upper[..., :-1])

        # A gate is in the count of its own key and of every older one.
        dlogits = torch.ops.aten.sigmoid_backward(s.slope.mul_(dbias).cumsum_(3), s.gate)
        if k_gate is None:
            dbias += dlogits
        torch.mul(product(dscores, x.k[keys]), scale, out=dq[block.queries])
        _add_to_keys(dk[keys], dscores, queries)
        if k_gate is not None:
            near = block.within(block.window).keys
            upright = queries.new_zeros(*queries.shape[:3], near.stop - near.start)
            band(upright, block.window).copy_(dlogits)
            dq[block.queries].add_(product(upright, x.k_gate[block.heads, near]), alpha=scale)
            _add_to_keys(dk_gate[block.heads, near], upright, queries)

    if flash:
        far_lse = lse[:, :, far:, 0].masked_fill(stats[:, :, 1, far:] > far, math.inf)  # no weight in wide blocks
        far_dq, far_dk, far_dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dout[:, :, far:], x.q[:, :, far:], x.k[:, None, :-far], x.v[:, None, :-far], out[:, :, far:], far_lse,
            dropout_p=0.0, is_causal=True, scale=1.0,
        )  # fmt: skip
        dq[:, :, far:].add_(far_dq, alpha=scale)
        dk[:, :-far].add_(far_dk[:, 0])
        dv[:, :-far].add_(far_dv[:, 0])

    # z = q · (pos_emb - its last row) + z_extra, and z's last column is the constant 0.
    dq, dz, dpos_emb = dq.view(q.shape), dz.view(*q.shape[:3], -1), None
    dz[..., -1] = 0
    if pos_emb is not None:
        dq += dz @ (pos_emb - pos_emb[..., -1:, :])
        dpos_emb = (dz.mT @ q.to(dz.dtype)).sum_to_size(pos_emb.shape)
        dpos_emb[..., -1, :] = -dpos_emb.sum(-2)
    return (
        _shaped_like(q, dq),
        _shaped_like(k, dk),
        _shaped_like(v, dv),
        None if k_gate is None else _shaped_like(k_gate, dk_gate),
        dpos_emb,
        dz if needs_dz else None,
    )


def _as_heads(
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor | None, z_extra: Tensor | None,
    first_key: Tensor | None, scale: float, reach: int | None,
) -> Heads:  # fmt: skip
    (B, H, Tq, D), (_, H_kv, Tk, _) = q.shape, k.shape
    N, G, dtype = B * H_kv, H // H_kv, torch.promote_types(q.dtype, torch.float32)
    q = q.to(dtype).contiguous()
    z = z_extra
    if pos_emb is not None:
        z = q @ (pos_emb - pos_emb[..., -1:, :]).mT  # softmax ignores a constant
        z = z if z_extra is None else z.add_(z_extra)
    assert z is not None
    z = z.to(dtype).expand(B, H, Tq, -1).reshape(N, G, Tq, -1)
    k, v = k.to(dtype).flatten(0, 1), v.to(dtype).flatten(0, 1)
    k_gate = k if k_gate is None else k_gate.to(dtype).flatten(0, 1)
    if first_key is not None:
        first_key = first_key.repeat_interleave(H_kv, 0)[:, None, :, None]
    return Heads(q.view(N, G, Tq, D) * scale, k, v, k_gate, z, first_key, reach or Tk)


def _score_blocks(x: Heads, blocks: list[Block], far: int) -> Iterator[tuple[Block, Scores]]:
    """Each block's scores. Keys from the distance `far` on are left out, unless its window is wider."""
    cap, most = x.z.size(3) - 1, max(block.rows.stop - block.rows.start for block in blocks)
    future = x.q.new_full((most, most), -math.inf).triu_(1)

    def masked_logits(block: Block, keys: Tensor) -> Tensor:
        logits = product(x.q[block.queries], keys[block.heads, block.keys].mT)
        M = logits.size(2)
        logits[..., -M:].add_(future[:M, :M])
        if x.first_key is not None and block.seen_by_all > block.keys.start:
            index = torch.arange(block.keys.start, block.seen_by_all, device=logits.device)
            logits[..., : len(index)].masked_fill_(index < x.first_key[block.queries], -math.inf)
        return logits

    for block in blocks:
        if block.window <= far:
            block = block.within(far)
        scores = logits = masked_logits(block, x.k)
        M, K = scores.shape[2:]
        if x.k_gate is not x.k:
            logits = masked_logits(block.within(block.window), x.k_gate)
        if block.window <= far < K:  # the oldest keys are far for some of these rows
            scores[..., : K - far].add_(future.T[:M, M - 1 - (K - far) : M - 1])

        gate = gates(band(logits, block.window))
        count = gate.flip(3).cumsum_(3).flip(3)
        if (beyond := gate.size(3) - block.window) > 0:  # an upright band passes the later rows' reach
            count[..., :beyond].sub_(future.T[:M, M - 1 - beyond : M - 1])
        if x.k_gate is not x.k:
            scores[..., -1] += 0 * gate.sum(3)  # a NaN gate must show in the output,
        count = count.nan_to_num_(cap).clamp_(max=cap)  # and must not become a wild index
        whole, fraction, table = count.long(), count.frac_(), x.z[block.queries]
        slopes = torch.zeros_like(table)
        torch.sub(table[..., 1:], table[..., :-1], out=slopes[..., :-1])
        slope = slopes.gather(3, whole)
        band(scores, block.window).add_(table.gather(3, whole)).addcmul_(fraction, slope)
        yield block, Scores(scores, gate, whole, fraction, slope)


def _add_to_keys(total: Tensor, weights: Tensor, rows: Tensor) -> None:
    """total (N, K, D) += weights (N, G, M, K) transposed, times rows (N, G, M, D)."""
    total.add_(weights.flatten(1, 2).mT.bmm(rows.flatten(1, 2)))


def _exp_minus(scores: Tensor, shift: Tensor) -> Tensor:
    """exp(scores - shift), in place. On a CPU exp2 is several times faster, above all on -inf."""
    return scores.sub_(shift).mul_(math.log2(math.e)).exp2_()


def _shaped_like(like: Tensor, x: Tensor) -> Tensor:
    return x.view(like.shape).to(like.dtype)
