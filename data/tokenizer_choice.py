"""What --tokenizer asks for: one that exists, one stored with other data or a run, or one made from the corpus."""

import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from nanocope.cli.errors import UserError, require
from nanocope.data import bpe
from nanocope.data.encoding import Encode, tokenize
from nanocope.data.loader import describe, find_folder, shard_paths
from nanocope.data.split import Plan
from nanocope.data.tokenization import Characters, Tokenizer, code_points, from_spec, named

NO_CHARACTER = sys.maxunicode + 1


def tokenizer_maker(name: str, limit: int) -> Callable[[Plan], tuple[Tokenizer, Encode]]:
    """`char` and `bpe:` come from the corpus, and so must wait for its plan."""
    if name == "char":
        return partial(alphabet, limit)
    if name.startswith("bpe:"):
        return partial(trained, bpe.parse_size(name), limit)
    tokenizer = stored_tokenizer(name.removeprefix("like:")) if name.startswith("like:") else named(name)
    tokenizer.load()  # before the threads all ask for it
    return lambda _: (tokenizer, tokenizer.encode_after)


def alphabet(limit: int, plan: Plan) -> tuple[Tokenizer, Encode]:
    """Read the text once more, to list its characters."""
    seen = np.zeros(NO_CHARACTER + 1, bool)
    for _, points in tokenize(plan, lambda _, piece: code_points(piece), ([], [NO_CHARACTER]), limit):
        seen[points] = True
    tokenizer = Characters("".join(map(chr, np.flatnonzero(seen[:-1]))), eot=not plan.single)
    # Text past max_tokens is encoded and dropped, and may hold characters that the rest lacks.
    return tokenizer, lambda _, piece: tokenizer.look_up(piece)


def trained(size: int, limit: int, plan: Plan) -> tuple[Tokenizer, Encode]:
    """Read the training text once more, to learn its merges. A token has about four characters."""
    chunks = tokenize(plan, lambda _, piece: code_points(piece), ([], [ord("\n")]), 4 * limit)
    tokenizer = bpe.train(size, (points.tobytes().decode("utf-32-le") for split, points in chunks if split == "train"))
    tokenizer.load()
    return tokenizer, tokenizer.encode_after


def stored_tokenizer(source: str) -> Tokenizer:
    """That of prepared data, of a run's folder, of a checkpoint or of an export."""
    if source.startswith("hf:"):
        return named(source)
    path = Path(os.path.expanduser(source))
    checkpoint = next((file for file in (path, path / "ckpt.pt", path / "best.pt") if file.is_file()), None)
    if checkpoint is None:
        is_data = any(folder.is_dir() and shard_paths(folder, "train") for folder in (path, Path("data", source)))
        require(is_data, f"--tokenizer=like:{source} names no prepared data, run or checkpoint; check the path")
        tokenizer = describe(find_folder(source))[0]
    else:
        import torch  # preparation does without it otherwise

        try:
            tokenizer = from_spec(torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["tokenizer"])
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError) as error:
            raise UserError(f"{checkpoint} holds no tokenizer; give like: the folder of its training data") from error
    name = tokenizer.spec["name"]
    require(name not in ("words", "ids"), f"{source} has only a list of {name}, which cannot tokenize other text")
    return tokenizer
