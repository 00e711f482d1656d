"""See what a model's CoPE heads count on a text, or draw the curves of runs."""

import json
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from nanocope.analysis import counts, figures, page
from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import configure
from nanocope.data.tasks import TASKS, TaskOptions
from nanocope.data.tokenization import Tokenizer, from_spec
from nanocope.sample import read_prompt
from nanocope.training import loading

__all__: list[str] = []
_DRAWN = 8  # heads in a picture; the page and the summary have them all


@dataclass(kw_only=True)
class _PlotConfig:
    """python plot.py --out_dir=DIR --start="text"    what the heads count
    python plot.py PATH ...                       curves"""

    paths: list[str] = field(default_factory=list)  # runs' folders or log.jsonl, and files of eval.py --json
    out_dir: str = "out"  # the run to look into
    init_from: str = "resume"  # resume (the run in out_dir), a checkpoint's path, or gpt2[-medium|-large|-xl]
    start: str = ""  # the text, or FILE:path for a UTF-8 file; for a task, by default one of its examples
    layers: list[int] = field(default_factory=list)  # as in 0,2; by default all that have CoPE
    heads: list[int] = field(default_factory=list)  # of each layer; by default all
    picture: str = ""  # a .png, .svg or .pdf; by default out_dir/counts.png, or curves.png

    def __post_init__(self) -> None:
        require(
            not self.picture or Path(self.picture).suffix in (".png", ".svg", ".pdf"),
            f"picture={self.picture} must end in .png, .svg or .pdf",
        )
        require(
            not (self.paths and (self.start or self.layers or self.heads)),
            "a bare argument asks for curves, which take no start, layers or heads. "
            "Quote the text, and name the run with --out_dir",
        )


def _text(start: str, state: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    saved = state["config"]
    if start or not saved.get("task"):
        return tokenizer.encode(read_prompt(start))
    keys = TaskOptions(**{f.name: saved[f.name] for f in fields(TaskOptions) if f.name in saved})
    task = TASKS[keys.task](keys, saved["dataset"])
    return tokenizer.encode(" ".join(task.words[i] for i in task.batch("id", 0, range(1))[0][0]))


def _chosen(key: str, asked: list[int], present: range) -> list[int]:
    require(set(asked) <= set(present), f"{key} must be among {', '.join(map(str, present))}, which have CoPE")
    return sorted(set(asked or present))


def _look(cfg: _PlotConfig) -> None:
    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    model, tokenizer = loading.restore(state, torch.device("cpu")), from_spec(state["tokenizer"])
    c = model.config
    require("cope" in c.pos, f"this model has no CoPE (pos={c.pos}), so it counts nothing; train with --pos=cope")
    layers = _chosen("layers", cfg.layers, range(0, c.n_layer, c.cope_every))
    numbers = _chosen("heads", cfg.heads, range(c.n_head))
    ids = _text(cfg.start, state, tokenizer)
    require(ids, 'there is no text to look at; pass --start="some text" or --start=FILE:path')
    most = min(1024, c.block_size) if "abs" in c.pos else 1024
    require(len(ids) <= most, f"start has {len(ids)} tokens; shorten it to {most}")
    most = math.isqrt(2**24 // (len(layers) * len(numbers)))  # keeps the page under 70 MB
    require(len(ids) <= most, f"start has {len(ids)} tokens; shorten it to {most}, or choose --layers or --heads")

    tokens, heads = counts.labels(tokenizer, ids), list(counts.heads(model, ids, layers, numbers))
    summaries = [counts.summary(head, tokens, c.npos - 1) for head in heads]
    print(f"{len(ids)} tokens; counts are capped at {c.npos - 1}")
    for head, summary in zip(heads, summaries, strict=True):
        print(f"{head.name}: {summary}")

    picture = Path(cfg.picture or Path(cfg.out_dir, "counts.png"))
    figures.draw_heads(heads[:_DRAWN], tokens, picture)
    some = f" (the first {_DRAWN} heads; choose others with --layers and --heads)" * (len(heads) > _DRAWN)
    print(f"picture: {picture}{some}")
    picture.with_suffix(".html").write_text(page.html(heads, summaries, tokens, c.npos - 1), "utf-8")
    print(f"page: {picture.with_suffix('.html')}")


def _records(path: Path) -> list[dict[str, Any]]:
    """The objects of a log.jsonl, or of the list that eval.py writes."""
    text = path.read_text("utf-8")
    if text.startswith("["):
        return json.loads(text)
    return [json.loads(line) for line in text.split("\n")[:-1]]  # a run may be in the middle of its last line


def _curves(names: list[str]) -> figures.Curves:
    curves: figures.Curves = {}
    for name in names:
        path, points = Path(name, "log.jsonl") if Path(name).is_dir() else Path(name), []
        require(path.is_file(), f"there is no {path}; name a run's folder or a file of eval.py --json")
        wrong = f"{path} has no curve; name a run's log.jsonl, or a file that eval.py --json wrote for text"
        try:
            for record in _records(path):
                x = "length" if "length" in record else "step"
                keys = (key for key in record if key in ("loss", "val_loss") or key.startswith("error/"))
                points += [((x, key), (float(record[x]), float(record[key]))) for key in keys]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(wrong) from error
        require(points, wrong)
        for axes, point in points:
            curves.setdefault(axes, {}).setdefault(name.removesuffix("/log.jsonl"), []).append(point)
    return curves


def main(argv: list[str]) -> None:
    cfg = configure(_PlotConfig, argv)
    if cfg.paths:
        picture = Path(cfg.picture or "curves.png")
        figures.draw_curves(_curves(cfg.paths), picture)
        print(f"picture: {picture}")
    else:
        _look(cfg)


if __name__ == "__main__":
    run(main)
