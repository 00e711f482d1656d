"""Three measures of a language model: its loss over a split and on fixed targets, and how far back it copies from."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nanocope.data.loader import Tokens
from nanocope.model import GPT
from nanocope.training.runtime import Runtime
from nanocope.training.scoring import Batch, token_scores

TAIL = 8  # targets lie in the last eighth of a window, so each sees at least seven eighths of the context
PASSAGE = 16  # tokens in the retrieval probe's passage
TARGETS, PASSAGES = 8192, 128  # how many are scored by default


def window_losses(model: GPT, windows: list[np.ndarray], scored: int, rt: Runtime) -> np.ndarray:
    """The loss on the last `scored` tokens of each window (T + 1), as (B, scored)."""
    ids = np.stack(windows)
    targets = ids[:, 1:].copy()
    targets[:, :-scored] = -1
    return token_scores(model, ids[:, :-1], targets, rt)[0][:, -scored:].cpu().numpy().astype(np.float64)


def batched(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    size = max(1, size)
    return (items[first : first + size] for first in range(0, len(items), size))


def standard_error(values: np.ndarray) -> float:
    return float(values.std() / math.sqrt(max(1, len(values) - 1)))


# The loss over a split


def windows(tokens: Tokens, count: int, length: int, stride: int, batch_tokens: int) -> Iterator[Batch]:
    """Score tokens 1 to `count` once each. Every window but the first scores only its last `stride`."""
    for starts in batched(range(0, max(1, count - length + stride), stride), batch_tokens // length):
        x = np.zeros((len(starts), length), np.int64)
        y = np.full_like(x, -1)
        for row, start in enumerate(starts):
            ids = tokens.read(start, min(start + length, count) + 1)
            scored_before = length - stride if start else 0
            x[row, : len(ids) - 1] = ids[:-1]
            y[row, scored_before : len(ids) - 1] = ids[scored_before + 1 :]
        yield x, y


# The same targets after more and more text


def choose_targets(length: int, longest: int, count: int) -> list[range]:
    """Up to `count` of `length` tokens, each with `longest` before it, in runs that are evenly spread.

    A run is as long as one window of the longest context may score, since those windows cost the most.
    """
    count = min(count, length - longest)
    runs, spare = math.ceil(count / max(1, longest // TAIL)), length - longest - count
    targets = []
    for run in range(runs):
        skipped = longest + spare * (2 * run + 1) // (2 * runs)
        targets.append(range(skipped + count * run // runs, skipped + count * (run + 1) // runs))
    return targets


def context_losses(
    model: GPT, tokens: Tokens, targets: list[range], context: int, batch_tokens: int, rt: Runtime
) -> tuple[np.ndarray, np.ndarray]:
    """Each target's loss in a window of `context` tokens, and the mean loss at each position of those windows."""
    stride = max(1, context // TAIL)
    tails = [run[first : first + stride] for run in targets for first in range(0, len(run), stride)]
    on_targets, by_position = [], np.zeros(context)
    for batch in batched(tails, batch_tokens // context):
        windows = [tokens.read(tail.stop - context - 1, tail.stop) for tail in batch]
        losses = window_losses(model, windows, context, rt)  # (B, context)
        on_targets += [row[-len(tail) :] for row, tail in zip(losses, batch, strict=True)]
        by_position += losses.sum(0)
    return np.concatenate(on_targets), by_position / len(tails)


def context_rows(
    model: GPT, tokens: Tokens, targets: list[range], sizes: list[int], batch_tokens: int, rt: Runtime
) -> Iterator[dict[str, Any]]:
    """For rising contexts: the loss, and its change from the shortest."""
    shortest = None
    for before, context in itertools.pairwise([0, *sizes]):
        losses, by_position = context_losses(model, tokens, targets, context, batch_tokens, rt)
        shortest = losses if shortest is None else shortest
        yield {
            "context": context,
            "loss": float(losses.mean()),
            "change": float((losses - shortest).mean()),
            "standard_error": standard_error(losses - shortest),
            "tokens": len(losses),
            "by_position": position_bins(by_position, before),  # the shorter contexts have more windows for the rest
        }


def position_bins(by_position: np.ndarray, after: int) -> list[dict[str, Any]]:
    """Means over the positions above `after`, in bins that end at powers of two. A position is the tokens seen."""
    last = len(by_position)
    edges = [after, *(2**n for n in range(last.bit_length()) if after < 2**n < last), last]
    return [
        {"first": low + 1, "position": high, "loss": float(by_position[low:high].mean())}
        for low, high in itertools.pairwise(edges)
    ]


# The retrieval probe


def probe_length(distance: int) -> int:
    """A probe's tokens: some text, the earlier passage, more text, and the passage itself `distance` later."""
    return distance + 2 * PASSAGE


def choose_passages(length: int, furthest: int, count: int) -> list[int]:
    """Where up to `count` passages end. They are evenly spread, and do not overlap."""
    first = probe_length(furthest)
    count = min(count, (length - first) // PASSAGE + 1)
    return [first + (length - first) * number // max(1, count - 1) for number in range(count)]


def retrieval(
    model: GPT, tokens: Tokens, ends: list[int], distance: int, batch_tokens: int, rt: Runtime
) -> dict[str, Any]:
    """The loss on passages that also stand `distance` tokens earlier, and with another passage in that place.

    The two windows differ in nothing else, so the gain cannot come from their length or from the seam.
    """
    passages = [tokens.read(end - PASSAGE, end) for end in ends]
    others = passages[len(ends) // 2 :] + passages[: len(ends) // 2]  # from far away in the text
    means = []
    for planted in passages, others:
        losses = []
        for batch in batched(list(zip(ends, planted, strict=True)), batch_tokens // probe_length(distance)):
            windows = []
            for end, passage in batch:
                windows.append(tokens.read(end - probe_length(distance), end))
                windows[-1][PASSAGE : 2 * PASSAGE] = passage
            losses.append(window_losses(model, windows, PASSAGE, rt))
        means.append(np.concatenate(losses).mean(1))  # (passages)
    repeated, fresh = means
    return {
        "distance": distance,
        "fresh_loss": float(fresh.mean()),
        "repeated_loss": float(repeated.mean()),
        "gain": float((fresh - repeated).mean()),
        "standard_error": standard_error(fresh - repeated),
        "passages": len(ends),
    }
