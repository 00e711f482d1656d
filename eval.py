"""Measure a checkpoint: the loss over a whole split at any lengths, or a task's errors."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data.loader import Dataset, Tokens
from nanocope.data.mixture import Mixture
from nanocope.data.tasks import TaskOptions
from nanocope.model import GPT
from nanocope.training import loading
from nanocope.training.feeding import open_data
from nanocope.training.runtime import DeviceOptions, Runtime
from nanocope.training.scoring import Batch, score, task_report, validate

__all__: list[str] = []


@dataclass(kw_only=True)
class _EvalConfig(DeviceOptions):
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


def _windows(tokens: Tokens, count: int, length: int, stride: int, batch_size: int) -> Iterator[Batch]:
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
    require(cfg.stride <= min(lengths), f"stride={cfg.stride} would skip tokens at length {min(lengths)}; lower it")
    require("abs" not in c.pos or max(lengths) <= c.block_size, f"pos={c.pos} takes lengths up to {c.block_size}")
    sizes = np.array([1 if i == tokenizer.eot else len(tokenizer.decode([i])) for i in range(tokenizer.vocab_size)])
    size = sum(int(sizes[tokens.read(i, min(i + 2**20, count + 1))].sum()) for i in range(1, count + 1, 2**20))

    unit = tokenizer.spec["name"]
    print(f"{cfg.split} split of {data.folder}; loss in nats, and perplexity, per {unit} token")
    print(f"{'length':>8}{'stride':>8}{'loss':>9}{'perplexity':>12}{'bits/byte':>11}{'tokens':>13}")
    results = []
    for length in lengths:
        stride = cfg.stride or length
        result = score(model, _windows(tokens, count, length, stride, max(1, cfg.batch_tokens // length)), rt)
        loss, scored = result["loss"], result["tokens"]
        perplexity, bits = math.exp(min(loss, 700)), loss * scored / size / math.log(2)
        print(f"{length:8}{stride:8}{loss:9.4f}{perplexity:12.3f}{bits:11.4f}{scored:13,}", flush=True)
        measures = {"loss": loss, "perplexity": perplexity, "bits_per_byte": bits, "tokens": scored}
        results.append({"length": length, "stride": stride, "unit": unit, **measures})
    return results


def main(argv: list[str]) -> list[dict[str, Any]]:
    cfg = configure(_EvalConfig, argv)
    rt, state = Runtime(cfg), loading.load_trained(cfg.out_dir, cfg.init_from)
    model, saved = loading.restore(state, rt.device, attn=cfg.attn), state["config"]
    dataset = cfg.dataset or saved.get("dataset", "")
    require(dataset or saved.get("task"), f"init_from={cfg.init_from} has no data of its own; pass --dataset=DIR")
    data = open_data(
        TaskOptions(**{f.name: saved[f.name] for f in fields(TaskOptions) if f.name in saved}), dataset, state
    )
    if isinstance(data, Mixture):
        results = _measure_text(model, data.parts[0].dataset, cfg, rt)
    else:
        require(not (cfg.lengths or cfg.stride or cfg.max_tokens), "a task takes no lengths, stride or max_tokens")
        record = validate(model, data, cfg.examples, max(1, cfg.batch_tokens // data.longest), rt)
        print(task_report(model, data, record, rt))
        results = [record]
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(results, indent=1) + "\n")
    return results


if __name__ == "__main__":
    run(main)
