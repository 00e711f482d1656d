"""How the eager path cuts its work into blocks of queries, and finds the keys that each block must count."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nanocope.kernels.call import Call
from nanocope.kernels.gate import in_torch

FEW_QUERIES = 16  # so many count all their keys, and so never wait for the device
STEP = 32  # of the windows; a CPU does what is left of a row without vector instructions
FLASH_TILE = 768  # the queries in one call of PyTorch's flash kernel, and the fewest keys that are worth one


class Block(NamedTuple):
    """M queries of every head, and their K keys. The last key is the last query's own."""

    rows: slice
    keys: slice
    seen_by_all: int  # first_key hides no key from this one on
    window: int  # a key so many tokens back, or more, is at the cap

    @property
    def M(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def K(self) -> int:
        return self.keys.stop - self.keys.start

    @property
    def W(self) -> int:  # the width of its `band`
        return self.window if self.window <= self.K - self.M + 1 else self.K

    def near(self) -> slice:
        """The keys that are in some row's window."""
        return slice(max(self.keys.start, self.keys.stop - self.M + 1 - self.window), self.keys.stop)


def product(x: Tensor, y: Tensor) -> Tensor:
    """(B, H, M, A) times (B, H_kv, A, C). Queries that share keys are stacked, so that the keys are not repeated."""
    B, H, M, A = x.shape
    return x.reshape(B * y.size(1), -1, A).bmm(y.flatten(0, 1)).view(B, H, M, -1)


def band(x: Tensor, window: int) -> Tensor:
    """A slanted view of a new x (B, H, M, K), with each row's own window; all of x if some row has fewer keys."""
    B, H, M, K = x.shape
    first = K - M + 1 - window
    return x if first < 0 else x.as_strided((B, H, M, window), (H * M * K, M * K, K + 1, 1), first)


def block_rows(call: Call) -> int:
    heads = call.q.size(0) * call.q.size(1)
    if not call.q.is_cpu:  # large blocks need few launches
        return min(1024, max(32, 2**25 // (heads * call.k.size(2))))
    # Small ones stay in the cache and waste little beside the diagonal, but each must keep the threads busy.
    return 128 if heads <= 4 else 96 if heads <= 8 else 64 if heads <= 64 else 32


def all_queries(call: Call) -> Block:
    Tq, Tk = call.q.size(2), call.k.size(2)
    return Block(slice(0, Tq), slice(0, Tk), 0 if call.first_key is None else Tk, min(call.reach or Tk, Tk))


def cut(call: Call) -> list[Block]:
    """The blocks, each with all the keys that it sees. The last comes first, so that the rest fit into its memory."""
    whole, M = all_queries(call), block_rows(call)
    if whole.M <= FEW_QUERIES:
        return [whole]
    if call.first_key is not None:
        oldest, newest = torch.stack(call.first_key.clamp(min=0).aminmax(dim=0)).tolist()  # over the batch
    blocks = []
    for stop in range(whole.M, 0, -M):
        rows, end = slice(max(0, stop - M), stop), whole.K - whole.M + stop
        start = seen_by_all = 0
        if call.first_key is not None:
            start = min(*oldest[rows], whole.K - whole.M + rows.start)
            seen_by_all = min(max(newest[rows]), end)
        blocks.append(Block(rows, slice(start, end), seen_by_all, whole.window))
    return blocks


def narrowed(call: Call, gate: str, block: Block) -> Block:
    """With a window in which all its rows reach the cap, if that saves work. Each try waits for the device.

    Hidden keys may count here: a row whose window holds one sees nothing beyond it.
    """
    cap, gate_keys = call.pos_emb.size(-2) - 1, call.k if call.k_gate is None else call.k_gate
    guess = 2 * cap + 4 * cap**0.5 + 1  # enough if half of the gates are open
    while call.q.size(2) > FEW_QUERIES:
        trial = block._replace(window=STEP * math.ceil(guess / STEP))
        if trial.window > min(block.K - block.M + 1, block.window / 1.5, block.K / 1.5):
            break
        logits = product(call.scale * call.q[:, :, block.rows], gate_keys[:, :, trial.near()].mT)
        least = in_torch(gate)(band(logits, trial.window)).sum(3).min().item()
        if least >= cap * 1.0001:  # with room for a sum that rounds otherwise
            return trial
        guess = min(1.05 * trial.window * cap / least + 1, block.K) if least > 0 else block.K
    return block


def split_off_far_keys(call: Call, blocks: list[Block]) -> tuple[list[Block], list[tuple[slice, slice]]]:
    """What is left of the blocks, and the rows and keys that the CPU's flash kernel takes.

    It takes several blocks at once, with the keys that lie before all their windows.
    """
    if not call.q.is_cpu or call.first_key is not None:
        return blocks, []
    left, far, n = [], [], max(1, FLASH_TILE // blocks[0].M)
    for i in range(0, len(blocks), n):
        group = blocks[i : i + n]
        start = min(block.near().start for block in group)
        if start >= FLASH_TILE:
            far.append((slice(group[-1].rows.start, group[0].rows.stop), slice(0, start)))
            group = [block._replace(keys=slice(start, block.keys.stop)) for block in group]
        left += group
    return left, far
