"""Decide which text is for training and which for validation.

Every document draws a lot, a hash of its text. Normally the lots below val_fraction are held out. Where
documents are so few or so unequal that this misses the fraction, `balance` chooses, and large ones are cut.
"""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from nanocope.cli.errors import require
from nanocope.data.report import Report
from nanocope.data.tokenization import pieces

BLOCK = 1 << 20  # characters read at once
BINS = 1 << 18  # lots are counted in this many bins, so that memory does not grow with the corpus
MANY = 2000  # documents or repositories, beyond which their lots are trusted until the tokens are counted
ENOUGH_REPOSITORIES = 8  # to hold out whole ones
SHORTEST_CUT = 256  # a shorter document always stays whole
AIM, PROMISE = 1.5, 2.0  # the factor by which a split may miss its share: when it is planned, and in tokens


@dataclass
class Document:
    blocks: Iterable[str]  # its text; can be read more than once
    repository: str = ""


Reader = Callable[[Report], Iterator[Document]]
Part = tuple[str, Iterable[str]]  # a split's name, and text for it
Weigh = Callable[[str], int]  # a text's size: in characters, or in tokens
Lot = Callable[[Document], float]


@dataclass
class Plan:
    passes: dict[tuple[str, ...], Callable[[Report], Iterable[Part]]]  # by the splits that each fills
    method: str  # for the summary
    fraction: float = 0.5  # val's share when the tokens are limited
    single: bool = False  # one text, which needs no end-of-text token
    redo: Callable[[Weigh], "Plan"] | None = None  # plans again, should the tokens miss the fraction


def given(train: Callable[[], Iterable[str]], val: Callable[[], Iterable[str]]) -> Plan:
    """For a corpus that has its own validation split."""
    return Plan(
        {
            ("train",): lambda _: (("train", [text]) for text in train()),
            ("val",): lambda _: (("val", [text]) for text in val()),
        },
        "the source's own",
    )


def divide(read: Reader, fraction: float, weigh: Weigh = len) -> Plan:
    """Hold out close to `fraction` of the corpus, whatever the sizes of its documents."""
    report = Report()
    count = sum(1 for _ in itertools.islice(read(report), 2))
    require(count, f"found no text to prepare (skipped: {report.skipped}); check the paths and flags")
    if count == 1:
        plan = by_shares(read, fraction, lambda _: fraction, "by position", weigh)
        plan.single = True
    else:
        plan = divide_many(read, fraction, weigh)
    plan.redo = partial(divide, read, fraction)
    return plan


def divide_many(read: Reader, fraction: float, weigh: Weigh) -> Plan:
    # Weigh the corpus, by the lots of its documents and of its repositories.
    documents, longest, repositories = np.zeros(BINS), np.zeros(BINS), np.zeros(BINS)
    groups, previous = 0, ""
    for document in read(Report()):
        if not document.repository or document.repository != previous:
            groups += 1
        if groups > MANY and weigh is len:
            return by_lot(read, fraction, repository_lot if document.repository else document_lot)
        previous = document.repository
        weight = sum(map(weigh, document.blocks)) + 1  # with its end-of-text token
        i = bin_of(document_lot(document))
        documents[i] += weight
        longest[i] = max(longest[i], weight)
        repositories[bin_of(repository_lot(document))] += weight

    def fits(weights: np.ndarray, shares: np.ndarray) -> bool:
        return is_fair((weights * shares).sum() / weights.sum(), fraction, AIM)

    def by_bins(shares: np.ndarray, lot: Lot, method: str) -> Plan:
        return by_shares(read, fraction, lambda document: shares[bin_of(lot(document))], method, weigh)

    # Take the first way that fits: whole repositories, whole documents, and then ever more cuts.
    lowest_lots = np.arange(BINS) < bin_of(fraction)
    if np.count_nonzero(repositories) >= ENOUGH_REPOSITORIES:
        if fits(repositories, lowest_lots):
            return by_lot(read, fraction, repository_lot)
        shares = balance(repositories, np.zeros(BINS, bool), fraction)
        if fits(repositories, shares):
            return by_bins(shares, repository_lot, "by repository")
    if fits(documents, lowest_lots):
        return by_lot(read, fraction, document_lot)
    target = min(fraction, 1 - fraction) * documents.sum()
    cut = (longest > AIM * target) & (longest > SHORTEST_CUT)  # too large to be held out whole
    shares = balance(documents, cut, fraction)
    if not fits(documents, shares):
        cut = (documents > target / 2) & (longest > SHORTEST_CUT)  # with these cut, the rest cannot miss by much
        shares = balance(documents, cut, fraction)
    return by_bins(shares, document_lot, "by document, and large ones by position" if cut.any() else "by document")


def balance(weights: np.ndarray, cut: np.ndarray, fraction: float) -> np.ndarray:
    """The share of each bin to hold out: `fraction` of those to `cut`, and all or nothing of the others."""
    if fraction > 0.5:  # it is the smaller split that is easily missed
        return 1 - balance(weights, cut, 1 - fraction)
    shares = np.where(cut, fraction, 0.0)
    target = fraction * weights.sum()
    missing = fraction * weights[~cut].sum()
    whole = np.flatnonzero((weights > 0) & ~cut)
    for i in whole:  # in the order of their lots, take each that comes closer without going far beyond
        if weights[i] < 2 * missing and weights[i] < missing + (AIM - 1) * target:
            shares[i] = 1
            missing -= weights[i]
    if not shares.any() and len(whole) > 1:  # too much is better than nothing
        shares[whole[weights[whole].argmin()]] = 1
    return shares


def is_fair(share: float, fraction: float, factor: float) -> bool:
    """Whether both splits are within `factor` of their size, if validation has `share` in place of `fraction`."""
    return all(1 / factor <= ratio <= factor for ratio in (share / fraction, (1 - share) / (1 - fraction)))


def document_lot(document: Document) -> float:
    """It depends on neither the document's name nor its place, and copies have the same."""
    return draw(next(iter(document.blocks))[:BLOCK])


def repository_lot(document: Document) -> float:
    return draw(document.repository)


def draw(text: str) -> float:
    """A number in [0, 1)."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:6]) / 2**48


def bin_of(lot: float) -> int:
    return int(lot * BINS)


def by_lot(read: Reader, fraction: float, lot: Lot) -> Plan:
    method = "by repository" if lot is repository_lot else "by document"
    return by_shares(read, fraction, lambda document: 1 if lot(document) <= fraction else 0, method)


def by_shares(
    read: Reader, fraction: float, held_out: Callable[[Document], float], method: str, weigh: Weigh = len
) -> Plan:
    """`held_out` gives the share of a document, at its end, that is for validation."""

    def parts(report: Report) -> Iterator[Part]:
        for document in read(report):
            share = held_out(document)
            if share == 0:
                yield "train", document.blocks
            elif share == 1:
                yield "val", document.blocks
            else:
                blocks = cut_at(document.blocks, position(document.blocks, 1 - share, weigh))
                for split, side in itertools.groupby(blocks, key=lambda pair: pair[0]):
                    yield split, (block for _, block in side)

    return Plan({("train", "val"): parts}, method, fraction)


def position(blocks: Iterable[str], share: float, weigh: Weigh) -> int:
    """The number of characters that hold the first `share` of the text's weight."""
    wanted = int(sum(map(weigh, blocks)) * share)
    if weigh is len:
        return wanted
    start = 0
    for _, piece in pieces(blocks):
        weight = weigh(piece)
        if weight >= wanted:
            return start + bisect.bisect_left(range(len(piece)), wanted, key=lambda n: weigh(piece[:n]))
        start += len(piece)
        wanted -= weight
    return start


def cut_at(blocks: Iterable[str], stop: int) -> Iterator[tuple[str, str]]:
    """Each block with its split, where training ends after `stop` characters."""
    for block in blocks:
        if stop > 0:
            yield "train", block[:stop]
        if stop < len(block):
            yield "val", block[max(stop, 0) :]
        stop -= len(block)
