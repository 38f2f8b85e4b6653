"""What a notebook printed: a Jupyter file, or the JSON log of a Kaggle run."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from html.parser import HTMLParser

from grpo_guard.ingest import console, delimited
from grpo_guard.ingest.aliases import has_reward
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LINE_KEY, LogMetadata, Row

_HEAD_CHARACTERS = 4096
# The trainer's progress in a notebook, such as "[250/250 1:02:03, Epoch 1/1]", once it is at its end.
_ALL_STEPS_DONE = re.compile(r"\[ *(\d{1,12})/\1 [^\]]{0,60}Epoch")


@dataclass
class _Cell:
    """What one cell of a Jupyter file gave."""

    printed: str = ""
    pages: list[str] = field(default_factory=list)  # of HTML
    error: str = ""  # as a console would show it


def starts_kaggle_log(text: str) -> bool:
    return '"stream_name"' in text[:_HEAD_CHARACTERS]


def starts_jupyter_file(text: str) -> bool:
    head = text[:_HEAD_CHARACTERS]
    return '"cells"' in head or '"nbformat"' in head


def is_document(document: object) -> bool:
    """Whether parsed JSON is of either kind."""
    if isinstance(document, list):
        return any("stream_name" in entry for entry in objects_in(document[:1]))
    return isinstance(document, dict) and "cells" in document


def read(document: object, metadata: LogMetadata) -> Iterator[Row]:
    """The rows that such a document printed, or else those of the tables that it shows."""
    cells = _jupyter_cells(document) if isinstance(document, dict) else [_Cell(_kaggle_output(document))]
    rows = _printed_rows("".join(cell.printed for cell in cells), metadata)
    # Unsloth shows the metrics as a table, and the trainer then prints none.
    if not any(LINE_KEY not in row and has_reward(row, metadata.names) for row in rows):
        rows = list(_table_rows([page for cell in cells for page in cell.pages], metadata)) or rows
    if isinstance(document, dict):
        ending = _ending_of_training(cells, metadata.names)
        metadata.error, metadata.was_signalled = ending.error, ending.was_signalled
    metadata.format = "notebook output"
    return iter(rows)


def objects_in(value: object) -> list[Row]:
    """The objects in a JSON list. Any other value has none."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def _kaggle_output(entries: object) -> str:
    """Its lines in the order in which they ended. A line of one stream may be cut by the other."""
    lines = []
    unfinished: dict[str, list[str]] = {}
    for entry in objects_in(entries):
        pieces = unfinished.setdefault(str(entry.get("stream_name")), [])
        ended, newline, rest = _joined(entry.get("data")).rpartition("\n")
        if newline:
            lines.append("".join(pieces) + ended)
            pieces.clear()
        pieces.append(rest)
    return "\n".join([*lines, *map("".join, unfinished.values())])


def _jupyter_cells(document: Row) -> list[_Cell]:
    cells = []
    for source in objects_in(document["cells"]):
        cell = _Cell()
        outputs = objects_in(source.get("outputs"))
        cell.printed = "".join(_joined(output.get("text")) for output in outputs)
        for output in outputs:
            data = output.get("data")
            if isinstance(data, dict):
                cell.pages.append(_joined(data.get("text/html")))
            if output.get("output_type") == "error":
                exception = f"{output.get('ename')}: {' '.join(str(output.get('evalue')).split())}"
                cell.error = f'Traceback (most recent call last):\n  File "cell", line 1, in <module>\n{exception}'
        cells.append(cell)
    return cells


def _printed_rows(printed: str, metadata: LogMetadata) -> list[Row]:
    return list(console.rows_of(io.StringIO(printed + "\n", newline=None), metadata))


def _ending_of_training(cells: list[_Cell], names: NameMap) -> LogMetadata:
    """How the last cell that trained ended. The errors of the other cells are not the run's."""
    for cell in reversed(cells):
        ending = LogMetadata(names)
        rows = _printed_rows(f"{cell.printed}\n{cell.error}", ending)
        if any(has_reward(row, names) for row in rows) or any(_table_rows(cell.pages, LogMetadata(names))):
            is_complete = any(map(_ALL_STEPS_DONE.search, cell.pages))
            return LogMetadata() if is_complete else ending
    return LogMetadata()


def _table_rows(pages: list[str], metadata: LogMetadata) -> Iterator[Row]:
    for page in pages:
        for table in _Tables(page).tables:
            if table and has_reward(table[0], metadata.names):
                yield from delimited.rows_of(table[0], enumerate(table[1:], 2), metadata)


def _joined(value: object) -> str:
    """Jupyter stores a text whole, or as a list of its lines."""
    parts = value if isinstance(value, list) else [value]
    return "".join(part for part in parts if isinstance(part, str))


class _Tables(HTMLParser):
    """The tables of an HTML page, each as rows of cells."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self.tables: list[list[list[str]]] = [[]]
        self._in_cell = False
        self.feed(page.replace("<![", ""))  # the parser asserts on a malformed marked section

    def handle_starttag(self, tag: str, attrs: object) -> None:
        table = self.tables[-1]
        self._in_cell = tag in ("td", "th") and bool(table)
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            table.append([])
        elif self._in_cell:
            table[-1].append("")

    def handle_endtag(self, tag: str) -> None:
        self._in_cell = False

    def handle_data(self, data: str) -> None:
        if self._in_cell:
            self.tables[-1][-1][-1] += data
