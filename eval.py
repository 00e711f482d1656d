"""Measure a model: its loss over a split, what it makes of longer contexts, or a task's errors."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nanocope.analysis import contexts
from nanocope.cli import checks
from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import PathText, configure
from nanocope.data.loader import Tokens
from nanocope.data.mixture import Mixture
from nanocope.data.tokenization import Tokenizer
from nanocope.model import GPT
from nanocope.tasks.synthetic import Task, saved_options
from nanocope.training import loading
from nanocope.training.feeding import fingerprint, open_data
from nanocope.training.runtime import DeviceOptions, Runtime, if_out_of_memory
from nanocope.training.scoring import Batch, score, task_report, validate

Row = dict[str, Any]  # of the results


@dataclass(kw_only=True)
class EvalConfig(DeviceOptions, loading.SourceOptions):
    """python eval.py --out_dir=DIR [--key=value ...]"""

    dataset: PathText = ""  # prepared data; by default the run's own
    split: Literal["val", "train"] = "val"  # or train
    lengths: list[int] = field(default_factory=list)  # score the split in windows of 64,256; by default block_size
    stride: int = 0  # for lengths: tokens from one window to the next; 0: the window's length
    contexts: list[int] = field(default_factory=list)  # score the same targets after 64,256,1024 tokens
    distances: list[int] = field(default_factory=list)  # the gain from a passage's copy, 32,256 tokens earlier
    max_tokens: int = 0  # score only so many; 0: all for lengths, and 8,192 for contexts
    examples: int | None = None  # auto: 1,000 for each split of a task, or 128 passages for distances
    batch_tokens: int = 4096  # tokens in a forward pass, or one window if that is more
    json: PathText = ""  # also write the results to this file, after each row

    def __post_init__(self) -> None:
        checks.at_least(self, 0, "stride", "max_tokens")
        checks.at_least(self, 1, "examples", "batch_tokens")
        for name, least in ("lengths", 1), ("contexts", 1), ("distances", contexts.PASSAGE):
            values = getattr(self, name)
            require(min(values, default=least) >= least, f"{name} must be at least {least}, not {min(values or [0])}")
        require(not self.stride or self.scores_windows, "stride belongs to --lengths; add that, or drop it")
        require(not (self.distances and self.examples == 1), "distances needs examples=2 or more, to swap passages")
        checks.output_file(self, "json")

    @property
    def scores_windows(self) -> bool:
        return bool(self.lengths) or not (self.contexts or self.distances)


def check_sizes(model: GPT, tokens: Tokens, name: str, cfg: EvalConfig) -> None:
    """Before any work: the split and the model hold every window that was asked for."""
    require(len(tokens) > 1, f"{name} has no tokens to score")
    require(
        not cfg.max_tokens or max(cfg.lengths, default=0) <= cfg.max_tokens,
        f"max_tokens={cfg.max_tokens} does not fill a window of {max(cfg.lengths or [0])}; raise it, or lower lengths",
    )
    # The tokens that each measure needs beyond its own number: in the model's input, and in the split.
    margins = {"lengths": (0, 1), "contexts": (0, 1), "distances": (2 * contexts.PASSAGE - 1, 3 * contexts.PASSAGE)}
    for key, (in_model, in_split) in margins.items():
        if not getattr(cfg, key):
            continue
        asked, config = max(getattr(cfg, key)), model.config
        require(
            asked + in_split <= len(tokens),
            f"{name} has {len(tokens):,} tokens, enough for {key} up to {max(0, len(tokens) - in_split)}, not {asked}; "
            "lower it, or take more text with --split or --dataset",
        )
        require(
            "abs" not in config.pos or asked + in_model <= config.block_size,
            f"pos={config.pos} takes {key} up to {max(0, config.block_size - in_model)}, not {asked}",
        )


def windows(tokens: Tokens, count: int, length: int, stride: int, batch_size: int) -> Iterator[Batch]:
    """Score tokens 1 to `count` once each. Every window but the first scores only its last `stride`."""
    starts = range(0, max(1, count - length + stride), stride)
    for first in range(0, len(starts), batch_size):
        batch = starts[first : first + batch_size]
        x = np.zeros((len(batch), length), np.int64)
        y = np.full_like(x, -1)
        for row, start in enumerate(batch):
            ids = tokens.read(start, min(start + length, count) + 1)
            scored_before = length - stride if start else 0
            x[row, : len(ids) - 1] = ids[:-1]
            y[row, scored_before : len(ids) - 1] = ids[scored_before + 1 :]
        yield x, y


def count_bytes(tokens: Tokens, count: int, tokenizer: Tokenizer) -> int | None:
    """The bytes of text in tokens 1 to `count`, or None if the vocabulary cannot tell."""
    if tokenizer.spec["name"] == "ids":
        return None
    try:
        tokenizer.load()
    except UserError as error:  # as when offline; the loss does without it
        print(f"No bits per byte: {error}")
        return None
    uses = np.zeros(tokenizer.vocab_size, np.int64)
    for start in range(1, count + 1, 2**20):
        uses += np.bincount(tokens.read(start, min(start + 2**20, count + 1)), minlength=len(uses))
    used: list[int] = np.flatnonzero(uses).tolist()
    return sum(int(uses[i]) * (1 if i == tokenizer.eot else len(tokenizer.decode([i]))) for i in used)


def length_rows(model: GPT, tokens: Tokens, tokenizer: Tokenizer, cfg: EvalConfig, rt: Runtime) -> Iterator[Row]:
    count = min(len(tokens) - 1, cfg.max_tokens or len(tokens))
    lengths = cfg.lengths or [min(model.config.block_size, count)]
    require(cfg.stride <= min(lengths), f"stride={cfg.stride} would skip tokens at length {min(lengths)}; lower it")
    size = count_bytes(tokens, count, tokenizer)
    print(f"{'length':>8}{'stride':>8}{'loss':>9}{'perplexity':>12}{'bits/byte':>11}{'tokens':>13}")
    for length in lengths:
        stride = cfg.stride or length
        loss = score(model, windows(tokens, count, length, stride, max(1, cfg.batch_tokens // length)), rt)["loss"]
        perplexity = math.exp(min(loss, 700))
        bits = loss * count / size / math.log(2) if size else None
        shown_bits = "-" if bits is None else f"{bits:.4f}"
        print(f"{length:8}{stride:8}{loss:9.4f}{perplexity:12.3f}{shown_bits:>11}{count:13,}", flush=True)
        measures = {"loss": loss, "perplexity": perplexity, "bits_per_byte": bits, "tokens": count}
        yield {"length": length, "stride": stride} | measures


def context_rows(model: GPT, tokens: Tokens, cfg: EvalConfig, rt: Runtime) -> Iterator[Row]:
    sizes = sorted(set(cfg.contexts))
    targets = contexts.choose_targets(len(tokens), sizes[-1], cfg.max_tokens or 8192)
    print(f"\nThe same {sum(map(len, targets)):,} targets after each context")
    print(f"{'context':>8}{'loss':>9}{'change':>10} ± standard error")
    shortest, all_bins = None, []
    for before, context in zip([0, *sizes], sizes, strict=False):
        losses, by_position = contexts.context_losses(model, tokens, targets, context, cfg.batch_tokens, rt)
        shortest = losses if shortest is None else shortest
        loss, change = float(losses.mean()), float((losses - shortest).mean())
        error = contexts.standard_error(losses - shortest)
        print(f"{context:8}{loss:9.4f}" + (f"{change:+10.4f} ± {error:.4f}" if before else ""), flush=True)
        bins = contexts.position_bins(by_position, before)  # the shorter contexts have more windows for the rest
        all_bins += bins
        measures = {"loss": loss, "change": change, "standard_error": error, "tokens": len(losses)}
        yield {"context": context} | measures | {"by_position": bins}

    print(f"\nBy position in the window, each with its own targets\n{'from':>8}{'to':>8}{'loss':>9}")
    for part in all_bins:
        print(f"{part['first']:8}{part['position']:8}{part['loss']:9.4f}")


def distance_rows(model: GPT, tokens: Tokens, cfg: EvalConfig, rt: Runtime) -> Iterator[Row]:
    ends = contexts.choose_passages(len(tokens), max(cfg.distances), cfg.examples or 128)
    print(f"\nThe same {len(ends):,} passages of {contexts.PASSAGE} tokens, without and with an earlier copy")
    print(f"{'distance':>8}{'fresh':>9}{'repeated':>10}{'gain':>9} ± standard error")
    for distance in sorted(set(cfg.distances)):
        row = contexts.retrieval(model, tokens, ends, distance, cfg.batch_tokens, rt)
        line = "{distance:8}{fresh_loss:9.4f}{repeated_loss:10.4f}{gain:9.4f} ± {standard_error:.4f}"
        print(line.format_map(row), flush=True)
        yield row


def text_rows(model: GPT, data: Mixture, cfg: EvalConfig, rt: Runtime) -> Iterator[Row]:
    splits = [
        (getattr(part.dataset, cfg.split), f"the {cfg.split} split of {part.dataset.folder}") for part in data.parts
    ]
    for tokens, name in splits:
        check_sizes(model, tokens, name, cfg)

    unit = data.tokenizer.spec["name"]
    for part, (tokens, name) in zip(data.parts, splits, strict=True):
        print(f"Loss in nats per {unit} token, on {name}")
        measures = []
        if cfg.scores_windows:
            measures.append(length_rows(model, tokens, data.tokenizer, cfg, rt))
        if cfg.contexts:
            measures.append(context_rows(model, tokens, cfg, rt))
        if cfg.distances:
            measures.append(distance_rows(model, tokens, cfg, rt))
        labels = {"unit": unit, "part": part.name} if len(data.parts) > 1 else {"unit": unit}
        for rows in measures:
            yield from (row | labels for row in rows)


def task_rows(model: GPT, task: Task, cfg: EvalConfig, rt: Runtime) -> Iterator[Row]:
    for key in "lengths", "stride", "contexts", "distances", "max_tokens":
        require(not getattr(cfg, key), f"a task's examples have their own lengths, so it takes no {key}; drop it")
    record = validate(model, task, cfg.examples or 1000, max(1, cfg.batch_tokens // task.longest), rt)
    print(task_report(model, task, record, rt))
    yield record


def load(cfg: EvalConfig, rt: Runtime) -> tuple[GPT, Mixture | Task]:
    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    saved = state["config"]
    dataset = cfg.dataset or saved.get("dataset", "")
    require(dataset or saved.get("task"), f"init_from={cfg.init_from} has no data of its own; pass --dataset=DIR")
    data = open_data(saved_options(saved), dataset, state)
    if not cfg.dataset and state.get("data") not in (None, fingerprint(data)):
        print(f"WARNING: {dataset or saved['task']} is not the data that this model was trained with; it has changed.")
    return loading.restore(state, rt.device, **cfg.model_changes), data


def main(argv: list[str]) -> list[Row]:
    cfg = configure(EvalConfig, argv)
    rt = Runtime(cfg)
    model, data = load(cfg, rt)
    results: list[Row] = []
    kept = f" {cfg.json} has the rows that were finished, if any were." if cfg.json else ""
    with if_out_of_memory(f"out of memory. Lower batch_tokens ({cfg.batch_tokens}), or the longest size.{kept}"):
        for row in task_rows(model, data, cfg, rt) if isinstance(data, Task) else text_rows(model, data, cfg, rt):
            results.append(row)
            if cfg.json:
                Path(cfg.json).write_text(json.dumps(results, indent=1) + "\n")
    return results


if __name__ == "__main__":
    run(main)
