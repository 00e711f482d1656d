"""What a preparation read and what it passed over, for its summary."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

NAMES_SHOWN = 5  # for each label


class Tally:
    """Counts by label, with the first few names."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, label: str, path: Path) -> None:
        self.counts[label] += 1
        if len(self.names[label]) < NAMES_SHOWN:
            self.names[label].append(path.name)

    def update(self, other: "Tally") -> None:
        self.counts += other.counts
        for label, names in other.names.items():
            self.names[label] = (self.names[label] + names)[:NAMES_SHOWN]

    def __str__(self) -> str:
        return ", ".join(self.entries())

    def entries(self) -> list[str]:
        entries = []
        for label, count in self.counts.most_common():
            names = list(dict.fromkeys(self.names[label]))
            if count > NAMES_SHOWN:
                names.append("...")
            entries.append(f"{count:,} {label} ({', '.join(names)})")
        return entries or ["nothing"]


@dataclass
class Report:
    used: Tally = field(default_factory=Tally)  # files, by format
    skipped: Tally = field(default_factory=Tally)  # files, folders and records, by reason
