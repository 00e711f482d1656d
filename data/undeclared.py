"""Token files that no meta.json describes, such as nanoGPT's: their tokenizer, and the width of their ids."""

import io
import json
import pickle
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from nanocope.cli.errors import UserError
from nanocope.data.tokenization import Ids, Tokenizer, Words, characters, named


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


def require_uint16(path: Path, vocab_size: int) -> None:
    """Nothing declares the width of these ids. Read at the wrong one, they may still lie in the vocabulary."""
    raw = np.fromfile(path, np.uint8, 1 << 17)
    ids = raw[: len(raw) // 2 * 2].view("<u2")
    dtype = apparent_dtype(ids)
    if dtype != "uint16":
        problem = f"seems to hold {dtype} ids, not uint16"
    elif path.stat().st_size % 2:
        dtype, problem = "uint8", "is truncated in the middle of a token, or holds uint8 ids"
    elif ids.max(initial=0) >= vocab_size:
        problem = f"holds token id {ids.max()}, outside the vocabulary of {vocab_size}, or its ids are not uint16"
    else:
        return
    meta: dict[str, object] = {"version": 1, "dtype": dtype}
    if not (path.parent / "meta.pkl").exists():
        meta["tokenizer"] = "byte" if dtype == "uint8" else "gpt2"
    raise UserError(
        f"{path} {problem}; declare the dtype (uint8, uint16, int32, uint32 or int64) and the tokenizer in "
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
