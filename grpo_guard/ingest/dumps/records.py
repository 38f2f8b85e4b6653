"""The records of a dump's file, in each form that a dump takes. A record holds one rollout, or many."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from grpo_guard.ingest import json_document, json_lines, parquet
from grpo_guard.ingest.dumps import printouts, vocabulary
from grpo_guard.ingest.dumps.spellings import Record, parsed_json
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import MAX_PIECE_CHARACTERS, LogError, LogMetadata
from grpo_guard.ingest.numbers import decimal_marks, parse_number

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_SAMPLE_ROWS = 200  # that show which columns of a table are numbers
_TRAILING_COMMA = re.compile(r",(\}?)\s*\Z")
_SPEAKERS = ("system", "user", "assistant")


@dataclass(frozen=True)
class Form:
    """One way to write records down.

    Attributes:
        read: Gives the records, and counts in the metadata those that are torn.
        grows: How more is added to such a file, as `FollowedFile` takes it.
        heading_lines: How many of the first lines any later piece of the file needs before it.
    """

    name: str
    read: Callable[[LogFile, LogMetadata], Iterator[Record]]
    grows: str = ""
    heading_lines: int = 0


def form_of(log: LogFile, mapped: Sequence[str]) -> Form | None:
    """None for a file that cannot be a dump. `mapped` are the names that the user has given."""
    if parquet.recognises(log):
        return Form("parquet", lambda log, metadata: parquet.rows_of(log))
    lines = log.text_head.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    if json_lines.recognises(log) or _is_one_line(log):
        if any(map(_is_a_turn, lines)):
            return Form("JSON Lines of events", _episodes)
        return Form("JSON Lines", _json_lines, "lines")
    if json_document.recognises(log):
        return Form("JSON", _json_document)
    if any(map(printouts.DEBUG_HEAD.fullmatch, lines)):
        return Form("debug text", printouts.debug_entries, "entries")
    if any(head and vocabulary.prompt_rank(head["title"]) for head in map(printouts.SECTION_HEAD.fullmatch, lines)):
        return Form("text in sections", printouts.sections)
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if _is_heading(line, delimiter, mapped):
                return Form("table", _Table(index, delimiter), "cells", index + 1)
    return None


def _is_one_line(log: LogFile) -> bool:
    """Whether it begins with an object that goes on to the end of its line, which may be far beyond the head."""
    if not log.text_head.startswith("{") or "\n" in log.text_head.rstrip():
        return False
    return _json_object(log.text().readline(MAX_PIECE_CHARACTERS)) is not None


def _json_object(line: str) -> Record | None:
    """The record on a line, or None. A stray comma at its end, or before its last brace, is allowed for."""
    if line.rstrip().removesuffix("}").endswith(","):
        line = _TRAILING_COMMA.sub(r"\1", line)
    value = parsed_json(line)
    if isinstance(value, list):
        return {"rows": value}
    return value if isinstance(value, dict) else None


def _json_lines(log: LogFile, metadata: LogMetadata) -> Iterator[Record]:
    for line in log.lines():
        record = _json_object(line)
        if record is not None:
            yield record
        elif line.lstrip().startswith("{"):
            metadata.unreadable += 1


def _is_a_turn(line: str) -> bool:
    """Whether a line is only one message of the policy's, whose reward comes later."""
    event = _json_object(line) if '"assistant"' in line else None
    if event is None or "content" not in event or any(map(vocabulary.is_score, event)):
        return False
    return event.get("role", event.get("type")) == "assistant"


def _episodes(log: LogFile, metadata: LogMetadata) -> Iterator[Record]:
    """A line for each message of an episode, and then one with its reward."""
    episode: Record = {}
    messages = []
    for event in _json_lines(log, metadata):
        speaker = event.pop("role", None) or event.pop("type", None)
        if "content" in event:
            messages.append({"role": speaker if speaker in _SPEAKERS else "tool", "content": event["content"]})
            continue
        episode |= event
        if any(map(vocabulary.is_score, event)):
            yield episode | {"messages": messages}
            episode, messages = {}, []
    metadata.unreadable += bool(messages)


def _json_document(log: LogFile, metadata: LogMetadata) -> Iterator[Record]:
    """A list is read an item at a time, and so is one indented object after another."""
    text = log.text(skip=json_document.json_start(log) or 0)
    start = text.read(1)
    return json_document.streamed(start, int(start == "["), text, metadata)


def _is_heading(line: str, delimiter: str, mapped: Sequence[str]) -> bool:
    if "{" in line or delimiter not in line:
        return False
    names = [cell.strip() for cell in next(csv.reader([line.strip("\0")[:100_000]], delimiter=delimiter))]
    if any(len(name) > 100 or ":" in name or "=" in name for name in names):
        return False
    return any(name in mapped or vocabulary.is_score(name) or vocabulary.is_text(name) for name in names)


@dataclass(frozen=True)
class _Table:
    """Reads CSV, whose cells may span lines."""

    heading_index: int
    delimiter: str

    def __call__(self, log: LogFile, metadata: LogMetadata) -> Iterator[Record]:
        csv.field_size_limit(MAX_PIECE_CHARACTERS)
        lines = (line.replace("\0", "") for line in islice(log.lines(), self.heading_index, None))
        heading = next(lines, "")
        # A completion may begin with a space, so those after a delimiter are dropped only if the headings have them.
        is_padded = f"{self.delimiter} " in heading
        reader = csv.reader(chain([heading], lines), delimiter=self.delimiter, skipinitialspace=is_padded)
        try:
            names = [name.strip() for name in next(reader)]
            rows = self._whole_rows(names, reader, metadata)
            sample = list(islice(rows, _SAMPLE_ROWS))
            numeric = [
                index for index, name in enumerate(names) if not _holds_text(name, (row[index] for row in sample))
            ]
            marks = decimal_marks(cells[index] for cells in sample for index in numeric)
            mark = marks.pop() if len(marks) == 1 else None
            for cells in chain(sample, rows):
                values: list[object] = list(cells)
                for index in numeric:
                    values[index] = _cell_value(cells[index], mark)
                yield dict(zip(names, values, strict=False))
        except csv.Error as error:
            raise LogError(f"line {self.heading_index + reader.line_num} is not valid CSV: {error}.") from None

    def _whole_rows(self, names: list[str], rows: Iterable[list[str]], metadata: LogMetadata) -> Iterator[list[str]]:
        """Spreadsheets leave out the empty cells at a row's end."""
        for number, cells in enumerate(rows, 1):
            if not "".join(cells).strip("-:` \x1a") or [cell.strip() for cell in cells] == names:
                continue
            if "".join(cells[len(names) :]).strip():
                raise LogError(
                    f"row {number} has {len(cells)} cells under {len(names)} headings. "
                    f"A text or a number that holds {self.delimiter!r} needs quotes."
                )
            yield cells + [""] * (len(names) - len(cells))


def _holds_text(name: str, cells: Iterable[str]) -> bool:
    """Then "042" is not the number 42. A log's `timing_s/gen` has such a name too, but only numbers."""
    if vocabulary.is_score(name) or vocabulary.is_accuracy(name):
        return False
    if not vocabulary.is_text(name):
        return vocabulary.is_answer(name)
    return len(vocabulary.stems_of(name)) == 1 or any(isinstance(_cell_value(cell, None), str) for cell in cells)


def _cell_value(cell: str, mark: str | None) -> object:
    if cell.strip().lower() in ("true", "false"):
        return cell.strip().lower() == "true"
    if len(cell) < 100 and not cell.startswith("["):  # a log would take the mean of a list
        with suppress(ValueError):
            number = parse_number(cell, mark)
            return int(cell) if cell.isascii() and cell.isdecimal() else number
    return cell
