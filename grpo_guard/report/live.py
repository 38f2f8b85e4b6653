"""Keeps a run's `report.md`, its plot and `reports/latest.md` up to date as records arrive.

Each is replaced whole, so a reader never sees half of one. A process that is killed cannot say so: the time in its
report stops advancing, and the commands then call the run "not responding".
"""

import time
from collections.abc import Iterable
from functools import partial

from grpo_guard._core.faults import FaultLog
from grpo_guard.config import GuardSettings
from grpo_guard.report.builder import SummaryBuilder, summarize_run
from grpo_guard.report.markdown import render_report
from grpo_guard.store import streams
from grpo_guard.store.catalog import RunCatalog
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import HEARTBEAT_SECONDS, RunInfo
from grpo_guard.store.streams import Stream
from grpo_guard.store.writer import RunWriter

_TEXT_SECONDS = 0.5
# Drawing rests this many times as long as it took. The first waits a little, as a short run has only its last.
_PLOT_REST_FACTOR = 50
_FIRST_PLOT_SECONDS = 2.0


class LiveReport:
    """The report of a run that is going on. One thread at a time may call it.

    Args:
        writer: Of the run's folder.
        catalog: Of the reports folder, which holds `latest.md`.
        settings: The run's.
        faults: Takes a failure to draw the plot. A failure to write the report is raised.
    """

    def __init__(self, writer: RunWriter, catalog: RunCatalog, settings: GuardSettings, faults: FaultLog) -> None:
        self._writer = writer
        self._catalog = catalog
        self._faults = faults
        self._builder = SummaryBuilder(settings.group_by)
        self._text_is_stale = True
        self._plot_is_stale = False
        self._written_at = 0.0
        self._followed_at = 0.0
        self._next_plot_at = time.monotonic() + _FIRST_PLOT_SECONDS

    def read(self, reader: RunReader) -> None:
        """Take in the stored records that `reader` has not yet given."""
        self._builder.read(reader)
        self._text_is_stale = self._plot_is_stale = True

    def follow(self, reader: RunReader, followed: Iterable[Stream[object]]) -> None:
        """The same for a few streams, which another process writes."""
        self._followed_at = time.monotonic()
        for stream in followed:
            for record in reader.read_new(stream):
                self.add(record)

    def may_write(self) -> bool:
        """Whether it is long enough since the last `follow` for another."""
        return time.monotonic() - self._followed_at >= _TEXT_SECONDS

    @property
    def last_step(self) -> int:
        return self._builder.last_step

    def add(self, record: object) -> None:
        """Take in a new record, of the core or of a plug-in. Anything else is ignored."""
        if record is None:
            return
        self._builder.add(record)
        self._text_is_stale = self._plot_is_stale = True

    def due(self) -> bool:
        """Whether it is time to write the report again: for new records, or to show that the run is alive."""
        has_news = self._text_is_stale or (self._plot_is_stale and time.monotonic() >= self._next_plot_at)
        return has_news or time.monotonic() - self._written_at >= HEARTBEAT_SECONDS

    def draw(self, info: RunInfo, *, force: bool = False) -> None:
        """Draw the plot if there is anything new, and the last drawing is long enough ago or `force` is set."""
        if not self._plot_is_stale:
            return
        if not force and time.monotonic() < self._next_plot_at:
            return
        self._plot_is_stale = False
        began = time.thread_time()
        with self._faults.shield("drawing the plot"):
            from grpo_guard.report.plot import trends_png  # only now, so that the training process never loads it

            began = time.thread_time()
            summary = self._builder.summary(info)
            if summary.steps:
                self._writer.write_rendered(streams.PLOT, trends_png(summary))
        self._next_plot_at = time.monotonic() + _PLOT_REST_FACTOR * (time.thread_time() - began)

    def write(self, info: RunInfo) -> None:
        """Write `report.md`, and `latest.md` while that is this run's."""
        self._text_is_stale = False
        self._written_at = time.monotonic()
        self._writer.write_report(partial(render_report, self._builder.summary(info)), self._catalog)


def rewrite_report(reader: RunReader) -> None:
    """Write the report of a run that has ended again, and `latest.md` if the folder above has this run's there."""
    folder = reader.folder.resolve()
    catalog = RunCatalog(folder.parent)
    render = partial(render_report, summarize_run(reader))
    RunWriter(folder).write_report(render, catalog if catalog.latest_owner() == folder.name else None)
