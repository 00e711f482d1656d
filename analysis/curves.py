"""Read curves from runs' logs and from the files that eval.py writes."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, require

Point = tuple[float, float]
Curves = dict[tuple[str, str], dict[str, list[Point]]]  # by the names of x and y, then by run
X_AXES = "step", "length", "context", "distance"
USUAL = "loss", "val_loss", "error", "grad_norm", "mean_gate", "band_share", "gain"


def read_curves(names: list[str], figures: list[str]) -> Curves:
    """A figure's name also stands for those below it, as error does for error/id. Without any, the usual ones."""
    curves: Curves = {}
    for name in dict.fromkeys(names):
        path = Path(name, "log.jsonl") if Path(name).is_dir() else Path(name)
        require(path.is_file(), f"there is no {path}; name a run's folder or a file of eval.py --json")
        wrong = f"{path} has no curve; name a run's log.jsonl, or a file that eval.py --json wrote for text"
        try:
            found = [(record.get("part"), *point) for record in read_records(path) for point in points_of(record)]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(wrong) from error
        require(found, wrong)
        run = name.removesuffix("/log.jsonl")
        for part, axes, point in found:
            curves.setdefault(axes, {}).setdefault(f"{run} ({part})" if part else run, []).append(point)

    present = {y for _, y in curves} | {y.partition("/")[0] for _, y in curves}
    wanted = set(figures or USUAL)
    missing = set(figures) - present
    require(
        not missing and wanted & present,
        f"there is no figure {', '.join(sorted(missing or wanted))}; figures takes {', '.join(sorted(present))}",
    )
    return {(x, y): runs for (x, y), runs in curves.items() if y in wanted or y.partition("/")[0] in wanted}


def read_records(path: Path) -> list[dict[str, Any]]:
    """The objects of a log.jsonl, or of the list that eval.py writes."""
    text = path.read_text("utf-8-sig")
    if text.lstrip().startswith("["):
        return json.loads(text)
    *lines, last = text.split("\n")
    records = [json.loads(line) for line in lines if line.strip()]
    with contextlib.suppress(ValueError):  # a run may be in the middle of writing it
        records.append(json.loads(last))
    return records


def points_of(record: dict[str, Any]) -> Iterator[tuple[tuple[str, str], Point]]:
    x = next((key for key in X_AXES if key in record), "step")
    for y, value in record.items():
        if y != x and isinstance(value, int | float):
            yield (x, y), (float(record[x]), float(value))
    for part in record.get("by_position", ()):
        yield ("position", "loss"), (float(part["position"]), float(part["loss"]))
