"""Choose the files that hold a text corpus, and read their documents."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nanocope.cli.errors import UserError, require
from nanocope.data.files import LFS_POINTER, UNPACK, TextFile, marked_encoding, open_bytes
from nanocope.data.output import FILES
from nanocope.data.own_splits import own_splits
from nanocope.data.records import NoField, columnar_texts, json_texts
from nanocope.data.report import Report, Tally, listing
from nanocope.data.split import Document
from nanocope.data.tables import table_texts
from nanocope.data.trees import named_files, walk_splits

FORMATS = {  # the last of these suffixes in a name decides: a.json.txt is text, and a.jsonl.1.gz is not
    "text": ".txt .text .md .markdown .rst .html .htm .tex .log .py",
    "JSON Lines": ".jsonl .jsonlines .ndjson",
    "JSON": ".json",
    "table": ".csv .tsv .tab",
    "Parquet": ".parquet",
    "Arrow": ".arrow .arrows .feather",
}
FORMAT_OF = {suffix: name for name, suffixes in FORMATS.items() for suffix in suffixes.split()}
NOT_TEXT = r"(?i).*\.(pdf|rtf|docx?|xlsx?|pptx?|od[tsp]|epub|png|jpe?g|gif|webp|mp[34]|wav|zip|7z|rar|tar|tgz)"
# What lies beside a data set's shards: its card and licence, its loading script, and what tools leave.
CARD = (
    r"(?i)(readme|licen[cs]e|copying|notice|citation|authors|changelog|datasheet|data(set)?[-_]?card"
    r"|contributing|code.of.conduct|terms.of.use)([-_.].*)?"
)
METADATA = (
    r"(?i)(dataset[-_](infos?|dict|metadata)|state|metadata|manifest|croissant|datapackage)\.json"
    r"|_success|_(common_)?metadata|(md5|sha\d+|check)sums?(\.txt)?|cache-[0-9a-f]{16}.*\.arrow"
    r"|.*\.(py|sh|ipynb|ya?ml|cff|dvc|lock|md5|sha\d+|crc)"
)


@dataclass
class Layout:
    """How the user says that the files are written."""

    field: str | None
    encoding: str
    quotes: bool | None
    columns: list[str]

    def texts(self, path: Path, kind: str) -> Iterator[str]:
        if kind in ("Parquet", "Arrow"):
            return columnar_texts(path, self.field or "text", kind)
        if kind == "table":
            return table_texts(path, self.field or "text", self.encoding, self.quotes, self.columns)
        return json_texts(path, self.field, self.encoding)


class Corpus:
    """The files of each split. They are chosen once, before any is read in full."""

    def __init__(self, patterns: list[str], val_patterns: list[str], layout: Layout) -> None:
        self.layout, self.named = layout, named_files(patterns + val_patterns)
        self.skipped: Tally = Counter()
        self.formats: dict[Path, str] = {}  # of the files that can be read
        self.unreadable: list[tuple[int, str]] = []  # the size of each other file, and what is wrong with it

        paths, val_paths = walk_splits(patterns, val_patterns, unwanted, self.skipped)
        cards = {path for path in paths + val_paths if path not in self.named and is_card(path)}
        splits = own_splits([path for path in paths if path not in cards], lambda path: format_by_name(path) != "text")
        splits = dict.fromkeys(paths, "train") | splits | dict.fromkeys(val_paths, "--val")
        val = "--val" if val_patterns else "val"
        for path, split in splits.items():
            if split not in ("train", val):
                self.skipped[f"of the data set's own {split} split", path.name] += 1
            elif path not in cards:
                self.examine(path)

        # Among plain texts, a README is one more text.
        has_records = any(kind != "text" for kind in self.formats.values())
        is_data_set = has_records or {"val", "test"} & set(splits.values()) or any(map(marks_data_set, paths))
        for path in sorted(cards):
            if is_data_set or format_by_name(path) != "text":
                self.skipped["card, licence or metadata", path.name] += 1
            else:
                self.examine(path)

        self.train = [path for path in splits if path in self.formats and splits[path] == "train"]
        self.val = [path for path in splits if path in self.formats and splits[path] == val]
        self.check(has_records)

    def examine(self, path: Path) -> None:
        kind = format_of(path, self.layout.encoding)
        if kind == "binary":
            message = f"{path} is not a text file; unpack or convert it"
            if not re.fullmatch(NOT_TEXT, path.name):
                message += ", or for UTF-16 with no byte-order mark pass --encoding=utf-16-le"
            return self.cannot_read(path, kind, message)
        try:
            # These two may be anything; the other formats of records are shards.
            if kind == "empty" or (kind in ("JSON", "table") and next(self.layout.texts(path, kind), None) is None):
                self.skipped["empty", path.name] += 1
            else:
                self.formats[path] = kind
        except NoField as error:
            self.cannot_read(path, f"without field {self.layout.field or 'text'!r}", str(error))

    def cannot_read(self, path: Path, reason: str, message: str) -> None:
        require(path not in self.named, message)
        self.skipped[reason, path.name] += 1
        self.unreadable.append((path.stat().st_size, message))

    def check(self, has_records: bool) -> None:
        skipped = f"(skipped: {listing(self.skipped)})"
        lost = sum(size for size, _ in self.unreadable)
        kept = sum(path.stat().st_size for path in self.formats)
        if lost > kept:
            raise UserError(
                f"{lost / (lost + kept):.0%} of the bytes are in files that cannot be read {skipped}; "
                f'to do without them, name the others, as in "FOLDER/**/*.txt".\n{max(self.unreadable)[1]}'
            )
        require(self.train, f"found no text to train on {skipped}; check the paths and flags")
        require(
            self.layout.field is None or has_records,
            f"--field={self.layout.field} applies to nothing: only plain text was found, such as {self.train[0]} "
            f"{skipped}; drop it, or name the files .jsonl, .json or .csv",
        )

    def read(self, paths: list[Path], report: Report) -> Iterator[Document]:
        report.skipped |= self.skipped
        for path in paths:
            kind = self.formats[path]
            report.used[kind, path.name] += 1
            if kind == "text":
                yield TextFile(path, self.layout.encoding)
            else:
                yield from nonempty(self.layout.texts(path, kind), path, report)


def unwanted(root: Path, path: Path) -> str:
    if path != root and path.name.startswith("."):
        return "hidden"
    if format_by_name(path) != "text":  # as git-annex leaves a shard that it has not fetched
        require(path.exists(), f"{path} is a broken link; fetch its content, or name the other files with a glob")
    return "prepared data" if path.name in FILES and (path.parent / "train.bin").exists() else ""


def is_card(path: Path) -> bool:
    if re.fullmatch(CARD, path.name):
        return format_by_name(path) == "text"  # notice-001.jsonl is a shard
    return re.fullmatch(METADATA, path.name) is not None


def marks_data_set(path: Path) -> bool:
    """A compressed shard, the Hub's or Kaggle's metadata, or a card, which starts with the Hub's."""
    if path.name == "README.md":
        with open(path, "rb") as file:
            return file.readline(9).strip() == b"---"
    return path.suffix in UNPACK or path.name.startswith(("dataset_info", "dataset-metadata"))


def format_by_name(path: Path) -> str:
    known = [FORMAT_OF[suffix.lower()] for suffix in path.suffixes if suffix.lower() in FORMAT_OF]
    return known[-1] if known else "text"


def format_of(path: Path, encoding: str) -> str:
    """One of FORMATS, or else empty or binary."""
    if re.fullmatch(NOT_TEXT, path.name):
        return "binary"
    with open(path, "rb") as file:
        is_pointer = file.read(len(LFS_POINTER)) == LFS_POINTER
    require(not is_pointer, f"{path} is only a Git LFS pointer; run `git lfs pull` in its clone")
    with open_bytes(path) as file:
        head = file.read(4096)
    start = head.decode(marked_encoding(head) or encoding, "replace")
    kind = "Parquet" if head.startswith(b"PAR1\x15") else format_by_name(path)
    if not start:
        return "empty"
    # A stray NUL is no proof, and bytes that do not decode may be text in another encoding.
    is_binary = "\0" in start and start.count("\0") + start.count("\ufffd") > 2 + len(start) / 100
    return "binary" if (is_binary or head.startswith(b"%PDF-")) and kind not in ("Parquet", "Arrow") else kind


def nonempty(texts: Iterable[str], path: Path, report: Report) -> Iterator[Document]:
    for text in texts:
        if text:
            yield [text]
        else:
            report.skipped["empty", path.name] += 1
