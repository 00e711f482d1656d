"""Walk folders in an order that is the same on every system."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def walk(
    roots: Iterable[Path], unwanted: Callable[[Path, Path], str], skipped: Counter[str]
) -> Iterator[Path]:
    """Every file once, following links. `unwanted(root, path)` gives a reason to pass over an entry."""
    seen: set[str] = set()

    def visit(root: Path, path: Path, above: tuple[str, ...]) -> Iterator[Path]:
        real = os.path.realpath(path)
        if path != root and (reason := unwanted(root, path)):
            skipped[reason] += 1
        elif path.is_symlink() and any(Path(folder).is_relative_to(real) for folder in above):
            skipped["link loop"] += 1
        elif real in seen:
            skipped["duplicate"] += 1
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
