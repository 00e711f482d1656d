"""Open a run's text or task, and recognise it again later."""

import hashlib
from typing import Any

import numpy as np

from nanocope.cli.errors import require
from nanocope.data.mixture import Mixture, open_mixture
from nanocope.data.tokenization import require_same_tokenizer
from nanocope.tasks.synthetic import TASKS, Task, TaskOptions


def open_data(options: TaskOptions, dataset: str, saved: dict[str, Any]) -> Mixture | Task:
    """The text or task, which must have the tokenizer of the checkpoint `saved`, if there is one."""
    require(options.task in ("", *TASKS), f"task must be one of {', '.join(TASKS)}, not {options.task!r}")
    data = TASKS[options.task](options, dataset) if options.task else open_mixture(dataset)
    if saved:
        require_same_tokenizer(saved["tokenizer"], data.tokenizer.spec, options.task or dataset, saved["source"])
    return data


def first_window(data: Mixture | Task, block_size: int) -> np.ndarray:
    """Inputs (1, T) from the validation data, the same every time."""
    if isinstance(data, Task):
        return data.batch("val", 0, range(1))[0]
    return data.parts[0].dataset.val.read(0, block_size)[None]


def fingerprint(data: Mixture | Task) -> str:
    """A hash that follows the data's content, not its place. It reads only a sample."""
    digest = hashlib.sha256()
    if isinstance(data, Task):
        digest.update(data.batch("val", 0, range(16))[0].tobytes())
    else:
        for part in data.parts:
            for tokens in part.dataset.train, part.dataset.val:
                digest.update(f"{data.share(part)} {len(tokens)}".encode())
                for start in range(0, len(tokens), max(1024, len(tokens) // 64)):
                    digest.update(tokens.read(start, min(start + 1024, len(tokens))).tobytes())
    return digest.hexdigest()[:16]
