"""How the eager path cuts its work into blocks of queries, and finds the keys that each block must count."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

FEW_QUERIES = 16  # so many count all their keys, which needs no host sync
FLASH_FROM = 1280  # on fewer far keys, the flash kernel's large tiles waste too much beside the diagonal


class Heads(NamedTuple):
    """A call's inputs in float32 or float64, as N = B·H_kv heads that each serve G query heads."""

    q: Tensor  # (N, G, Tq, D), scaled
    k: Tensor  # (N, Tk, D), as are v and k_gate
    v: Tensor
    k_gate: Tensor  # k itself, unless the gates have keys of their own
    z: Tensor  # (N, G, Tq, P), the logit of each whole position; 0 at the cap
    first_key: Tensor | None  # (N, 1, Tq, 1)
    reach: int


class Block(NamedTuple):
    """M queries of a few heads, and their K keys. The last key is the last query's own."""

    heads: slice
    rows: slice
    keys: slice
    seen_by_all: int  # first_key hides no key from this one on
    window: int  # a key so many tokens back, or more, is at the cap

    @property
    def queries(self) -> tuple[slice, slice, slice]:
        """The block's part of a tensor (N, G, Tq, ...)."""
        return self.heads, slice(None), self.rows

    def within(self, distance: int) -> "Block":
        """Without the keys that are so many tokens back, or more, for every row."""
        first_query = self.keys.stop - (self.rows.stop - self.rows.start)
        return self._replace(keys=slice(max(self.keys.start, first_query + 1 - distance), self.keys.stop))


def gates(logits: Tensor) -> Tensor:
    return logits.sigmoid()


def product(x: Tensor, y: Tensor) -> Tensor:
    """(N, G, M, A) times (N, A, C). A group's queries are stacked, so that its keys are never repeated."""
    N, G, M, A = x.shape
    return x.reshape(N, G * M, A).bmm(y).view(N, G, M, -1)


def band(x: Tensor, window: int) -> Tensor:
    """A slanted view of x (N, G, M, K) with each row's own window; all of x if some row has fewer keys."""
    N, G, M, K = x.shape
    first = K - M + 1 - window
    return x if first < 0 else x.as_strided((N, G, M, window), (G * M * K, M * K, K + 1, 1), first)


def block_shape(x: Heads) -> tuple[int, int]:
    """Heads and rows in a block."""
    (N, G, Tq, _), Tk = x.q.shape, x.k.size(1)
    if Tq <= FEW_QUERIES:
        return N, Tq
    if not x.q.is_cpu:  # large blocks need few launches
        return N, min(1024, max(32, 2**25 // (N * G * Tk)))
    # Small ones stay in the cache and waste little beside the diagonal, but each must keep the threads busy.
    return N, 32 if Tk <= 256 or N * G > 32 else 64


def cut(x: Heads) -> list[Block]:
    """The blocks, each with all the keys that it sees. The largest is first: the rest reuse its memory."""
    N, Tq, Tk = x.q.size(0), x.q.size(2), x.k.size(1)
    n_heads, n_rows = block_shape(x)
    skip_hidden = x.first_key is not None and (x.q.is_cpu or Tq > FEW_QUERIES)
    first_key = x.first_key[:, 0, :, 0].cpu().numpy() if x.first_key is not None and skip_hidden else None
    blocks = []
    for head in range(0, N, n_heads):
        for row in reversed(range(0, Tq, n_rows)):
            heads, rows = slice(head, head + n_heads), slice(row, min(row + n_rows, Tq))
            start, stop = 0, Tk - Tq + rows.stop
            seen_by_all = 0 if x.first_key is None else stop
            if first_key is not None:
                start = min(max(int(first_key[heads, rows].min()), 0), Tk - Tq + row)
                seen_by_all = min(int(first_key[heads, rows].max()), stop)
            blocks.append(Block(heads, rows, slice(start, stop), seen_by_all, min(stop - start, x.reach)))
    return blocks


def narrow_windows(x: Heads, blocks: list[Block]) -> list[Block]:
    """Give each block a window within which all its rows reach the cap, if there is one. One host sync a try."""
    if x.q.size(2) <= FEW_QUERIES:
        return blocks
    cap, blocks = x.z.size(3) - 1, list(blocks)
    first_try = int(2 * cap + 4 * cap**0.5) + 1  # enough if half of the gates are open
    tries = dict.fromkeys(range(len(blocks)), first_try)
    while tries := {i: window for i, window in tries.items() if _worth_trying(blocks[i], window)}:
        counts = torch.stack([_least_count(x, blocks[i], window) for i, window in tries.items()]).tolist()
        wider = {}
        for (i, window), count in zip(tries.items(), counts, strict=True):
            if count >= cap * 1.0001:  # with room for a sum that rounds otherwise
                blocks[i] = blocks[i]._replace(window=window)
            elif count > 0:
                wider[i] = int(1.1 * window * cap / count) + 1
        tries = wider
    return blocks


def _worth_trying(block: Block, window: int) -> bool:
    keys_of_first_row = block.keys.stop - block.keys.start - (block.rows.stop - block.rows.start) + 1
    return window <= keys_of_first_row and 1.3 * window < block.window


def _least_count(x: Heads, block: Block, window: int) -> Tensor:
    """Hidden keys count too: a row whose window has one needs no wider window."""
    keys = x.k_gate[block.heads, block.within(window).keys]
    return gates(band(product(x.q[block.queries], keys.mT), window)).sum(3).min()


def flash_distance(x: Heads, blocks: list[Block]) -> int:
    """From what distance on keys go to PyTorch's flash kernel; Tk if none do.

    It takes one distance for all rows. A block whose window is wider does all its keys itself, and the
    kernel's work on it is lost, so the distance is the least that leaves few such blocks.
    """
    Tq, Tk = x.q.size(2), x.k.size(1)
    if not x.q.is_cpu or x.first_key is not None or Tq != Tk:
        return Tk
    distance, lost = Tk, 0
    allowed = sum(block.keys.stop for block in blocks) / 16
    least = math.inf
    for block in sorted(blocks, key=lambda block: -block.window):
        cost = 8 * lost + len(blocks) * block.window  # in keys, summed over the blocks
        if lost <= allowed and cost < least and block.window + FLASH_FROM <= Tk:
            distance, least = block.window, cost
        lost += block.keys.stop
    return distance
