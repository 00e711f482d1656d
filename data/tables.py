"""Read one column of a CSV or TSV file."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanocope.cli.errors import UserError, require
from nanocope.data.files import BLOCK, open_text
from nanocope.data.records import MAX_MARKS, MAX_RECORD, no_field
from nanocope.data.report import Report

DELIMITERS = ",;\t"
HEAD = 1 << 18  # characters in which the header is looked for
MAX_TITLE = 50  # lines above the header
NUMBER = r"\s*-?[\d.]+\s*"
NO_HEADER = "if the table has no header, name all its columns, as in --columns=label,text --field=text"


class Row(NamedTuple):
    """One way to read the start of a table."""

    start: int  # the number of lines above it
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def table_texts(
    path: Path, field: str, encoding: str, quotes: bool | None, columns: list[str] | None, report: Report
) -> Iterator[str]:
    """A quoted cell keeps its own line ends, as a JSON string does."""
    csv.field_size_limit(MAX_RECORD)
    with open_text(path, encoding, newline="") as file:
        head = io.StringIO(file.read(HEAD), newline="").readlines()
    if not "".join(head).strip():
        return
    is_tsv = ".tsv" in path.name.lower()
    if columns:
        fits = {each: sum(len(row) == len(columns) for row in split_rows(head, each)) for each in DELIMITERS}
        start, delimiter, names = 0, "\t" if is_tsv else max(fits, key=lambda each: fits[each]), columns
    else:
        start, delimiter, names = find_header(head, field, path)
    column, width = column_of(names, field, path), len(names)
    if start:
        report.skip("above a header", path, start)
    if width == 1:  # nothing but the suffix tells its delimiter, and the text may hold the others
        delimiter = "\t" if is_tsv else "\x1f"

    size = cells = 0  # read since the last row ended

    def blocks(file: io.TextIOWrapper) -> Iterator[io.StringIO]:
        nonlocal size, cells
        while text := file.read(BLOCK) + file.readline(MAX_RECORD):
            size, cells = size + len(text), cells + text.count(delimiter)
            if size > MAX_RECORD or cells > MAX_MARKS:
                raise csv.Error(f"over the limit of {MAX_RECORD >> 20} MiB or {MAX_MARKS:,} cells")
            yield io.StringIO(text, newline="")

    with open_text(path, encoding, newline="") as file:
        rows = csv.reader(
            itertools.islice(itertools.chain.from_iterable(blocks(file)), start, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
            skipinitialspace=head[start].count(f"{delimiter} ") == width - 1 > 0,  # typed as "id, text"
            strict=True,
        )
        line = start + 1  # on which the current row starts
        try:
            header = columns or next(rows)
            line = start + rows.line_num + 1
            for row in rows:
                end = start + rows.line_num
                if quotes is None and end > line and could_be_rows(row, delimiter, width):
                    raise UserError(
                        f"{path}, lines {line} to {end} are one row if quotation marks enclose cells, and several if "
                        "they are plain text; pass --quotes=True for the first, or --quotes=False"
                    )
                if len(row) >= width and not any(row[width:]):
                    if width == 1 or row != header:  # joined files repeat their header
                        yield row[column]
                elif "".join(row).strip():
                    raise csv.Error(f"{len(row)} cells for {width} columns, from {row[0][:30]!r}")
                line, size, cells = end + 1, 0, 0
        except csv.Error as error:
            remedy = "drop --quotes=False" if quotes is False else "pass --quotes=False if quotation marks are text"
            raise UserError(f"{path}, line {line} is no row of this table ({error}); mend it, or {remedy}") from error


def could_be_rows(row: list[str], delimiter: str, width: int) -> bool:
    """Whether each line of a row that has several would pass for a row itself."""
    if any("\n" in cell and '"' in cell for cell in row):  # its quotation marks were doubled, as by a CSV writer
        return False
    lines = [line for line in delimiter.join(row).splitlines() if line.strip()]
    if len(lines) < 2 or any(line.count(delimiter) != width - 1 for line in lines):
        return False
    # Commas are common in text, and so are tabs that indent it. A column of numbers is no accident.
    columns = list(zip(*(line.split(delimiter) for line in lines), strict=True))
    has_numbers = any(all(re.fullmatch(NUMBER, cell) for cell in column) for column in columns)
    return has_numbers or (delimiter == "\t" and all(columns[0]))


def split_rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def find_header(head: list[str], field: str, path: Path) -> Row:
    """The first row that names the field, with nothing above it but titles."""
    starts = range(min(len(head), MAX_TITLE + 1))
    rows = [Row(start, each, next(split_rows(head[start:], each))) for start in starts for each in DELIMITERS]
    rows.sort(key=lambda row: (row.start, -len(row.cells)))

    def is_title(row: Row, header: Row) -> bool:
        """A comment, a sentence with commas, a key and its value, or any row with fewer cells than the header."""
        is_sentence = ", " in head[row.start] and ", " not in head[header.start]
        return head[row.start].startswith("#") or is_sentence or row.filled < max(3, len(header.cells))

    def is_header(row: Row) -> bool:
        above = (other for other in rows if other.start < row.start and other.delimiter == row.delimiter)
        return field.casefold() in map(str.casefold, row.cells) and all(is_title(other, row) for other in above)

    found = list(filter(is_header, rows))
    if not found:
        widest = max(rows[:15], key=lambda row: row.filled)
        raise no_field(f"{path}, line {widest.start + 1}", field, widest.cells, f"; or {NO_HEADER}")
    header = found[0]
    if header.filled == 1:  # it may be a title that is just the field's name
        header = max((row for row in found if row.start <= header.start + 2), key=lambda row: row.filled)

    # A row of data has the field as a value: a number beside text, or a label that comes again.
    column = column_of(header.cells, field, path)
    below = list(split_rows(head[header.start :], header.delimiter))[1:]
    repeats = sum(row[column : column + 1] == [header.cells[column]] and row != header.cells for row in below)
    is_number = re.fullmatch(NUMBER, field) and not re.fullmatch(NUMBER, "".join(header.cells))  # pandas has 0,1,2
    require(
        not is_number and repeats <= len(below) / 10,
        f"{path}, line {header.start + 1} seems to be data, with {field!r} as a value; choose another --field or, "
        + NO_HEADER,
    )
    return header


def column_of(names: list[str], field: str, path: Path) -> int:
    columns = [i for i, name in enumerate(names) if name == field]
    columns = columns or [i for i, name in enumerate(names) if name.casefold() == field.casefold()]
    require(len(columns) == 1, f"{path} has {len(columns)} columns named {field!r} among {names[:30]}; it needs one")
    return columns[0]
