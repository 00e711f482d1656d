"""See what a model's CoPE heads count on a text, or draw the curves of runs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nanocope.analysis import counts, page
from nanocope.analysis.curves import read_curves
from nanocope.analysis.figures import SIGNATURE, draw_curves, draw_heads
from nanocope.cli.errors import require, run
from nanocope.configurator import PathText, configure
from nanocope.data.tokenization import Tokenizer, from_spec
from nanocope.sample import read_prompt
from nanocope.tasks import open_task
from nanocope.training import loading

HEADS_DRAWN = 8  # in a picture; the page and the summary have them all


@dataclass(kw_only=True)
class PlotConfig(loading.SourceOptions):
    """python plot.py --out_dir=DIR --start="text"    what the heads count
    python plot.py PATH ...                       curves"""

    start: str = ""  # the text, or FILE:path for a UTF-8 file; for a task, by default one of its examples
    layers: list[int] = field(default_factory=list)  # as in 0,2; by default all that have CoPE
    heads: list[int] = field(default_factory=list)  # of each layer; by default all
    paths: list[str] = field(default_factory=list)  # runs' folders or log.jsonl, and files of eval.py --json
    figures: list[str] = field(default_factory=list)  # of those files, as in lr,error; by default the usual ones
    picture: PathText = ""  # a .png, .svg or .pdf; by default out_dir/counts.png, or curves.png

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
        require(self.paths or not self.figures, "figures are drawn from runs that you name: plot.py RUN --figures=lr")


def text_ids(start: str, saved: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    if not start and saved.get("task"):
        task = open_task(saved)
        start = " ".join(task.words[i] for i in task.batch("id", 0, range(1))[0][0])
    text = read_prompt(start)
    require(text, 'there is no text to look at; pass --start="some text" or --start=FILE:path')
    return tokenizer.prompt(text)


def chosen(key: str, asked: list[int], present: Sequence[int]) -> list[int]:
    require(set(asked) <= set(present), f"{key} must be among {', '.join(map(str, present))}, which have CoPE")
    return sorted(set(asked or present))


def look_at_heads(cfg: PlotConfig) -> None:
    # The model, the heads and the text
    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    model = loading.restore(state, torch.device("cpu"), **cfg.model_changes)
    config, tokenizer = model.config, from_spec(state["tokenizer"])
    with_cope = f"cope+{config.pos}" if config.pos in ("abs", "rel", "rope") else "cope"
    require(
        "cope" in config.pos,
        f"this model has no CoPE (pos={config.pos}), so it counts nothing; train with --pos={with_cope}",
    )
    layers = chosen("layers", cfg.layers, counts.cope_layers(model))
    numbers = chosen("heads", cfg.heads, range(config.n_head))
    ids = text_ids(cfg.start, state["config"], tokenizer)
    most = min(1024, config.block_size) if "abs" in config.pos else 1024
    require(len(ids) <= most, f"start has {len(ids)} tokens; shorten it to {most}")
    most = math.isqrt(2**24 // (len(layers) * len(numbers)))  # keeps the page under 100 MB
    require(len(ids) <= most, f"start has {len(ids)} tokens; shorten it to {most}, or choose --layers or --heads")
    picture = Path(cfg.picture) if cfg.picture else ours_or_free(Path(cfg.out_dir, "counts.png"), SIGNATURE)
    page_path = ours_or_free(picture.with_suffix(".html"), page.TITLE)

    # The summary
    tokens, cap = counts.labels(tokenizer, ids), config.npos - 1
    heads = list(counts.heads(model, ids, layers, numbers))
    summaries = [counts.summary(head, tokens, cap) for head in heads]
    print(f"{len(ids)} tokens; counts are capped at {cap}")
    for head, summary in zip(heads, summaries, strict=True):
        print(f"{head.name}: {summary}")

    # The picture and the page
    draw_heads(heads[:HEADS_DRAWN], tokens, picture)
    print(f"picture: {picture}")
    if len(heads) > HEADS_DRAWN:
        print(f"It has the first {HEADS_DRAWN} heads; choose others with --layers and --heads.")
    page_path.write_text(page.html(heads, summaries, tokens), "utf-8")
    print(f"page: {page_path}")


def ours_or_free(path: Path, signature: str) -> Path:
    """The user did not name this file, so it replaces only one that plot.py wrote. Else it is path-2, and so on."""
    names = itertools.chain([path], (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2)))
    return next(p for p in names if not p.exists() or (p.is_file() and signature.encode() in p.read_bytes()))


def main(argv: list[str]) -> None:
    cfg = configure(PlotConfig, argv)
    if cfg.paths:
        picture = Path(cfg.picture) if cfg.picture else ours_or_free(Path("curves.png"), SIGNATURE)
        draw_curves(read_curves(cfg.paths, cfg.figures), picture)
        print(f"picture: {picture}")
    else:
        look_at_heads(cfg)


if __name__ == "__main__":
    run(main)
