"""The compile report's yardstick: the three unmasked loops of flash attention, with no CoPE.

It shares no code with the real kernels, so that it cannot share their overheads. It is for compiling
only: it takes one head and has no diagonal.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["T"])
def flash_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    Result: tl.tensor, stride: tl.tensor, T: tl.tensor, scale: tl.tensor, LOOP: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    mine, step = tl.program_id(0) * C.block + tl.arange(0, C.block), tl.arange(0, C.far)
    channel = tl.arange(0, C.width)[None, :]
    own, other = mine[:, None] * stride + channel, step[:, None] * stride + channel
    mask = channel < C.head_size
    acc = tl.zeros([C.block, C.width], tl.float32)

    if LOOP == "forward":
        q = tl.load(Q + own, mask)
        total = tl.zeros([C.block], tl.float32)
        old_peak = total - float("inf")
        for start in range(0, T, C.far):
            k, v = tl.load(K + start * stride + other, mask), tl.load(V + start * stride + other, mask)
            s = tl.dot(q, k.T, input_precision=C.precision)
            peak = tl.maximum(old_peak, tl.max(s, 1) * scale)
            p, decay = tl.exp2(s * scale - peak[:, None]), tl.exp2(old_peak - peak)
            acc = tl.dot(p.to(v.dtype), v, acc * decay[:, None], input_precision=C.precision)
            old_peak, total = peak, total * decay + tl.sum(p, 1)
        acc /= total[:, None]
    elif LOOP == "dq":
        q, dout = tl.load(Q + own, mask), tl.load(DOut + own, mask)
        lse, delta = tl.load(Lse + mine)[:, None], tl.load(Delta + mine)[:, None]
        for start in range(0, T, C.far):
            k, v = tl.load(K + start * stride + other, mask), tl.load(V + start * stride + other, mask)
            p = tl.exp2(tl.dot(q, k.T, input_precision=C.precision) * scale - lse)
            ds = p * (tl.dot(dout, v.T, input_precision=C.precision) - delta)
            acc = tl.dot(ds.to(k.dtype), k, acc, input_precision=C.precision)
    else:
        k, v, dv = tl.load(K + own, mask), tl.load(V + own, mask), acc
        for start in range(0, T, C.far):
            real = step < T - start  # the last queries are ragged, and unlike the last keys not on a diagonal
            q = tl.load(Q + start * stride + other, mask & real[:, None], 0.0)
            dout = tl.load(DOut + start * stride + other, mask & real[:, None], 0.0)
            lse, delta = tl.load(Lse + start + step), tl.load(Delta + start + step)
            p = tl.exp2(tl.dot(k, q.T, input_precision=C.precision) * scale - lse[None, :])
            dv = tl.dot(p.to(v.dtype), dout, dv, input_precision=C.precision)
            ds = p * (tl.dot(v, dout.T, input_precision=C.precision) - delta[None, :])
            acc = tl.dot(ds.to(k.dtype), q, acc, input_precision=C.precision)
        tl.store(V + own, dv, mask)
    tl.store(Result + own, acc, mask)
