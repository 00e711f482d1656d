"""Open a file as bytes or as text, compressed or not."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, extra

BLOCK = 1 << 16  # characters read at once
LFS_POINTER = b"version https://git-lfs.github.com/spec/"  # how the stand-in for a file not yet pulled starts
UNPACK: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(extra("pyarrow").input_stream(path, "zstd")),
}
MARKS = {  # UTF-32's byte-order mark starts with UTF-16's, so it comes first
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def marked_encoding(head: bytes) -> str | None:
    return next((encoding for encoding, marks in MARKS.items() if head.startswith(marks)), None)


def starts_with(path: Path, start: bytes) -> bool:
    with open(path, "rb") as file:
        return file.read(len(start)) == start


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    unpack = UNPACK.get(path.suffix.lower())
    with unpack(path) if unpack else open(path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{path} is truncated, damaged or misnamed ({error}); get it again or rename it") from error


@contextlib.contextmanager
def open_text(path: Path, encoding: str, **options: Any) -> Iterator[io.TextIOWrapper]:
    """A byte-order mark decides the encoding, if there is one."""
    with open_bytes(path) as raw:
        encoding = marked_encoding(raw.peek(4)) or encoding
        try:
            with io.TextIOWrapper(raw, encoding, **options) as file:
                yield file
        except UnicodeError as error:
            place = "its start"
            if isinstance(error, UnicodeDecodeError):
                place = repr(error.object[max(0, error.start - 20) : error.start + 10])
            raise UserError(
                f"{path} is not {encoding} at {place}; convert that file, as with `iconv -f cp1252 -t utf-8`. "
                "Only if all the files share its encoding, name that, as in --encoding=cp1252",
            ) from error


@dataclass
class TextFile:
    """The blocks of a text of any size. Each loop over them reads the file again."""

    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path, self.encoding) as file:
            while block := file.read(BLOCK):
                yield block
