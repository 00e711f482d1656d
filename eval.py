"""Measure a checkpoint: the loss over a whole split at any lengths, or a task's errors."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

import checkpoint
from _errors import require, run
from _runtime import DeviceKeys, Runtime
from configurator import configure
from data._loader import Dataset, Tokens, open_dataset
from data._tasks import TASKS, Task, TaskKeys
from model import GPT

__all__: list[str] = []
_Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets (B, T); a target of -1 is not scored


@dataclass(kw_only=True)
class _EvalConfig(DeviceKeys):
    """python eval.py --out_dir=DIR [--key=value ...]"""

    out_dir: str = "out"  # the run to measure
    init_from: str = "resume"  # resume (the run in out_dir), a checkpoint's path, or gpt2[-medium|-large|-xl]
    dataset: str = ""  # prepared data; by default the run's own
    split: Literal["val", "train"] = "val"  # or train
    lengths: list[int] = field(default_factory=list)  # window lengths, as in 64,256; by default block_size
    stride: int = 0  # tokens from one window to the next; 0: the window's length
    max_tokens: int = 0  # score only so many from the split's start; 0: all
    examples: int = 1000  # for a task: examples per split
    batch_tokens: int = 4096  # tokens in a forward pass, or one window if that is more
    attn: Literal["auto", "triton", "eager", "reference"] = "auto"  # or triton, eager, reference
    json: str = ""  # also write the results to this file

    def __post_init__(self) -> None:
        require(min(self.lengths, default=1) > 0, f"lengths must be positive, not {self.lengths}")
        require(min(self.stride, self.max_tokens) >= 0, "stride and max_tokens must not be negative")
        require(min(self.examples, self.batch_tokens) > 0, "examples and batch_tokens must be positive")
        require(Path(self.json).parent.is_dir(), f"json={self.json} is in a folder that does not exist")


@torch.no_grad()
def _score(model: GPT, batches: Iterable[_Batch], rt: Runtime) -> dict[str, float]:
    """The loss per scored token, and the errors in percent, over the batches of all ranks."""
    training, totals = model.training, torch.zeros(5, dtype=torch.float64)
    model.eval()
    for x, y in (map(rt.put, batch) for batch in batches):
        with rt.autocast():
            logits, _ = model(x)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), y.flatten(), ignore_index=-1, reduction="sum")
        wrong = (logits.argmax(2) != y) & (y >= 0)
        totals += torch.tensor(
            [loss, (y >= 0).sum(), wrong.sum(), wrong.any(1).sum(), len(y)], dtype=torch.float64
        )
    model.train(training)
    nats, tokens, errors, failures, rows = rt.sum(*totals)
    return {
        "loss": nats / tokens,
        "tokens": int(tokens),
        "error": 100 * errors / tokens,
        "sequence_error": 100 * failures / rows,
    }


def _share(count: int, batch_size: int, rt: Runtime) -> Iterator[range]:
    """This rank's batches of range(count). It may have none."""
    return (
        range(i, min(i + batch_size, count))
        for i in range(rt.rank * batch_size, count, rt.world * batch_size)
    )


def _validate(model: GPT, data: Dataset | Task, count: int, batch_size: int, rt: Runtime) -> dict[str, float]:
    """What training logs: the loss on up to `count` fixed windows or examples, and a task's errors."""
    if isinstance(data, Dataset):
        T = model.config.block_size
        total = (len(data.val) - 1) // T
        starts = [
            i * total // min(count, total) * T for i in range(min(count, total))
        ]  # spread over the split
        rows = (
            np.stack([data.val.read(starts[i], starts[i] + T + 1) for i in part])
            for part in _share(len(starts), batch_size, rt)
        )
        return {"val_loss": _score(model, ((row[:, :-1], row[:, 1:]) for row in rows), rt)["loss"]}
    record = {}
    for split in "val", *data.splits:
        score = _score(model, (data.batch(split, 0, part) for part in _share(count, batch_size, rt)), rt)
        errors = {f"{key}/{split}": score[key] for key in ("error", "sequence_error")}
        record |= {"val_loss": score["loss"]} if split == "val" else errors
    return record


def _task_report(model: GPT, task: Task, record: dict[str, float], rt: Runtime) -> str:
    """A table of the errors, and the model's answers on one example."""
    lines = [f"{'split':10}{'error per token':>18}{'per sequence':>15}"]
    lines += [
        f"{s:10}{record[f'error/{s}']:17.2f}%{record[f'sequence_error/{s}']:14.2f}%" for s in task.splits
    ]
    x, y = task.batch("id", 0, range(1))
    with torch.no_grad(), rt.autocast():
        guesses = model.eval()(rt.put(x))[0][0].argmax(1).cpu().numpy()
    for name, ids in ("example", x[0]), ("expected", y[y >= 0]), ("answered", guesses[y[0] >= 0]):
        lines.append(f"{name + ':':10}{task.tokenizer.decode(ids).decode()}")
    return "\n".join(lines)


def _windows(tokens: Tokens, count: int, length: int, stride: int, batch_size: int) -> Iterator[_Batch]:
    """Score tokens 1 to `count` once each. Every window but the first scores only its last `stride`."""
    starts = range(0, max(1, count - length + stride), stride)
    for i in range(0, len(starts), batch_size):
        part = starts[i : i + batch_size]
        x = np.zeros((len(part), min(length, count)), np.int64)
        y = np.full_like(x, -1)
        for row, start in enumerate(part):
            ids, seen = tokens.read(start, min(start + length, count) + 1), length - stride if start else 0
            x[row, : len(ids) - 1], y[row, seen : len(ids) - 1] = ids[:-1], ids[seen + 1 :]
        yield x, y


def _measure_text(model: GPT, data: Dataset, cfg: _EvalConfig, rt: Runtime) -> list[dict[str, Any]]:
    tokens, tokenizer, c = getattr(data, cfg.split), data.tokenizer, model.config
    count, lengths = min(len(tokens) - 1, cfg.max_tokens or len(tokens)), cfg.lengths or [c.block_size]
    require(count > 0, f"the {cfg.split} split of {data.folder} has no tokens to score")
    require(
        cfg.stride <= min(lengths),
        f"stride={cfg.stride} would skip tokens at length {min(lengths)}; lower it",
    )
    require(
        "abs" not in c.pos or max(lengths) <= c.block_size, f"pos={c.pos} takes lengths up to {c.block_size}"
    )
    sizes = np.array(
        [1 if i == tokenizer.eot else len(tokenizer.decode([i])) for i in range(tokenizer.vocab_size)]
    )
    size = sum(
        int(sizes[tokens.read(i, min(i + 2**20, count + 1))].sum()) for i in range(1, count + 1, 2**20)
    )

    print(
        f"{cfg.split} split of {data.folder}; loss in nats, and perplexity, per {tokenizer.spec['name']} token"
    )
    print(f"{'length':>8}{'stride':>8}{'loss':>9}{'perplexity':>12}{'bits/byte':>11}{'tokens':>13}")
    results = []
    for length in lengths:
        stride = cfg.stride or length
        score = _score(model, _windows(tokens, count, length, stride, max(1, cfg.batch_tokens // length)), rt)
        loss, scored = score["loss"], score["tokens"]
        perplexity, bits = math.exp(min(loss, 700)), loss * scored / size / math.log(2)
        print(f"{length:8}{stride:8}{loss:9.4f}{perplexity:12.3f}{bits:11.4f}{scored:13,}", flush=True)
        results.append(
            dict(
                length=length,
                stride=stride,
                loss=loss,
                perplexity=perplexity,
                bits_per_byte=bits,
                tokens=scored,
                unit=tokenizer.spec["name"],
            )
        )
    return results


def _main(argv: list[str]) -> list[dict[str, Any]]:
    cfg = configure(_EvalConfig, argv)
    rt, state = Runtime(cfg), checkpoint._load_trained(cfg.out_dir, cfg.init_from)
    model, saved = checkpoint._restore(state, rt.device, cfg.attn), state["config"]
    dataset = cfg.dataset or saved.get("dataset", "")
    require(
        dataset or saved.get("task"), f"init_from={cfg.init_from} has no data of its own; pass --dataset=DIR"
    )
    data = _open_data(
        TaskKeys(**{f.name: saved[f.name] for f in fields(TaskKeys) if f.name in saved}), dataset, state
    )
    if isinstance(data, Dataset):
        results = _measure_text(model, data, cfg, rt)
    else:
        require(
            not (cfg.lengths or cfg.stride or cfg.max_tokens), "a task takes no lengths, stride or max_tokens"
        )
        record = _validate(model, data, cfg.examples, max(1, cfg.batch_tokens // data.longest), rt)
        print(_task_report(model, data, record, rt))
        results = [record]
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(results, indent=1) + "\n")
    return results


def _open_data(keys: TaskKeys, dataset: str, state: dict[str, Any] | None) -> Dataset | Task:
    """The text or task, which must have the tokenizer of the checkpoint if there is one."""
    data = TASKS[keys.task](keys, dataset) if keys.task else open_dataset(dataset)
    if state and (ours := state["tokenizer"]) != (theirs := data.tokenizer.spec):
        require(
            False,
            f"the checkpoint's tokenizer ({ours['name']}, {ours['vocab_size']} ids) differs from that of "
            f"{keys.task or dataset} ({theirs['name']}, {theirs['vocab_size']} ids); choose a matching dataset",
        )
    return data


if __name__ == "__main__":
    run(_main)
