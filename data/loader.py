"""Open prepared data (ours, nanoGPT's or llm.c's) and cut it into shuffled windows."""

import bisect
import hashlib
import itertools
import json
import mmap
import os
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from nanocope.cli.errors import UserError, require
from nanocope.data.tokenization import Tokenizer, characters, from_spec, named

VERSION = 1  # of meta.json
SPLITS = ("train", "val")
DTYPES = {"uint16": "<u2", "uint32": "<u4"}
LLMC_HEADER = 1024  # bytes: 256 int32, of which the first three are a magic number, a version and a count
LLMC_GPT2, LLMC_LLAMA = 20240520, 20240801


class Shard:
    """One file of token ids, bare or behind llm.c's header."""

    def __init__(self, path: Path, dtype: str = "uint16") -> None:
        self.path, self.dtype, self.size = path, np.dtype(DTYPES[dtype]), path.stat().st_size
        magic, version, count = np.fromfile(path, "<i4", 3).tolist() if self.size >= 12 else (0, 0, 0)
        require((magic, version) != (LLMC_LLAMA, 7), f"{path} holds Llama 3 tokens; use llm.c's GPT-2 shards")
        self.header = LLMC_HEADER if magic == LLMC_GPT2 else 0
        require(not self.header or version == 1, f"{path} has llm.c's version {version}; only 1 is known")
        self.length, spare = divmod(self.size - self.header, self.dtype.itemsize)
        require(not spare, f"{path} is truncated in the middle of a token; prepare or copy it again")
        require(not self.header or count == self.length, truncated(path, self.length, count))

    def read(self, start: int, stop: int) -> np.ndarray:
        # Mapped anew for each read: the pages of a lasting map add up in the process's memory.
        with open(self.path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != self.size:
                raise UserError(f"{self.path} changed while in use; prepare new data in another folder")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
                width = self.dtype.itemsize
                raw = view[self.header + start * width : self.header + stop * width]
        return np.frombuffer(raw, self.dtype)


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

    def check(self, block_size: int) -> None:
        for split, tokens in zip(SPLITS, (self.train, self.val), strict=True):
            require(
                len(tokens) > block_size,
                f"the {split} split of {self.folder} has {len(tokens)} tokens, and block_size={block_size} "
                f"needs {block_size + 1}; lower block_size, or prepare more text or another --val_fraction",
            )


def open_dataset(name: str | Path) -> Dataset:
    """`name` is a folder, or the NAME of data/NAME."""
    folders = [path for path in (Path(name).expanduser(), Path("data", name)) if path.is_dir()]
    require(folders, f"dataset {str(name)!r} is no folder, here or in data/; data/prepare_text.py makes one")
    folder = next((path for path in folders if shard_paths(path, "train")), folders[0])
    tokenizer, dtype, counts = describe(folder)
    splits = []
    for split in SPLITS:
        paths = shard_paths(folder, split)
        require(paths, f"dataset {folder} has no {split}.bin; make it with data/prepare_text.py")
        tokens = Tokens([Shard(path, dtype) for path in paths], tokenizer.vocab_size)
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


class PlainUnpickler(pickle.Unpickler):
    """A pickle can run code only through the names it imports, and this one imports none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def describe(folder: Path) -> tuple[Tokenizer, str, dict[str, int]]:
    """The tokenizer, the dtype, and the lengths of the splits where they are on record."""
    path = next((p for p in (folder / "meta.json", folder / "meta.pkl") if p.exists()), None)
    if path is None:  # nanoGPT and llm.c write nothing for GPT-2 tokens
        return named("gpt2"), "uint16", {}
    try:
        if path.suffix == ".pkl":
            with path.open("rb") as file:
                itos = PlainUnpickler(file).load()["itos"]
            chars = [itos[i] for i in range(len(itos))]
            require(all(len(char) == 1 for char in chars), "itos must hold single characters")
            return characters("".join(chars)), "uint16", {}
        meta = json.loads(path.read_bytes())
        require(meta["version"] <= VERSION, f"format {meta['version']} needs a newer nanocope")
        require(meta["dtype"] in DTYPES, f"unknown dtype {meta['dtype']}")
        return from_spec(meta["tokenizer"]), meta["dtype"], dict(meta.get("tokens", {}))
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"cannot use {path}: {cause}; prepare the data again") from error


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
