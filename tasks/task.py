"""What all tasks share: batches for training, and the errors on each split."""

import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nanocope.data.tokenization import Tokenizer, Words
from nanocope.model import GPT
from nanocope.training.feeding import TaskOptions
from nanocope.training.runtime import Runtime
from nanocope.training.scoring import score, share

Example = list[tuple[str, bool]]  # each word, and whether it is scored


class Task(ABC):
    """Subclasses name their words and splits, and write one example."""

    options: TaskOptions
    words: list[str]
    splits: dict[str, Any]  # "id" is the training distribution
    longest: int  # tokens in an example of any split
    smallest = 8  # the size that a ramp starts from
    thinning: dict[str, int] = {}  # a split of very long examples is scored on so many times fewer

    @abstractmethod
    def example(self, rng: random.Random, split: str, size: int) -> Example: ...

    def setting(self, split: str) -> Any:
        """The splits "train" and "val" are like "id"."""
        return self.splits.get(split, self.splits["id"])

    @property
    def longest_trained(self) -> int:
        """The most tokens in a training example. A task whose other splits are longer says so here."""
        return self.longest

    @property
    def tokenizer(self) -> Tokenizer:
        return Words(" ".join(self.words))

    def batch(self, split: str, seed: int, numbers: Sequence[int], grown: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets (B, T), with -1 where nothing is scored. The same arguments give the same examples."""
        size = max(min(self.smallest, self.options.task_size), int(self.options.task_size * grown))
        examples = [self.example(random.Random(f"{split} {seed} {n}"), split, size) for n in numbers]
        ids = {word: i for i, word in enumerate(self.words)}
        x = np.zeros((len(examples), max(map(len, examples))), np.int64)
        y = np.full_like(x, -1)
        for row, example in enumerate(examples):
            x[row, : len(example)] = [ids[word] for word, _ in example]
            y[row, : len(example)] = [ids[word] if scored else -1 for word, scored in example]
        return x[:, :-1], y[:, 1:]

    def training_batch(self, seed: int, first: int, count: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        grown = min(1, (step + 1) / (self.options.task_ramp + 1)) ** 2  # short examples are cheap, so linger there
        return self.batch("train", seed, range(first, first + count), grown)

    def first_window(self) -> np.ndarray:
        return self.batch("val", 0, range(1))[0]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.batch("val", 0, range(16))[0].tobytes()).hexdigest()[:16]

    def validate(self, model: GPT, count: int, batch_size: int, rt: Runtime) -> dict[str, float]:
        """The loss on `count` examples like the training ones, and the errors in percent on each split."""

        def scores(split: str) -> dict[str, float]:
            fewer = self.thinning.get(split, 1)
            parts = share(max(1, count // fewer), max(1, batch_size // fewer), rt)
            return score(model, (self.batch(split, 0, part) for part in parts), rt)

        record = {"val_loss": scores("val")["loss"]}
        for split in self.splits:
            result = scores(split)
            record[f"error/{split}"] = result["error"]
            record[f"sequence_error/{split}"] = result["sequence_error"]
        return record

    def report(self, model: GPT, record: dict[str, float], rt: Runtime) -> str:
        """A table of the errors in `record`, and the model's answers on one example."""
        lines = [f"{'split':10}{'error per token':>18}{'per sequence':>15}"]
        for split in self.splits:
            lines.append(f"{split:10}{record[f'error/{split}']:17.2f}%{record[f'sequence_error/{split}']:14.2f}%")
        return "\n".join([*lines, self.solved_example(model, rt)])

    @torch.no_grad()
    def solved_example(self, model: GPT, rt: Runtime) -> str:
        x, y = self.batch("id", 0, range(1))
        with rt.autocast():
            logits, _ = model.eval()(rt.to_device(x))
        guesses = logits[..., : len(self.words)].argmax(2).cpu().numpy()
        parts = {"example:": x[0], "expected:": y[y >= 0], "answered:": guesses[y >= 0]}
        return "\n".join(f"{name:10}{' '.join(self.words[i] for i in ids)}" for name, ids in parts.items())
