"""Read one field of every record in a JSON, CSV, Parquet or Arrow file."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from nanocope.cli.errors import UserError, extra, require
from nanocope.data.files import open_bytes, open_text
from nanocope.data.tokenization import well_formed

MAX_RECORD = 32 << 20  # a record is held in memory whole, several times over
MAX_JSON = 256 << 20  # and so is JSON that does not have a record on each line
TOO_LONG = f"is over the limit of {MAX_RECORD >> 20} MiB for a record; split it, or save it as plain text"
JSON = json.JSONDecoder(strict=False)  # a raw tab in a string has only one meaning
ABOVE_HEADER = r'[\s,;]*|"?sep=.*\s*'  # an empty row, or Excel's hint
SPACE = re.compile(r"\s*")


class NoField(UserError):
    """A record lacks the field. If it is the first, the file may just not be part of the corpus."""


def no_field(where: str, field: str, fields: list[str]) -> NoField:
    names = [name[:40] for name in fields[:30]]
    return NoField(f"{where}: field {field!r} is missing; mend that, or choose a --field from {names}")


def texts_of(record: Any, field: str, where: str, above: str = "") -> Iterator[str]:
    """A field such as doc.text leads through objects, and through every item of a list on the way."""
    if isinstance(record, list):
        for item in record:
            yield from texts_of(item, field, where, above)
        return
    if not isinstance(record, dict):
        raise NoField(f"{where} holds no object with a field {above + field!r}; mend that, or choose another --field")
    if field not in record:
        outer, _, inner = field.partition(".")
        if not inner or outer not in record:
            raise no_field(where, above + field, field_names(record, above))
        yield from texts_of(record[outer], inner, where, f"{above}{outer}.")
        return
    value = record[field]
    if isinstance(value, bytes):  # older Parquet writers do not mark text as such
        value = value.decode()
    if not isinstance(value, str):
        fault = "null" if value is None else f"{type(value).__name__}, not text"
        names = field_names(record, above)[:30]
        raise UserError(f"{where}: field {above + field!r} is {fault}; mend that, or choose a --field from {names}")
    if len(value) > MAX_RECORD:
        raise UserError(f"{where} {TOO_LONG}")
    yield well_formed(value)


def field_names(record: dict[str, Any], above: str) -> list[str]:
    names = []
    for name, value in record.items():
        first = value[0] if isinstance(value, list) and value else value
        names += field_names(first, f"{above}{name}.") if isinstance(first, dict) else [above + name]
    return names


def lines(file: TextIO) -> Iterator[str]:
    """A line beyond the limit comes in parts, the first of them too long."""
    return iter(partial(file.readline, MAX_RECORD + 1), "")


def json_texts(path: Path, field: str | None, encoding: str = "utf-8") -> Iterator[str]:
    """With no `field`, a record is the text itself or an object with a "text"."""
    for where, record in json_lines(path, encoding) if has_json_lines(path, encoding) else whole_json(path, encoding):
        if field is None and isinstance(record, str):
            yield well_formed(record)
        else:
            yield from texts_of(record, field or "text", where)


def has_json_lines(path: Path, encoding: str) -> bool:
    """Whether the first line is a whole record."""
    with open_text(path, encoding) as file:
        line = next((line for line in lines(file) if not line.isspace()), "")
    try:
        return not line.lstrip().startswith("[") and JSON.decode(line) is not None
    except (ValueError, RecursionError):
        return False


def json_lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(lines(file), 1):
            where = f"{path}, line {number}"
            if len(line) > MAX_RECORD:
                raise UserError(f"{where} {TOO_LONG}")
            line = line.lstrip("\ufeff").strip()  # joined files have marks in the middle
            if not line:
                continue
            try:
                record = JSON.decode(line)
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 ", "")
                raise UserError(f"{where} is not JSON ({cause}); JSON Lines has one whole object a line") from error
            yield where, record


def whole_json(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """An array or an indented object, or several in a row."""
    too_large = (
        f"{path} does not start with a whole object on one line, so it must be read at once, and is over the "
        f"limit of {MAX_JSON >> 20} MiB for that; make an array JSON Lines with `jq -c '.[]'`"
    )
    require(path.stat().st_size <= MAX_JSON, too_large)
    with open_text(path, encoding) as file:
        text = file.read(MAX_JSON + 1)
    require(len(text) <= MAX_JSON, too_large)
    numbers, end = itertools.count(1), 0
    while (space := SPACE.match(text, end)) and space.end() < len(text):
        try:
            value, end = JSON.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not JSON ({error}); mend that, or name it .txt to read it as text") from error
        for record in value if isinstance(value, list) else [value]:
            yield f"{path}, record {next(numbers)}", record


def table_texts(path: Path, field: str, encoding: str = "utf-8", quotes: bool = True) -> Iterator[str]:
    """CSV or TSV, under a header. A quoted cell keeps its own line ends, as a JSON string does."""
    csv.field_size_limit(MAX_RECORD)
    with open_text(path, encoding, newline="") as file:
        filled = ((n, line) for n, line in enumerate(lines(file), 1) if not re.fullmatch(ABOVE_HEADER, line))
        start, line = next(filled, (0, ""))
    if not line:
        return

    def from_header() -> Iterator[str]:
        with open_text(path, encoding, newline="") as file:
            yield from itertools.islice(lines(file), start - 1, None)

    number = start  # the line on which the current row starts
    try:
        delimiter, header, column = find_column(from_header, field, f"{path}, line {start}")
        rows = csv.reader(
            from_header(),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            skipinitialspace=line.count(f"{delimiter} ") == len(header) - 1 > 0,  # typed as "id, text"
            strict=True,
        )
        next(rows)
        number = start + rows.line_num
        for row in rows:
            if len(row) >= len(header) and not any(row[len(header) :]):
                if len(header) == 1 or row != header:  # joined files repeat theirs
                    yield row[column]
            elif "".join(row).strip():
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            number = start + rows.line_num
    except csv.Error as error:
        remedy = "pass --quotes=False if quotation marks are plain text here" if quotes else "drop --quotes=False"
        raise UserError(f"{path}, line {number} is no row of this table ({error}); mend it, or {remedy}") from error


def find_column(read: Callable[[], Iterator[str]], field: str, where: str) -> tuple[str, list[str], int]:
    """The delimiter that makes `field` a column of the first row, that row's names, and which of them it is."""
    headers = {}
    for delimiter in ",;\t":
        cells = next(csv.reader(read(), delimiter=delimiter, skipinitialspace=True))
        headers[delimiter] = [cell.strip() for cell in cells]
    widest_first = sorted(headers.items(), key=lambda item: -len(item[1]))
    for delimiter, header in widest_first:
        columns = [i for i, name in enumerate(header) if name == field]
        columns = columns or [i for i, name in enumerate(header) if name.casefold() == field.casefold()]
        require(len(columns) <= 1, f"{where} has {len(columns)} columns named {field!r}; keep one")
        if columns:
            # Nothing tells which delimiter a lone column was saved with, and its text may hold the other two.
            return delimiter if len(header) > 1 else "\x1f", header, columns[0]
    raise no_field(f"{where}, which must be the header", field, widest_first[0][1])


def parquet_texts(path: Path, field: str) -> Iterator[str]:
    def batches(file: Any) -> Iterator[Any]:
        # Buffered, so as not to read a row group at once.
        table = extra("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        column = column_of(table.schema_arrow, field, path)
        size = row_size(table.metadata, field)
        require(size <= MAX_RECORD + 1024, f"a row of {path} {TOO_LONG}")  # known without unpacking it
        yield from table.iter_batches(min(64, 1 + MAX_RECORD // size), columns=[column], use_threads=False)

    return batch_texts(path, field, "Parquet", batches)


def arrow_texts(path: Path, field: str) -> Iterator[str]:
    """Arrow's stream format, which the datasets package saves, or its file format, also called Feather."""

    def batches(file: Any) -> Iterator[Any]:
        ipc = extra("pyarrow.ipc")
        if file.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = stored = ipc.open_stream(file)
        column = column_of(reader.schema, field, path)
        for batch in stored:
            for start in range(0, len(batch), 64):
                yield batch.select([column]).slice(start, 64)

    return batch_texts(path, field, "Arrow", batches)


def batch_texts(path: Path, field: str, kind: str, batches: Callable[[Any], Iterable[Any]]) -> Iterator[str]:
    arrow = extra("pyarrow")
    with open_bytes(path) as file:
        try:
            records = (record for batch in batches(file) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield from texts_of(record, field, f"{path}, row {number}")
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{path} is truncated, damaged or not {kind} ({cause}); get it again") from error


def column_of(schema: Any, field: str, path: Path) -> str:
    for name in field, field.partition(".")[0]:
        if name in schema.names:
            return name
    raise no_field(str(path), field, [inner.name for outer in schema for inner in outer.flatten()])


def row_size(metadata: Any, field: str) -> int:
    """The mean bytes of a value, in the row group where that is largest."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = (group.column(i) for group in groups for i in range(group.num_columns))
    sizes = (c.total_uncompressed_size // max(c.num_values, 1) for c in columns if c.path_in_schema == field)
    return max(sizes, default=0) + 1
