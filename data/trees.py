"""Find the files that a command line names, in an order that is the same on every system."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nanocope.cli.errors import require
from nanocope.data.report import Tally

Unwanted = Callable[[Path, Path], str]  # given a root and an entry at or below it, a reason to pass over the entry


def expand(patterns: list[str]) -> list[Path]:
    """Globs are expanded here too: Windows does not, and a quoted ** reaches any depth."""
    paths: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.exists(pattern) else search(pattern)
        require(matches, f"no file or folder matches {pattern!r}; check the path")
        paths += map(Path, matches)
    return paths


def search(pattern: str) -> list[str]:
    """Brackets are common in names. They are plain text in a folder that exists, or if nothing matches otherwise."""
    folder = next((parent for parent in Path(pattern).parents if parent.is_dir()), Path())
    rest = str(Path(pattern).relative_to(folder))
    if pattern.endswith("/"):  # asks for folders only
        rest += "/"
    found = glob.glob(rest, root_dir=folder, recursive=True)
    found = found or glob.glob(rest.replace("[", "[[]"), root_dir=folder, recursive=True)
    return [os.path.join(folder, name) for name in sorted(found)]


def named_files(patterns: list[str]) -> set[Path]:
    """Those given by name, and not through a folder or a glob. Each is to be used or refused, never skipped."""
    return {Path(path) for path in map(os.path.expanduser, patterns) if os.path.isfile(path)}


def walk_splits(
    patterns: list[str], val_patterns: list[str], unwanted: Unwanted, skipped: Tally
) -> tuple[list[Path], list[Path]]:
    """The files of the paths and those of --val. One that is among both is for validation alone."""
    val = list(walk(expand(val_patterns), unwanted, skipped))
    held_out = {path.resolve() for path in val}
    return [path for path in walk(expand(patterns), unwanted, skipped) if path.resolve() not in held_out], val


def walk(roots: Iterable[Path], unwanted: Unwanted, skipped: Tally) -> Iterator[Path]:
    """Every file once, following links."""
    seen: set[str] = set()

    def visit(root: Path, path: Path, above: tuple[str, ...]) -> Iterator[Path]:
        real = os.path.realpath(path)
        if reason := unwanted(root, path):
            skipped[reason, path.name] += 1
        elif path.is_symlink() and any(Path(folder).is_relative_to(real) for folder in above):
            skipped["link loop", path.name] += 1
        elif real in seen:
            if path != root:  # a ** glob names a folder and all it holds
                skipped["duplicate", path.name] += 1
        elif path.is_dir():
            seen.add(real)
            for name in sorted(os.listdir(path)):
                yield from visit(root, path / name, (*above, real))
        elif path.is_file():
            seen.add(real)
            yield path
        else:  # realpath stops at a link that leads back to itself
            skipped["link loop" if os.path.islink(real) else "broken link or special file", path.name] += 1

    for root in roots:
        yield from visit(root, root, ())
