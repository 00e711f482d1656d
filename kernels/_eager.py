"""CoPE attention in plain PyTorch, a block of queries at a time, in memory linear in T.

Keys are reversed once, so that a count is a forward cumsum and the band is the start of a row.
Beyond the band every count is capped and the bias is zero. Backward recomputes each block.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import empty_heads


class Block(NamedTuple):
    """N heads, M queries, the K keys that they see, of which the first W are the band."""

    heads: slice
    rows: slice
    keys: slice
    attention: Tensor  # (N, M, K)
    gate: Tensor  # (N, M, W), as are the rest
    whole: Tensor  # the count's whole part,
    fraction: Tensor  # and what is left
    slope: Tensor  # z[whole + 1] - z[whole], and 0 at the cap


def block_shape(device: torch.device, Tq: int, Tk: int) -> tuple[int, int]:
    """Heads and queries per block: a CPU wants them in cache, a GPU wants few launches and host syncs."""
    rows, scores = (max(32, min(128, Tk // 256 * 16)), 2**19) if device.type == "cpu" else (512, 2**25)
    rows = min(rows, Tq)
    threads = torch.get_num_threads() if device.type == "cpu" else 1  # they share a batched product by heads
    return max(1, scores // (rows * Tk * threads)) * threads, rows


def blocks(q: Tensor, k: Tensor, z: Tensor, k_gate: Tensor | None) -> Iterator[Block]:
    """q (B·H, Tq, D) is scaled; k and k_gate (B·H, Tk, D) are reversed; z is (B·H, Tq, P)."""
    (BH, Tq, _), Tk, cap = q.shape, k.size(1), z.size(2) - 1
    n_heads, n_rows = block_shape(q.device, Tq, Tk)
    future = q.new_full((n_rows, n_rows), -math.inf).triu(1).flip(1)
    for head in range(0, BH, n_heads):
        reach = 3.0 * cap  # a guess at how many keys a row needs to reach the cap
        for row in range(0, Tq, n_rows):
            M = min(n_rows, Tq - row)
            heads, rows, keys = slice(head, head + n_heads), slice(row, row + M), slice(Tq - row - M, Tk)
            scores = q[heads, rows] @ k[heads, keys].mT
            scores[..., :M] += future[:M, -M:]
            while True:  # widen the band until every row is capped at its end
                W = min(M + int(reach), scores.size(2))
                logits = scores[..., :W]
                if k_gate is not None:
                    logits = q[heads, rows] @ k_gate[heads, keys][:, :W].mT
                    logits[..., :M] += future[:M, -M:]
                gate = logits.sigmoid()
                count = gate.cumsum(2)
                if scores.size(2) == W and (q.device.type != "cpu" or 3 * cap >= W):
                    break  # nothing lies beyond the band, so spare the host sync
                least = count[..., -1].min().item()
                reach = min(Tk, 1.1 * (W - M + 1) * cap / least + 8) if least > 0 else Tk
                if least >= cap or scores.size(2) == W:
                    break
            count = count.nan_to_num_(cap).clamp_(max=cap)  # a NaN must not become a wild index
            whole, fraction = count.long(), count.frac_()
            table = z[heads, rows]
            slope = table.diff(dim=2, append=table[..., -1:]).gather(2, whole)
            scores[..., :W] += table.gather(2, whole).addcmul_(fraction, slope)
            if k_gate is not None:
                scores[..., 0] += 0 * gate.sum(2)  # nor may a NaN gate go unnoticed
            yield Block(heads, rows, keys, scores.softmax(2), gate, whole, fraction, slope)


def flat(x: Tensor, like: Tensor, reverse: bool = False) -> Tensor:
    """(B, H, T, D) to (B·H, T, D), in the dtype of the counts."""
    x = x.to(like.dtype).flatten(0, 1)
    return x.flip(1) if reverse else x


def unflat(x: Tensor, like: Tensor, reverse: bool = False) -> Tensor:
    return empty_heads(like).copy_((x.flip(1) if reverse else x).view(like.shape))


def forward(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    Q, K, V = flat(q, z) * scale, flat(k, z, True), flat(v, z, True)
    G = None if k_gate is None else flat(k_gate, z, True)
    out = Q.new_empty(Q.shape)
    for b in blocks(Q, K, z.flatten(0, 1), G):
        out[b.heads, b.rows] = b.attention @ V[b.heads, b.keys]
    return unflat(out, q), z.new_zeros(*q.shape[:2], 4, q.size(2))  # backward needs no row statistics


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
    Q, K, V, dO = flat(q, z) * scale, flat(k, z, True), flat(v, z, True), flat(dout, z).contiguous()
    G = None if k_gate is None else flat(k_gate, z, True)
    dQ, dK, dV, dz = Q.new_empty(Q.shape), K.new_zeros(K.shape), V.new_zeros(V.shape), torch.zeros_like(z)
    dG = K.new_zeros(0 if G is None else K.shape)
    for b in blocks(Q, K, z.flatten(0, 1), G):
        rows, keys, W = (b.heads, b.rows), (b.heads, b.keys), b.gate.size(2)
        add_product(dV[keys], b.attention.mT, dO[rows])
        dscores = torch.ops.aten._softmax_backward_data(dO[rows] @ V[keys].mT, b.attention, 2, z.dtype)
        dbias = dscores[..., :W]

        # Entry `whole` gets dbias · (1 - fraction), and the next one dbias · fraction.
        dtable = dz.flatten(0, 1)[rows]
        upper = torch.zeros_like(dtable).scatter_add_(2, b.whole, b.fraction.mul_(dbias))
        dtable.scatter_add_(2, b.whole, dbias).sub_(upper)[..., 1:] += upper[..., :-1]

        # A gate is in the count of its own key and of every older one.
        dgate = b.slope.mul_(dbias).flip(2).cumsum_(2).flip(2)
        dlogits = torch.ops.aten.sigmoid_backward(dgate, b.gate)
        if G is None:
            dbias += dlogits
        dQ[rows] = dscores @ K[keys]
        add_product(dK[keys], dscores.mT, Q[rows])
        if G is not None:
            add_product(dQ[rows], dlogits, G[keys][:, :W])
            add_product(dG[keys][:, :W], dlogits.mT, Q[rows])
    dz[..., -1] = 0  # that column of z is the constant 0
    dk_gate = None if k_gate is None else unflat(dG, k_gate, True)
    return unflat(dQ.mul_(scale), q), unflat(dK, k, True), unflat(dV, v, True), dz, dk_gate


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b. On a slice, the fused form goes head by head, which pays only for large heads."""
    if total[0].numel() >= 2**16:
        total.baddbmm_(a, b)
    else:
        total += a @ b
