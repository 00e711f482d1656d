"""One query for each head, as in sampling. The keys are split among programs, so that a long text fills the card.

Keys are taken by their distance from the query. Nothing that changes as a text grows is compiled in.
"""

import triton
import triton.language as tl

from nanocope.kernels.triton_forward import corrected
from nanocope.kernels.triton_table import embeddings
from nanocope.kernels.triton_tile import HUGE, LOG2E, NEVER, select

KEYS = tl.constexpr(64)  # of one program
PARTS = tl.constexpr(64)  # that a program merges in one step


@triton.jit
def find_part(H: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """This program's batch index, head and part."""
    head = tl.program_id(0) // parts
    return (head // H).to(tl.int64), head % H, tl.program_id(0) % parts


@triton.jit
def load_rows(X: tl.tuple, tokens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """(len(tokens), width) in float32, and zeros for a token before the first."""
    channel = tl.arange(0, C.width)[None, :]
    mask = (tokens[:, None] >= 0) & (channel < C.head_size)
    return tl.load(X[0] + tokens[:, None] * X[1] + channel, mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["H", "group", "Tk", "parts", "tables", "P"])
def count_kernel(
    Q: tl.tuple, K: tl.tuple, KGate: tl.tuple, QPos: tl.tuple, Keys: tl.tensor, Totals: tl.tensor,
    PosEmb: tl.tensor, tables: tl.tensor, P: tl.tensor,
    H: tl.tensor, group: tl.tensor, Tk: tl.tensor, parts: tl.tensor, scale: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """A part's logits and its own counts. No count passes its distance + 1, so the parts can share out z as well."""
    batch, head, part = find_part(H, parts)
    distance, only = part * KEYS + tl.arange(0, KEYS), tl.zeros([1], tl.int32)
    q = load_rows(select(Q, batch, head), only, C)  # (1, width)
    s = tl.sum(q * load_rows(select(K, batch, head // group), Tk - 1 - distance, C), 1) * (scale * LOG2E)
    s_gate = s
    if C.k_gate:
        s_gate = tl.sum(q * load_rows(select(KGate, batch, head // group), Tk - 1 - distance, C), 1) * (scale * LOG2E)
    g, _ = C.gate(s_gate, C.ptx)

    Keys += (batch * H + head) * 3 * parts * KEYS + distance
    tl.store(Keys, s)
    tl.store(Keys + parts * KEYS, tl.cumsum(g, 0))
    tl.store(Totals + tl.program_id(0), tl.sum(g))
    if part * KEYS < P:
        q_pos = load_rows(select(QPos, batch, head), only, C) if C.q_pos else q
        table = PosEmb + (head % tables).to(tl.int64) * P * C.head_size, P
        tl.store(Keys + 2 * parts * KEYS, tl.sum(q_pos * embeddings(table, distance, C), 1))


@triton.jit(do_not_specialize=["H", "group", "Tk", "parts", "P", "reach", "FirstKey", "Power", "masked", "correcting"])
def attend_kernel(
    V: tl.tuple, Keys: tl.tensor, Totals: tl.tensor, Parts: tl.tensor, P: tl.tensor, reach: tl.tensor,
    FirstKey: tl.tensor, masked: tl.tensor, Power: tl.tensor, correcting: tl.tensor,
    H: tl.tensor, group: tl.tensor, Tk: tl.tensor, parts: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Two softmaxes over a part's keys: of those below the cap, and of those at it."""
    batch, head, part = find_part(H, parts)
    distance = part * KEYS + tl.arange(0, KEYS)
    v = load_rows(select(V, batch, head // group), Tk - 1 - distance, C)  # (KEYS, width)

    # Positions, on top of the nearer parts' gates.
    so_far, nearer = 0.0, 0
    while (nearer < part) & (so_far < P - 1):
        i = nearer + tl.arange(0, 512)
        so_far += tl.sum(tl.load(Totals + (batch * H + head) * parts + i, i < part, other=0.0))
        nearer += 512
    Logits = Keys + (batch * H + head) * 3 * parts * KEYS
    Counts, Z = Logits + parts * KEYS, Logits + 2 * parts * KEYS
    p = so_far + tl.load(Counts + distance)

    visible = Tk - 1 - distance >= tl.maximum(tl.load(FirstKey + batch, masked != 0, other=0), 0)
    near = visible & (p < P - 1) & (distance < reach)
    n = tl.where(near, p, 0.0).to(tl.int32)
    below, above = tl.load(Z + n, near, other=0.0), tl.load(Z + n + 1, near, other=0.0)
    s = tl.load(Logits + distance) + (below + (p - n) * (above - below)) * LOG2E

    power = tl.load(Power + batch, correcting != 0, other=1.0)
    channel = tl.arange(0, C.width)
    for capped in tl.static_range(2):
        logits = tl.where(visible & ~near, s * power, NEVER) if capped else tl.where(near, s, NEVER)
        peak = tl.maximum(tl.max(logits), -HUGE)
        weights = tl.exp2(logits - peak)
        Part = Parts + (tl.program_id(0).to(tl.int64) * 2 + capped) * (C.width + 2)
        tl.store(Part + channel, tl.sum(weights[:, None] * v, 0))
        tl.store(Part + C.width, peak)
        tl.store(Part + C.width + 1, tl.sum(weights))


@triton.jit
def merge(Parts: tl.tensor, parts: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """One softmax from those of all parts, as (output, maximum, sum) of a block with one row."""
    acc, peak, total = tl.zeros([1, C.width], tl.float32), tl.full([1], -HUGE, tl.float32), tl.zeros([1], tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)
        Part = Parts + part * 2 * (C.width + 2)
        outputs = tl.load(Part[:, None] + tl.arange(0, C.width), part[:, None] < parts, other=0.0)  # (PARTS, width)
        peaks = tl.load(Part + C.width, part < parts, other=-HUGE)
        old_peak, peak = peak, tl.maximum(peak, tl.max(peaks))
        shares, decay = tl.exp2(peaks - peak), tl.exp2(old_peak - peak)
        acc = acc * decay[:, None] + tl.sum(shares[:, None] * outputs, 0)
        total = total * decay + tl.sum(shares * tl.load(Part + C.width + 1, part < parts, other=0.0))
    return acc, peak, total


@triton.jit(do_not_specialize=["H", "parts", "Power", "correcting"])
def merge_kernel(
    Out: tl.tuple, Parts: tl.tensor, Power: tl.tensor, correcting: tl.tensor, H: tl.tensor, parts: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """A head's output."""
    batch, head, _ = find_part(H, 1)
    Parts += tl.program_id(0).to(tl.int64) * parts * 2 * (C.width + 2)
    power = tl.load(Power + batch, correcting != 0, other=1.0)
    acc, _, total = corrected(merge(Parts, parts, C), merge(Parts + C.width + 2, parts, C), power)
    channel = tl.arange(0, C.width)[None, :]
    out = acc / tl.where(total == 0, 1.0, total)[:, None]  # a query that sees no key gives zeros
    tl.store(select(Out, batch, head)[0] + channel, out, channel < C.head_size)
