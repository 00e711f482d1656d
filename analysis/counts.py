"""What each CoPE head does on one text, by the reference equations, and a summary of it."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from nanocope.analysis import probe
from nanocope.data.tokenization import Tokenizer, Words
from nanocope.model import GPT


class Head(NamedTuple):
    """Each array is (T, T): a row is a query and a column a key. Above the diagonal it is 0."""

    name: str
    gates: np.ndarray
    counts: np.ndarray  # the positions, capped
    attention: np.ndarray
    by_position: np.ndarray  # the attention if CoPE's term were the whole logit


@torch.no_grad()
def heads(model: GPT, ids: list[int], layers: list[int], numbers: list[int]) -> Iterator[Head]:
    calls = probe.layers(model, torch.tensor([ids]))
    for layer in layers:
        call = calls[layer]
        terms = call.terms()
        future = torch.ones_like(terms.gates, dtype=torch.bool).triu(1)
        by_position = terms.position_logits.masked_fill(future, -torch.inf).softmax(-1)
        maps = torch.cat([terms.gates, terms.positions, terms.attention, by_position])  # (4, H, T, T)
        for number in numbers:
            yield Head(f"layer {layer}, head {number}", *maps[:, number].clone().numpy())


def labels(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Each token, made visible. A character that spans tokens is shown on its last one, after dots."""
    if isinstance(tokenizer, Words):
        return [tokenizer.words[i] for i in ids]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [visible(decoder.decode(tokenizer.decode([i]))).replace(" ", "␣") or "…" for i in ids]


def visible(text: str) -> str:
    return "".join(c if c.isprintable() else "↵" if c == "\n" else ascii(c)[1:-1] for c in text)


def summary(head: Head, tokens: list[str], cap: int) -> str:
    """The mean gate, how far back the count reaches the cap, and the tokens with the most open gates."""
    opened, seen = head.gates.sum(0), np.arange(len(tokens), 0, -1)  # for each key, over the queries
    kinds, kind = np.unique(tokens, return_inverse=True)
    means = np.bincount(kind, opened) / np.bincount(kind, seen)
    openers = "  ".join(f"{kinds[i]} {means[i]:.2f}" for i in np.argsort(-means, kind="stable")[:5])

    spans = (np.tril(head.counts < cap).sum(1) + 1)[head.counts[:, 0] >= cap]  # with the query's own token
    reach = f"{np.median(spans):.0f} tokens ({len(spans) / len(tokens):.0%} of queries)" if len(spans) else ""
    return (
        f"mean gate {opened.sum() / seen.sum():.2f}; "
        f"{f'cap reached in {reach}' if reach else 'cap not reached'}; opens most on  {openers}"
    )
