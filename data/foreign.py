"""Token files from other programs, such as nanoGPT and llm.c: their tokenizer, their header and their ids' width."""

import contextlib
import io
import json
import pickle
import sys
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from nanocope.cli.errors import UserError, require
from nanocope.data.loader import DTYPES, Shard, truncated
from nanocope.data.tokenization import Ids, Tokenizer, Words, characters, named

LLMC_HEADER = 1024  # bytes: 256 int32, of which the first three are a magic number, a version and a count
LLMC_GPT2, LLMC_LLAMA = 20240520, 20240801


class PlainUnpickler(pickle.Unpickler):
    """A pickle can run code only through the names it imports, and this one imports none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def nanogpt_tokenizer(path: Path) -> Tokenizer:
    """From a meta.pkl."""
    gpt2 = named("gpt2")
    if not path.exists():  # nanoGPT and llm.c write nothing for GPT-2 tokens
        return gpt2
    meta = dict(PlainUnpickler(io.BytesIO(path.read_bytes())).load())
    itos = meta.get("itos") or {i: token for token, i in meta.get("stoi", {}).items()}
    if not isinstance(itos, dict):
        itos = dict(enumerate(itos))
    tokens: list[Any] = [itos.get(i) for i in range(len(itos))]
    if tokens and all(isinstance(token, str) for token in tokens):
        return characters("".join(tokens)) if all(len(token) == 1 for token in tokens) else Words(tokens)
    size = int(meta["vocab_size"])
    return gpt2 if size == gpt2.vocab_size else Ids(size, None, name="ids")


def open_shards(paths: list[Path], dtype: str | None, vocab_size: int) -> list[Shard]:
    if dtype is None and not llmc_header(paths[0]):
        require_uint16(paths[0], vocab_size)
    if sys.platform != "win32":  # a process may start with room for 256 open files, and FineWeb has a thousand shards
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OverflowError):  # at the hard limit, opening says what is wrong
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + len(paths) if soft > 0 else soft, hard))
    return [Shard(path, dtype or "uint16", llmc_header(path)) for path in paths]


def llmc_header(path: Path) -> int:
    """Its size in bytes, which is 0 for bare ids."""
    magic, version, count = [*np.fromfile(path, "<i4", 3).tolist(), 0, 0, 0][:3]
    require((magic, version) != (LLMC_LLAMA, 7), f"{path} holds Llama 3 tokens; use llm.c's GPT-2 shards")
    if magic != LLMC_GPT2:
        return 0
    require(version == 1, f"{path} has llm.c's version {version}; only 1 is known")
    length = (path.stat().st_size - LLMC_HEADER) // 2
    require(length == count, truncated(path, length, count))
    return LLMC_HEADER


def require_uint16(path: Path, vocab_size: int) -> None:
    """Nothing declares the width of these ids. Read at the wrong one, they may still lie in the vocabulary."""
    ids = np.fromfile(path, "<u2", 1 << 16)
    dtype = apparent_dtype(ids)
    problem = f"seems to hold {dtype} ids, not uint16"
    if dtype == "uint16":
        if ids.max(initial=0) < vocab_size:
            return
        problem = f"holds token id {ids.max()}, outside the vocabulary of {vocab_size}, or its ids are not uint16"
    meta: dict[str, object] = {"version": 1, "dtype": dtype}
    if not (path.parent / "meta.pkl").exists():
        meta["tokenizer"] = "byte" if dtype == "uint8" else "gpt2"
    raise UserError(
        f"{path} {problem}; declare the dtype ({', '.join(DTYPES)}) and the tokenizer in "
        f"{path.parent / 'meta.json'}, as in {json.dumps(meta)}"
    )


def apparent_dtype(ids: np.ndarray) -> str:
    """What a file seems to hold, given its start as uint16. Only a clear sign speaks against uint16."""
    if len(ids) < 32 or len(np.unique(ids)) < 5:
        return "uint16"
    # Wider ids show as pairs whose upper half is 0, or next to it in the largest vocabularies.
    if ids[1::2].max() < 4:
        return "int32" if ids[2::4].any() else "int64"
    # In real uint16 the lower bytes take all values, and the upper ones are often small. In uint8 the two are alike.
    lower, upper = (np.bincount(half, minlength=256) / len(ids) for half in (ids % 256, ids // 256))
    alike = np.abs(lower - upper).sum() < 0.4 and np.count_nonzero(lower) < 200
    text = ids.tobytes().decode(errors="replace")[:-1]  # the last character may be cut
    is_text = "\ufffd" not in text and min(text) >= "\t"
    return "uint8" if alike or is_text else "uint16"
