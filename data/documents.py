"""Choose the files that hold a text corpus, and read their documents."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nanocope.cli.errors import UserError, require
from nanocope.data import records
from nanocope.data.files import LFS_POINTER, TextFile, marked_encoding, open_bytes
from nanocope.data.output import FILES
from nanocope.data.report import Report, Tally
from nanocope.data.split import Document
from nanocope.data.trees import expand, named_files, walk

FORMATS = {  # the last of these suffixes in a name decides: a.json.txt is text, and a.jsonl.1.gz is not
    "text": ".txt .text .md .markdown .rst .html .htm .tex .log .py",
    "JSON Lines": ".jsonl .jsonlines .ndjson",
    "JSON": ".json",
    "table": ".csv .tsv .tab",
    "Parquet": ".parquet",
    "Arrow": ".arrow .arrows .feather",
}
FORMAT_OF = {suffix: name for name, suffixes in FORMATS.items() for suffix in suffixes.split()}
RECORD_FORMATS = set(FORMATS) - {"text"}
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


class Corpus:
    """The files are chosen once, before any is read in full."""

    def __init__(self, patterns: list[str], field: str | None, encoding: str, quotes: bool) -> None:
        self.field, self.encoding, self.quotes = field, encoding, quotes
        self.named = named_files(patterns)
        self.formats: dict[Path, str] = {}  # of the files to read
        self.skipped = Tally()
        self.unreadable: list[tuple[int, str]] = []  # the size of each such file, and what is wrong with it

        paths = list(walk(expand(patterns), unwanted, self.skipped))
        cards = {path for path in paths if path not in self.named and is_card(path)}
        for path in paths:
            if path not in cards:
                self.examine(path)
        # Among plain texts, a README is one more text.
        is_data_set = RECORD_FORMATS & set(self.formats.values()) or any(map(marks_data_set, paths))
        for path in sorted(cards):
            if is_data_set or format_by_name(path) != "text":
                self.skipped.add("card, licence or metadata", path)
            else:
                self.examine(path)
        self.formats = {path: self.formats[path] for path in paths if path in self.formats}  # in the walk's order
        self.check()

    def examine(self, path: Path) -> None:
        kind = format_of(path, self.encoding)
        if kind == "empty":
            self.skipped.add(kind, path)
        elif kind == "binary":
            message = f"{path} is not a text file; unpack or convert it"
            if not re.fullmatch(NOT_TEXT, path.name):
                message += ", or for UTF-16 with no byte-order mark pass --encoding=utf-16-le"
            self.cannot_read(path, kind, message)
        else:
            try:
                # These two may be anything; the other formats of records are shards.
                if kind in ("JSON", "table") and next(self.texts(path, kind), None) is None:
                    self.skipped.add("empty", path)
                else:
                    self.formats[path] = kind
            except records.NoField as error:
                self.cannot_read(path, f"without field {self.field or 'text'!r}", str(error))

    def cannot_read(self, path: Path, reason: str, message: str) -> None:
        require(path not in self.named, message)
        self.skipped.add(reason, path)
        self.unreadable.append((path.stat().st_size, message))

    def check(self) -> None:
        lost = sum(size for size, _ in self.unreadable)
        kept = sum(path.stat().st_size for path in self.formats)
        if lost > kept:
            raise UserError(
                f"{lost / (lost + kept):.0%} of the bytes are in files that cannot be read (skipped: {self.skipped}); "
                f'to do without them, name the others, as in "FOLDER/**/*.txt".\n{max(self.unreadable)[1]}'
            )
        require(self.formats, f"found no text to prepare (skipped: {self.skipped}); check the paths and flags")
        require(
            self.field is None or RECORD_FORMATS & set(self.formats.values()),
            f"--field={self.field} applies to nothing: only plain text was found, such as "
            f"{next(iter(self.formats))} (skipped: {self.skipped}); drop it, or name the files .jsonl, .json or .csv",
        )

    def texts(self, path: Path, kind: str) -> Iterator[str]:
        field = self.field or "text"
        if kind == "Parquet":
            return records.parquet_texts(path, field)
        if kind == "Arrow":
            return records.arrow_texts(path, field)
        if kind == "table":
            return records.table_texts(path, field, self.encoding, self.quotes)
        return records.json_texts(path, self.field, self.encoding)

    def read(self, report: Report) -> Iterator[Document]:
        report.skipped.update(self.skipped)
        for path, kind in self.formats.items():
            report.used.add(kind, path)
            if kind == "text":
                yield Document(TextFile(path, self.encoding))
            else:
                yield from nonempty(self.texts(path, kind), path, report)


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
    return path.suffix in (".gz", ".bz2", ".xz", ".zst") or path.name.startswith(("dataset_info", "dataset-metadata"))


def format_by_name(path: Path) -> str:
    known = [FORMAT_OF[suffix.lower()] for suffix in path.suffixes if suffix.lower() in FORMAT_OF]
    return known[-1] if known else "text"


def format_of(path: Path, encoding: str) -> str:
    """One of FORMATS, or else empty or binary."""
    if re.fullmatch(NOT_TEXT, path.name):
        return "binary"
    with open_bytes(path) as file:
        head = file.read(4096)
    require(not head.startswith(LFS_POINTER), f"{path} is only a Git LFS pointer; run `git lfs pull` in its clone")
    start = head.decode(marked_encoding(head) or encoding, "replace")
    kind = format_by_name(path)
    if not start:
        return "empty"
    if head.startswith(b"PAR1\x15") or kind == "Parquet":
        return "Parquet"
    if head.startswith(b"ARROW1\0\0") or kind == "Arrow":
        return "Arrow"
    # A stray NUL is no proof, and bytes that do not decode may be text in another encoding.
    is_binary = "\0" in start and start.count("\0") + start.count("\ufffd") > 2 + len(start) / 100
    return "binary" if is_binary or head.startswith(b"%PDF-") else kind


def nonempty(texts: Iterable[str], path: Path, report: Report) -> Iterator[Document]:
    for text in texts:
        if text:
            yield Document((text,))
        else:
            report.skipped.add("empty", path)
