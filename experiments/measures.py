"""What the views measure. Each function gives one model's figures, by the column that they go into."""

import random
from typing import Any

import numpy as np

from nanocope.analysis import contexts
from nanocope.data.loader import open_dataset
from nanocope.experiments.grid import CONTEXTS, View
from nanocope.model import GPT, GPTConfig
from nanocope.tasks import open_task
from nanocope.training import loading
from nanocope.training.runtime import Runtime
from nanocope.training.scoring import score

BATCH_TOKENS = 4096
LETTERS, SENTENCE = "ABCDEFGHIJ", "the quick brown fox jumps over the lazy dog "


def model_for(length: int, view: View, state: dict[str, Any], rt: Runtime) -> GPT:
    """RoPE is stretched for each length on its own, which is the best that it can do."""
    config, changes = GPTConfig(**state["model_args"]), dict(view.changes)
    factor, D = max(1, length / (config.train_length or config.block_size)), config.head_size
    if view.stretch == "rope_factor":
        changes["rope_factor"] = factor
    elif view.stretch == "rope_theta":  # "NTK-aware": the slowest pair of channels slows by the factor
        changes["rope_theta"] = config.rope_theta * factor ** (D / (D - 2))
    return loading.restore(state, rt.device, **changes)


def by_context(view: View, state: dict[str, Any], rt: Runtime) -> dict[str, float]:
    tokens = open_dataset(view.arm.train["dataset"]).val
    targets = contexts.choose_targets(len(tokens), max(CONTEXTS), contexts.TARGETS)  # the same for every row
    figures = {}
    for context in view.sizes:
        model = model_for(context, view, state, rt)
        losses, _ = contexts.context_losses(model, tokens, targets, context, BATCH_TOKENS, rt)
        figures[f"{context:,}"] = float(losses.mean())
    return figures


def by_split(view: View, state: dict[str, Any], rt: Runtime) -> dict[str, float]:
    """A task's errors. The view's sizes say how many examples each split gets."""
    task = open_task(state["config"])
    figures: dict[str, float] = {}
    for split, count in zip(task.splits, view.sizes, strict=True):
        length = task.longest_trained if split == "id" else task.longest
        batches = (task.batch(split, 0, part) for part in contexts.batched(range(count), BATCH_TOKENS // length))
        result = score(model_for(length, view, state, rt), batches, rt)
        figures |= {f"{key}/{split}": result[key] for key in ("error", "sequence_error")}
    return figures


def letter_document(number: int, filler: int) -> str:
    """A letter, so many characters of one sentence, and the letter's digit, as in "Cthe qui=2"."""
    return LETTERS[number] + (SENTENCE * (1 + filler // len(SENTENCE)))[:filler] + f"={number}"


def letter_documents() -> list[str]:
    rng = random.Random(0)
    return [letter_document(rng.randrange(10), rng.randint(2, 26)) for _ in range(40000)]


def by_filler(view: View, state: dict[str, Any], rt: Runtime) -> dict[str, float]:
    """The share of right digits, in percent, for each letter and three lengths just short of each size."""
    model, figures = loading.restore(state, rt.device, **view.changes), {}
    for size in view.sizes:
        batches = []
        for document in (letter_document(number, size - less) for number in range(10) for less in (6, 9, 13)):
            ids = np.array([list(document.encode())])
            targets = np.full_like(ids[:, 1:], -1)
            targets[:, -1] = ids[:, -1]
            batches.append((ids[:, :-1], targets))
        figures[f"{size:,}"] = 100 - score(model, batches, rt)["error"]
    return figures


BY_KIND = {"contexts": by_context, "splits": by_split, "filler": by_filler}
