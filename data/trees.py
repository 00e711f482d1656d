"""Find the files that a command line names, in an order that is the same on every system."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nanocope.cli.errors import require


def expand(patterns: list[str]) -> list[Path]:
    """Globs are expanded here too: Windows does not, and a quoted ** reaches any depth."""
    paths: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        require(matches, f"no file or folder matches {pattern!r}; check the path")
        paths += map(Path, matches)
    return paths


def walk(roots: Iterable[Path], unwanted: Callable[[Path, Path], str], skipped: Counter[str]) -> Iterator[Path]:
    """Every file once, following links. `unwanted(root, path)` gives a reason to pass over an entry."""
    seen: set[str] = set()

    def visit(root: Path, path: Path, above: tuple[str, ...]) -> Iterator[Path]:
        real = os.path.realpath(path)
        if reason := unwanted(root, path):
            skipped[reason] += 1
        elif path.is_symlink() and any(Path(folder).is_relative_to(real) for folder in above):
            skipped["link loop"] += 1
        elif real in seen:
            skipped.update(["duplicate"] * (path != root))  # a ** glob names a folder and all it holds
        elif path.is_dir():
            seen.add(real)
            for name in sorted(os.listdir(path)):
                yield from visit(root, path / name, (*above, real))
        elif path.is_file():
            seen.add(real)
            yield path
        else:  # realpath stops at a link that leads back to itself
            skipped["link loop" if os.path.islink(real) else "broken link or special file"] += 1

    for root in roots:
        yield from visit(root, root, ())
