"""Open a run's text or task, and score a model on it. Training and eval.py share this."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F

from nanocope.data.loader import Tokens
from nanocope.data.mixture import Mixture
from nanocope.data.tasks import Task
from nanocope.model import GPT
from nanocope.training.runtime import Runtime

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets (B, T); a target of -1 is not scored


@torch.no_grad()
def score(model: GPT, batches: Iterable[Batch], rt: Runtime) -> dict[str, float]:
    """The loss per scored token, and the errors in percent, over the batches of all ranks."""
    training, totals = model.training, np.zeros(5)
    model.eval()
    for x, y in (map(rt.to_device, batch) for batch in batches):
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


def window_loss(model: GPT, tokens: Tokens, count: int, batch_size: int, rt: Runtime) -> float:
    """The loss on up to `count` fixed windows, spread over the tokens."""
    T = model.config.block_size
    total = (len(tokens) - 1) // T
    count = min(count, total)
    starts = ([i * total // count * T for i in part] for part in share(count, batch_size, rt))
    rows = (np.stack([tokens.read(start, start + T + 1) for start in part]) for part in starts)
    return score(model, ((row[:, :-1], row[:, 1:]) for row in rows), rt)["loss"]


def validate(model: GPT, data: Mixture | Task, count: int, batch_size: int, rt: Runtime) -> dict[str, float]:
    """What training logs: the loss on up to `count` fixed windows or examples, and a task's errors."""
    if isinstance(data, Mixture):
        losses = [window_loss(model, part.dataset.val, count, batch_size, rt) for part in data.parts]
        weighted = {"val_loss": sum(data.share(part) * loss for part, loss in zip(data.parts, losses, strict=True))}
        by_part = {f"val_loss/{part.name}": loss for part, loss in zip(data.parts, losses, strict=True)}
        return weighted | by_part if len(data.parts) > 1 else weighted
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
        guesses = model.eval()(rt.to_device(x))[0][0].argmax(1).cpu().numpy()
    for name, ids in ("example", x[0]), ("expected", y[y >= 0]), ("answered", guesses[y[0] >= 0]):
        lines.append(f"{name + ':':10}{task.tokenizer.decode(ids).decode()}")
    return "\n".join(lines)
