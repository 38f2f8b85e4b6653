"""A log with a JSON object on each line."""

from collections.abc import Iterator

from pydantic_core import from_json

from grpo_guard.ingest.console import json_object, parser_of
from grpo_guard.ingest.json_document import json_start
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import LogMetadata, Row


def recognises(log: LogFile) -> bool:
    """Whether objects start and end on one line, and are not the rows of a list. The first may be damaged."""
    start = json_start(log)
    if start is None:
        return False
    lines = log.text_head[start:].split("\n")
    filled = [line for line in lines if line.strip()]
    if len(filled) == 1 or not filled[0].startswith("{"):
        return False
    first = json_object(filled[0].strip())
    if first is not None:
        return "log_history" not in first
    return any(line.startswith("{") and json_object(line) for line in lines[1:4])


def read(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    """A line that is no JSON object is read as console output, since the two often go to one file."""
    metadata.among_other_output = False
    console = parser_of(metadata)
    for line in log.lines(skip=json_start(log) or 0):
        row = row_of(line)
        if row is None:
            yield from console.feed(line)
        else:
            metadata.format = metadata.format or "JSON Lines"
            console.drop_unfinished()
            console.note_row(row)
            yield row
    console.finish()


def row_of(line: str | bytes) -> Row | None:
    """The JSON object on a line, NaN and Infinity included. None for anything else."""
    try:
        value = from_json(line, allow_inf_nan=True)  # three times as fast as json.loads
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
