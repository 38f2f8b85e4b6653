"""Another tool's log or dump in the viewer. It is judged and followed as `watch` does, and its files are only read."""

import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard.ingest.foreign import ForeignRun
from grpo_guard.ingest.growing_run import IDLE_SECONDS, GrowingRun
from grpo_guard.ingest.log import Log
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.ingest.sources import Sources
from grpo_guard.ingest.sweeps import run_names
from grpo_guard.pipeline.diagnosis import advance
from grpo_guard.pipeline.replay import Replayer
from grpo_guard.records import Round
from grpo_guard.report.builder import SummaryBuilder
from grpo_guard.report.page_charts import Json, page_curves
from grpo_guard.report.summary import RunSummary
from grpo_guard.stats.descriptive import finite_mean
from grpo_guard.store.searchable import SearchableRounds
from grpo_guard.web.traffic import Traffic
from grpo_guard.web.viewed_run import Snapshot, ViewedRun, findings_row, rewards_row

SPARKLINE_POINTS = 50


class _WithinRoot(ForeignRun):
    """Other commands also read a dump that lies beside a log, and the reverse. The viewer keeps to its path."""

    root: Path

    def find(self) -> None:
        super().find()
        found = self.sources
        logs = tuple(filter(self._is_within, found.logs))
        dump = found.dump if found.dump and all(self._is_within(file.path) for file in found.dump.files()) else None
        if (logs, dump) == (found.logs, found.dump):
            return
        if not logs and dump is None:
            raise LogError(f"it is a link out of {self.root}, and the viewer reads nothing outside that.")
        other = "dump of rollouts" if dump is None and found.dump else "log"
        note = f"A {other} outside the viewer's path may belong to it, and was not used. View the folder of both."
        self.sources = replace(found, logs=logs, dump=dump, notes=(*found.notes, note))

    def _is_within(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.root)


class _Following:
    """A run's records from its first on, for as long as it only grows. Its rollouts go into a folder of their own."""

    def __init__(self, log: Log, folder: Path, traffic: Traffic) -> None:
        self.folder = folder
        self.replayer = Replayer(log, {}, listener=self._take)
        self._traffic = traffic
        self._builder = SummaryBuilder(self.replayer.settings.group_by, page_curves())
        self._rounds: SearchableRounds | None = None
        if log.rollouts:
            self._rounds = SearchableRounds(folder, log.path.name)

    def advance(self, log: Log) -> RunSummary:
        return self._builder.replay_summary(advance(self.replayer, log))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _take(self, record: object) -> None:
        self._traffic.give_way()
        self._builder.add(record)
        if isinstance(record, Round) and self._rounds:
            self._rounds.add(record)


class ForeignView(ViewedRun):
    """A dump's rollouts are copied into a temporary folder, where they are searched as any run's are.

    Args:
        chosen_as: The name of one of several runs in a file.
        root: No file outside this path is used.
        scratch: Where that temporary folder goes.

    Attributes:
        several: The names of the runs, if the file holds several and none was chosen.
    """

    why_no_labels = "A dump has nowhere to keep labels. Make a run folder of it with grpo-guard import, and view that."

    def __init__(
        self,
        run_id: str,
        place: Path,
        chosen_as: str | None,
        *,
        names: NameMap,
        root: Path,
        scratch: Path,
        traffic: Traffic,
    ) -> None:
        super().__init__(run_id, place, traffic)
        self.chosen_as = chosen_as
        self.several: list[str] = []
        self._names = names
        self._root = root
        self._scratch = scratch
        self._growing: GrowingRun | None = None
        self._following: _Following | None = None
        self._written_read: float | None = None
        self._readings = 0
        self._grew_at: float | None = None

    @property
    def is_live(self) -> bool:
        """Whether it has been seen to grow, and lately."""
        is_over = self.log is None or self.log.finished or self.log.error is not None
        return self._grew_at is not None and time.monotonic() - self._grew_at < IDLE_SECONDS and not is_over

    @property
    def status(self) -> str:
        if self.log and self.log.error:
            return "crashed"
        if self.is_live:
            return "growing"
        return "finished" if self.log and self.log.finished else ""

    def row(self) -> Json:
        if self._snapshot is None:
            return {"error": self.error} if self.error else {}
        summary = self._snapshot.summary
        trend = summary.metrics["reward"]
        size = len(trend.points) // SPARKLINE_POINTS + 1
        stretches = [trend.points[start : start + size] for start in range(0, len(trend.points), size)]
        points = [(stretch[0][0], finite_mean(value for _, value in stretch)) for stretch in stretches]
        return {
            **findings_row(summary.findings),
            **rewards_row(points, trend.lately),
            "kind": summary.source.format if summary.source else "",
            "status": self.status,
            "isLive": self.is_live,
            "step": summary.last_step,
            "plannedSteps": summary.planned_steps,
            "version": self._snapshot.version,
        }

    def snapshot(self) -> Snapshot | None:
        self.refresh()
        snapshot = self._snapshot
        if snapshot is None and self.error:
            raise InputError(self.error)
        if snapshot is None:
            return None
        problems = (f"Its newest records could not be read. {self.error}",) if self.error else ()
        return replace(snapshot, version=f"{snapshot.version} {self.is_live} {self.error}", problems=problems)

    def _last_written(self) -> float:
        sources = self._growing.run.sources if self._growing else Sources()
        times = [0.0]
        with suppress(OSError):
            times += [path.stat().st_mtime for path in (self.place, *sources.paths())]
        return max(times)

    def _may_have_changed(self) -> bool:
        """A step that is held back for the rest of its rollouts is given up to a minute after the last write."""
        written = self._last_written()
        return written != self._written_read or (not self.error and time.time() - written < 2 * IDLE_SECONDS)

    def _read(self) -> None:
        self._written_read = self._last_written()
        if self._growing is None:
            run = _WithinRoot(self.place, self.chosen_as, self._names, prefers_dump=True)
            run.root = self._root
            self._growing = GrowingRun(run)
        try:
            if not self.place.resolve().is_relative_to(self._root):
                raise LogError(f"it is a link out of {self._root}, and the viewer reads nothing outside that.")
            log = self._growing.follow()
        except LogError as error:
            self._growing = None
            if self.chosen_as is None and self.place.is_file() and self.place.resolve().is_relative_to(self._root):
                self.several = run_names(self.place, self._names)
            raise InputError(f"Cannot read {self.place}: {error}") from None
        if log is None:
            return
        if self._following is None or not self._following.replayer.can_follow(log):
            if self._following:
                self._following.discard()
            self._following = _Following(log, Path(tempfile.mkdtemp(dir=self._scratch)), self._traffic)
        summary = self._following.advance(log)
        self.folder = self._following.folder if log.rollouts else None
        if self._snapshot and summary.last_step > self._snapshot.summary.last_step:
            self._grew_at = time.monotonic()
        self.log = log
        self._readings += 1
        self._snapshot = Snapshot(summary, str(self._readings))
