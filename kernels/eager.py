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

FLASH_FROM = 1280  # on fewer far keys, that kernel's large tiles waste too much beside the diagonal


class Block(NamedTuple):
    """M queries of all N = B·H heads, their K keys, and the W keys of each row's band."""

    rows: slice
    keys: slice
    near: slice  # the keys that are in some row's window
    scores: Tensor  # (N, M, K), masked and with the bias
    gate: Tensor  # (N, M, W), as are the rest
    whole: Tensor  # the count's whole part,
    fraction: Tensor  # and what is left
    slope: Tensor  # z[whole + 1] - z[whole], and 0 at the cap


def uses_flash(q: Tensor, k: Tensor, window: int) -> bool:
    return q.is_cpu and window + FLASH_FROM <= q.size(1) == k.size(1)


def block_rows(q: Tensor, Tk: int, window: int) -> int:
    N = q.size(0)
    if not q.is_cpu:  # large blocks need few launches
        return min(1024, max(32, 2**25 // (N * Tk)))
    # Small ones stay in the cache and waste little beside the diagonal, but each must keep the threads busy.
    return 32 if Tk <= 256 or N > 32 else 192 if N <= 4 and window < Tk else 64


def spans(q: Tensor, k: Tensor, window: int) -> Iterator[tuple[slice, slice]]:
    """Each block's rows, and the keys in their windows. The largest is first: the rest reuse its memory."""
    Tq, Tk = q.size(1), k.size(1)
    M = block_rows(q, Tk, window)
    for row in reversed(range(0, Tq, M)):
        stop = min(row + M, Tq)
        yield slice(row, stop), slice(max(0, Tk - Tq + row - window + 1), Tk - Tq + stop)


def band(x: Tensor, window: int) -> Tensor:
    """A slanted view of x (N, M, K) with each row's own window; all of x if some row has fewer keys."""
    N, M, K = x.shape
    first = K - M + 1 - window
    return x if first < 0 else x.as_strided((N, M, window), (M * K, K + 1, 1), first)


def gates(logits: Tensor) -> Tensor:
    return logits.sigmoid()


def find_window(q: Tensor, k_gate: Tensor, cap: int) -> int:
    """A number of keys within which every row reaches the cap, or else all of them. One host sync a try."""
    Tk, window = k_gate.size(1), int(2 * cap + 4 * cap**0.5) + 1  # enough if half of the gates are open
    while 1.5 * window < Tk:
        late = q[:, window - Tk :]  # the rows that have keys before their window
        logits = (late[:, rows].bmm(k_gate[:, keys].mT) for rows, keys in spans(late, k_gate, window))
        least = torch.cat([gates(band(x, window)).sum(2) for x in logits], 1).min().item()
        if least >= cap * 1.0001:  # with room for a sum that rounds otherwise
            return window
        window = int(min(Tk, 1.1 * window * cap / least + 1)) if least > 0 else Tk
    return Tk


def blocks(q: Tensor, k: Tensor, z: Tensor, k_gate: Tensor, window: int) -> Iterator[Block]:
    """q (N, Tq, D) is scaled; k and k_gate are (N, Tk, D); z is (N, Tq, P)."""
    cap, flash, most = z.size(2) - 1, uses_flash(q, k, window), min(block_rows(q, k.size(1), window), q.size(1))
    future = q.new_full((most, most), -math.inf).triu_(1)
    past = future.T.contiguous()
    for rows, near in spans(q, k, window):
        M, keys = rows.stop - rows.start, near if flash else slice(0, near.stop)
        scores = logits = q[:, rows].bmm(k[:, keys].mT)
        scores[..., -M:].add_(future[:M, :M])
        if flash and (far := scores.size(2) - window) > 0:  # keys that are far for some of these rows
            scores[..., :far].add_(past[:M, M - 1 - far : M - 1])
        if k_gate is not k:
            logits = q[:, rows].bmm(k_gate[:, near].mT)
            logits[..., -M:].add_(future[:M, :M])
        gate = gates(band(logits, window))
        count = gate.flip(2).cumsum_(2).flip(2)
        if k_gate is not k:
            scores[..., 0] += 0 * count[..., 0]  # a NaN gate must show in the output,
        count = count.nan_to_num_(cap).clamp_(max=cap)  # and must not become a wild index
        whole, fraction, table = count.long(), count.frac_(), z[:, rows]
        slopes = torch.zeros_like(table)
        torch.sub(table[..., 1:], table[..., :-1], out=slopes[..., :-1])
        slope = slopes.gather(2, whole)
        band(scores, window).add_(table.gather(2, whole)).addcmul_(fraction, slope)
        yield Block(rows, keys, near, scores, gate, whole, fraction, slope)


def exp_minus(scores: Tensor, shift: Tensor) -> Tensor:
    """exp(scores - shift), in place. On a CPU exp2 is several times faster, above all on -inf."""
    return scores.sub_(shift).mul_(math.log2(math.e)).exp2_()


def flat(x: Tensor, z: Tensor) -> Tensor:
    """(B, H, T, D) to (B·H, T, D), in the dtype of the counts."""
    return x.to(z.dtype).flatten(0, 1).contiguous()


def unflat(x: Tensor, like: Tensor) -> Tensor:
    return x.view(like.shape).to(like.dtype)


def forward(q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    Q, K, V, Z = flat(q, z) * scale, flat(k, z), flat(v, z), flat(z, z)
    G = K if k_gate is None else flat(k_gate, z)
    window = find_window(Q, G, z.size(3) - 1)
    stats = z.new_full((*q.shape[:2], 4, q.size(2)), window)  # the log-sum-exp, then the window
    out, lse = torch.empty_like(Q), stats.flatten(0, 1)[:, 0, :, None]
    for b in blocks(Q, K, Z, G, window):
        top = b.scores.amax(2, keepdim=True)
        weights = exp_minus(b.scores, top)
        total = weights.sum(2, keepdim=True)
        torch.div(weights.bmm(V[:, b.keys]), total, out=out[:, b.rows])
        torch.add(total.log_(), top, out=lse[:, b.rows])
    if uses_flash(Q, K, window):
        far_out, far_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            Q[:, None, window:], K[:, None, :-window], V[:, None, :-window], is_causal=True, scale=1.0
        )
        out[:, window:].lerp_(far_out[:, 0], (far_lse.mT - lse[:, window:]).sigmoid_())
        lse[:, window:] = lse[:, window:].logaddexp(far_lse.mT)
    return unflat(out, q), stats


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None,
    out: Tensor, stats: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    Q, K, V, Z, dOut = flat(q, z) * scale, *(flat(x, z) for x in (k, v, z, dout))
    G = K if k_gate is None else flat(k_gate, z)
    window, lse = int(stats[0, 0, 1, 0]), stats.flatten(0, 1)[:, 0, :, None]
    Out = flat(out, z) if uses_flash(Q, K, window) else None
    dQ, dK, dV, dZ = torch.empty_like(Q), torch.zeros_like(K), torch.zeros_like(V), torch.zeros_like(Z)
    dG = dK if G is K else torch.zeros_like(G)
    for b in blocks(Q, K, Z, G, window):
        queries, douts = Q[:, b.rows], dOut[:, b.rows]
        weights = exp_minus(b.scores, lse[:, b.rows])
        dV[:, b.keys].add_(weights.mT.bmm(douts))
        dscores = douts.bmm(V[:, b.keys].mT).mul_(weights)
        mean = (dscores if Out is None else douts * Out[:, b.rows]).sum(2, keepdim=True)  # out is rounded
        dbias = band(dscores.addcmul_(weights, mean, value=-1), window)

        # Entry `whole` of z gets dbias · (1 - fraction), and the next one dbias · fraction.
        dtable = dZ[:, b.rows]
        upper = torch.zeros_like(dtable).scatter_add_(2, b.whole, b.fraction.mul_(dbias))
        dtable.scatter_add_(2, b.whole, dbias).sub_(upper)[..., 1:].add_(upper[..., :-1])

        # A gate is in the count of its own key and of every older one.
        dlogits = torch.ops.aten.sigmoid_backward(b.slope.mul_(dbias).cumsum_(2), b.gate)
        if G is K:
            dbias += dlogits
        torch.mul(dscores.bmm(K[:, b.keys]), scale, out=dQ[:, b.rows])
        dK[:, b.keys].add_(dscores.mT.bmm(queries))
        if G is not K:
            upright = Q.new_zeros(*queries.shape[:2], b.near.stop - b.near.start)
            band(upright, window).copy_(dlogits)
            dQ[:, b.rows].add_(upright.bmm(G[:, b.near]), alpha=scale)
            dG[:, b.near].add_(upright.mT.bmm(queries))
    if Out is not None:
        late, early = (slice(None), None, slice(window, None)), (slice(None), None, slice(-window))
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dOut[late], Q[late], K[early], V[early], Out[late], lse[..., 0][late], 0.0, True, scale=1.0
        )
        dQ[late].add_(grads[0], alpha=scale)
        dK[early].add_(grads[1])
        dV[early].add_(grads[2])
    dZ[..., -1] = 0  # that column of z is the constant 0
    dk_gate = None if k_gate is None else unflat(dG, k_gate)
    return unflat(dQ, q), unflat(dK, k), unflat(dV, v), dZ.view(z.shape), dk_gate
