"""Write and find checkpoint files. loading.py reads them, and docs/training.md has the format."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import UserError, require

VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    """Afterwards `path` holds the old state or the new one, whole, whatever happens meanwhile."""
    finite = all(weight.isfinite().all() for weight in state["model"].values())
    require(finite, f"the weights are not finite, so {path} stays as it was; lower learning_rate")
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            torch.save({"version": VERSION, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        partial.unlink(missing_ok=True)
        raise UserError(f"cannot save {path} ({error.__context__ or error}); it stays as it was") from error
    with contextlib.suppress(OSError):  # make the new name durable too, which Windows and some networks cannot
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def kept_states(out_dir: Path) -> dict[int, Path]:
    """The files of keep_interval, by step."""
    matches = (re.fullmatch(r"step-(\d{6,})\.pt", path.name) for path in out_dir.glob("step-*.pt"))
    return dict(sorted((int(match[1]), out_dir / match[0]) for match in matches if match))


def checkpoints(out_dir: Path) -> list[Path]:
    paths = out_dir / "ckpt.pt", out_dir / "best.pt", *kept_states(out_dir).values(), *out_dir.glob("earlier-best-*.pt")
    return [path for path in paths if path.exists()]


def last_save(out_dir: Path) -> int:
    """A number that changes with every save, and is 0 before the first."""
    path = out_dir / "ckpt.pt"
    return hash((path.stat().st_ino, path.stat().st_mtime_ns)) if path.exists() else 0


def listed(names: Iterable[str]) -> str:
    """Weights' names for a message, without the layers' numbers, so that each stands once."""
    return ", ".join(sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names}))
