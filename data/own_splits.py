"""Tell a data set's own splits by the names of its files and folders."""

import os
import re
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

SPLIT_WORDS = {  # a name with several of them is of the first split, as train_val.txt is
    "train": r"train(ing|val)?",
    "test": r"(dev)?test(ing|a|b)?|eval(uation)?",
    "val": r"val(id(ation)?)?|dev(el(opment)?)?",
}


def own_splits(paths: list[Path], shards: Container[Path]) -> dict[Path, str]:
    """Each file's split. Its name, or that of a folder above it, says val or test only beside one that says train."""
    places = {path: Path(os.path.abspath(path)) for path in paths}
    names = {
        entry: read_name(entry.name) for entry in {e for place in places.values() for e in (place, *place.parents)}
    }
    train_names = defaultdict(set)  # by folder
    for entry, (split, words) in names.items():
        if split == "train":
            train_names[entry.parent].add(words)

    splits = dict.fromkeys(paths, "train")
    for path, place in places.items():
        for entry in place, *place.parents:
            split, words = names[entry]
            # Shards may be named freely. But dev-notes.md is no split of training-log.md.
            alike = (path in shards or words <= other or other <= words for other in train_names[entry.parent])
            if split in ("val", "test") and splits[path] != "test" and any(alike):
                splits[path] = split
    return splits


def read_name(name: str) -> tuple[str, frozenset[str]]:
    """A split and the other words: wiki.valid.txt gives val and {wiki}. So do wiki_dev2.md and WikiValidationSet."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    for split, pattern in SPLIT_WORDS.items():
        if found := {word for word in words if re.fullmatch(f"({pattern})(set|data)?", word)}:
            return split, frozenset(words - found - {"set", "txt", "md", "gz"})
    return "", frozenset()
