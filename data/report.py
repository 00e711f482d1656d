"""What a preparation read and what it passed over, for its summary."""

from collections import defaultdict
from pathlib import Path


class Report:
    """Counts by a label and a path, so that reading a file again changes nothing."""

    def __init__(self) -> None:
        self.used: defaultdict[str, dict[Path, int]] = defaultdict(dict)
        self.skipped: defaultdict[str, dict[Path, int]] = defaultdict(dict)

    def use(self, kind: str, path: Path) -> None:
        self.used[kind][path] = 1

    def skip(self, reason: str, path: Path, count: int = 1) -> None:
        self.skipped[reason][path] = count


def listing(tally: dict[str, dict[Path, int]], separator: str = ", ") -> str:
    """Each label with its count and its first few names, as in "2 binary (a.pdf, b.png)"."""
    entries = []
    for label, counts in tally.items():
        names = [path.name for path in list(counts)[:5]] + ["..."] * (len(counts) > 5)
        entries.append(f"{sum(counts.values()):,} {label} ({', '.join(names)})")
    return separator.join(entries) or "nothing"
