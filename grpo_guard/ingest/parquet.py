"""Parquet files: a table of steps, or the rows of a dump."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import MAX_FILE_BYTES, MAX_ROWS, LogError, LogMetadata, Row

if TYPE_CHECKING:
    import pyarrow

_BATCH_ROWS = 512
# With a buffer, a column is read a page at a time. pandas puts a million rows into one row group.
_BUFFER_BYTES = 2**20


def recognises(log: LogFile) -> bool:
    return log.head.startswith(b"PAR1")


def read(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    """A row for each step."""
    metadata.format = "parquet table"
    return rows_of(log)


def rows_of(log: LogFile) -> Iterator[Row]:
    """Every row, without the columns of images and other bytes."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(log.binary(), buffer_size=_BUFFER_BYTES, pre_buffer=False)
        sizes = table.metadata
        size = sum(sizes.row_group(index).total_byte_size for index in range(sizes.num_row_groups))
        if sizes.num_rows > MAX_ROWS or size > MAX_FILE_BYTES:
            raise LogError(f"it unpacks to more than the limit of {MAX_ROWS:,} rows or {MAX_FILE_BYTES // 2**30} GiB.")
        fields = [field for field in table.schema_arrow if "binary" not in str(field.type)]
        decoders = {field.name: _decoder(field.type) for field in fields if "json" in str(field.type)}
        for batch in table.iter_batches(_BATCH_ROWS, columns=[field.name for field in fields], use_threads=False):
            for row in batch.to_pylist():
                for name, decode in decoders.items():
                    row[name] = decode(row[name])
                yield row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise LogError(f"it is not a whole parquet file: {error}") from None


def _decoder(kind: "pyarrow.DataType") -> Callable[[object], object]:
    """For a type with JSON in it. `datasets` stores chat messages so, where they differ in their keys."""
    import json

    import pyarrow

    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        decode_item = _decoder(kind.value_type)
        return lambda items: list(map(decode_item, items)) if isinstance(items, list) else items
    if pyarrow.types.is_struct(kind):
        by_name = {field.name: _decoder(field.type) for field in kind}
        return lambda item: (
            {name: by_name[name](part) for name, part in item.items()} if isinstance(item, dict) else item
        )
    if getattr(kind, "extension_name", "") == "arrow.json":
        return lambda text: json.loads(text) if isinstance(text, str) else text
    return lambda value: value
