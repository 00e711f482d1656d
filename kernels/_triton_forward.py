"""The fused forward pass: CoPE from the diagonal until every count is capped, then flash attention."""

import triton
import triton.language as tl

from ._triton_tile import LOG2E, dot, interpolate, load, locate, logits_and_gates, positions, select, store


@triton.jit
def softmax_step(state: tuple, x: tl.tensor, factor: tl.tensor, v: tl.tensor, C: tl.constexpr) -> tuple:
    """Fold base-2 logits x * factor, for factor >= 0, into the running (output, row maximum, row sum)."""
    acc, old_peak, total = state
    peak = tl.maximum(old_peak, tl.max(x, 1) * factor)
    weights, decay = tl.exp2(x * factor - peak[:, None]), tl.exp2(old_peak - peak)
    return dot(weights, v, acc * decay[:, None], C), peak, total * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["H", "Tq", "Tk", "P"])
def forward_kernel(
    Q: tuple, K: tuple, V: tuple, KGate: tuple, Out: tuple, Z: tl.tensor, Stats: tl.tensor,
    H: tl.tensor, Tq: tl.tensor, Tk: tl.tensor, P: tl.tensor, scale: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block of queries."""
    head, first = locate(Tq, C)
    K, V, KGate = select(K, head, H), select(V, head, H), select(KGate, head, H)
    rows = first + tl.arange(0, C.block)
    Z += (head * Tq + tl.minimum(rows, Tq - 1)) * P
    q = load(select(Q, head, H), first, C.block, Tq, C)  # (block, width)

    # The maximum starts finite, because a row may see nothing in the first tiles.
    zeros = tl.zeros([C.block], tl.float32)
    state = tl.zeros([C.block, C.width], tl.float32), zeros - 1e30, zeros
    # Counts are so wide that the backward pass can take the tiles off again. Rows past the end start capped.
    count = tl.where(rows < Tq, 0, P).to(tl.float64)

    # The band, right to left. A row counts nothing before its diagonal and P >= 2, so the band
    # holds every tile that the causal mask touches.
    edge = tl.cdiv(tl.minimum(first + C.block, Tq) + Tk - Tq, C.block) * C.block
    while (edge > 0) & (tl.max((count < P - 1).to(tl.int32)) > 0):
        for step in tl.range(0, C.block, C.band, num_stages=1):
            start = edge - C.band - step
            k, v = load(K, start, C.band, Tk, C), load(V, start, C.band, Tk, C)  # (band, width)
            k_gate = load(KGate, start, C.band, Tk, C) if C.gate_keys else k
            visible = tl.arange(0, C.band)[None, :] <= (rows + Tk - Tq - start)[:, None]
            s, g = logits_and_gates(q, k, k_gate, visible, scale, C)  # (block, band)
            bias, _, _, _ = interpolate(Z, positions(g, count, C), P, C)
            state = softmax_step(state, s + bias * LOG2E, 1.0, v, C)
            count += tl.sum(g, 1).to(tl.float64)
        edge -= C.block

    # The far region: no mask, no gates, no bias.
    for start in range(0, edge, C.far):
        s = dot(q, load(K, start, C.far, None, C).T, None, C)  # (block, far)
        state = softmax_step(state, s, scale * LOG2E, load(V, start, C.far, None, C), C)

    acc, peak, total = state
    high = count.to(tl.float32)
    total += 0 * high  # the lookup swallows a NaN gate; this brings it out
    store(select(Out, head, H), first, acc / total[:, None], Tq, C)
    Stats += head * 4 * Tq + rows
    tl.store(Stats, peak + tl.log2(total), rows < Tq)
    tl.store(Stats + Tq, edge.to(tl.float32), rows < Tq)
    tl.store(Stats + 2 * Tq, high, rows < Tq)
    tl.store(Stats + 3 * Tq, (count - high).to(tl.float32), rows < Tq)
