"""Find the files that a command line names, in an order that is the same on every system."""

import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from nanocope.cli.errors import require
from nanocope.data.report import Report

Unwanted = Callable[[Path, Path], str]  # given a root and an entry at or below it, a reason to pass over the entry


def expand(pattern: str) -> list[Path]:
    """Globs are expanded here too: Windows does not, and a quoted ** reaches any depth."""
    path = Path(os.path.expanduser(pattern))
    if os.path.exists(path):
        require(path.is_file() or path.is_dir(), f"{path} is a pipe, and input is read twice; save it to a file")
        return [path]
    # Brackets are common in names. They are plain text in a folder that exists, or if nothing matches otherwise.
    folder = next(filter(os.path.isdir, path.parents), Path())
    rest = str(path.relative_to(folder)) + "/" * pattern.endswith("/")
    found = glob.glob(rest, root_dir=folder, recursive=True)
    found = found or glob.glob(rest.replace("[", "[[]"), root_dir=folder, recursive=True)
    require(found, f"no file or folder matches {pattern!r}; check the path")
    return [folder / name for name in sorted(found)]


def named_files(patterns: list[str]) -> set[Path]:
    """Those given by name, and not through a folder or a glob."""
    return {Path(path) for path in map(os.path.expanduser, patterns) if os.path.isfile(path)}


def find(patterns: list[str], val: list[str], unwanted: Unwanted, report: Report) -> tuple[list[Path], list[Path]]:
    """The files of the paths and those of --val. One that is among both is for validation alone."""
    held_out, found = walk(val, unwanted, report), walk(patterns, unwanted, report)
    return [path for real, path in found.items() if real not in held_out], list(held_out.values())


def walk(patterns: list[str], unwanted: Unwanted, report: Report) -> dict[Path, Path]:
    """Every file once, by its real path. Links are followed."""
    seen: set[Path] = set()

    def visit(root: Path, path: Path, above: list[Path]) -> Iterator[tuple[Path, Path]]:
        real = Path(os.path.realpath(path))
        if reason := unwanted(root, path):
            report.skip(reason, path)
        elif path.is_symlink() and (real.is_symlink() or any(folder.is_relative_to(real) for folder in above)):
            report.skip("link loop", path)
        elif real in seen:
            if path != root:  # a ** glob names a folder and all it holds
                report.skip("duplicate", path)
        elif path.is_dir():
            seen.add(real)
            for name in sorted(os.listdir(path)):
                yield from visit(root, path / name, [*above, real])
        elif path.is_file():
            seen.add(real)
            yield real, path
        else:
            report.skip("broken link or special file", path)

    return dict(pair for pattern in patterns for root in expand(pattern) for pair in visit(root, root, []))
