"""Nats per token depend on the tokenizer. Bits per byte of text do not."""

import math

import numpy as np

from nanocope.cli.errors import UserError, warn
from nanocope.data.loader import Tokens
from nanocope.data.tokenization import Tokenizer


def bits_per_nat(tokens: Tokens, spans: list[range], tokenizer: Tokenizer) -> float | None:
    """What turns a loss on these tokens into bits per byte, or None if the vocabulary cannot tell."""
    if tokenizer.spec["name"] == "ids":
        return None
    try:
        tokenizer.load()
    except UserError as error:  # as when offline; the loss does without it
        warn(f"no bits per byte: {error}")
        return None
    uses = np.zeros(tokenizer.vocab_size, np.int64)
    for span in spans:
        for start in span[:: 2**20]:
            uses += np.bincount(tokens.read(start, min(start + 2**20, span.stop)), minlength=len(uses))
    used: list[int] = np.flatnonzero(uses).tolist()
    marks = [*tokenizer.start, tokenizer.eot]  # they frame a document, and count as a byte
    size = sum(int(uses[i]) * (1 if i in marks else len(tokenizer.decode([i]))) for i in used)
    return int(uses.sum()) / size / math.log(2)
