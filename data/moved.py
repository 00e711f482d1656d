"""Find a run's data after the project has moved."""

import os
import re
from fractions import Fraction
from pathlib import Path

from nanocope.data.mixture import WEIGHT, join_parts, split_parts


def follow_move(name: str, run: Path) -> str:
    """A run records its data by absolute path. If the project has moved since, find the data where it went."""
    is_mixture = re.search(WEIGHT + "$", name)  # as join_parts writes one
    parts = split_parts(name) if is_mixture else [(name, Fraction(1))]
    moved = [(moved_folder(folder, run), weight) for folder, weight in parts]
    return name if moved == parts else join_parts(moved)


def moved_folder(name: str, run: Path) -> str:
    """The longest end of a vanished path that names prepared data beside the run, above it, or here."""
    folder = Path(name)
    if folder.is_absolute() and not os.path.exists(folder):
        for skipped in range(1, len(folder.parts)):
            for base in *run.resolve().parents, Path.cwd():
                candidate = base.joinpath(*folder.parts[skipped:])
                if os.path.isdir(candidate) and any(candidate.glob("*.bin")):
                    return str(candidate)
    return name
