"""A log that is one JSON document: `trainer_state.json`, a list of rows, columns, or a notebook."""

import json
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import TextIO

from grpo_guard._core.text import one_line
from grpo_guard.ingest import notebook
from grpo_guard.ingest.aliases import HINTS, fields_of, has_reward, meaning
from grpo_guard.ingest.counters import FEWEST_STEPS
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.meanings import is_evaluation
from grpo_guard.ingest.metadata import MAX_PIECE_CHARACTERS, RUN_KEY, LogError, LogMetadata, Row
from grpo_guard.ingest.row_store import as_evaluation

_CHUNK = 2**20
# A larger document is read a piece at a time if it can be, so that its size costs no memory.
_WHOLE_CHARACTERS = 8 * _CHUNK
_SEARCH_DEPTH = 4
# It may have been pasted, under a code fence or a comment.
_JSON_START = re.compile(r'\s*(?:(?:```|//|#)[^\n]*\n\s*){0,20}(\{\s*["}]|\[\s*(?:[\[\]]|\{(?!\s*\')))')
_LIST_OF_ROWS = re.compile(r'\A\s*\[(?=\s*\{)|"(?:log_history|history|logs|rows|metrics)"\s*:\s*\[(?=\s*\{)')
_DIGIT_FIRST = re.compile(r"[-+.]*\d")
_STEP_KEY = re.compile(r"(?:step|iter(?:ation)?|update|epoch)[ _-]?(\d{1,12})", re.IGNORECASE)
_EVALUATION_STEPS = re.compile(r"(?:eval|val|validation|test)[ _/](?:steps?|iters?|iterations?)", re.IGNORECASE)
_NEXT_VALUE = re.compile(r"[^\s,]")
_NEXT_LIST = re.compile(r"\]\s*\[")  # where a list is appended at each step
_BETWEEN_OBJECTS = re.compile(r"\}\s*,\s*\{")
_SETTINGS = ("max_steps", "logging_steps", "num_train_epochs", "train_batch_size")
_STATE_SETTING = re.compile(rf'"({"|".join(_SETTINGS)})"\s*:\s*(\d{{1,12}})\b')
_decode_at = json.JSONDecoder().raw_decode


def json_start(log: LogFile) -> int | None:
    """How many characters come before the JSON. None for a file that does not begin like JSON."""
    match = _JSON_START.match(log.text_head)
    return match.start(1) if match else None


def recognises(log: LogFile) -> bool:
    return json_start(log) is not None


def read(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    """A document that is small and whole may have any layout. Of a large or torn one, a list of rows is streamed."""
    metadata.format = "JSON"
    text = log.text(skip=json_start(log) or 0)
    content = text.read(_WHOLE_CHARACTERS)
    first_row = _first_row(content)
    is_kaggle = notebook.starts_kaggle_log(content)
    if first_row is not None and not is_kaggle and len(content) == _WHOLE_CHARACTERS:
        return streamed(content, first_row, text, metadata)

    content += text.read(MAX_PIECE_CHARACTERS - len(content))
    if text.read(1):
        raise LogError(
            f"JSON of this shape is read whole, and the limit for that is {MAX_PIECE_CHARACTERS:,} characters."
        )
    try:
        return _rows_of(json.loads(content.rstrip().removesuffix("```")), metadata)
    except json.JSONDecodeError as error:
        # Extra data is one indented object after another.
        if first_row is None and error.msg != "Extra data":
            raise LogError(f"it is not valid JSON: {error}.") from None
    rows = streamed(content, first_row or 0, text, metadata)
    return notebook.read(list(rows), metadata) if is_kaggle else rows


def _first_row(content: str) -> int | None:
    """Where the objects of the document's list of rows begin."""
    if notebook.starts_jupyter_file(content):
        return None
    match = _LIST_OF_ROWS.search(content)
    return match.end() if match else None


def _rows_of(document: object, metadata: LogMetadata) -> Iterator[Row]:
    if notebook.is_document(document):
        return notebook.read(document, metadata)
    if isinstance(document, dict):
        if "log_history" in document:
            metadata.format = "trainer state"
        _note_settings(document, metadata)
    tables = dict(_tables(document, "", _SEARCH_DEPTH, metadata))
    training = {name: rows for name, rows in tables.items() if not is_evaluation(name)} or tables
    rewarded = {name: rows for name, rows in training.items() if any(_is_scored(row, metadata) for row in rows)}
    # Such as the steps, beside a list of samples.
    rewarded = {name: rows for name, rows in rewarded.items() if _step_of(rows[0], metadata) is not None} or rewarded
    if len(rewarded) > 1:
        return _named_runs(rewarded)
    evaluations = []
    for name in sorted(tables.keys() - training.keys()):
        evaluations += [as_evaluation(row, metadata) for row in tables[name] if _step_of(row, metadata) is not None]
    for rows in (rewarded or training).values():
        return chain(rows, evaluations)
    return iter([document] if isinstance(document, dict) else [])


def _is_scored(row: Row, metadata: LogMetadata) -> bool:
    return has_reward(_flattened(row), metadata.names)


def _step_of(row: Row, metadata: LogMetadata) -> object:
    for name, value in row.items():
        sense = meaning(name, metadata.names)
        if sense and sense.field == "step" and not notebook.objects_in(value):
            return value
    return None


def _flattened(table: Row, prefix: str = "", depth: int = _SEARCH_DEPTH) -> Row:
    """With the names in nested objects joined by slashes. An object whose keys are numbers is a column."""
    flat = {}
    for name, value in table.items():
        if isinstance(value, dict) and depth and not all(map(str.isdecimal, value)):
            flat.update(_flattened(value, f"{prefix}{name}/", depth - 1))
        else:
            flat[prefix + name] = value
    return flat


def _named_runs(tables: dict[str, list[Row]]) -> Iterator[Row]:
    for name, rows in tables.items():
        for row in rows:
            yield {**row, RUN_KEY: name}


def _note_settings(document: Row, metadata: LogMetadata) -> None:
    for key in ("config", "args"):
        section = document.get(key)
        if isinstance(section, dict):
            metadata.settings |= section
            break
    for name in _SETTINGS:
        if name in document:
            metadata.settings[name] = document[name]
    metadata.plan(metadata.settings.get("max_steps"))


def _tables(value: object, name: str, depth: int, metadata: LogMetadata) -> Iterator[tuple[str, list[Row]]]:
    """Every table in a value, under the path that leads to it."""
    rows = _from_columns(value, metadata) if isinstance(value, dict) else notebook.objects_in(value)
    if rows:
        yield name, _inner_steps(rows, metadata) or rows
    if isinstance(value, dict) and depth and not any(_is_scored(row, metadata) for row in rows):
        for key, item in value.items():
            yield from _tables(item, f"{name}/{key}".lstrip("/"), depth - 1, metadata)


def _inner_steps(rows: list[Row], metadata: LogMetadata) -> list[Row]:
    """Where each row is an epoch with a list of its steps, those. Empty for any other rows."""
    if _step_of(rows[0], metadata) is not None:
        return []
    for name, value in rows[0].items():
        inner = notebook.objects_in(value)
        if inner and _step_of(inner[0], metadata) is not None and _is_scored(inner[0], metadata):
            steps = []
            for row in rows:
                epoch = {key: row[key] for key in row if "epoch" in fields_of([key], metadata.names)}
                steps += [epoch | step for step in notebook.objects_in(row.get(name))]
            return steps
    return []


def _from_columns(table: Row, metadata: LogMetadata) -> list[Row]:
    """A list for each metric, a row for each step, or one of the layouts that pandas and W&B write."""
    names = table.get("columns")
    data = table.get("data")
    if isinstance(names, list) and isinstance(data, list):
        return [dict(zip(map(str, names), row, strict=False)) for row in data if isinstance(row, list)]
    by_index = notebook.objects_in(list(table.values()))
    if len(by_index) == len(table) and all(map(str.isdecimal, table)):
        # pandas numbers its rows from 0, and other keys are steps.
        if "0" in table or any(_step_of(row, metadata) is not None for row in by_index):
            return by_index
        return [{"step": step} | row for step, row in zip(table, by_index, strict=True)]
    keys = [key for key in map(_STEP_KEY.fullmatch, table) if key]
    if len(by_index) == len(keys) == len(table):
        return [{"step": key[1]} | row for key, row in zip(keys, by_index, strict=True)]

    columns = {}
    for name, column in table.items():
        cells = _cells(column)
        if cells and meaning(name, metadata.names):
            columns[name] = cells
        elif cells:
            metadata.note_name(name, cells[0])
    if not has_reward(columns, metadata.names) and len(columns) < 2:
        return []
    for name, column in _flattened(table).items():  # such as the functions' scores, under "rewards"
        is_new = name not in table and name.rpartition("/")[0] not in columns
        if is_new and meaning(name, metadata.names) and _cells(column):
            columns[name] = _cells(column)

    with_steps = []
    counter = next((name for name in columns if "step" in fields_of([name], metadata.names)), "step")
    for name, cells in list(columns.items()):
        points = _points(cells) or _evaluation_points(name, cells, table, metadata)
        if points:
            with_steps += [{counter: step, name: value} for step, value in points]
            del columns[name]
    return _side_by_side(columns, metadata) + with_steps


def _evaluation_points(
    name: str, cells: list[object], table: Row, metadata: LogMetadata
) -> list[tuple[object, object]]:
    """An evaluation's values with their steps, from its own keys or from a list such as `eval_steps`."""
    if not is_evaluation(name) or not isinstance(_step_of(table, metadata), list):
        return []
    column = table.get(name)
    if isinstance(column, dict) and all(map(str.isdecimal, column)):
        return list(column.items())
    for other, steps in table.items():
        if _EVALUATION_STEPS.fullmatch(other) and isinstance(steps, list) and len(steps) == len(cells):
            return list(zip(steps, cells, strict=True))
    return []


def _side_by_side(columns: dict[str, list[object]], metadata: LogMetadata) -> list[Row]:
    """The rows of lists that are as long as the reward's. Nothing tells the steps of a shorter or longer one."""
    lengths = {name: len(cells) for name, cells in columns.items()}
    scored = [lengths[name] for name in columns if has_reward([name], metadata.names)]
    # A list with a value for each rollout is longer than those of the steps, and has no other of its length beside it.
    shared = [length for length in scored if list(lengths.values()).count(length) > 1 and length >= FEWEST_STEPS]
    rows: list[Row] = [{} for _ in range(max(shared or scored or lengths.values(), default=0))]
    unmatched = []
    for name, cells in columns.items():
        sense = meaning(name, metadata.names)
        if len(cells) == len(rows):
            for row, cell in zip(rows, cells, strict=True):
                row[name] = cell
        elif sense and sense.field not in HINTS:
            unmatched.append(name)
    if rows and _step_of(rows[0], metadata) is None and _step_of(dict.fromkeys(unmatched, 0), metadata) is not None:
        raise LogError(f"its lists differ in length, so their steps cannot be matched: {lengths}.")
    if unmatched and scored:
        metadata.notes.append(
            f"Left out, as their lists are not as long as the reward's: {one_line(', '.join(unmatched))}."
        )
    return rows


def _cells(column: object) -> list[object]:
    """The values of one metric. Empty for anything else."""
    if isinstance(column, dict) and all(map(str.isdecimal, column)):
        column = list(column.values())
    elif isinstance(column, dict):
        steps, values = column.get("steps", column.get("step")), column.get("values", column.get("value"))
        if isinstance(steps, list) and isinstance(values, list) and len(steps) == len(values):
            column = [list(point) for point in zip(steps, values, strict=True)]
    if not isinstance(column, list) or all(isinstance(cell, str) and not _DIGIT_FIRST.match(cell) for cell in column):
        return []
    if any(isinstance(cell, dict) for cell in column) and not _points(column):
        return []
    return column


def _points(cells: list[object]) -> list[tuple[object, object]]:
    """Of a list of `[step, value]` or of `{"step": ..., "value": ...}`. Empty for any other."""
    points = []
    for cell in cells:
        if isinstance(cell, dict) and "step" in cell and "value" in cell:
            cell = [cell["step"], cell["value"]]
        if not isinstance(cell, list) or len(cell) != 2 or not isinstance(cell[0], int):
            return []
        points.append((cell[0], cell[1]))
    # The rewards of a group of two do not go up like that.
    goes_up = all(earlier < later for (earlier, _), (later, _) in pairwise(points))
    return list(points) if goes_up else []


def streamed(buffer: str, position: int, text: TextIO, metadata: LogMetadata) -> Iterator[Row]:
    """The objects from `position` to the end of their list, or to where the file was cut off."""
    before = buffer[:position]
    while True:
        rows, position = _whole_objects(buffer, position)
        yield from rows
        buffer = buffer[position:]
        position = 0
        if buffer.startswith("]"):
            buffer += text.read(max(_CHUNK - len(buffer), 0))
            following = _NEXT_LIST.match(buffer)
            if not following:
                break
            position = following.end()
            continue
        more = text.read(max(_CHUNK, len(buffer)))
        if not more:
            _note_torn_end(buffer, metadata)
            return
        buffer += more
        if len(buffer) > MAX_PIECE_CHARACTERS:
            raise LogError(f"it is damaged, or a row is over the limit of {MAX_PIECE_CHARACTERS:,} characters.")

    if "log_history" in before:
        metadata.format = "trainer state"
    around_the_list = before + buffer + text.read(_CHUNK)
    _note_settings({name: int(value) for name, value in _STATE_SETTING.findall(around_the_list)}, metadata)


def _whole_objects(buffer: str, position: int) -> tuple[list[Row], int]:
    """Those that are complete, and where the rest begins: a part of an object, or the end of the list."""
    rows: list[Row] = []
    while start := _NEXT_VALUE.search(buffer, position):
        try:
            value, position = _decode_at(buffer, start.start())
        except ValueError:
            return rows, start.start()
        if isinstance(value, dict):
            rows.append(value)
    return rows, len(buffer)


def _note_torn_end(rest: str, metadata: LogMetadata) -> None:
    if _BETWEEN_OBJECTS.search(rest):
        raise LogError(f"it is not valid JSON from here on: {rest[:80]!r}.")
    if rest:
        metadata.unreadable += 1
