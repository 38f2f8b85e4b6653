"""Every row that the trainer logs, as JSON Lines and if wanted as CSV."""

import csv
import io
import json
from collections.abc import Iterable, Mapping

from grpo_guard._core.text import printable
from grpo_guard.records import Event
from grpo_guard.store import streams
from grpo_guard.store.files import strict
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter

# A spreadsheet would run a cell that begins with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


class MetricFiles:
    """A sink that stores the `metrics` of each event.

    Args:
        writer: That of the folder where the files lie.
        with_csv: Whether to keep a CSV copy beside the JSON Lines.
    """

    name = "the metric files"

    def __init__(self, writer: RunWriter, *, with_csv: bool) -> None:
        self._writer = writer
        self._with_csv = with_csv
        self._columns: dict[str, None] = {}  # those of the CSV file, in order

    def wants(self, event: Event) -> bool:
        return "metrics" in event

    def send(self, event: Event) -> None:
        if not self.wants(event):
            return
        row = {"step": event["step"], **event["metrics"]}
        self._writer.append(streams.TRAINER_LOG, row)
        if not self._with_csv:
            return
        if strict(row).keys() <= self._columns.keys() and RunReader(self._writer.folder).size(streams.TRAINER_CSV):
            self._writer.append_rendered(streams.TRAINER_CSV, _csv_lines([row], self._columns))
        else:
            self._rewrite_csv()

    def _rewrite_csv(self) -> None:
        """Make the CSV again from the JSON Lines: when a column is new, and after a resume or a deletion."""
        reader = RunReader(self._writer.folder)
        columns: dict[str, None] = {}
        for row in reader.read(streams.TRAINER_LOG):
            columns |= dict.fromkeys(row)
        header = _csv_lines([{name: name for name in columns}], columns)
        body = _csv_lines(reader.read(streams.TRAINER_LOG), columns)
        self._writer.write_rendered(streams.TRAINER_CSV, header + body)
        self._columns = columns


def _csv_lines(rows: Iterable[Mapping[str, object]], columns: Iterable[str]) -> str:
    text = io.StringIO()
    plain = csv.writer(text, lineterminator="\n")
    quoted = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = [_cell(row.get(name)) for name in columns]
        # The writer masks a secret URL up to the next quote, and must not take the later cells with it.
        if any(isinstance(cell, str) and "://" in cell for cell in cells):
            quoted.writerow(cells)
        else:
            plain.writerow(cells)
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        value = json.dumps(value)
    text = printable(value)
    if text.lstrip().startswith(_FORMULA_STARTS):
        return f"'{text}"
    return text
