"""Read the rows of Parquet and Arrow files with pyarrow, a few at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dstrainer.data.json_rows import MAX_DEPTH
from dstrainer.data.lines import damaged_file_error, line_error, unreadable_file_error
from dstrainer.data.text.records import RowError
from dstrainer.data.text.rows.values import parsed
from dstrainer.errors import UserError

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 256
_FILE_FORMAT_MAGIC = b"ARROW1"

Converter = Callable[[Any], Any]


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    return _numbered_rows(path, _parquet_batches(path))


def read_arrow(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    return _numbered_rows(path, _arrow_batches(path))


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    # With a buffer and no reading ahead, a row group is read page by page.
    with pq.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = _batch_rows(group.num_rows, group.total_byte_size)
            yield from file.iter_batches(rows, row_groups=[index], use_threads=False)


def _arrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        is_file_format = file.read(len(_FILE_FORMAT_MAGIC)) == _FILE_FORMAT_MAGIC
        file.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            # pyarrow trusts a file's offsets, and a damaged one would crash the process.
            batch.validate(full=True)
            rows = _batch_rows(batch.num_rows, batch.nbytes)
            for start in range(0, batch.num_rows, rows):
                yield batch.slice(start, rows)


def _batch_rows(rows: int, size: int) -> int:
    """How many of so many rows, of that size in all, make a batch."""
    return max(1, min(_MAX_BATCH_ROWS, rows * _BATCH_BYTES // max(size, 1)))


def _numbered_rows(path: Path, batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[int, dict[str, Any]]]:
    number = 1
    try:
        for batch in batches:
            convert = _converter(pa.struct(batch.schema), "", MAX_DEPTH)
            for row in batch.to_pylist():
                yield number, convert(row)
                number += 1
    except RowError as error:
        raise line_error(path, number, error) from None
    except (UnicodeDecodeError, OverflowError) as error:
        remedy = "Mend that value, or drop its column."
        raise UserError(f"{path}, row {number} or soon after: a value cannot be read ({error}). {remedy}") from None
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable_file_error(path, error) from None
        raise damaged_file_error(path, error) from None


def _converter(kind: pa.DataType, name: str, levels: int) -> Converter:
    """A function that turns a value of that type, in the column `name`, into what JSON would hold."""
    if isinstance(kind, pa.JsonType):
        return lambda text: parsed(text, f'"{name}"')
    if not kind.num_fields:
        return lambda value: value
    if levels == 0:
        raise RowError(f"it nests deeper than {MAX_DEPTH} levels. Flatten the row.")
    if pa.types.is_struct(kind):
        return _struct_converter(kind, name, levels)
    if pa.types.is_map(kind):
        convert_item = _converter(kind.item_type, name, levels - 1)
        return lambda pairs: None if pairs is None else {key: convert_item(item) for key, item in pairs}
    if pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind):
        return lambda value: value
    convert_item = _converter(kind.value_type, name, levels - 1)
    return lambda items: None if items is None else [convert_item(item) for item in items]


def _struct_converter(kind: pa.StructType, name: str, levels: int) -> Converter:
    converters = {}
    for field in kind:
        if field.name in converters:
            raise RowError(f"the key {field.name[:40]!r} occurs twice. Keep one.")
        converters[field.name] = _converter(field.type, name or field.name, levels - 1)

    def convert(fields: dict[str, Any] | None) -> dict[str, Any] | None:
        if fields is None:
            return None
        # A struct has the keys of all rows, with null for those that this one lacks.
        return {key: converters[key](value) for key, value in fields.items() if value is not None}

    return convert
