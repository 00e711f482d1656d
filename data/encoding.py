"""Turn a plan's text into ids, in order and on every core."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from nanocope.data.split import Part, Plan
from nanocope.data.tokenization import PIECE, pieces

Chunk = tuple[str, np.ndarray]  # a split's name, and ids for it
Batch = list[tuple[str, tuple[str, str] | np.ndarray]]  # a split's name, and one of `pieces` or ids that are known
Encode = Callable[[str, str], np.ndarray]  # as Tokenizer.encode_after
Frame = tuple[list[int], list[int]]  # the ids before and after each document


def tokenize(plan: Plan, encode: Encode, frame: Frame, limit: int) -> Iterator[Chunk]:
    """The plan's ids, in order: up to `limit` of them for training, and for validation in proportion."""
    fraction = plan.fraction or 0.5
    room = {"train": limit, "val": max(1, round(limit * fraction / (1 - fraction)))}

    def work(batch: Batch) -> list[Chunk]:
        ids: dict[str, list[np.ndarray]] = {}
        for split, piece in batch:
            ids.setdefault(split, []).append(encode(*piece) if isinstance(piece, tuple) else piece)
        return [(split, np.concatenate(arrays)) for split, arrays in ids.items()]

    def wanted(split: str, blocks: Iterable[str]) -> Part:
        return split, itertools.takewhile(lambda _: room[split], blocks)

    for splits, parts in plan.passes.items():
        jobs = batches(itertools.starmap(wanted, parts()), ([], []) if plan.single else frame)
        for split, ids in itertools.chain.from_iterable(in_threads(work, jobs)):
            ids = ids[: room[split]]
            if len(ids):
                room[split] -= len(ids)
                yield split, ids
            if not any(room[name] for name in splits):
                break


def batches(parts: Iterable[Part], frame: Frame) -> Iterator[Batch]:
    """Cut long documents and gather short ones, so that each batch is worth a thread's while."""
    start, end = (np.array(ids, np.uint32) for ids in frame)
    batch: Batch = []
    size = 0
    for split, blocks in parts:
        batch.append((split, start))
        for before, piece in pieces(blocks):
            if size >= PIECE:
                yield batch
                batch, size = [], 0
            batch.append((split, (before, piece)))
            size += len(piece) + 64  # and its own cost
        batch.append((split, end))
    yield batch


def in_threads(work: Callable[[Batch], list[Chunk]], jobs: Iterable[Batch]) -> Iterator[list[Chunk]]:
    """Like Executor.map, which would read all its input first. tiktoken releases the GIL."""
    pending: deque[Future[list[Chunk]]] = deque()
    threads = cores()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
