"""One or more prepared data sets as one stream of windows, drawn by weight: `code:3,text:1`."""

import math
import os
import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from nanocope.cli.errors import quote, require
from nanocope.data.loader import Dataset, open_dataset
from nanocope.data.tokenization import Tokenizer

WEIGHT = r":(-?\d+/[1-9]\d*|-?\d*\.?\d+(?:e-?\d+)?)"  # as in :3, :0.25, :1/4 and :1e-2


@dataclass
class Part:
    name: str  # in the log
    weight: Fraction
    dataset: Dataset


@dataclass
class Mixture:
    parts: list[Part]

    @property
    def tokenizer(self) -> Tokenizer:
        """The parts share their ids. Prompts get a start token if any part has one."""
        return max((part.dataset.tokenizer for part in self.parts), key=lambda tokenizer: len(tokenizer.start))

    @property
    def absolute_name(self) -> str:
        """What opens it from any working folder."""
        return join_parts([(str(part.dataset.folder.resolve()), part.weight) for part in self.parts])

    def share(self, part: Part) -> float:
        return float(part.weight / sum(other.weight for other in self.parts))

    def check(self, block_size: int) -> None:
        for part in self.parts:
            for split, tokens in ("train", part.dataset.train), ("val", part.dataset.val):
                require(
                    len(tokens) > block_size,
                    f"the {split} split of {part.dataset.folder} has {len(tokens)} tokens, and block_size={block_size} "
                    f"needs {block_size + 1}; lower block_size, or prepare more text or another --val_fraction",
                )

    def windows(self, block_size: int, seed: int, first: int, count: int) -> np.ndarray:
        """Windows `first` to `first + count - 1` of an endless stream, as (count, block_size + 1)."""
        rows = []
        for number in range(first, first + count):
            part, own_number = self.locate(number)
            rows.append(part.dataset.train.windows(block_size, seed, own_number, 1))
        return np.concatenate(rows)

    def locate(self, number: int) -> tuple[Part, int]:
        """The part that a window comes from, and its number in that part's own stream.

        The first part takes a window whenever its share of them passes a whole number, and the others divide the
        rest likewise. So every stretch of the stream has the asked proportions, and no part skips a window.
        """
        for i, part in enumerate(self.parts[:-1]):
            share = part.weight / sum(later.weight for later in self.parts[i:])
            taken = math.floor(number * share)
            if math.floor((number + 1) * share) > taken:
                return part, taken
            number -= taken
        return self.parts[-1], number


def open_mixture(name: str) -> Mixture:
    weighted = [(open_dataset(folder), weight) for folder, weight in split_parts(name)]
    folders = [dataset.folder.resolve() for dataset, _ in weighted]
    require(len(set(folders)) == len(folders), f"dataset={name} names a folder twice; add up its weights")
    common = os.path.commonpath([folder.parent for folder in folders])
    names = [folder.relative_to(common).as_posix() for folder in folders]
    first, *others = [Part(name, weight, dataset) for name, (dataset, weight) in zip(names, weighted, strict=True)]
    for part in others:
        from nanocope.data.compatibility import same_tokenizer

        ours, theirs = first.dataset, part.dataset
        require(
            same_tokenizer(ours.tokenizer.spec, theirs.tokenizer.spec),
            f"the parts of a dataset must share a tokenizer, and those of {ours.folder} and {theirs.folder} differ. "
            f"Prepare the latter again with --tokenizer={quote(f'like:{ours.folder}')}",
        )
    return Mixture([first, *others])


def split_parts(name: str) -> list[tuple[str, Fraction]]:
    """Each folder and its weight. A folder that exists is itself, whatever commas and colons its name has."""
    if os.path.isdir(os.path.expanduser(name)) or os.path.isdir(os.path.join("data", name)):
        return [(name, Fraction(1))]
    if not re.search(WEIGHT + "(,|$)", name):
        return [(folder.strip(), Fraction(1)) for folder in name.split(",")]
    parts = []
    *pieces, last = re.split(WEIGHT + r"(?:,\s*|$)", name)  # folder, weight, folder, weight, ...
    require(not last, f"dataset={name} gives {last} no weight; write it as in code:3,text:1")
    for folder, number in zip(pieces[::2], pieces[1::2], strict=True):
        require(
            Fraction(number) > 0, f"dataset={name} gives {folder} a weight of {number}; leave it out, or raise that"
        )
        parts.append((folder, Fraction(number)))
    return parts


def join_parts(parts: list[tuple[str, Fraction]]) -> str:
    if len(parts) == 1:
        return parts[0][0]
    return ",".join(f"{folder}:{weight}" for folder, weight in parts)
