"""What each CoPE head does on one text, by cope.py's equations, and a summary of it."""

import codecs
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from nanocope import cope
from nanocope.data.tokenization import Tokenizer, Words
from nanocope.model import GPT


class Head(NamedTuple):
    """Each array is (T, T): a row is a query and a column a key. It is 0 where the query does not see the key."""

    name: str
    gates: np.ndarray
    counts: np.ndarray  # the positions, capped
    attention: np.ndarray
    by_position: np.ndarray  # the attention if CoPE's term were the whole logit
    seen: np.ndarray


@torch.no_grad()
def heads(model: GPT, ids: list[int], layers: list[int], numbers: list[int]) -> Iterator[Head]:
    """Run the model, and ask each layer's CoPE for the terms behind the very call that it got."""
    calls: list[tuple[cope.CoPE, tuple, dict]] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, cope.CoPE):
                hooks.enter_context(module.register_forward_pre_hook(lambda *c: calls.append(c), with_kwargs=True))
        model(torch.tensor([ids]), return_logits=False)

    for layer, (module, args, options) in zip(cope_layers(model), calls, strict=True):
        if layer not in layers:
            continue
        terms = module.terms(*args, **options)
        seen = cope.visible_keys(len(ids), len(ids), options.get("first_key"), terms.gates.device).view(len(ids), -1)
        by_position = terms.position_logits.masked_fill(~seen, -torch.inf).softmax(-1)
        maps = torch.cat([terms.gates, terms.positions * seen, terms.attention, by_position])  # (4, H, T, T)
        for number in numbers:
            gates, positions, attention, position_alone = maps[:, number].clone().numpy()
            yield Head(f"layer {layer}, head {number}", gates, positions, attention, position_alone, seen.numpy())


def cope_layers(model: GPT) -> list[int]:
    return [n for n, block in enumerate(model.h) if any(isinstance(module, cope.CoPE) for module in block.modules())]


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
    opened, seen = head.gates.sum(0), head.seen.sum(0)  # for each key, over the queries
    kinds, kind = np.unique(tokens, return_inverse=True)
    means = np.bincount(kind, opened) / np.bincount(kind, seen)
    openers = "  ".join(f"{kinds[i]} {means[i]:.2f}" for i in np.argsort(-means, kind="stable")[:5])

    reached = (head.seen & (head.counts >= cap)).any(1)  # for each query
    spans = (head.seen & (head.counts < cap)).sum(1)[reached] + 1  # with the query's own token
    reach = "cap not reached"
    if reached.any():
        reach = f"cap reached in {np.median(spans):.0f} tokens ({reached.mean():.0%} of queries)"
    return f"mean gate {opened.sum() / seen.sum():.2f}; {reach}; opens most on  {openers}"
