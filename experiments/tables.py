"""Rewrite the tables and the figure of docs/results.md from the stored runs. Its prose is left alone."""

import json
import re
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from nanocope.cli.errors import extra
from nanocope.experiments import grid

Row = tuple[grid.Arm, float, list[list[dict[str, Any]]]]  # an arm, its best rate, and each seed's scores


def finished(table: str, results: Path) -> list[Row]:
    rows = []
    for arm in (arm for arm in grid.arms() if arm.table == table):
        runs = {(r["rate"], r["seed"]): r for r in grid.records(arm, results / f"{table}.jsonl")}
        search = {rate: runs[rate, arm.seeds[0]]["search_loss"] for rate in arm.rates if (rate, arm.seeds[0]) in runs}
        best = min(search, key=search.__getitem__, default=0.0)
        if len(search) == len(arm.rates) and all((best, seed) in runs for seed in arm.seeds):
            rows.append((arm, best, [runs[best, seed]["scores"] for seed in arm.seeds]))
    return rows


def spread(values: list[float], digits: int) -> str:
    return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def task_cells(seeds: list[list[dict[str, Any]]]) -> dict[str, str]:
    scores = [only for (only,) in seeds]
    splits = [key.partition("/")[2] for key in scores[0] if key.startswith("error/")]
    cells = {split: spread([s[f"error/{split}"] for s in scores], 2) for split in splits}
    cells["worst"] = f"{max(s[f'error/{split}'] for s in scores for split in splits):.2f}"
    means = (mean(s[f"sequence_error/{split}"] for s in scores) for split in splits)
    return cells | {"per sequence": " / ".join(f"{x:.1f}" for x in means)}


def text_cells(seeds: list[list[dict[str, Any]]]) -> dict[str, str]:
    return {f"at {at[0]['length']:,}": spread([s["loss"] for s in at], 3) for at in zip(*seeds, strict=True)}


def markdown(table: str, results: Path) -> str:
    costs = json.loads(path.read_text())["variants"] if (path := results / "costs.json").exists() else {}
    rows = []
    for arm, rate, seeds in finished(table, results):
        row = {"": arm.name, "rate": f"{rate:g}"} | (task_cells if "task" in arm.train else text_cells)(seeds)
        if table == "variants" and (cost := costs.get(arm.name)):
            share = "–" if cost["near_share"] is None else f"{cost['near_share']:.0%}"
            row |= {"path": cost["path"], "near band": share, "cost": f"{cost['ms'] / costs['rope']['ms']:.2f} ×"}
        rows.append(row)
    if not rows:
        return "Not run yet.\n"
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "–") for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(results: Path, path: Path) -> None:
    figure = extra("matplotlib.figure").Figure(figsize=(9, 3.4), layout="constrained")
    for axes, table in zip(figure.subplots(1, 2), ("text", "code"), strict=True):
        for arm, _, seeds in finished(table, results):
            lengths = [score["length"] for score in seeds[0]]
            losses = [[score["loss"] for score in at] for at in zip(*seeds, strict=True)]
            axes.errorbar(lengths, [*map(mean, losses)], [*map(stdev, losses)], marker="o", capsize=3, label=arm.name)
        axes.set(title=table, xlabel="length (trained at 64)", ylabel="loss in nats", xscale="log")
        axes.set_xticks(grid.LENGTHS, grid.LENGTHS)
        axes.minorticks_off()
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def write(results: Path, page: Path) -> None:
    def fill(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n{markdown(match[1], results)}<!-- end -->"

    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text("utf-8"), flags=re.S), "utf-8")
    if finished("text", results):
        draw(results, page.with_name("lengths.png"))
