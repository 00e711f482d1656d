"""Decide which text is for training and which for validation.

A long document gives its end to validation. Any other goes whole to one side, by a hash of its text.
Neither looks at whitespace, names or other documents, so copies go together and a document keeps its side.
"""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nanocope.cli.errors import warn

LONG = 50_000  # the size of a long document, in bytes that are not whitespace: about 10,000 words
SHORT = 256  # a document below this size is cut only if it is alone
STRETCH = 1 << 15  # characters in which the place of a cut is searched at once
INVISIBLE = bytes(range(33))  # ASCII's control characters and its space
WIDE_SPACES = [char for char in map(chr, range(128, 0x3001)) if char.isspace()] + ["\u200b", "\ufeff"]

Document = Iterable[str]  # its text, in blocks; can be read more than once
Reader = Callable[[], Iterable[Document]]  # each call starts again
Part = tuple[str, Iterable[str]]  # a split's name, and text for it
Passes = dict[tuple[str, ...], Callable[[], Iterable[Part]]]  # readings of the corpus, by the splits that each fills


@dataclass
class Plan:
    passes: Passes
    method: str  # for the summary
    fraction: float | None = None  # validation's share, unless its text was given
    single: bool = False  # one text, which needs no end-of-text token


def given(train: Reader, val: Reader, method: str, fraction: float | None = None, single: bool = False) -> Plan:
    passes: Passes = {
        ("train",): lambda: (("train", document) for document in train()),
        ("val",): lambda: (("val", document) for document in val()),
    }
    return Plan(passes, method, fraction, single)


def divide(read: Reader, fraction: float) -> Plan:
    """Hold out about `fraction` of a corpus."""
    # See what the two rules hold out, until it is enough. Only a small corpus is read to its end.
    count, longest, lowest_hash, held_out, has_train = 0, 0, 1.0, 0.0, False
    for start in map(visible_start, read()):
        count, longest, lowest_hash = count + 1, max(longest, len(start)), min(lowest_hash, unit_hash(start))
        if len(start) == LONG:
            held_out, has_train = held_out + fraction * LONG, True
        elif unit_hash(start) <= fraction:
            held_out += len(start)
        else:
            has_train = True
        if count > 1 and has_train and held_out >= fraction * LONG:
            break

    # A small corpus holds out more. That only ever stops as it grows, which moves no text out of training.
    alone, highest_hash = count == 1, fraction
    if (count and not has_train) or (alone and longest < SHORT):  # the exception: there is nothing else to train on
        warn("this text is so short that it may go whole to validation once others join it; then pass --val=FILES")
        highest_hash, held_out = -1, 0
    if not alone and not held_out and longest < SHORT:
        highest_hash = lowest_hash
    # A document also counts as long if its end is more than all that is held out otherwise.
    shortest_cut = 0 if alone else min(LONG, max(SHORT, held_out / fraction))

    def parts() -> Iterator[Part]:
        for document in read():
            start = visible_start(document)
            if len(start) < LONG and unit_hash(start) <= highest_hash:
                yield "val", document
            elif len(start) < shortest_cut:
                yield "train", document
            else:
                for split, side in itertools.groupby(cut(document, fraction, alone), lambda pair: pair[0]):
                    yield split, (text for _, text in side)

    method = "by position" if alone else "by document, and long ones by position"
    return Plan({("train", "val"): parts}, method, fraction, single=alone)


def cut(document: Document, fraction: float, alone: bool) -> Iterator[tuple[str, str]]:
    """Each stretch of a document with its split.

    A text alone is cut by characters, as in nanoGPT. Among others it is cut by its visible bytes, so that copies
    are cut alike, and a little later. Whichever place comes first ends the training text of one that is alone.
    """
    chars = size = 0
    for block in document:
        chars += len(block)
        size += visible_size(block)
    chars_left = int(chars * (1 - fraction)) if alone else chars
    size_left = int(size * (1 - 0.9 * fraction))

    for text in (block[i : i + STRETCH] for block in document for i in range(0, len(block), STRETCH)):
        weight = visible_size(text)
        stop = min(chars_left, len(text) if weight < size_left else length_of(size_left, text))
        if stop > 0:
            yield "train", text[:stop]
        if stop < len(text):
            yield "val", text[stop:]
        chars_left -= stop
        size_left -= weight


def length_of(size: int, text: str) -> int:
    """The number of characters that hold the first `size` visible bytes."""
    return bisect.bisect_left(range(len(text)), size, key=lambda length: visible_size(text[:length])) if size > 0 else 0


def visible(text: str) -> bytes:
    """UTF-8 without whitespace and control characters, twice as fast as by str.split."""
    return without_wide_spaces(text).translate(None, INVISIBLE)


def visible_size(text: str) -> int:
    return int(np.count_nonzero(np.frombuffer(without_wide_spaces(text), np.uint8) > 32))


def without_wide_spaces(text: str) -> bytes:
    for space in [] if text.isascii() else WIDE_SPACES:
        if space in text:  # far quicker than a replace that finds nothing
            text = text.replace(space, "")
    return text.encode()


def visible_start(document: Document) -> bytes:
    """At most LONG bytes, and so all of a document that is not long."""
    start = b""
    for block in document:
        start += visible(block)
        if len(start) >= LONG:
            break
    return start[:LONG]


def unit_hash(data: bytes) -> float:
    """A number in [0, 1) that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(data).digest()[:6]) / 2**48
