"""Measure models side by side: the loss over a split, what they make of longer contexts, or a task's errors."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nanocope.analysis import contexts
from nanocope.analysis.curves import setting_of
from nanocope.analysis.units import bits_per_nat
from nanocope.cli import checks
from nanocope.cli.errors import require, run, warn
from nanocope.configurator import PathText, configure
from nanocope.data.loader import Tokens
from nanocope.model import GPT
from nanocope.training import loading
from nanocope.training.feeding import Data, Text, open_data
from nanocope.training.runtime import DeviceOptions, Runtime, if_out_of_memory
from nanocope.training.scoring import score

Row = dict[str, Any]  # of the results
INFERENCE_OPTIONS = "pos", "train_length", "length_correction", "cope_reach", "rope_theta", "rope_factor", "window"
TABLES = [  # a title, the key that tells its lines apart, and a cell
    ("Loss over the split, in nats per token", "length", "{loss:.4f}"),
    ("Perplexity", "length", "{perplexity:.3f}"),
    ("Bits per byte", "length", "{bits_per_byte:.4f}"),
    ("Tokens scored", "length", "{tokens:,}"),
    ("Loss on the same targets, in nats per token", "context", "{loss:.4f}"),
    ("Its change ± standard error", "context", "{change:+.4f} ± {standard_error:.4f}"),
    ("Bits per byte on those targets", "context", "{bits_per_byte:.4f}"),
    ("Loss by place in the window, up to", "position", "{loss:.4f}"),
    ("A passage's loss without / with an earlier copy", "distance", "{fresh_loss:.4f} / {repeated_loss:.4f}"),
    ("Gain from the copy ± standard error", "distance", "{gain:.4f} ± {standard_error:.4f}"),
]


@dataclass(kw_only=True)
class EvalConfig(DeviceOptions, loading.SourceOptions):
    """python eval.py --out_dir=DIR [--key=value ...]    one run
    python eval.py PATH ... [--key=value ...]         several, side by side"""

    paths: list[str] = field(default_factory=list)  # runs' folders, checkpoints, gpt2 or hf:NAME
    dataset: PathText = ""  # prepared data; by default each run's own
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
            for value in getattr(self, name):
                require(value >= least, f"{name} must be at least {least}, not {value}")
        require(not self.stride or self.scores_windows, "stride belongs to --lengths; add that, or drop it")
        require(not (self.distances and self.examples == 1), "distances needs examples=2 or more, to swap passages")
        for length in self.lengths:
            most = self.max_tokens or length
            require(length <= most, f"max_tokens={most} does not fill a window of {length}; raise it, or lower lengths")
        require(
            not self.paths or (self.out_dir, self.init_from) == ("out", "resume"),
            "name all runs as bare arguments, as in eval.py out-a out-b/best.pt, without out_dir and init_from",
        )
        checks.output_file(self, "json")

    @property
    def scores_windows(self) -> bool:
        return bool(self.lengths) or not (self.contexts or self.distances)


class Run(NamedTuple):
    model: GPT
    data: Data
    labels: Row  # what each of its rows says of it


def load_states(cfg: EvalConfig) -> dict[str, dict[str, Any]]:
    if not cfg.paths:
        name = cfg.out_dir if cfg.init_from == "resume" else cfg.init_from
        return {str(name): loading.load_trained(cfg.out_dir, cfg.init_from)}
    return {
        path: loading.load_trained(path) if os.path.isdir(path) else loading.load_state(path)
        for path in map(os.path.expanduser, cfg.paths)
    }


def reads(pos: str, option: str) -> bool:
    """Whether an encoding has any use for an inference option."""
    return option not in loading.ENCODINGS_OF or any(name in pos for name in loading.ENCODINGS_OF[option])


def load_runs(cfg: EvalConfig, rt: Runtime) -> list[Run]:
    """An inference option goes to the models that read it. If none does, `restore` refuses it."""
    states, runs = load_states(cfg), []
    encodings = {name: state["model_args"]["pos"] for name, state in states.items()}
    for name, state in states.items():
        saved, changes = state["config"], cfg.model_changes
        for option in cfg.model_changes:
            if not reads(encodings[name], option) and any(reads(pos, option) for pos in encodings.values()):
                del changes[option]
        model = loading.restore(state, rt.device, **changes)
        options = {option: getattr(model.config, option) for option in INFERENCE_OPTIONS}
        options["train_length"] = model.config.train_length or model.config.block_size
        options = {option: value for option, value in options.items() if reads(model.config.pos, option)}

        dataset = cfg.dataset or saved.get("dataset", "")
        require(dataset or saved.get("task"), f"{name} has no data of its own; pass --dataset=DIR")
        data = open_data(saved | {"dataset": dataset}, state)
        if not cfg.dataset and state.get("data") not in (None, data.fingerprint()):
            warn(f"{saved.get('task') or dataset} is not the data that {name} was trained with; it has changed")

        labels = {"run": name, "step": state.get("iter_num"), "options": options, "data": data.fingerprint()}
        measured = [cfg.split, cfg.stride, cfg.contexts, cfg.distances, cfg.max_tokens, cfg.examples]
        setting = setting_of(saved, state.get("fingerprints"), labels | {"run": ""}, measured)
        runs.append(Run(model, data, labels | {"seed": saved.get("seed"), "setting": setting}))
    return runs


def check_sizes(runs: list[Run], cfg: EvalConfig) -> None:
    """Before any work: each split and each model holds every window that was asked for."""
    # The tokens that each measure needs beyond its own number: in the model's input, and in the split.
    margins = {"lengths": (0, 1), "contexts": (0, 1), "distances": (2 * contexts.PASSAGE - 1, 3 * contexts.PASSAGE)}
    for model, data, labels in runs:
        if not isinstance(data, Text):
            for key in *margins, "stride", "max_tokens":
                require(not getattr(cfg, key), f"{labels['run']} is a task's model, so it takes no {key}; drop it")
            continue
        for part in data.mixture.parts:
            length, name = len(getattr(part.dataset, cfg.split)), f"the {cfg.split} split of {part.dataset.folder}"
            require(length > 1, f"{name} has no tokens to score")
            for key, (in_model, in_split) in margins.items():
                for size in getattr(cfg, key):
                    require(
                        size <= length - in_split,
                        f"{name} has {length:,} tokens, enough for {key} up to {max(0, length - in_split)}, "
                        f"not {size}; lower it, or take more text with --split or --dataset",
                    )
                    most = max(0, model.config.block_size - in_model) if "abs" in model.config.pos else size
                    require(size <= most, f"{labels['run']}, with pos=abs, takes {key} up to {most}, not {size}")


def text_rows(model: GPT, data: Text, tokens: Tokens, block_size: int, cfg: EvalConfig, rt: Runtime) -> Iterator[Row]:
    if cfg.scores_windows:
        count = min(len(tokens) - 1, cfg.max_tokens or len(tokens))
        lengths = cfg.lengths or [min(block_size, count)]
        scale = bits_per_nat(tokens, [range(1, count + 1)], data.tokenizer)
        require(cfg.stride <= min(lengths), f"stride={cfg.stride} would skip tokens at length {min(lengths)}; lower it")
        for length in lengths:
            stride = cfg.stride or length
            loss = score(model, contexts.windows(tokens, count, length, stride, cfg.batch_tokens), rt)["loss"]
            figures = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_byte": scale and scale * loss}
            yield {"length": length, "stride": stride, **figures, "tokens": count}

    if cfg.contexts:
        targets = contexts.choose_targets(len(tokens), max(cfg.contexts), cfg.max_tokens or contexts.TARGETS)
        scale = bits_per_nat(tokens, targets, data.tokenizer)
        for row in contexts.context_rows(model, tokens, targets, sorted(set(cfg.contexts)), cfg.batch_tokens, rt):
            yield row | {"bits_per_byte": scale and scale * row["loss"]}

    if cfg.distances:
        ends = contexts.choose_passages(len(tokens), max(cfg.distances), cfg.examples or contexts.PASSAGES)
        for distance in sorted(set(cfg.distances)):
            yield contexts.retrieval(model, tokens, ends, distance, cfg.batch_tokens, rt)


def measure(runs: list[Run], cfg: EvalConfig, rt: Runtime) -> Iterator[Row]:
    block_size = min(model.config.block_size for model, _, _ in runs)  # so that all get the same windows
    for model, data, labels in runs:
        if isinstance(data, Text):
            for part in data.mixture.parts:
                source = {"unit": data.tokenizer.spec["name"]}
                if len(data.mixture.parts) > 1:
                    source["part"] = part.name
                for row in text_rows(model, data, getattr(part.dataset, cfg.split), block_size, cfg, rt):
                    yield row | source | labels
        else:
            yield data.validate(model, cfg.examples or 1000, max(1, cfg.batch_tokens // data.longest), rt) | labels


def tables(runs: list[Run], results: list[Row]) -> str:
    """A column for each run: what it is, and then each figure that was measured."""
    cells: dict[str, dict[str, dict[str, str]]] = {}  # by table, line and run

    def put(title: str, line: str, row: Row, text: str) -> None:
        cells.setdefault(title, {}).setdefault(line, {})[row["run"]] = text

    for _, data, labels in runs:
        facts = {"run": labels["run"], "step": labels["step"], "tokenizer": data.tokenizer.spec["name"]}
        for key, value in (facts | labels["options"]).items():
            put("", key, labels, str(value))
    bins = [row | {"context": None} | part for row in results for part in row.get("by_position", [])]
    for title, size, cell in TABLES:
        for row in results + bins:
            if row.get(size) and (row.get("bits_per_byte") or "bits_per_byte" not in cell):
                put(title, f"{row.get('part', '')} {size} {row[size]:,}".strip(), row, cell.format_map(row))
    for row in results:
        for split in (key.removeprefix("error/") for key in row if key.startswith("error/")):
            put("Error per token", split, row, f"{row[f'error/{split}']:.2f}%")
            put("Error per sequence", split, row, f"{row[f'sequence_error/{split}']:.2f}%")

    names = [labels["run"] for _, _, labels in runs]
    left, width = max(len(line) for lines in cells.values() for line in lines), 2 + max(17, *map(len, names))
    text = []
    for title, lines in cells.items():
        text.append(f"\n{title}")
        for line, by_run in lines.items():
            text.append(f"  {line:{left}}" + "".join(by_run.get(name, "-").rjust(width) for name in names))
    return "\n".join(text).lstrip("\n")


def main(argv: list[str]) -> list[Row]:
    cfg = configure(EvalConfig, argv)
    rt = Runtime(cfg)
    runs = load_runs(cfg, rt)
    check_sizes(runs, cfg)
    if len({labels["data"] for _, _, labels in runs}) > 1:
        warn("these runs read different tokens. Only bits per byte compare, and only over a whole split of one text")

    results: list[Row] = []
    with if_out_of_memory(f"out of memory. Lower batch_tokens ({cfg.batch_tokens}), or the longest size"):
        try:
            for row in measure(runs, cfg, rt):
                results.append(row)
                if cfg.json:
                    Path(cfg.json).write_text(json.dumps(results, indent=1) + "\n")
        finally:  # what was finished outlives a failure or Ctrl-C
            print(tables(runs, results))
    for model, data, labels in runs:
        if not isinstance(data, Text):
            print(f"\nOne example, by {labels['run']}\n{data.solved_example(model, rt)}")
    return results


if __name__ == "__main__":
    run(main)
