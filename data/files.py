"""Open a file as bytes or as text, compressed or not."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, extra
from nanocope.data.split import BLOCK

BOMS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"  # how the stand-in for a file not yet pulled starts


def marked_encoding(head: bytes) -> str | None:
    return next((encoding for bom, encoding in BOMS.items() if head.startswith(bom)), None)


def decompressed(file: io.BufferedReader) -> Any:
    """Each format is known by its first bytes."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return bz2.BZ2File(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # zstd; pzstd starts with a frame to skip
        return io.BufferedReader(extra("pyarrow").CompressedInputStream(file, "zstd"))
    return file


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        try:
            yield decompressed(file)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{path} is truncated or damaged ({error}); get it again, or unpack it") from error


@contextlib.contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    """A byte-order mark decides the encoding, and every line ends in \\n unless `newline` is ""."""
    with open_bytes(path) as raw:
        encoding = marked_encoding(raw.peek(4)) or encoding
        with io.TextIOWrapper(raw, encoding, newline=newline) as file:
            try:
                yield file
            except UnicodeError as error:
                where = ""
                if isinstance(error, UnicodeDecodeError) and raw.seekable():  # its object ends where the file stands
                    where = f" at byte offset {raw.tell() - len(error.object) + error.start}"
                raise UserError(not_in_encoding(path, encoding, where)) from error


def not_in_encoding(path: Path, encoding: str, where: str = "") -> str:
    return (
        f"{path} is not {encoding}{where}; convert that file, as with `iconv -f cp1252 -t utf-8`. "
        "Only if all the files share its encoding, name that, as in --encoding=cp1252"
    )


@dataclass
class TextFile:
    """The blocks of one document, of any size."""

    path: Path
    encoding: str = "utf-8"

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path, self.encoding) as file:
            while block := file.read(BLOCK):
                yield block
