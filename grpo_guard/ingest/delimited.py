"""Tables as text: CSV from W&B or a spreadsheet, and tables pasted with tabs or bars.

Title rows, total rows, decimal commas and thousands separators are allowed for. A value such as `1,234`, with nothing
in the table to show what the comma is, refuses the log. A last line that has lost only digits of its last cell cannot
be told from a whole one.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from grpo_guard.ingest import console
from grpo_guard.ingest.aliases import SCORES, fields_of, has_reward, meaning
from grpo_guard.ingest.choice import no_reward
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.meanings import LAST_RESORT, LIKELY, PLAIN, names_a_completion, names_a_statistic
from grpo_guard.ingest.metadata import (
    LINE_KEY,
    MAX_PIECE_CHARACTERS,
    NAME_KEYS,
    RUN_KEY,
    SPLIT_KEYS,
    Line,
    LogError,
    LogMetadata,
    Row,
)
from grpo_guard.ingest.numbers import decimal_marks, parse_number

_DELIMITERS = ",;\t| "  # a space stands for any number of them
_MAX_TITLE_LINES = 200
_SAMPLE_ROWS = 2_000  # that show which decimal mark the file uses
_CHART_COLUMN = re.compile(r"(.+) - (.+)")  # W&B's export of a chart: "<run> - <metric>"
_RUN_COLUMNS = ("run", "run_name", "run_id", "run name")
_SUMMARIES = frozenset(("total", "totals", "grand total", "sum", "mean", "average"))  # of the rows above
_ANY_SEPARATOR = re.compile("[,;|\t:=]")
_NAME_AND_NUMBER = re.compile(r"[:=]\s*[-+.]?\d|\s[-+]?\d*\.\d|^\W*(?:step|iter\w*|epoch)\s+\d", re.IGNORECASE)
_STARTS_A_NUMBER = re.compile(r"\s*[-+(\[\u2212]?[.,]?\d")
_LINES_UNDER_HEADINGS = 5  # of which some must have numbers
_WORD = re.compile(r"[\W_]{0,100}[^\W\d]{3}")
# A table that is drawn in a box is read as one of bars and dashes.
_BOX = {code: "|" if chr(code) in "│┃║" else "-" for code in range(0x2500, 0x2580)}
_ANY_GAP = re.compile(" +")
_WIDE_GAP = re.compile(r" {2,}")
# Where single spaces part the headings, one after such a word does not.
_GAP_BETWEEN_HEADINGS = re.compile(
    r"(?<!/)(?<!mean)(?<!avg)(?<!average)(?<!total)(?<!train)(?<!training)(?<!validation) +(?!/)", re.IGNORECASE
)
_ONE_CURVE = ["wall time", "step", "value"]  # TensorBoard's download

Numbered = Iterable[tuple[int, Sequence[str]]]  # line number, cells


@dataclass(frozen=True)
class _Header:
    """The line that names a table's columns."""

    index: int  # from 0
    delimiter: str
    headings: tuple[str, ...] = ()  # where spaces part them, and stand inside some too


@dataclass(frozen=True)
class _LongColumns:
    """Where the cells lie, in a table with a line for each value."""

    step: int
    name: int
    value: int


@dataclass(frozen=True)
class _Cells:
    """Reads the numbers in one table's cells."""

    metadata: LogMetadata
    mark: str | None  # the decimal mark, if the table shows it

    def number(self, cell: str, line: int, column: str, is_whole: bool = False) -> float | None:
        """None for a blank, and for what cannot be read. A comma in a whole number can only separate thousands."""
        try:
            return parse_number(cell, self.mark or ("." if is_whole else None))
        except ValueError as error:
            self.metadata.note_bad_value(column, f"line {line}, column {column}: {cell[:40]!r} {error}.")
            return None


def recognises(log: LogFile) -> bool:
    """Whether it has a line of headings, and is no console that printed one among the trainer's rows."""
    lines = log.text_head.split("\n")
    if _find_header(lines) is None:
        return False
    rows = console.rows_of(lines, LogMetadata())
    return not any(row.get(LINE_KEY, Line.WHOLE) is Line.WHOLE and has_reward(row) for row in rows)


def read(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    """The rows under the headings."""
    # A later piece of a growing table has the same headings, whatever lies under them.
    header = metadata.places.get("headings") or _find_header(log.text_head.split("\n"))
    assert isinstance(header, _Header), "only a file that is recognised is read"
    metadata.places["headings"] = header
    metadata.heading_lines = header.index + 1
    metadata.format = "table"
    csv.field_size_limit(MAX_PIECE_CHARACTERS)
    lines: Iterable[str] = islice(log.lines(), header.index, None)
    if header.delimiter == " ":
        lines = (line.replace("\xa0", " ").strip() for line in lines)
    elif header.delimiter == "|":
        lines = (line.translate(_BOX) for line in lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        headings = next(reader)
        if header.headings:
            headings = list(header.headings)
        elif [heading.strip().lower() for heading in headings] == _ONE_CURVE:
            headings[-1] = str(metadata.places.setdefault("curve", _name_of_curve(log.name, headings[-1], metadata)))
        body = ((header.index + reader.line_num, cells) for cells in reader)
        yield from rows_of(headings, body, metadata)
    except csv.Error as error:
        raise LogError(f"line {header.index + reader.line_num} is not valid CSV: {error}.") from None


def rows_of(headings: Sequence[str], body: Numbered, metadata: LogMetadata) -> Iterator[Row]:
    """The rows of a table whose cells are already apart."""
    headings = [heading.strip() for heading in headings]
    body = iter(body)
    sample = list(islice(body, _SAMPLE_ROWS))
    mark = str(metadata.places.get("decimal mark") or _decimal_mark(sample) or "") or None
    metadata.places["decimal mark"] = mark
    cells = _Cells(metadata, mark)
    rows = _whole_rows(headings, chain(sample, body), metadata)
    long_columns = _long_columns(headings)
    if long_columns:
        return _long_rows(headings, rows, long_columns, cells)

    runs, names = zip(*(_run_and_metric(heading, metadata.names) for heading in headings), strict=True)
    if any(runs) and not any("global_step" in heading for heading in headings):
        metadata.steps_are_updates = False
    if list(map(str.lower, headings)) == _ONE_CURVE and not meaning(headings[-1], metadata.names):
        raise LogError(
            "it is one curve from TensorBoard, which does not say which. If it is the reward, add --map reward=Value."
        )
    for name in filter(None, names):
        metadata.note_name(name)
    if SCORES.isdisjoint(fields_of(names, metadata.names)):
        raise LogError(no_reward("no column is a reward", list(filter(None, names))))
    return _wide_rows(headings, rows, cells)


def _name_of_curve(file_name: str, heading: str, metadata: LogMetadata) -> str:
    """The tag in the name of a download such as `run-1-tag-train_reward.csv`, if a reward's. Else the heading."""
    tag = file_name.rpartition("-tag-")[2].partition(".")[0]
    sense = meaning(tag)
    is_reward = sense is not None and (sense.field == "reward" or ("-tag-" in file_name and sense.field == "rewards"))
    return tag if is_reward and not meaning(heading, metadata.names) else heading


def _find_header(lines: Sequence[str]) -> _Header | None:
    """The first of the lines that name the most metrics, with numbers under it. Titles may stand above it."""
    candidates = []
    lines = [line.replace("\xa0", " ") for line in lines[: _MAX_TITLE_LINES + _LINES_UNDER_HEADINGS]]
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if "{" in line:
            continue
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            names = [_run_and_metric(cell)[1] for cell in cells]
            if any(map(_NAME_AND_NUMBER.search, names)):
                continue
            known = sum(meaning(name) is not None for name in set(names))
            # Any sentence has spaces, so they delimit only a line that is mostly metrics.
            if delimiter == " " and (known < max(len(cells) / 2, 2) or _ANY_SEPARATOR.search(line)):
                continue
            if delimiter == " " and _count_numbers(cells):
                continue
            if _long_columns(cells):
                known += 2
            if len(cells) > 1 or (known and index == 0):
                below = [_split(later, delimiter) for later in lines[index + 1 : index + 1 + _LINES_UNDER_HEADINGS]]
                if _are_headings(cells, known, [later for later in below if not _is_filler(later)]):
                    candidates.append((known, -index, len(cells), delimiter))
    if not candidates:
        return None
    _, negated_index, _, delimiter = max(candidates)
    index = -negated_index
    if delimiter == " ":
        return _Header(index, delimiter, _spaced_headings(lines[index], lines[index + 1 :][:_LINES_UNDER_HEADINGS]))
    return _Header(index, delimiter)


def _spaced_headings(line: str, below: Sequence[str]) -> tuple[str, ...]:
    """The headings of a line whose words are not as many as the numbers under it. Empty for any other."""
    rows = [later.split() for later in below]
    width = max((len(cells) for cells in rows if 2 * _count_numbers(cells) > len(cells)), default=0)
    if width == len(line.split()):
        return ()
    words = line.strip("# ")
    if line.startswith(" ") and width == len(words.split()) + 1:  # pandas' index has no heading
        return ("", *words.split())
    for gap in (_ANY_GAP, _WIDE_GAP, _GAP_BETWEEN_HEADINGS):
        headings = gap.split(words)
        if len(headings) == width:
            return tuple(headings)
    return ()


def _split(line: str, delimiter: str) -> list[str]:
    line = line.strip("\n\0 ")[:100_000]
    if delimiter == "|":
        line = line.translate(_BOX)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _are_headings(cells: Sequence[str], known: int, below: Sequence[Sequence[str]]) -> bool:
    """With fewer than two known names, the lines below must be as wide, and mostly numbers."""
    if 2 * _count_numbers(cells) >= sum(map(bool, cells)):
        return False
    if known > 1:
        return not below or any(map(_count_numbers, below))
    fewest_numbers = min(len(cells), 2 if known else len(cells)) / 2
    for later in below:
        has_names = any(_NAME_AND_NUMBER.search(cell) and not _STARTS_A_NUMBER.match(cell) for cell in later)
        if len(later) != len(cells) or has_names or _count_numbers(later) < fewest_numbers:
            return False
    return bool(below)


def _decimal_mark(sample: Numbered) -> str | None:
    """None if the cells show neither mark, or both."""
    marks: set[str] = set()
    for _, cells in sample:
        marks |= decimal_marks(cells)
    return marks.pop() if len(marks) == 1 else None


def _whole_rows(headings: Sequence[str], body: Numbered, metadata: LogMetadata) -> Numbered:
    """A short row is padded, as spreadsheets leave out empty cells at its end, unless it is a torn last line."""
    width = max(index for index, name in enumerate(headings) if name) + 1
    padding = [""] * width
    held_back: tuple[int, Sequence[str]] | None = None  # the first short row, until another shows it is not the last
    is_ragged = False
    for number, cells in body:
        if _is_filler(cells) or (len(cells) != len(headings) and _is_a_message(cells, headings)):
            continue
        if held_back:
            yield held_back
            held_back = None
            is_ragged = True
        if len(cells) > len(headings) and "".join(cells[len(headings) :]).strip():
            raise LogError(
                f"line {number} has {len(cells)} cells under {len(headings)} headings. "
                "A decimal comma needs quotes, or semicolons between the cells."
            )
        if len(cells) >= width:
            yield number, cells
        elif is_ragged:
            yield number, [*cells, *padding]
        else:
            held_back = (number, [*cells, *padding])
    if held_back:
        metadata.unreadable += 1


def _is_filler(cells: Sequence[str]) -> bool:
    """Whether a line is empty, a rule, a comment or a code fence."""
    if not cells or cells[0].startswith(("#", "```")):
        return True
    return not cells[0].strip("-+=: ") and not "".join(cells).strip("-+=: \x1a")


def _is_a_message(cells: Sequence[str], headings: Sequence[str]) -> bool:
    """Whether a line of another width is a sentence, which a program printed between the rows of its table."""
    return bool(_WORD.match(cells[0])) and 2 * _count_numbers(cells) < min(len(cells), len(headings))


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(bool(_STARTS_A_NUMBER.match(cell)) for cell in cells)


def _wide_rows(headings: Sequence[str], body: Numbered, reader: _Cells) -> Iterator[Row]:
    """Of a table with a column for each metric."""
    runs = _columns_by_run(headings, reader.metadata.names)
    run_column = _run_column(headings)
    labels = {heading: index for index, heading in enumerate(headings) if heading.lower() in SPLIT_KEYS}
    texts = [index for index, heading in enumerate(headings) if names_a_completion(heading) and not meaning(heading)]
    for number, cells in body:
        if cells[0].strip().lower() in _SUMMARIES and run_column != 0:
            continue
        for run, columns in runs.items():
            row = None
            if reader.mark != ",":
                row = _plain_row(columns, cells)
            if row is None:
                row = _careful_row(columns, headings, number, cells, reader)
            for heading, index in labels.items():
                row.setdefault(heading, cells[index])
            for index in texts:  # which tell the row of a rollout from that of a step
                if cells[index]:
                    row.setdefault(headings[index], cells[index])
            if run_column is not None:
                row[RUN_KEY] = cells[run_column].strip()
            elif run:
                row[RUN_KEY] = run
            yield row


def _columns_by_run(headings: Sequence[str], mapped: NameMap) -> dict[str, dict[str, int]]:
    """The index of each metric's column. A column that names no run belongs to all of them."""
    runs: dict[str, dict[str, int]] = {}
    for index, heading in enumerate(headings):
        run, name = _run_and_metric(heading, mapped)
        if not meaning(name, mapped):
            continue
        columns = runs.setdefault(run, {})
        if name not in columns:
            columns[name] = index
        elif has_reward([name], mapped):
            raise LogError(f"two columns are named {heading!r}. Remove one.")
    shared = runs.pop("", {})
    if not runs:
        return {"": shared}
    return {run: shared | columns for run, columns in runs.items()}


def _plain_row(columns: dict[str, int], cells: Sequence[str]) -> Row | None:
    """None unless every cell is empty, or a number as Python writes it."""
    try:
        return {name: float(cells[index]) for name, index in columns.items() if cells[index]}
    except ValueError:
        return None


def _careful_row(
    columns: dict[str, int], headings: Sequence[str], number: int, cells: Sequence[str], reader: _Cells
) -> Row:
    """Empty for a line that is no step, such as the headings again or a total."""
    row: Row = {}
    for position, (name, index) in enumerate(columns.items()):
        cell = cells[index].strip()
        sense = meaning(name, reader.metadata.names)
        assert sense is not None, "only such columns are read"
        is_counter = sense.field in ("step", "epoch")
        is_the_step = is_counter and (sense.rank < LIKELY or position == 0) and sense.rank < LAST_RESORT
        if cell == headings[index] or (is_the_step and _WORD.match(cell)):
            return {}
        if is_counter and "/" in cell:  # such as "7/400"
            row[name] = cell
        else:
            row[name] = reader.number(cell, number, name, is_whole=sense.field == "step")
    return {name: value for name, value in row.items() if value is not None}


def _long_rows(headings: Sequence[str], body: Numbered, columns: _LongColumns, reader: _Cells) -> Iterator[Row]:
    """Of a table with a line for each value."""
    run_column = _run_column(headings)
    rows: dict[tuple[str, float | None], Row] = {}
    for number, cells in body:
        name = cells[columns.name]
        reader.metadata.note_name(name)
        if not meaning(name, reader.metadata.names):
            continue
        run = "" if run_column is None else cells[run_column]
        step = reader.number(cells[columns.step], number, headings[columns.step], is_whole=True)
        row = rows.setdefault((run, step), {"step": step, RUN_KEY: run})
        row.setdefault(name, reader.number(cells[columns.value], number, name))
    return iter(rows.values())


def _long_columns(headings: Sequence[str]) -> _LongColumns | None:
    names = [heading.strip().lower() for heading in headings]
    if "step" not in names or "value" not in names:
        return None
    for label in NAME_KEYS:
        if label in names:
            return _LongColumns(names.index("step"), names.index(label), names.index("value"))
    return None


def _run_column(headings: Sequence[str]) -> int | None:
    for index, heading in enumerate(headings):
        if heading.lower() in _RUN_COLUMNS:
            return index
    return None


def _run_and_metric(heading: str, mapped: NameMap | None = None) -> tuple[str, str]:
    """What a heading names. Either may be empty."""
    if heading.endswith(("__MIN", "__MAX")) or len(heading) > 1000:
        return "", ""
    match = _CHART_COLUMN.fullmatch(heading)
    if not match or names_a_statistic(match[2]):
        return "", heading
    whole = meaning(heading, mapped)
    if whole and whole.rank < PLAIN:
        return "", heading
    return match[1], match[2]
