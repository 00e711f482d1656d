"""Read documents from plain text, JSON Lines and Parquet files, gzipped or not."""

import codecs
import contextlib
import glob
import gzip
import io
import itertools
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from _errors import UserError, extra, require
from data._split import Document
from data._tokenizers import well_formed

BLOCK = 1 << 20  # characters read at once
MAX_RECORD = 64 << 20  # a record is held in memory whole, several times over
BOMS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def expand(patterns: list[str]) -> list[Path]:
    """Globs are expanded here too: Windows does not, and a quoted ** reaches any depth."""
    paths = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        require(matches, f"no file or folder matches {pattern!r}; check the path")
        paths += map(Path, matches)
    return paths


def marked_encoding(head: bytes) -> str | None:
    return next((encoding for bom, encoding in BOMS.items() if head.startswith(bom)), None)


@dataclass
class TextFile:
    """One document, of any size."""

    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        with open(self.path, encoding=self.encoding) as file:
            while block := file.read(BLOCK):
                yield block
