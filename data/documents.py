"""Choose the files that hold a text corpus, and read their documents."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nanocope.cli.errors import UserError, require
from nanocope.data.files import LFS_POINTER, UNPACK, TextFile, open_text, starts_with
from nanocope.data.output import FILES
from nanocope.data.own_splits import own_splits
from nanocope.data.records import NoField, columnar_texts, json_texts
from nanocope.data.report import Report, listing
from nanocope.data.split import Document
from nanocope.data.tables import table_texts
from nanocope.data.trees import find, named_files

FORMATS = {  # the last of these suffixes in a name decides: a.json.txt is text, and a.jsonl.1.gz is not
    "text": ".txt .text .md .markdown .rst .html .htm .tex .log .py",
    "JSON Lines": ".jsonl .jsonlines .ndjson",
    "JSON": ".json",
    "table": ".csv .tsv .tab",
    "Parquet": ".parquet",
    "Arrow": ".arrow .arrows .feather",
}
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
class Texts:
    """Reads files as the flags of these names say."""

    report: Report
    field: str | None = None
    encoding: str = "utf-8"
    quotes: bool | None = None
    columns: list[str] | None = None

    def read(self, paths: Iterable[Path]) -> Iterator[Document]:
        for path in paths:
            kind = format_of(path)
            self.report.use(kind, path)
            if kind == "text":
                yield TextFile(path, self.encoding)
                continue
            empty = 0
            for text in self.records(path, kind):
                if text:
                    yield [text]
                else:
                    empty += 1
                    self.report.skip("empty", path, empty)

    def records(self, path: Path, kind: str) -> Iterator[str]:
        if kind == "table":
            return table_texts(path, self.field or "text", self.encoding, self.quotes, self.columns, self.report)
        if kind in ("Parquet", "Arrow"):
            return columnar_texts(path, self.field or "text", kind)
        return json_texts(path, self.field, self.encoding)

    def choose(self, patterns: list[str], val_patterns: list[str]) -> tuple[list[Path], list[Path]]:
        """The files to train on and those to validate on. Only the start of each is read."""
        named = named_files(patterns + val_patterns)
        paths, val = find(patterns, val_patterns, unwanted, self.report)
        shards = {path for path in paths + val if format_of(path) != "text"}
        cards = {path for path in paths + val if path not in named and is_card(path, path in shards)}

        own = own_splits([path for path in paths if path not in cards], shards)
        train = [path for path in paths if own.get(path, "train") == "train"]
        for path, split in own.items():
            if split == "val" and not val_patterns:
                val.append(path)
            elif split != "train":
                self.report.skip(f"of the data set's own {split} split", path)

        # Among plain texts, a README is one more text.
        has_records = any(self.problem(path) is None for path in train + val if path in shards and path not in cards)
        if not (has_records or len(train) < len(paths) or any(map(marks_data_set, paths))):
            cards &= shards
        for path in sorted(cards):
            self.report.skip("card, licence or metadata", path)

        kept = self.readable([path for path in train + val if path not in cards], named)
        train, val = [path for path in train if path in kept], [path for path in val if path in kept]
        skipped = f"(skipped: {listing(self.report.skipped)})"
        require(train, f"found no text to train on {skipped}; check the paths and flags")
        require(val or not val_patterns, f"--val names no text {skipped}; check its paths")
        require(
            self.field is None or has_records,
            f"--field={self.field} applies to nothing: only plain text was found, such as {train[0]} "
            f"{skipped}; drop it, or name the files .jsonl, .json or .csv",
        )
        return train, val

    def readable(self, paths: list[Path], named: set[Path]) -> set[Path]:
        """The others are skipped, unless they are named or hold most of the bytes."""
        kept, lost = set(), []
        for path in paths:
            if problem := self.problem(path):
                reason, message = problem
                self.report.skip(reason, path)
                if reason != "empty":
                    require(path not in named, message)
                    lost.append((path.stat().st_size, message))
            else:
                kept.add(path)
        if sum(size for size, _ in lost) > sum(path.stat().st_size for path in kept):
            raise UserError(
                f"most of the bytes are in files that cannot be read (skipped: {listing(self.report.skipped)}); "
                f'to do without them, name the others, as in "FOLDER/**/*.txt".\n{max(lost)[1]}'
            )
        return kept

    def problem(self, path: Path) -> tuple[str, str] | None:
        """Why a file gives no documents: in brief, and as an error."""
        if re.fullmatch(NOT_TEXT, path.name):
            return "binary", f"{path} is not a text file; unpack or convert it"
        require(not starts_with(path, LFS_POINTER), f"{path} is only a Git LFS pointer; run `git lfs pull`")
        kind = format_of(path)
        if kind in ("Parquet", "Arrow") and path.stat().st_size:
            return None
        with open_text(path, self.encoding, errors="replace") as file:
            head = file.read(4096)
        if is_binary(head):
            return "binary", f"{path} is not a text file; unpack or convert it, or for UTF-16 pass --encoding=utf-16-le"
        try:  # these two formats may hold anything, but the other formats of records are shards
            is_empty = not head or (kind in ("JSON", "table") and next(self.records(path, kind), None) is None)
        except NoField as error:
            return f"without field {self.field or 'text'!r}", str(error)
        return ("empty", "") if is_empty else None


def format_of(path: Path) -> str:
    known = [kind for suffix in path.suffixes for kind in FORMATS if suffix.lower() in FORMATS[kind].split()]
    if known:
        return known[-1]
    return "Parquet" if path.is_file() and starts_with(path, b"PAR1\x15") else "text"


def is_binary(head: str) -> bool:
    """A stray NUL is no proof, and bytes that do not decode may be text in another encoding."""
    odd = head.count("\0") + head.count("\ufffd")
    return head.startswith("%PDF-") or ("\0" in head and odd > 2 + len(head) / 100)


def unwanted(root: Path, path: Path) -> str:
    if path != root and path.name.startswith("."):
        return "hidden"
    if format_of(path) != "text":  # git-annex leaves a broken link for a shard that it has not fetched
        require(path.exists(), f"{path} is a broken link; fetch its content, or name the other files with a glob")
    return "prepared data" if path.name in FILES and (path.parent / "train.bin").exists() else ""


def is_card(path: Path, is_shard: bool) -> bool:
    """notice-001.jsonl is none."""
    return bool(re.fullmatch(METADATA, path.name) or (re.fullmatch(CARD, path.name) and not is_shard))


def marks_data_set(path: Path) -> bool:
    """A compressed file, the Hub's or Kaggle's metadata, or the Hub's card."""
    has_front_matter = path.name == "README.md" and (starts_with(path, b"---\n") or starts_with(path, b"---\r"))
    return has_front_matter or path.suffix in UNPACK or path.name.startswith(("dataset_info", "dataset-metadata"))
