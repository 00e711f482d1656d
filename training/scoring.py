"""Open a run's text or task, and score a model on it. Training and eval.py share this."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from nanocope.cli.errors import require
from nanocope.data.loader import Dataset, open_dataset
from nanocope.data.tasks import TASKS, Task, TaskOptions
from nanocope.model import GPT
from nanocope.training.runtime import Runtime

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets (B, T); a target of -1 is not scored


def open_data(keys: TaskOptions, dataset: str, state: dict[str, Any]) -> Dataset | Task:
    """The text or task, which must have the tokenizer of the checkpoint if there is one."""
    require(keys.task in ("", *TASKS), f"task must be one of {', '.join(TASKS)}, not {keys.task!r}")
    data = TASKS[keys.task](keys, dataset) if keys.task else open_dataset(dataset)
    theirs = data.tokenizer.spec
    ours = state.get("tokenizer", theirs)
    require(
        ours == theirs,
        f"the checkpoint's tokenizer ({ours['name']}, {ours['vocab_size']} ids) differs from that of "
        f"{keys.task or dataset} ({theirs['name']}, {theirs['vocab_size']} ids); choose a matching dataset",
    )
    return data


@torch.no_grad()
def score(model: GPT, batches: Iterable[Batch], rt: Runtime) -> dict[str, float]:
    """The loss per scored token, and the errors in percent, over the batches of all ranks."""
    training, totals = model.training, np.zeros(5)
    model.eval()
    for x, y in (map(rt.put, batch) for batch in batches):
        with rt.autocast():
            logits, _ = model(x)
        parts = zip(logits.flatten(0, 1).split(2048), y.flatten().split(2048), strict=True)  # to spare memory
        loss = sum(F.cross_entropy(a.float(), b, ignore_index=-1, reduction="sum") for a, b in parts)
        wrong = (logits.argmax(2) != y) & (y >= 0)
        totals += [float(n) for n in (loss, (y >= 0).sum(), wrong.sum(), wrong.any(1).sum(), len(y))]
    model.train(training)
    nats, tokens, errors, failures, rows = rt.sum(*totals)
    rates = {"error": 100 * errors / tokens, "sequence_error": 100 * failures / rows}
    return {"loss": nats / tokens, "tokens": int(tokens), **rates}


def share(count: int, batch_size: int, rt: Runtime) -> Iterator[range]:
    """This rank's batches of range(count). It may have none."""
    for first in range(rt.rank * batch_size, count, rt.world * batch_size):
        yield range(first, min(first + batch_size, count))


def validate(model: GPT, data: Dataset | Task, count: int, batch_size: int, rt: Runtime) -> dict[str, float]:
    """What training logs: the loss on up to `count` fixed windows or examples, and a task's errors."""
    if isinstance(data, Dataset):
        T = model.config.block_size
        total = (len(data.val) - 1) // T
        count = min(count, total)
        starts = ([i * total // count * T for i in part] for part in share(count, batch_size, rt))  # spread out
        rows = (np.stack([data.val.read(start, start + T + 1) for start in part]) for part in starts)
        return {"val_loss": score(model, ((row[:, :-1], row[:, 1:]) for row in rows), rt)["loss"]}
    record: dict[str, float] = {}
    for split in "val", *data.splits:
        result = score(model, (data.batch(split, 0, part) for part in share(count, batch_size, rt)), rt)
        errors = {f"{key}/{split}": result[key] for key in ("error", "sequence_error")}
        record |= {"val_loss": result["loss"]} if split == "val" else errors
    return record


def task_report(model: GPT, task: Task, record: dict[str, float], rt: Runtime) -> str:
    """A table of the errors, and the model's answers on one example."""
    lines = [f"{'split':10}{'error per token':>18}{'per sequence':>15}"]
    for split in task.splits:
        lines.append(f"{split:10}{record[f'error/{split}']:17.2f}%{record[f'sequence_error/{split}']:14.2f}%")
    x, y = task.batch("id", 0, range(1))
    with torch.no_grad(), rt.autocast():
        guesses = model.eval()(rt.put(x))[0][0].argmax(1).cpu().numpy()
    for name, ids in ("example", x[0]), ("expected", y[y >= 0]), ("answered", guesses[y[0] >= 0]):
        lines.append(f"{name + ':':10}{task.tokenizer.decode(ids).decode()}")
    return "\n".join(lines)
