"""Read one column of a CSV or TSV file."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nanocope.cli.errors import UserError, require
from nanocope.data.files import open_text
from nanocope.data.records import MAX_RECORD, no_field

DELIMITERS = ",;\t"
HEAD = 1 << 18  # characters in which the header is looked for
MAX_TITLE = 50  # lines above the header
NUMBER = r"\s*-?[\d.]+\s*"
NO_HEADER = "name all its columns, as in --columns=label,text, and choose a --field among those"


@dataclass
class Header:
    names: list[str]
    delimiter: str
    start: int = 0  # the number of lines above it


def table_texts(path: Path, field: str, encoding: str, quotes: bool | None, columns: list[str]) -> Iterator[str]:
    """A quoted cell keeps its own line ends, as a JSON string does."""
    csv.field_size_limit(MAX_RECORD)
    with open_text(path, encoding, newline="") as file:
        head = io.StringIO(file.read(HEAD), newline="").readlines()
    if not "".join(head).strip():
        return
    is_tsv = ".tsv" in path.name.lower()
    if columns:
        header = Header(columns, "\t" if is_tsv else likeliest_delimiter(head, len(columns)))
    else:
        header = find_header(head, field, path)
    column, width, delimiter = column_of(header.names, field, path), len(header.names), header.delimiter
    if width == 1:  # nothing but the suffix tells its delimiter, and the text may hold the others
        delimiter = "\t" if is_tsv else "\x1f"

    with open_text(path, encoding, newline="") as file:
        lines = iter(partial(file.readline, MAX_RECORD + 1), "")  # a longer line is refused, and not held
        rows = csv.reader(
            itertools.islice(lines, header.start, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
            skipinitialspace=head[header.start].count(f"{delimiter} ") == width - 1 > 0,  # typed as "id, text"
            strict=True,
        )
        line = header.start + 1  # on which the current row starts
        try:
            first = columns or next(rows)
            line = header.start + rows.line_num + 1
            for row in rows:
                end = header.start + rows.line_num
                if quotes is None and end > line and could_be_rows(row, delimiter, width):
                    raise UserError(
                        f"{path}, lines {line} to {end} are one row if quotation marks enclose cells, and several if "
                        "they are plain text; pass --quotes=True for the first, or --quotes=False"
                    )
                if len(row) >= width and not any(row[width:]):
                    if width == 1 or row != first:  # joined files repeat their header
                        yield row[column]
                elif "".join(row).strip():
                    raise csv.Error(f"{len(row)} cells under a header of {width}")
                line = end + 1
        except csv.Error as error:
            remedy = (
                "drop --quotes=False" if quotes is False else "pass --quotes=False if quotation marks are plain text"
            )
            raise UserError(f"{path}, line {line} is no row of this table ({error}); mend it, or {remedy}") from error


def could_be_rows(row: list[str], delimiter: str, width: int) -> bool:
    """Whether each line of a row that has several would pass for a row itself."""
    if any("\n" in cell and '"' in cell for cell in row):  # its quotation marks were doubled, as by a CSV writer
        return False
    rows = []
    for line in filter(str.strip, delimiter.join(row).split("\n")):
        rows.append(line.split(delimiter))
        if len(rows[-1]) != width:
            return False
    # Commas are common in text, and so are tabs that indent it. A column of numbers is no accident.
    has_numbers = any(all(re.fullmatch(NUMBER, cell) for cell in cells) for cells in zip(*rows, strict=True))
    return len(rows) > 1 and (has_numbers or (delimiter == "\t" and all(cells[0] for cells in rows)))


def cells(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def likeliest_delimiter(head: list[str], width: int) -> str:
    return max(reversed(DELIMITERS), key=lambda delimiter: sum(len(row) == width for row in cells(head, delimiter)))


def find_header(head: list[str], field: str, path: Path) -> Header:
    """The first row that names the field, with nothing above it but titles."""
    first_rows = [
        Header(next(cells(head[start:], delimiter)), delimiter, start)
        for start in range(min(len(head), MAX_TITLE + 1))
        for delimiter in DELIMITERS
    ]
    first_rows.sort(key=lambda row: (row.start, -len(row.names)))
    found = [row for row in first_rows if field.casefold() in map(str.casefold, row.names) and below_titles(row, head)]
    if not found:
        likeliest = max(first_rows[:15], key=lambda row: filled(row.names))
        where = f"{path}, line {likeliest.start + 1}, which seems to be the header"
        raise no_field(where, field, likeliest.names, f". If the table has no header, {NO_HEADER}")
    header = found[0]
    if filled(header.names) == 1:  # it may be a title that is just the field's name
        header = max((row for row in found if row.start <= header.start + 2), key=lambda row: filled(row.names))

    # A row of data has the field as a value: a number beside text, or a label that comes again.
    column = column_of(header.names, field, path)
    below = list(itertools.islice(cells(head[header.start :], header.delimiter), 1, 100))
    repeats = sum(row[column : column + 1] == [header.names[column]] and row != header.names for row in below)
    is_number = re.fullmatch(NUMBER, field) and not re.fullmatch(NUMBER, "".join(header.names))  # pandas has 0,1,2
    require(
        not is_number and repeats <= len(below) / 10,
        f"{path}, line {header.start + 1} seems to be data and not a header, with {field!r} as a value; "
        f"choose another --field or, if the table has no header, {NO_HEADER}",
    )
    return header


def below_titles(header: Header, head: list[str]) -> bool:
    """A title is a comment, or has fewer cells than the header, or at most a key and a value."""
    above = (line for line in head[: header.start] if not line.startswith("#"))
    return all(filled(next(cells([line], header.delimiter))) < max(3, len(header.names)) for line in above)


def filled(row: list[str]) -> int:
    return sum(map(bool, row))


def column_of(names: list[str], field: str, path: Path) -> int:
    columns = [i for i, name in enumerate(names) if name == field]
    columns = columns or [i for i, name in enumerate(names) if name.casefold() == field.casefold()]
    require(columns, f"--field={field} is none of --columns={','.join(names)}; choose one of them")
    require(len(columns) == 1, f"{path} has {len(columns)} columns named {field!r}; keep one")
    return columns[0]
