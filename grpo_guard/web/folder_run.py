"""A guarded run, an imported one or a pack, in the viewer. Its verdict is that of its report."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.behaviors.running import stored_explanation
from grpo_guard.detect.labels import is_from_labels
from grpo_guard.ingest.log import read_log
from grpo_guard.pipeline.reviews import ComparisonFollower, LabelFollower, reviewed
from grpo_guard.records import Finding, StepMetrics
from grpo_guard.report import wording
from grpo_guard.report.builder import SummaryBuilder
from grpo_guard.report.page_charts import Json, page_curves
from grpo_guard.report.page_groups import Audited
from grpo_guard.report.summary import FindingSummary
from grpo_guard.report.trends import WINDOW
from grpo_guard.stats.descriptive import finite_mean
from grpo_guard.store import streams
from grpo_guard.store.catalog import is_in_a_pack
from grpo_guard.store.glance import last_steps, spread_steps
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import RunInfo
from grpo_guard.store.streams import Stream
from grpo_guard.web.traffic import Traffic
from grpo_guard.web.viewed_run import PATIENCE_SECONDS, Snapshot, ViewedRun, findings_row, rewards_row

T = TypeVar("T")

# More records than this take longer to read than a person waits, so a preview is shown at once.
QUICK_BYTES = 6 * 2**20
PREVIEW_STEPS = 600
SPARKLINE_POINTS = 40
STEPS_IN_A_POINT = 6
MAX_PROBLEMS = 5

PACK = "proof pack"
IN_A_PACK = "This is a proof pack, which a new label would break. Label the run itself, or a copy of its records."


@dataclass(frozen=True)
class _Reward:
    step: int
    reward: float | None = None


class _PatientReader(RunReader):
    """Gives way to requests, and goes on past a damaged record."""

    def __init__(self, folder: Path, traffic: Traffic) -> None:
        super().__init__(folder)
        self.problems: list[str] = []
        self._traffic = traffic

    def read_new_as(self, stream: Stream[object], kind: type[T]) -> Iterator[T]:
        while True:
            try:
                for record in super().read_new_as(stream, kind):
                    self._traffic.give_way()
                    yield record
                return
            except InputError as error:  # the position is already past it
                self.note(error)

    def note(self, error: InputError) -> None:
        problem = one_line(f"Left out, as it is damaged: {error}")
        if problem not in self.problems and len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)


class _Judgement:
    """A run's findings with its labels as they stand, which is quick to follow apart from its other records."""

    def __init__(self, folder: Path, info: RunInfo) -> None:
        self.started_at = info.started_at
        self._reader = _PatientReader(folder, Traffic())
        self._labels = LabelFollower(folder, info.guard.detectors)
        self._comparison = ComparisonFollower(folder, info.guard.detectors)
        self._stored: dict[str, Finding] = {}

    def findings(self, step: int) -> FindingSummary:
        for finding in self._reader.read_new_as(streams.FINDINGS, Finding):
            self._stored[finding.key] = finding
        findings = list(self._stored.values())
        with suppress(InputError):  # with damaged labels, what the run stored of them holds
            from_labels = self._labels.finding(step)
            if from_labels or any(map(is_from_labels, findings)):
                findings = reviewed(findings, from_labels, step)
        return FindingSummary.of(self._comparison.applied_to(findings, step))


class FolderRun(ViewedRun):
    """Follows a run folder. A resume rewrites its past, and it is then read again.

    Args:
        root: No link in the folder may lead out of this one.
    """

    def __init__(self, run_id: str, place: Path, folder: Path, root: Path, traffic: Traffic) -> None:
        super().__init__(run_id, place, traffic)
        self.folder = self._folder = folder
        self._root = root
        self.is_pack = is_in_a_pack(folder)
        self.why_no_labels = IN_A_PACK if self.is_pack else None
        self._files = RunReader(folder)
        self._judging = threading.Lock()
        self._judgement: _Judgement | None = None
        self._row: tuple[object, Json] | None = None  # with the state of the files that it is from
        self._preview: Snapshot | None = None
        self._progress: tuple[RunInfo, _PatientReader, SummaryBuilder] | None = None
        self._state_read: object = None
        self._bytes_read = 0
        self._newest_audit = 0

    @property
    def steps_in_memory(self) -> int:
        return self._snapshot.summary.steps if self._snapshot else 0

    def forget(self) -> None:
        """Free its memory. It is read again when it is next looked at."""
        self._snapshot = self._preview = self._progress = self._state_read = None
        self._bytes_read = 0

    def row(self) -> Json:
        state = self._state()
        if self._row is None or self._row[0] != state or self._row[1].get("isLive"):
            try:
                self._row = (state, self._new_row())
            except (InputError, OSError) as error:
                self._row = (state, {"error": one_line(str(error))})
        return self._row[1]

    def snapshot(self) -> Snapshot:
        self.require_no_way_out()
        info = self._files.info()
        self.last_used = time.monotonic()
        is_quick = self._size() - self._bytes_read <= QUICK_BYTES
        was_reading = self.is_reading and self._snapshot is not None
        self.refresh(PATIENCE_SECONDS if is_quick and not was_reading else 0)
        if self.error and not self._snapshot:
            raise InputError(self.error)
        snapshot = self._snapshot or self._preview or self._new_preview(info)
        version = f"{snapshot.version} {self._files.size(streams.LABELS)} {len(self._audited)} {info.silent}"
        if snapshot.summary.info and snapshot.summary.info.status != info.status:
            self._rests_until = 0.0
        # Labels and comparisons count at once. Other findings wait for their steps, so that the words fit the curves.
        findings = snapshot.summary.findings
        if self._files.size(streams.LABELS) or self._files.size(streams.COMPARISONS):
            findings = self._findings(info)
        return replace(snapshot, summary=replace(snapshot.summary, findings=findings), version=version)

    def require_no_way_out(self) -> None:
        """Raise InputError if a link would have the viewer read or write outside the path that it was given."""
        links = [self._folder]
        for folder in (self._folder, self._folder / streams.AUDIT_FOLDER):
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                links += [Path(entry.path) for entry in entries if entry.is_symlink()]
        for link in links:
            if not link.resolve().is_relative_to(self._root):
                raise InputError(f"{link} is a link out of {self._root}, and the viewer reads nothing outside that.")

    def _new_row(self) -> Json:
        self.require_no_way_out()
        self.log = self.log or read_log(self._folder)
        info = self._files.info()
        newest = last_steps(self._files, _Reward, 4 * WINDOW)
        step = max(info.step, newest[-1].step if newest else 0)
        points = []
        in_a_row = min(step // SPARKLINE_POINTS + 1, STEPS_IN_A_POINT)
        for rows in spread_steps(self._files, _Reward, SPARKLINE_POINTS, in_a_row):
            points.append((rows[0].step, finite_mean(row.reward for row in rows)))
        rewards = [row.reward for row in newest if row.reward is not None]
        lately = finite_mean(rewards[-min(WINDOW, max(step // 5, 1)) :])
        return {
            **findings_row(self._findings(info)),
            **rewards_row([point for point in points if point[1] is not None], lately),
            "kind": PACK if self.is_pack else "",
            "status": wording.run_status(info),
            "isLive": self.is_live(info),
            "started": info.started_at.timestamp(),
            "step": step,
            "plannedSteps": info.max_steps or None,
            "version": str(hash(self._state())),
        }

    def is_live(self, info: RunInfo) -> bool:
        return info.status == "running" and not info.silent and not self.is_pack

    def _findings(self, info: RunInfo) -> FindingSummary:
        with self._judging:
            if self._judgement is None or self._judgement.started_at != info.started_at:
                self._judgement = _Judgement(self._folder, info)
            return self._judgement.findings(info.step)

    def _state(self) -> object:
        """The size and the time of each file that records go into."""
        state = []
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.name.endswith((".json", ".jsonl", streams.AUDIT_FOLDER)):
                    with suppress(OSError):
                        stat = entry.stat(follow_symlinks=False)
                        state.append((entry.name, stat.st_size, stat.st_mtime_ns))
        return frozenset(state)

    def _size(self) -> int:
        return self._files.size(streams.STEPS) + self._files.size(streams.TRAIN_ROUNDS)

    def _may_have_changed(self) -> bool:
        return self._state() != self._state_read

    def _read(self) -> None:
        self._traffic.give_way()
        state, size, info = self._state(), self._size(), self._files.info()
        progress = self._progress
        if progress is None or progress[0].started_at != info.started_at or size < self._bytes_read:
            reader = _PatientReader(self._folder, self._traffic)
            progress = self._progress = (info, reader, SummaryBuilder(info.guard.group_by, page_curves()))
            self._audited, self._newest_audit = {}, 0
        _, reader, builder = progress
        try:
            builder.read(reader)
        except InputError as error:  # an audit, or a plug-in's file
            reader.note(error)
        self._snapshot = Snapshot(builder.summary(info), str(hash(state)), problems=tuple(reader.problems))
        self._state_read, self._bytes_read, self._preview = state, size, None
        with suppress(InputError):
            self._read_audits(reader)

    def _read_audits(self, reader: RunReader) -> None:
        """The newest is read again, as a second audit of its round replaces it."""
        indices = {index for index in reader.audit_indices() if index >= self._newest_audit}
        audited = dict(self._audited)
        try:
            for sample in reader.samples(indices):
                self._traffic.give_way()
                audited[sample.id or ""] = Audited.of(sample)
        finally:
            self._audited = audited
        self._newest_audit = max(indices, default=self._newest_audit)

    def _new_preview(self, info: RunInfo) -> Snapshot:
        """A quick first snapshot, from a few steps and from the files that are small."""
        builder = SummaryBuilder(step_curves=page_curves())
        rows = [row for rows in spread_steps(self._files, StepMetrics, PREVIEW_STEPS) for row in rows]
        newest = [row for row in last_steps(self._files, StepMetrics, 1) if rows and row.step > rows[-1].step]
        reader = _PatientReader(self._folder, Traffic())
        for row in (*rows, *newest):
            builder.add(row)
        for stream in (streams.EVALS, streams.COMMANDS, streams.POSTMORTEMS):
            for record in reader.read_new_as(stream, stream.record):
                builder.add(record)
        builder.add(stored_explanation(reader))
        summary = replace(builder.summary(info), findings=self._findings(info))
        self._preview = Snapshot(summary, "preview", is_partial=True)
        return self._preview
