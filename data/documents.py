"""Read documents from plain text, JSON Lines and Parquet files, gzipped or not."""

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, extra, require
from nanocope.data.output import FILES
from nanocope.data.split import BLOCK, Document
from nanocope.data.tokenization import well_formed
from nanocope.data.trees import walk

MAX_RECORD = 32 << 20  # a record is held in memory whole, several times over
TOO_LONG = f"is over the limit of {MAX_RECORD >> 20} MiB for a record; split it, or save it as plain text"
ONE_A_LINE = "JSON Lines has one whole object on each line"
JSON_SUFFIXES = {".json", ".jsonl", ".jsonlines", ".ndjson"}
BOMS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def documents(roots: list[Path], field: str, encoding: str, skipped: Counter[str]) -> Iterator[Document]:
    for path in walk(roots, unwanted, skipped):
        with open_bytes(path) as file:
            head = file.read(4096)
        suffixes = {suffix.lower() for suffix in path.suffixes}
        start = head.decode(marked_encoding(head) or encoding, "replace")
        if not start:
            skipped["empty"] += 1
        elif head.startswith(b"PAR1\x15") or ".parquet" in suffixes:
            yield from nonempty(parquet(path, field), skipped)
        elif binary(start):
            advice = "unpack or convert it; for UTF-16 with no byte-order mark pass --encoding=utf-16-le"
            require(path not in roots, f"{path} is binary, not {encoding} text: {advice}")
            skipped["binary"] += 1
        elif suffixes & JSON_SUFFIXES:
            yield from nonempty(json_lines(path, field, encoding), skipped)
        else:
            yield TextFile(path, encoding)


def unwanted(root: Path, path: Path) -> str:
    if path != root and path.name.startswith("."):
        return "hidden"
    return "prepared data" if path.name in FILES and (path.parent / "train.bin").exists() else ""


def binary(start: str) -> bool:
    """A stray NUL is no proof, and bytes that do not decode may be text in another encoding."""
    return "\0" in start and start.count("\0") + start.count("\ufffd") > 2 + len(start) / 100


def nonempty(texts: Iterator[str], skipped: Counter[str]) -> Iterator[Document]:
    for text in texts:
        if text:
            yield (text,)
        else:
            skipped["empty"] += 1


def marked_encoding(head: bytes) -> str | None:
    return next((encoding for bom, encoding in BOMS.items() if head.startswith(bom)), None)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is a truncated or damaged gzip file ({error}); get it again") from error


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    """A byte-order mark decides the encoding, and every line ends in \\n."""
    with open_bytes(path) as raw:
        encoding = marked_encoding(raw.peek(4)) or encoding
        with io.TextIOWrapper(raw, encoding) as file:
            try:
                yield file
            except UnicodeError as error:
                where = ""
                if isinstance(error, UnicodeDecodeError):  # its object ends where the file stands now
                    where = f" at byte offset {raw.tell() - len(error.object) + error.start}"
                raise UserError(
                    f"{path} is not {encoding}{where}; name its encoding, as in --encoding=cp1252"
                ) from error


@dataclass
class TextFile:
    """One document, of any size."""

    path: Path
    encoding: str = "utf-8"

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path, self.encoding) as file:
            while block := file.read(BLOCK):
                yield block


def json_lines(path: Path, field: str, encoding: str = "utf-8") -> Iterator[str]:
    decoder = json.JSONDecoder(strict=False)  # a raw tab in a string has only one meaning
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise UserError(f"{path}, line {number} {TOO_LONG}")
            if not (line := line.lstrip("\ufeff").strip()):  # joined files have marks in the middle
                continue
            if line.startswith("["):
                raise UserError(f"{path}, line {number} starts an array, but {ONE_A_LINE}; try jq -c '.[]'")
            try:
                record = decoder.decode(line)
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 ", "")
                raise UserError(f"{path}, line {number} is not JSON ({cause}); {ONE_A_LINE}") from error
            if not isinstance(record, dict):
                raise UserError(f"{path}, line {number} is not a JSON object; {ONE_A_LINE}")
            if not isinstance(record.get(field), str):
                raise no_text(f"{path}, line {number}", field, list(record), record.get(field))
            yield well_formed(record[field])


def parquet(path: Path, field: str) -> Iterator[str]:
    arrow, reader = extra("pyarrow"), extra("pyarrow.parquet")
    number = 0
    with open_bytes(path) as file:
        try:
            table = reader.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # not a row group at once
            fields = table.schema_arrow.names
            if field not in fields:
                raise no_text(str(path), field, fields, None)
            size = row_size(table.metadata, field)
            require(size <= MAX_RECORD + 1024, f"a row of {path} {TOO_LONG}")  # known without unpacking it
            for batch in table.iter_batches(min(64, 1 + MAX_RECORD // size), columns=[field], use_threads=False):
                for value in batch[field].to_pylist():
                    number += 1
                    text = value.decode() if isinstance(value, bytes) else value
                    if not isinstance(text, str):
                        raise no_text(f"{path}, row {number}", field, fields, text)
                    if len(text) > MAX_RECORD:
                        raise UserError(f"{path}, row {number} {TOO_LONG}")
                    yield text
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{path} is truncated, damaged or not Parquet ({cause}); get it again") from error


def row_size(metadata: Any, field: str) -> int:
    """The mean bytes of a value, in the row group where that is largest."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = (group.column(i) for group in groups for i in range(group.num_columns))
    sizes = (c.total_uncompressed_size // max(c.num_values, 1) for c in columns if c.path_in_schema == field)
    return max(sizes, default=0) + 1


def no_text(where: str, field: str, fields: list[str], value: object) -> UserError:
    fault = "missing" if field not in fields else "null" if value is None else f"{type(value).__name__}, not text"
    return UserError(f"{where}: field {field!r} is {fault}; mend that, or choose a --field from {fields[:30]}")
