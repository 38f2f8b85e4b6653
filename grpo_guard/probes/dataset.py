"""Makes rows of a user's file, or of a trainer's dataset."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import is_chat
from grpo_guard.ingest.dataset_file import read_rows
from grpo_guard.probes.rows import Row

MOST_ROWS = 2000
# A raw dataset has not yet been mapped to TRL's column.
_PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "query", "instruction", "input")


def read_dataset(path: Path) -> list[Row]:
    """The first rows of a file. Whatever is wrong with it raises InputError."""
    try:
        records = read_rows(path, dict, most=MOST_ROWS, keeps_names=True)
    except ValueError as error:
        raise InputError(str(error)) from None
    if len(records) == 1:
        records = _unwrapped(records[0])
    if not records:
        raise InputError(
            f"{path} has no rows. Give a few rows of the training data, each with a prompt and its answer."
        )
    return as_rows(records[:MOST_ROWS], str(path))


def _unwrapped(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of one JSON object that holds a list of them, or a list for each column."""
    values = list(record.values())
    if not values or not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [record]
    if any(map(is_chat, values)):
        return [record]
    if len(values) == 1 and all(isinstance(item, dict) for item in values[0]):
        return list(values[0])
    return [dict(zip(record, row, strict=True)) for row in zip(*values, strict=True)]


def as_rows(records: Iterable[Mapping[str, Any]], source: str) -> list[Row]:
    rows = []
    for number, record in enumerate(records, 1):
        names = {name.lower(): name for name in record if record[name] not in (None, "")}
        column = next((names[name] for name in _PROMPT_COLUMNS if name in names), None)
        if column is None and {name.lower() for name in record} & set(_PROMPT_COLUMNS):
            raise InputError(f"{source}, row {number}: its prompt is empty.")
        if column is None:
            raise InputError(
                f"{source}, row {number}: it has no prompt. Its columns are: {', '.join(record)}. "
                "Name the column that the model is given `prompt`, as the trainer needs it."
            )
        prompt = record[column]
        if not isinstance(prompt, str) and not is_chat(prompt):
            raise InputError(
                f"{source}, row {number}: {column} must be text or a list of messages, not {prompt!r:.60}."
            )
        rows.append(Row(number, prompt, {name: value for name, value in record.items() if name != "prompt"}))
    return rows
