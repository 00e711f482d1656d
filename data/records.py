"""Read one field of every record in a JSON, Parquet or Arrow file."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, extra, require
from nanocope.data.files import BLOCK, TextFile, open_bytes, open_text
from nanocope.data.tokenization import well_formed

MAX_RECORD = 32 << 20  # characters; a record is held in memory whole, several times over
MAX_JSON = 256 << 20  # characters of a .json file whose records lie inside one object
MAX_MARKS = 8_000_000  # opening brackets, commas and colons in one object or row; each may take 90 bytes once parsed
TOO_LONG = f"is over the limit of {MAX_RECORD >> 20} MiB for a record; split it, or save it as plain text"
UNWRAP = "take its records out, as with `jq -c '.data[]'`"
JSON = json.JSONDecoder(strict=False, parse_int=float)  # allows a raw tab in a string, and any number
BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")  # joined files have byte-order marks in the middle


class NoField(UserError):
    """A record lacks the field. If it is the first, the file may just not be part of the corpus."""


def no_field(where: str, field: str, fields: list[str], more_advice: str = "") -> NoField:
    names = [name[:40] for name in fields[:30]]
    return NoField(f"{where}: field {field!r} is missing; add it, or choose a --field from {names}{more_advice}")


def texts_of(record: Any, field: str, where: str, above: str = "") -> Iterator[str]:
    """A field such as doc.text leads through objects, and through every item of a list on the way."""
    outer, _, inner = field.partition(".")
    if record is None:
        yield ""
    elif isinstance(record, list):
        for item in record:
            yield from texts_of(item, field, where, above)
    elif not isinstance(record, dict):
        raise NoField(f"{where} holds no object with a field {above + field!r}; mend that, or choose another --field")
    elif field in record:
        yield text_of(record[field], above + field, where)
    elif inner and outer in record:
        yield from texts_of(record[outer], inner, where, f"{above}{outer}.")
    else:
        raise no_field(where, above + field, field_names(record, above))


def text_of(value: Any, field: str, where: str) -> str:
    """A null is an empty text, and a list holds the lines of one."""
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas has NaN for a null
        return ""
    if isinstance(value, list):
        value = "\n".join(text_of(line, field, where) for line in value if line is not None)
    if isinstance(value, bytes):  # older Parquet writers do not mark text as such
        value = value.decode()
    if isinstance(value, dict):
        inside = field_names(value, f"{field}.")[:30]
        raise UserError(f"{where}: field {field!r} holds an object, not text; choose a --field from {inside}")
    if not isinstance(value, str):
        raise UserError(f"{where}: field {field!r} is not text; make it a string, or choose another --field")
    if len(value) > MAX_RECORD:
        raise UserError(f"{where} {TOO_LONG}")
    return well_formed(value)


def field_names(record: dict[str, Any], above: str) -> list[str]:
    names = []
    for name, value in itertools.islice(record.items(), 30):
        first = value[0] if isinstance(value, list) and value else value
        names += field_names(first, f"{above}{name}.") if isinstance(first, dict) else [above + name]
    return names


def json_texts(path: Path, field: str | None, encoding: str) -> Iterator[str]:
    """With no `field`, a record is the text itself or an object with a "text"."""
    try:
        for where, record in json_records(path, encoding):
            if field is None and isinstance(record, str):
                record = {"text": record}
            yield from texts_of(record, field or "text", where)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply, beyond about 400 levels; flatten its records") from None


def json_records(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Each value and its place, one at a time, whether they stand on lines of their own, in a row or in an array."""
    text, start = "", 0  # what has been read, and where in it the next record starts
    line, number, open_arrays = 1, 1, 0
    with open_text(path, encoding) as file:
        while True:
            gap = BETWEEN_RECORDS.match(text, start)[0]  # type: ignore[index]  # it matches "" too
            open_arrays += gap.count("[") - gap.count("]")
            line += gap.count("\n")
            start += len(gap)
            where = f"{path}, line {line}" + (f", record {number}" if open_arrays else "")
            try:
                record, end = JSON.raw_decode(text, start)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(text) - 10 or error.msg.startswith("Unterminated")
                if is_cut and len(text) - start > MAX_RECORD:
                    require_wrapper(TextFile(path, encoding), where, open_string=len(text) - error.pos)
                if is_cut and (more := file.read(max(BLOCK, (len(text) - start) // 2))):
                    text, start = text[start:] + more, 0
                    is_light = len(text) < MAX_MARKS or sum(map(text.count, "{[,:")) <= MAX_MARKS
                    require(is_light, f"{where} is over the limit of {MAX_MARKS:,} keys and values; {UNWRAP}")
                    continue
                if start == len(text) and not open_arrays:
                    return
                found = repr(text[error.pos : error.pos + 30]) if error.pos < len(text) else "the end of the file"
                raise UserError(
                    f"{where} is not JSON ({error.msg}: found {found}); mend that, or name it .txt to read it as text"
                ) from error
            yield where, record
            line += text.count("\n", start, end)
            start, number = end, number + 1


def require_wrapper(file: TextFile, where: str, open_string: int) -> None:
    """An object beyond the limit for a record may hold the records of a .json file, as in {"data": [...]}."""
    require(".json" in map(str.lower, file.path.suffixes) and open_string <= MAX_RECORD, f"{where} {TOO_LONG}")
    fits = all(size <= MAX_JSON for size in itertools.accumulate(map(len, file)))  # counted, not held
    require(fits, f"{where} is one object over the limit of {MAX_JSON >> 20} MiB; {UNWRAP}")


def columnar_texts(path: Path, field: str, kind: str) -> Iterator[str]:
    arrow = extra("pyarrow")
    batches = parquet_batches if kind == "Parquet" else arrow_batches
    with open_bytes(path) as file:
        try:
            records = (record for batch in batches(file, field, path) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield from texts_of(record, field, f"{path}, row {number}")
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{path} is truncated, damaged or not {kind} ({cause}); get it again") from error


def parquet_batches(file: Any, field: str, path: Path) -> Iterator[Any]:
    table = extra("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # not a row group at once
    column = column_of(table.schema_arrow, field, path)
    # The mean size of a value in each row group is known without unpacking it.
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    chunks = (group.column(i) for group in groups for i in range(group.num_columns))
    wanted = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{column}."))
    size = 1 + max((chunk.total_uncompressed_size // max(chunk.num_values, 1) for chunk in wanted), default=0)
    require(size <= MAX_RECORD + 1024, f"a row of {path} {TOO_LONG}")
    yield from table.iter_batches(min(64, 1 + MAX_RECORD // size), columns=[column], use_threads=False)


def arrow_batches(file: Any, field: str, path: Path) -> Iterator[Any]:
    """Arrow's file format, also called Feather, or its stream format, which the datasets package saves."""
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


def column_of(schema: Any, field: str, path: Path) -> str:
    for name in field, field.partition(".")[0]:
        if name in schema.names:
            return name
    raise no_field(str(path), field, [inner.name for outer in schema for inner in outer.flatten()])
