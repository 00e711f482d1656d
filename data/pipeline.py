"""What the two scripts share: their flags, and the way from documents to token files."""

import io
import itertools
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nanocope.cli.errors import UserError, require
from nanocope.data.output import staged, write
from nanocope.data.split import Part, Plan, tally
from nanocope.data.tokenization import PIECE, Characters, Tokenizer, code_points, named, pieces

Chunk = tuple[str, np.ndarray]  # a split's name, and ids for it
Batch = list[tuple[str, str | None]]  # a split's name, and a piece of text or None for end-of-text
NO_CHARACTER = sys.maxunicode + 1


@dataclass
class Config:
    paths: list[str] = field(default_factory=list)  # files, folders and globs
    out_dir: str = ""  # the folder for train.bin, val.bin and meta.json; required
    tokenizer: str = "gpt2"  # char, byte, or any tiktoken encoding
    val_fraction: float | None = None  # the share held out; auto is 0.1, or what the source has
    max_tokens: int | None = None  # the most training tokens, with val in proportion; auto takes all
    encoding: str = "utf-8"  # of files that do not declare theirs
    overwrite: bool = False  # replace the prepared data in out_dir

    def __post_init__(self) -> None:
        require(self.out_dir, "say where the tokens go: --out_dir=data/NAME")
        fraction, limit = self.val_fraction, self.max_tokens
        require(fraction is None or 0 < fraction < 1, f"val_fraction must lie between 0 and 1, not {fraction}")
        require(limit is None or limit > 0, f"max_tokens must be positive, not {limit}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(f"unknown --encoding={self.encoding}; try utf-8, cp1252 or utf-16-le") from None

    @property
    def folder(self) -> Path:
        return Path(self.out_dir).expanduser()

    @property
    def limit(self) -> int:
        return self.max_tokens or sys.maxsize


def prepare(config: Config, make_plan: Callable[[], Plan]) -> None:
    with staged(config.folder, config.overwrite) as scratch:
        tokenizer = None if config.tokenizer == "char" else named(config.tokenizer)
        if tokenizer:
            tokenizer.load()  # before a long download, and before the threads all ask for it
        plan = make_plan()
        tokenizer = tokenizer or alphabet(plan, config.limit)
        skipped: Counter[str] = Counter()
        # Text past max_tokens is encoded and dropped, and may hold characters that the rest lacks.
        encode = tokenizer.look_up if isinstance(tokenizer, Characters) else tokenizer.encode_piece
        chunks = tokenize(plan, encode, tokenizer.eot, config.limit, skipped)
        summary = store(scratch, tokenizer, chunks)
    print(f"{config.folder}: {summary}\nskipped: {tally(skipped)}")


def store(folder: Path, tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> str:
    """Write the chunks, showing progress, and sum them up."""
    documents: Counter[str] = Counter()
    unfinished = {}

    def watched() -> Iterator[Chunk]:
        with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, delay=1, mininterval=1, leave=False) as bar:
            for split, ids in chunks:
                documents[split] += int(np.count_nonzero(ids == tokenizer.eot))
                unfinished[split] = ids[-1] != tokenizer.eot
                bar.update(len(ids))
                yield split, ids

    counts = write(folder, tokenizer, watched())
    lines = [f"{tokenizer.spec['name']} tokenizer, vocabulary of {tokenizer.vocab_size:,}"]
    for split, count in counts.items():
        require(count, f"no text was left for the {split} split; give more, or another --val_fraction")
        n = documents[split] + unfinished[split]
        lines.append(f"{split}: {count:,} tokens, {n:,} document{'s' * int(n != 1)}")
    return "\n".join(lines)


def alphabet(plan: Plan, limit: int) -> Tokenizer:
    """Read the text once more, to list its characters."""
    seen = np.zeros(NO_CHARACTER + 1, bool)
    for _, points in tokenize(plan, code_points, NO_CHARACTER, limit, Counter()):
        seen[points] = True
    return Characters("".join(map(chr, np.flatnonzero(seen[:-1]))), eot=not plan.single)


def tokenize(
    plan: Plan, encode: Callable[[str], np.ndarray], eot: int | None, limit: int, skipped: Counter[str]
) -> Iterator[Chunk]:
    """The plan's ids, in order, up to `limit` of them for training."""
    end = np.array([eot or 0], np.uint32)

    def work(batch: Batch) -> list[Chunk]:
        ids: dict[str, list[np.ndarray]] = {}
        for split, piece in batch:
            ids.setdefault(split, []).append(end if piece is None else encode(piece))
        return [(split, np.concatenate(arrays)) for split, arrays in ids.items()]

    room = {"train": limit, "val": max(1, round(limit * plan.fraction / (1 - plan.fraction)))}

    def wanted(split: str, document: Iterable[str]) -> Part:
        return split, itertools.takewhile(lambda _: room[split], document)

    for splits, parts in plan.passes.items():
        jobs = batches(itertools.starmap(wanted, parts(skipped)), plan.single)
        for split, ids in itertools.chain.from_iterable(in_threads(work, jobs)):
            if len(ids := ids[: room[split]]):
                room[split] -= len(ids)
                yield split, ids
            if not any(room[name] for name in splits):
                break


def batches(parts: Iterable[Part], single: bool) -> Iterator[Batch]:
    """Cut long documents and gather short ones, so that each batch is worth a thread's while."""
    batch: Batch = []
    size = 0
    for split, document in parts:
        for _, piece in pieces(document):
            if size >= PIECE:
                yield batch
                batch, size = [], 0
            batch.append((split, piece))
            size += len(piece) + 1
        if not single:
            batch.append((split, None))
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
