"""CoPE attention in plain PyTorch, a block of queries at a time, in memory linear in T.

Only a window of recent keys needs counts: before it, every count is capped and the bias is zero. Those far
keys form a smaller causal attention, which a CPU hands to PyTorch's flash kernel; the two parts merge by
their log-sum-exp. Backward recomputes each block.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import empty_heads


class Block(NamedTuple):
    """M queries of all N = B·H heads, and their K keys, of which the last W are the band."""

    rows: slice
    keys: slice
    scores: Tensor  # (N, M, K), masked and with the bias
    gate: Tensor  # (N, M, W), as are the rest
    whole: Tensor  # the count's whole part,
    fraction: Tensor  # and what is left
    slope: Tensor  # z[whole + 1] - z[whole], and 0 at the cap


def on_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu"


def uses_flash(q: Tensor, k: Tensor, window: int) -> bool:
    return FL and on_cpu(q) and window < q.size(1) == k.size(1)

FL=1;BUD=2**17;LO=32;HI=96
def windows(q: Tensor, k: Tensor, window: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block's rows, the keys in their windows, and a mask (M, W) that is -inf outside a row's own."""
    (N, Tq, _), Tk = q.shape, k.size(1)
    if on_cpu(q):  # stay in the cache
        M = min(HI, max(LO, BUD // (N * max(window, 256)) // 32 * 32))
    else:  # few launches
        M = min(1024, max(32, 2**25 // (N * Tk)))
    M = min(M, Tq)
    outside = q.new_full((M, M + window - 1), -math.inf)
    mask = outside.tril(-1) + outside.triu(window)
    for row in range(0, Tq, M):
        m = min(M, Tq - row)
        first = Tk - Tq + row - window + 1
        yield slice(row, row + m), slice(max(first, 0), first + m + window - 1), mask[:m, max(-first, 0) : m + window - 1]


def find_window(q: Tensor, k_gate: Tensor, cap: int) -> int:
    """A number of keys within which every row reaches the cap, or all of them. One host sync a try."""
    Tk, window = k_gate.size(1), int(2 * cap + 4 * cap**0.5) + 1  # enough if half of the gates are open
    while 1.5 * window < Tk:
        sums = [(q[:, rows] @ k_gate[:, keys].mT).add_(mask).sigmoid_().sum(2) for rows, keys, mask in windows(q, k_gate, window)]
        least = torch.cat(sums, 1)[:, window - Tk :].min().item()  # of the rows that have keys beyond it
        if least >= cap * 1.0001:  # with room for a sum that rounds otherwise
            return window
        window = int(min(Tk, 1.1 * window * cap / least + 1)) if least > 0 else Tk
    return Tk


def blocks(q: Tensor, k: Tensor, z: Tensor, k_gate: Tensor, window: int) -> Iterator[Block]:
    """q (N, Tq, D) is scaled; k and k_gate are (N, Tk, D); z is (N, Tq, P)."""
    cap, flash = z.size(2) - 1, uses_flash(q, k, window)
    slopes = torch.zeros_like(z)
    torch.sub(z[..., 1:], z[..., :-1], out=slopes[..., :-1])
    for rows, band, mask in windows(q, k, window):
        (M, W), keys = mask.shape, band if flash else slice(0, band.stop)
        scores = q[:, rows].bmm(k_gate[:, band].mT).add_(mask)
        gate = scores.sigmoid()
        count = gate.flip(2).cumsum_(2).flip(2)
        if k_gate is not k or not (flash or window == k.size(1)):
            scores = q[:, rows] @ k[:, keys].mT
            scores[..., -W:] += mask if flash else mask.triu(W - M + 1)
            scores[..., -1] += 0 * count[..., 0]  # a NaN gate must show in the output,
        count = count.nan_to_num_(cap).clamp_(max=cap)  # and must not become a wild index
        whole, fraction, table = count.long(), count.frac_(), z[:, rows]
        slope = slopes[:, rows].gather(2, whole)
        scores[..., -W:].add_(table.gather(2, whole)).addcmul_(fraction, slope)
        yield Block(rows, keys, scores, gate, whole, fraction, slope)


def exp_minus(scores: Tensor, shift: Tensor) -> Tensor:
    """exp(scores - shift), in place. On a CPU exp2 is several times faster, above all on -inf."""
    return scores.sub_(shift).mul_(math.log2(math.e)).exp2_()


def flat(x: Tensor, z: Tensor) -> Tensor:
    """(B, H, T, D) to (B·H, T, D), in the dtype of the counts."""
    return x.to(z.dtype).flatten(0, 1).contiguous()


def unflat(x: Tensor, like: Tensor) -> Tensor:
    return empty_heads(like).copy_(x.view(like.shape))


def forward(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    Q, K, V, Z = flat(q, z) * scale, flat(k, z), flat(v, z), flat(z, z)
    G = K if k_gate is None else flat(k_gate, z)
    window = find_window(Q, G, z.size(3) - 1)
    stats = z.new_full((*q.shape[:2], 4, q.size(2)), window)  # the log-sum-exp, then the window
    out, lse = torch.empty_like(Q), stats.flatten(0, 1)[:, 0, :, None]
    for b in blocks(Q, K, Z, G, window):
        top = b.scores.amax(2, keepdim=True)
        weights = exp_minus(b.scores, top)
        total = weights.sum(2, keepdim=True)
        torch.div(weights @ V[:, b.keys], total, out=out[:, b.rows])
        lse[:, b.rows] = total.log_().add_(top)
    if uses_flash(Q, K, window):
        far_out, far_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            Q[:, None, window:], K[:, None, :-window], V[:, None, :-window], is_causal=True, scale=1.0
        )
        out[:, window:].lerp_(far_out[:, 0], (far_lse.mT - lse[:, window:]).sigmoid_())
        lse[:, window:] = lse[:, window:].logaddexp(far_lse.mT)
    return unflat(out, q), stats


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    k_gate: Tensor | None,
    out: Tensor,
    stats: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    Q, K, V, Z, Out, dOut = flat(q, z) * scale, *(flat(x, z) for x in (k, v, z, out, dout))
    G = K if k_gate is None else flat(k_gate, z)
    window, lse = int(stats[0, 0, 1, 0]), stats.flatten(0, 1)[:, 0, :, None]
    dQ, dK, dV, dZ = torch.empty_like(Q), torch.zeros_like(K), torch.zeros_like(V), None
    buf = Z.new_zeros(Z.numel() + 1);dZ,dZ1=buf[:-1].view(Z.shape),buf[1:].view(Z.shape)
    dG = dK if G is K else torch.zeros_like(G)
    for b in blocks(Q, K, Z, G, window):
        W, queries, douts = b.gate.size(2), Q[:, b.rows], dOut[:, b.rows]
        weights = exp_minus(b.scores, lse[:, b.rows])
        dV[:, b.keys].add_(weights.mT @ douts)
        dscores = (douts @ V[:, b.keys].mT).sub_((douts * Out[:, b.rows]).sum(2, keepdim=True)).mul_(weights)
        dbias = dscores[..., -W:]

        # Entry `whole` of z gets dbias · (1 - fraction), and the next one dbias · fraction.
        upper = b.fraction.mul_(dbias)
        dZ[:, b.rows, :].scatter_add_(2, b.whole, dbias - upper)
        dZ1[:, b.rows, :].scatter_add_(2, b.whole, upper)

        # A gate is in the count of its own key and of every older one.
        dlogits = torch.ops.aten.sigmoid_backward(b.slope.mul_(dbias).cumsum_(2), b.gate)
        if G is K:
            dbias += dlogits
        dQ[:, b.rows] = dscores @ K[:, b.keys]
        dK[:, b.keys].add_(dscores.mT @ queries)
        if G is not K:
            dQ[:, b.rows].add_(dlogits @ G[:, b.keys][:, -W:])
            dG[:, b.keys][:, -W:].add_(dlogits.mT @ queries)
    if uses_flash(Q, K, window):
        late, early = (slice(None), None, slice(window, None)), (slice(None), None, slice(-window))
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dOut[late], Q[late], K[early], V[early], Out[late], lse[..., 0][late], 0.0, True, scale=1.0
        )
        for total, grad in zip((dQ[late], dK[early], dV[early]), grads, strict=True):
            total += grad
    dZ[..., -1] = 0  # that column of z is the constant 0
    dk_gate = None if k_gate is None else unflat(dG, k_gate)
    return unflat(dQ.mul_(scale), q), unflat(dK, k), unflat(dV, v), dZ.view(z.shape), dk_gate
