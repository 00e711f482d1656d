"""Rewrite the tables of README.md from the stored runs. Its prose is left alone."""

import re
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from nanocope.experiments import grid

Scores = dict[str, Any]  # of one run


def finished(row: grid.Row, results: Path) -> list[dict[str, Any]]:
    """Each seed's record at the best rate, or none if any is missing."""
    arm = row if isinstance(row, grid.Arm) else row.arm
    runs, wanted = grid.records(row, results), [(grid.best_rate(arm, results), seed) for seed in arm.seeds]
    return [run for key, run in sorted(runs.items()) if key in wanted] if runs.keys() >= set(wanted) else []


def rows_of(table: str) -> list[grid.Row]:
    return [row for row in grid.rows() if row.table == table]


def spread(seeds: list[Scores], key: str, digits: int) -> str:
    values = [scores[key] for scores in seeds]
    return f"{mean(values):z.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def task_cells(seeds: list[Scores]) -> dict[str, str]:
    splits = [key.removeprefix("error/") for key in seeds[0] if key.startswith("error/")]
    cells = {split: spread(seeds, f"error/{split}", 2) for split in splits}
    cells["worst"] = f"{max(scores[f'error/{split}'] for scores in seeds for split in splits):.2f}"
    per_sequence = (mean(scores[f"sequence_error/{split}"] for scores in seeds) for split in splits)
    return cells | {"per sequence": " / ".join(f"{error:.1f}" for error in per_sequence)}


def cells_of(row: grid.Row, seeds: list[Scores]) -> dict[str, str]:
    if "error/id" in seeds[0]:
        return task_cells(seeds)
    if isinstance(row, grid.Arm):
        return {"loss": spread(seeds, "loss", 3)}
    cells = {column: spread(seeds, column, 3 if row.kind == "contexts" else 0) for column in seeds[0]}
    for times, column in (64, "4,096"), (256, "16,384"):
        if {"64", column} <= cells.keys():
            cells[f"worst at {times} ×"] = f"{max(scores[column] - scores['64'] for scores in seeds):+z.3f}"
    return cells


def markdown(table: str, results: Path) -> str:
    shown = []
    for row in rows_of(table):
        if runs := finished(row, results):
            shown.append(
                {"": row.name, "rate": f"{runs[0]['rate']:g}"} | cells_of(row, [run["scores"] for run in runs])
            )
    if not shown:
        return "Not run yet.\n"
    columns = list(dict.fromkeys(column for cells in shown for column in cells))
    lines = [columns, ["---"] * len(columns), *([cells.get(column, "–") for column in columns] for cells in shown)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write(results: Path, page: Path) -> None:
    def fill(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n{markdown(match[1], results)}<!-- end -->"

    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text("utf-8"), flags=re.S), "utf-8")
