"""What a preparation read and what it passed over, for its summary."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

Tally = Counter[tuple[str, str]]  # by a label and a file's name


@dataclass
class Report:
    used: Tally = field(default_factory=Counter)  # files, by format
    skipped: Tally = field(default_factory=Counter)  # files, folders and records, by reason


def listing(tally: Tally, separator: str = ", ") -> str:
    """Each label with its count and its first few names, as in "2 binary (a.pdf, b.png)"."""
    by_label: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (label, name), count in tally.items():
        by_label[label][name] = count
    entries = []
    for label, names in sorted(by_label.items(), key=lambda item: -item[1].total()):
        more = ", ..." if len(names) > 5 else ""
        entries.append(f"{names.total():,} {label} ({', '.join(list(names)[:5])}{more})")
    return separator.join(entries) or "nothing"
