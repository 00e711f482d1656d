"""Open prepared data (ours, nanoGPT's or llm.c's) and cut it into shuffled windows."""

import bisect
import hashlib
import itertools
import json
import os
import pickle
import re
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nanocope.cli.errors import UserError, require
from nanocope.data.tokenization import Tokenizer, from_spec, named

VERSION = 1  # of meta.json
SPLITS = ("train", "val")
# All are read as unsigned, so that a negative id lies outside the vocabulary too.
DTYPES = {"uint8": "<u1", "uint16": "<u2", "uint32": "<u4", "int32": "<u4", "int64": "<u8"}


class Shard:
    """One file of token ids, after `header` bytes. It stays open, so a run outlives its replacement."""

    def __init__(self, path: Path, dtype: str = "uint16", header: int = 0) -> None:
        self.path, self.dtype, self.header = path, np.dtype(DTYPES[dtype]), header
        self.file = path.open("rb", buffering=0)
        weakref.finalize(self, self.file.close)
        self.size, self.head = self.identity()
        self.length, spare = divmod(self.size - header, self.dtype.itemsize)
        require(not spare, f"{path} is truncated in the middle of a token; prepare or copy it again")

    def identity(self) -> tuple[int, bytes]:
        """The size and the first bytes. They show a file written over in place, as nanoGPT's scripts do."""
        self.file.seek(0)
        return os.fstat(self.file.fileno()).st_size, self.file.read(4096)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.identity() != (self.size, self.head):
            raise UserError(f"{self.path} changed while in use; put it back, and write new data to another folder")
        self.file.seek(self.header + start * self.dtype.itemsize)  # not mapped: a map's pages add up in memory
        return np.frombuffer(self.file.read((stop - start) * self.dtype.itemsize), self.dtype)


class Tokens:
    """The shards of one split, as one sequence."""

    def __init__(self, shards: list[Shard], vocab_size: int) -> None:
        self.shards, self.vocab_size = [shard for shard in shards if shard.length], vocab_size
        self.starts = [0, *itertools.accumulate(shard.length for shard in self.shards)]

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"tokens {start}:{stop} of {len(self)}")
        out = np.empty(stop - start, np.int64)
        at = start
        while at < stop:
            i = bisect.bisect_right(self.starts, at) - 1
            ids = self.shards[i].read(at - self.starts[i], stop - self.starts[i])
            if ids.max() >= self.vocab_size:
                raise UserError(
                    f"{self.shards[i].path} holds token id {ids.max()}, outside the vocabulary of "
                    f"{self.vocab_size}: it is damaged or from another tokenizer; prepare it again"
                )
            out[at - start : at - start + len(ids)] = ids
            at += len(ids)
        return out

    def windows(self, block_size: int, seed: int, first: int, count: int) -> np.ndarray:
        """Windows `first` to `first + count - 1` of an endless stream, as (count, block_size + 1).

        An epoch lays a grid over the tokens and visits each of its cells once, in shuffled order.
        """
        cells = max(1, len(self) // block_size - 1)  # one spare, so that the grid has room to shift
        out = np.empty((count, block_size + 1), np.int64)
        for row in range(count):
            epoch, index = divmod(first + row, cells)
            key = f"{seed} {epoch}"
            start = stable_hash(key) % (len(self) - cells * block_size) + shuffled(index, cells, key) * block_size
            out[row] = self.read(start, start + block_size + 1)
        return out


@dataclass
class Dataset:
    folder: Path
    tokenizer: Tokenizer
    train: Tokens
    val: Tokens


def find_folder(name: str | Path) -> Path:
    """`name` is a folder, or the NAME of data/NAME."""
    folders = [path for path in (Path(os.path.expanduser(name)), Path("data", name)) if path.is_dir()]
    remedy = "make it with data/prepare_text.py, or pass --dataset=FOLDER if it has moved"
    require(folders, f"dataset {str(name)!r} is no folder, here or in data/; {remedy}")
    return next((path for path in folders if shard_paths(path, "train")), folders[0])


def open_dataset(name: str | Path) -> Dataset:
    folder = find_folder(name)
    tokenizer, dtype, counts = describe(folder)
    splits = []
    for split in SPLITS:
        paths = shard_paths(folder, split)
        require(paths, f"dataset {folder} has no {split}.bin; make it with data/prepare_text.py")
        if dtype and split in counts and len(paths) == 1:
            shards = [Shard(paths[0], dtype)]
        else:
            from nanocope.data.foreign import open_shards

            shards = open_shards(paths, dtype, tokenizer.vocab_size)
        tokens = Tokens(shards, tokenizer.vocab_size)
        count = counts.get(split, len(tokens))
        require(count == len(tokens), truncated(paths[-1], len(tokens), count))
        tokens.read(0, min(len(tokens), 1 << 16))  # most wrong vocabularies show at once
        splits.append(tokens)
    return Dataset(folder, tokenizer, *splits)


def shard_paths(folder: Path, split: str) -> list[Path]:
    """train.bin, or else shards such as train_000.bin and fineweb_train_000001.bin, by number."""
    if (folder / f"{split}.bin").is_file():
        return [folder / f"{split}.bin"]
    matches = (re.fullmatch(rf"(\w.*_)?{split}[-_.]?(\d*)\.bin", path.name) for path in folder.iterdir())
    return [folder / name for *_, name in sorted((m[1] or "", int(m[2] or 0), m[0]) for m in matches if m)]


def describe(folder: Path) -> tuple[Tokenizer, str | None, dict[str, int]]:
    """The tokenizer, and the dtype and the lengths of the splits where they are on record."""
    path = folder / "meta.json"
    try:
        meta = {}
        if path.exists():
            meta = json.loads(path.read_bytes())
            require(meta["version"] <= VERSION, f"format {meta['version']} needs a newer nanocope")
            require(meta["dtype"] in DTYPES, f"dtype {meta['dtype']} is none of {', '.join(DTYPES)}")
        if "tokenizer" not in meta:
            from nanocope.data.foreign import nanogpt_tokenizer

            path = folder / "meta.pkl"
            tokenizer = nanogpt_tokenizer(path)
        elif isinstance(meta["tokenizer"], str):  # written by hand
            tokenizer = named(meta["tokenizer"])
        else:
            tokenizer = from_spec(meta["tokenizer"])
        return tokenizer, meta.get("dtype"), dict(meta.get("tokens", {}))
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"cannot use {path}: {cause}; mend it, or prepare the data again") from error


def truncated(path: Path, length: int, count: int) -> str:
    return f"{path} is truncated or altered: {length:,} tokens in place of {count:,}; prepare or copy it again"


def shuffled(index: int, n: int, key: str) -> int:
    """Element `index` of a permutation of range(n), computed without a table.

    A Feistel network permutes the numbers below a power of four; repeat until one falls below n.
    """
    bits = max(2, ((n - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ stable_hash(f"{key} {turn} {right}") % (1 << bits)
        index = left << bits | right
        if index < n:
            return index


def stable_hash(key: str) -> int:
    """64 random bits that are the same on every machine and version."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
