"""Decide which text is for training and which for validation."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from nanocope.cli.errors import require

BLOCK = 1 << 20  # characters read at once
Document = Iterable[str]  # its text in blocks; can be read more than once
Reader = Callable[[Counter[str]], Iterator[Document]]  # counts what it skips, by reason
Part = tuple[str, Iterable[str]]  # a split's name, and text for it


@dataclass
class Plan:
    passes: dict[tuple[str, ...], Callable[[Counter[str]], Iterable[Part]]]  # by the splits that each fills
    fraction: float = 0.5  # val's share when the tokens are limited
    single: bool = False  # one text, which needs no end-of-text token


def given(train: Callable[[], Iterable[str]], val: Callable[[], Iterable[str]]) -> Plan:
    """For a corpus that has its own validation split."""
    return Plan(
        {
            ("train",): lambda _: (("train", [text]) for text in train()),
            ("val",): lambda _: (("val", [text]) for text in val()),
        }
    )


def divide(read: Reader, fraction: float) -> Plan:
    """Split by a hash of each document, so that its side depends on neither its order nor its name."""
    seen: Counter[str] = Counter()
    low, high, count = 1.0, 0.0, 0
    for document in read(seen):  # ends as soon as both sides have a document
        low, high, count = min(low, lot := draw(document)), max(high, lot), count + 1
        if low <= fraction < high:
            break
    require(count, f"found no text to prepare (skipped: {tally(seen)}); check the paths and flags")
    if count == 1:
        return by_position(document, fraction, seen)
    require(low < high, f"all {count} documents begin with the same text, so none can be held out; give just one")

    # If all fell on one side, the line moves just far enough to give the other side a document.
    line = min(max(fraction, low), math.nextafter(high, 0))

    def parts(skipped: Counter[str]) -> Iterator[Part]:
        return (("val" if draw(document) <= line else "train", document) for document in read(skipped))

    return Plan({("train", "val"): parts}, fraction)


def draw(document: Document) -> float:
    """A number in [0, 1) that depends on the document's first block alone."""
    head = next(iter(document))[:BLOCK]
    return int.from_bytes(hashlib.sha256(head.encode()).digest()[:6]) / 2**48


def by_position(document: Document, fraction: float, seen: Counter[str]) -> Plan:
    length = sum(map(len, document))
    cut = int(length * (1 - fraction))
    require(0 < cut < length, f"{length} characters are too few for --val_fraction={fraction}; give more")

    def between(start: int, stop: int) -> Iterator[str]:
        at = 0
        for block in document:
            yield block[max(start - at, 0) : stop - at]
            if (at := at + len(block)) >= stop:
                break

    def train(skipped: Counter[str]) -> Iterator[Part]:
        skipped.update(seen)
        yield "train", between(0, cut)

    return Plan({("train",): train, ("val",): lambda _: [("val", between(cut, length))]}, fraction, single=True)


def tally(skipped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common()) or "nothing"
