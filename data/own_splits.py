"""Tell a data set's own splits by the names of its files and folders."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

SPLIT_WORDS = {  # a name with several of them is of the first split, as train_val.txt is
    "train": r"train(ing|val)?",
    "test": r"test(ing)?|eval(uation)?",
    "val": r"val(id(ation)?)?|dev(el(opment)?)?",
}


def own_splits(paths: list[Path], holds_records: Callable[[Path], bool]) -> dict[Path, str]:
    """Each file's split. A name says val or test only beside one that says train."""
    # Every file and folder on the way whose name has a split's word, and the other words of that name.
    places = {path: Path(os.path.abspath(path)) for path in paths}
    entries = {entry for place in places.values() for entry in (place, *place.parents)}
    names = {entry: name for entry in entries if (name := read_name(entry.name))}
    train_names = defaultdict(set)
    for entry, (split, words) in names.items():
        if split == "train":
            train_names[entry.parent].add(words)

    def split_of(entry: Path) -> str:
        split, words = names.get(entry, ("train", frozenset()))
        # Shards may be named freely. But dev-notes.md is no split of training-log.md.
        for others in train_names[entry.parent]:
            if words <= others or others <= words or holds_records(entry):
                return split
        return "train"

    found = {path: set(map(split_of, (place, *place.parents))) for path, place in places.items()}
    return {
        path: "test" if "test" in splits else "val" if "val" in splits else "train" for path, splits in found.items()
    }


def read_name(name: str) -> tuple[str, frozenset[str]] | None:
    """wiki.valid.txt gives val and {wiki}. So do wiki_dev2.md and WikiValidationSet."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    for split, pattern in SPLIT_WORDS.items():
        found = {word for word in words if re.fullmatch(f"({pattern})(set|data)?", word)}
        if found:
            return split, frozenset(words - found - {"set", "txt", "md", "gz"})
    return None
