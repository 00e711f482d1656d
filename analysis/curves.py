"""Read curves from runs' logs and from the files that eval.py writes, and gather the seeds of each setting."""

import contextlib
import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanocope.analysis.units import bits_per_nat
from nanocope.cli.errors import UserError, require, warn
from nanocope.data.moved import follow_move
from nanocope.training.feeding import Text

Axes = tuple[str, str]  # the names of x and y
Curve = dict[float, list[float]]  # at each x, a value for each seed
Curves = dict[Axes, dict[str, Curve]]  # then by the name in the legend
X_AXES = "length", "context", "distance", "step"
USUAL = "loss", "val_loss", "error", "grad_norm", "mean_gate", "band_share", "gain"
LOSSES = "loss", "val_loss"
IN_BITS = " in bits per byte"
NO_PART_OF_A_SETTING = "seed", "out_dir", "overwrite", "from_step", "wandb_log", "wandb_project", "wandb_run_name"


@dataclass
class Source:
    """One run's log, or its rows in a file of eval.py."""

    name: str
    path: Path
    facts: dict[str, Any]  # its setting, seed and data, and a log's config
    points: dict[Axes, dict[float, float]] = field(default_factory=dict)
    scales: dict[Axes, float | None] = field(default_factory=dict)  # from nats per token to bits per byte

    def add(self, record: dict[str, Any]) -> None:
        x = next((key for key in X_AXES if key in record), "step")
        for y, value in record.items():
            if y not in (x, "step", "seed") and isinstance(value, int | float):
                self.points.setdefault((x, y), {})[float(record[x])] = float(value)
        if record.get("bits_per_byte"):
            self.scales[x, "loss"] = record["bits_per_byte"] / record["loss"]
        for part in record.get("by_position", []):
            self.points.setdefault(("position", "loss"), {})[float(part["position"])] = float(part["loss"])
            self.scales["position", "loss"] = self.scales.get((x, "loss"))


def setting_of(config: dict[str, Any], *more: Any) -> str:
    """A hash that is the same for runs that differ only in their seed."""
    kept = {key: value for key, value in config.items() if key not in NO_PART_OF_A_SETTING}
    if kept.get("init_from") in ("resume", "auto"):
        kept["init_from"] = "scratch"
    return hashlib.sha256(json.dumps([kept, more], sort_keys=True, default=str).encode()).hexdigest()[:16]


def read_sources(name: str) -> list[Source]:
    path = Path(name, "log.jsonl") if Path(name).is_dir() else Path(name)
    require(path.is_file(), f"there is no {path}; name a run's folder or a file of eval.py --json")
    wrong = f"{path} has no curve; name a run's log.jsonl, or a file that eval.py --json wrote"
    try:
        text = path.read_text("utf-8-sig")
        sources = read_rows(name, path, text) if text.lstrip().startswith("[") else [read_log(name, path, text)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(wrong) from error
    require(any(source.points for source in sources), wrong)
    return sources


def read_log(name: str, path: Path, text: str) -> Source:
    source = Source(name.removesuffix("/log.jsonl"), path, {})
    for line in text.split("\n"):
        with contextlib.suppress(json.JSONDecodeError):  # a line may be cut short, or still being written
            record = json.loads(line)
            source.add(record)
            if run := record.get("run"):  # the first line of each start
                setting = setting_of(run["config"], run.get("data"), run.get("commit"), run.get("diff"))
                source.facts = run | {"setting": setting, "seed": run["config"]["seed"]}
    return source


def read_rows(name: str, path: Path, text: str) -> list[Source]:
    sources: dict[str, Source] = {}
    for row in json.loads(text):
        label = ", ".join([name, *(row[key] for key in ("run", "part") if key in row)])
        facts = {"seed": row.get("seed"), "data": row.get("data", row.get("unit"))}
        facts["setting"] = row.get("setting") and (row["setting"], row.get("part"))
        sources.setdefault(label, Source(label, path, facts)).add(row)
    return list(sources.values())


def log_scales(source: Source) -> dict[Axes, float | None]:
    """A log has only nats, so count the bytes of its data, if that is still there."""
    config, scales = source.facts["config"], {}
    with contextlib.suppress(UserError):
        data = Text({"dataset": follow_move(config["dataset"], source.path)})
        if config.get("task") or source.facts.get("data") not in (None, data.fingerprint()):
            return {}
        for y, split in ("loss", "train"), ("val_loss", "val"):
            nats_per_bit = 0.0
            for part in data.mixture.parts:
                tokens = getattr(part.dataset, split)
                step = max(4096, len(tokens) // 256)  # about a million tokens, from all over the split
                spans = [range(start, min(start + 4096, len(tokens))) for start in range(0, len(tokens), step)]
                scale = scales["step", f"{y}/{part.name}"] = bits_per_nat(tokens, spans, data.tokenizer)
                if scale is None:
                    return {}
                nats_per_bit += data.mixture.share(part) / scale
            scales["step", y] = 1 / nats_per_bit
    return scales


def compare_in_bits(sources: list[Source]) -> None:
    """Losses that would share a panel, though they are on different tokens, become bits per byte."""
    panels = {axes for source in sources for axes in source.points if axes[1].partition("/")[0] in LOSSES}
    mixed = {axes for axes in panels if len({s.facts.get("data") for s in sources if axes in s.points} - {None}) > 1}
    for source in sources:
        own = mixed & source.points.keys()
        scales = log_scales(source) if own and "config" in source.facts else source.scales
        for x, y in own:
            if scale := scales.get((x, y)):
                source.points[x, y + IN_BITS] = {at: scale * loss for at, loss in source.points.pop((x, y)).items()}
        if own & source.points.keys():
            warn(f"{source.name} has other data, whose bytes cannot be counted. Its nats compare with no other run's")


def gather_seeds(sources: list[Source]) -> dict[str, list[Source]]:
    """By the name in the legend. If a setting has a seed twice, its runs differ in some unknown way, and stay apart."""
    times = Counter((source.facts.get("setting"), source.facts.get("seed")) for source in sources)
    apart = {None} | {setting for (setting, _), count in times.items() if count > 1}
    groups: dict[Any, list[Source]] = {}
    for source in sources:
        setting = source.facts.get("setting")
        groups.setdefault(source.name if setting in apart else setting, []).append(source)
    return {
        group[0].name + (f" (mean and range of {len(group)} seeds)" if len(group) > 1 else ""): group
        for group in groups.values()
    }


def read_curves(names: list[str], figures: list[str]) -> Curves:
    """A figure's name also stands for those below it, as error does for error/id. Without any, the usual ones."""
    sources = [source for name in dict.fromkeys(names) for source in read_sources(name)]
    present = {name for source in sources for _, y in source.points for name in (y, y.partition("/")[0])}
    wanted, missing = set(figures or USUAL), set(figures) - present
    require(
        not missing and wanted & present,
        f"there is no figure {', '.join(sorted(missing or wanted))}; figures takes {', '.join(sorted(present))}",
    )
    for source in sources:
        source.points = {(x, y): line for (x, y), line in source.points.items() if {y, y.partition("/")[0]} & wanted}
    compare_in_bits(sources)

    curves: Curves = {}
    for name, seeds in gather_seeds(sources).items():
        for axes in dict.fromkeys(axes for seed in seeds for axes in seed.points):
            lines = [seed.points.get(axes, {}) for seed in seeds]
            shared = sorted(set.intersection(*map(set, lines)))  # a mean over fewer seeds would jump
            curves.setdefault(axes, {})[name] = {x: [line[x] for line in lines] for x in shared}
    return curves
