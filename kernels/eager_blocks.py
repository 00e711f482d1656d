"""How the eager path cuts its work into blocks of queries, and finds the keys that each block must count."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nanocope.kernels.gate import in_torch

FEW_QUERIES = 16  # so many count all their keys, which needs no host sync
STEP = 32  # of the windows; a CPU does what is left of a row without vector instructions
FLASH_FROM = 1280  # on fewer far keys, the flash kernel's large tiles waste too much beside the diagonal
KEEP_BYTES = 100e6  # the most that a call keeps for its backward pass, which then need not compute it again


class Heads(NamedTuple):
    """A call's inputs in float32 or float64, as N = B·H_kv heads that each serve G query heads."""

    q: Tensor  # (N, G, Tq, D)
    k: Tensor  # (N, Tk, D), as are v and k_gate
    v: Tensor
    k_gate: Tensor  # k itself, unless the gates have keys of their own
    q_pos: Tensor  # q itself, unless others read the table
    table: Tensor  # (cap + 1, D) or (H, cap + 1, D), with a last row of 0
    power: Tensor | None  # (N, 1, Tq, 1)
    first_key: Tensor | None  # (N, 1, Tq, 1), from 0 to the query's own index
    scale: float
    reach: int
    cap: int
    H: int  # query heads in a batch row
    gate: str


class Block(NamedTuple):
    """M queries of every head, and their K keys. The last key is the last query's own."""

    rows: slice
    keys: slice
    seen_by_all: int  # first_key hides no key from this one on
    window: int  # a key so many tokens back, or more, is at the cap
    future: Tensor  # (M, M) or larger, -inf above the diagonal

    @property
    def M(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def K(self) -> int:
        return self.keys.stop - self.keys.start

    def within(self, distance: int) -> "Block":
        """Without the keys that are so many tokens back, or more, for every row."""
        start = max(self.keys.start, self.keys.stop - self.M + 1 - distance)
        return self._replace(keys=slice(start, self.keys.stop))

    def split(self, M: int) -> Iterator["Block"]:
        for row in reversed(range(self.rows.start, self.rows.stop, M)):
            stop = min(row + M, self.rows.stop)
            keys = slice(self.keys.start, self.keys.stop - (self.rows.stop - stop))
            yield self._replace(rows=slice(row, stop), keys=keys, seen_by_all=min(self.seen_by_all, keys.stop))


def product(x: Tensor, y: Tensor) -> Tensor:
    """(N, G, M, A) times (N, A, C). A group's queries are stacked, so that its keys are never repeated."""
    N, G, M, A = x.shape
    return x.reshape(N, G * M, A).bmm(y).view(N, G, M, -1)


def band(x: Tensor, window: int) -> Tensor:
    """A slanted view of x (N, G, M, K) with each row's own window; all of x if some row has fewer keys."""
    N, G, M, K = x.shape
    first = K - M + 1 - window
    return x if first < 0 else x.as_strided((N, G, M, window), (G * M * K, M * K, K + 1, 1), first)


def block_rows(x: Heads, keys: int) -> int:
    """The rows of a block that has about so many keys."""
    n_heads = x.q.size(0) * x.q.size(1)
    if not x.q.is_cpu:  # large blocks need few launches
        return min(1024, max(32, 2**25 // (n_heads * keys)))
    # Small ones stay in the cache and waste little beside the diagonal, but each must keep the threads busy.
    if n_heads <= 6 and keys < x.k.size(1):
        return 192
    if n_heads <= 12 and keys >= 512 and x.first_key is None:
        return 96
    return 64 if n_heads <= 64 else 32


def may_use_flash(x: Heads) -> bool:
    """The kernel scales its mask too, so a scale must be positive."""
    return x.q.is_cpu and x.first_key is x.power is None and x.scale > 0 and FLASH_FROM < x.q.size(2) == x.k.size(1)


def cut(x: Heads) -> list[Block]:
    """The blocks, each with all the keys that it sees. The largest is first: the rest reuse its memory."""
    Tq, Tk = x.q.size(2), x.k.size(1)
    M = Tq if Tq <= FEW_QUERIES else min(Tq, block_rows(x, FLASH_FROM if may_use_flash(x) else Tk))
    future = x.q.new_full((M, M), -math.inf).triu_(1)
    whole = Block(slice(0, Tq), slice(0, Tk), 0 if x.first_key is None else Tk, min(x.reach, Tk), future)
    blocks = list(whole.split(M))
    if x.first_key is None or Tq <= FEW_QUERIES:
        return blocks
    oldest, newest = torch.stack(x.first_key.flatten(1).aminmax(dim=0)).tolist()  # over the heads
    blocks = [
        block._replace(keys=slice(min(oldest[block.rows]), block.keys.stop), seen_by_all=max(newest[block.rows]))
        for block in blocks
    ]
    return sorted(blocks, key=lambda block: -block.K)


def narrow_windows(x: Heads, blocks: list[Block]) -> list[Block]:
    """Give each block a window within which all its rows reach the cap, if that saves work."""
    if x.q.size(2) <= FEW_QUERIES:
        return blocks
    guess = _rounded_up(2 * x.cap + 4 * x.cap**0.5 + 1)  # enough if half of the gates are open
    if len(blocks) < 8:
        return _search(x, blocks, guess)
    # Three blocks show where to start for the rest, and whether gates are too sparse for any window to do.
    scouts = _search(x, blocks[:3], guess)
    return scouts + _search(x, blocks[3:], min(block.window for block in scouts))


def _search(x: Heads, blocks: list[Block], guess: int) -> list[Block]:
    """Widen each block's guess until it does. One host sync a round."""
    blocks, tries = list(blocks), dict.fromkeys(range(len(blocks)), guess)
    while tries := {i: window for i, window in tries.items() if _worth_trying(blocks[i], window)}:
        counts = torch.stack([_least_count(x, blocks[i], window) for i, window in tries.items()]).tolist()
        wider = {}
        for (i, window), count in zip(tries.items(), counts, strict=True):
            if count >= x.cap * 1.0001:  # with room for a sum that rounds otherwise
                blocks[i] = blocks[i]._replace(window=window)
            elif count > 0:
                wider[i] = _rounded_up(min(1.05 * window * x.cap / count + 1, blocks[i].K))
        tries = wider
    return blocks


def _rounded_up(window: float) -> int:
    return STEP * math.ceil(window / STEP)


def _worth_trying(block: Block, window: int) -> bool:
    return window <= block.K - block.M + 1 and 1.5 * window < min(block.window, block.K)


def _least_count(x: Heads, block: Block, window: int) -> Tensor:
    """Hidden keys may count here: a row whose window holds one sees nothing beyond it."""
    logits = product(x.scale * x.q[:, :, block.rows], x.k_gate[:, block.within(window).keys].mT)
    return in_torch(x.gate)(band(logits, window)).sum(3).min()


def flash_distance(x: Heads, blocks: list[Block]) -> int:
    """From what distance on keys go to PyTorch's flash kernel; Tk if none do.

    The kernel takes one distance for all rows. A block with a wider window does all its keys itself, and the
    kernel's work on it is lost. So take the window that leaves the fewest pairs to do here.
    """
    Tk = x.k.size(1)
    if not may_use_flash(x):
        return Tk
    distance, least, lost = Tk, math.inf, 0
    affordable = sum(block.K for block in blocks) / 8
    for i, block in enumerate(sorted(blocks, key=lambda block: -block.window)):
        left = 3 * lost + (len(blocks) - i) * block.window  # the kernel is only a little faster, pair for pair
        if block.window + FLASH_FROM <= Tk and lost <= affordable and left < least:
            distance, least = block.window, left
        lost += block.K
    return distance


def without_far_keys(x: Heads, blocks: list[Block], far: int) -> Iterator[Block]:
    """What the flash kernel leaves to do."""
    Tk = x.k.size(1)
    for block in blocks:
        if block.window <= far < Tk:
            yield block.within(far)
        else:
            yield from block.split(block_rows(x, Tk))


def fit_to_keep(x: Heads, blocks: list[Block]) -> bool:
    size = x.q.element_size()
    total = 0
    for block in blocks:
        W = block.window if block.window <= block.K - block.M + 1 else block.K  # as in `band`
        total += block.M * (block.K * size + W * (3 * size + 8))  # the weights; three floats and an index
    return x.q.size(0) * x.q.size(1) * total <= KEEP_BYTES
