"""Takes a live run's records on the training thread. A thread writes the numbers, and a process does all the rest."""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from grpo_guard._core.faults import OTHER_RECORDS, STEPS, FaultLog
from grpo_guard._core.functions import by_name
from grpo_guard._core.text import one_line
from grpo_guard.behaviors.tracking import errand_functions
from grpo_guard.config import GuardSettings
from grpo_guard.control.guardrail import GuardrailRecord, stability_metrics
from grpo_guard.pipeline.reviews import LabelFollower
from grpo_guard.records import Action, CommandReply, Evaluation, Event, Finding, PostMortem, Setup, Status, StepMetrics
from grpo_guard.report.live import LiveReport, rewrite_report
from grpo_guard.run.analysis.link import AnalysisLink
from grpo_guard.run.analysis.messages import Explain, Finish, Flush, LastMarks, LastReport, Opening, StepTaken, size_of
from grpo_guard.run.analysis.remote_monitor import RemoteMonitor
from grpo_guard.run.background import BackgroundWriter
from grpo_guard.run.behavior_shares import BehaviorShares
from grpo_guard.run.heartbeat import DroppedEvents, Heartbeat
from grpo_guard.run.inbox_watch import InboxWatch
from grpo_guard.sinks.metric_files import MetricFiles
from grpo_guard.standalone.training_monitor import TrainingMonitor, monitor_over
from grpo_guard.store import inbox, streams
from grpo_guard.store.catalog import RunCatalog, is_run_folder
from grpo_guard.store.claim import Claim
from grpo_guard.store.reader import RunReader
from grpo_guard.store.resume import Bookmark, bookmark
from grpo_guard.store.streams import Stream
from grpo_guard.store.writer import RunWriter

Record = Evaluation | Action | CommandReply | Finding | PostMortem

# The labels are read every few seconds anyway, so the end of a run waits no longer than this to read them again.
LAST_LABELS_SECONDS = 1.0
# The last log row, and the last verdict, wait this long for the behaviors. The end would wait for them anyway.
LAST_SHARES_SECONDS = 10.0
# Where the writer or the analysis process is stuck at the end, the last report gets this long without them.
LAST_RESORT_SECONDS = 10.0
# Python's objects take about this many times the bytes of their pickle.
_OBJECT_OVERHEAD = 4


class Recorder:
    """What the main rank hands its records to. This one keeps none: it serves a run that could not open a folder."""

    folder: Path | None = None
    link: AnalysisLink | None = None  # which takes the rounds
    monitor: TrainingMonitor | None = None
    label_finding: Finding | None = None  # what reviewers' labels said when they were last read

    def add(self, record: Record) -> None:
        """Take a record. It returns at once."""

    def add_step(self, row: StepMetrics, guardrail: GuardrailRecord | None) -> None:
        """Take a step, and what the controller made of it."""

    def add_log_event(self, event: Event) -> None:
        """Take a row that the trainer has logged."""

    def end_step(self) -> None:
        """All of a step's records have been added."""

    def new_commands(self, *, is_last: bool = False) -> list[inbox.Delivery]:
        """The commands that have been put into the folder since the last call."""
        return []

    def count_dropped_events(self, dropped: DroppedEvents) -> None:
        """From now on, report what the sinks have lost."""

    def bookmark(self, round_counts: Mapping[str, int]) -> Bookmark | None:
        """Wait until all that was added is in the files, and say where they end. None if that takes too long."""
        return None

    def behavior_shares(self, *, is_last: bool) -> dict[str, float]:
        """The metrics of the user's behaviors, from the marks that have come since the last call."""
        return {}

    def study_findings(self) -> tuple[Finding, ...] | None:
        """What the last study of the behaviors says of a hack. None before the first."""
        return None

    def catch_up(self) -> None:
        """Bring `label_finding` and `study_findings` up to date, if that is quick."""

    def close(self, status: Status, reason: str | None) -> None:
        """Wait for the last records and the last report, and give the folder up."""


class FolderRecorder(Recorder):
    """Records into a run folder. Its public methods only queue work; the private ones run in the background."""

    link: AnalysisLink

    def __init__(
        self, claim: Claim, settings: GuardSettings, setup: Setup, versions: Mapping[str, object], faults: FaultLog
    ) -> None:
        self.folder = claim.folder
        self._claim = claim
        self._settings = settings
        self._faults = faults
        self._writer = RunWriter(claim.folder)
        self._catalog = RunCatalog(settings.reports_dir)
        self._metric_files = MetricFiles(self._writer, with_csv=settings.csv)
        self._labels = LabelFollower(claim.folder, settings.detectors)
        self._heartbeat = Heartbeat(self._writer, claim.info, faults)
        self._has_opened = False

        self._background = BackgroundWriter(faults, self._refresh)
        self._background.wait_for("writing the first report", self._open)
        opening = Opening(claim.folder, claim.info, settings.stored(), setup, versions)
        self._shares = BehaviorShares([behavior.name for behavior in settings.behaviors])
        users_code = by_name(settings.audit_scorers) | errand_functions(settings.behaviors)
        self.link = AnalysisLink(opening, users_code, self._shares, faults)
        self._has_opened = True
        self._inbox = InboxWatch(inbox.Inbox(claim.folder, claim.info), faults)
        self._remote_monitor = RemoteMonitor(self._writer, self.link, faults)
        self.monitor = monitor_over(self._remote_monitor)

    def add(self, record: Record) -> None:
        match record:
            case Evaluation():
                self._submit(streams.EVALS, record)
            case Action():
                self._submit(streams.ACTIONS, record)
            case CommandReply():
                self._submit(streams.COMMANDS, record)
                self._background.submit(
                    "removing a command", partial(inbox.remove, self._claim.folder, record.id), 0, {}
                )
                self._background.wake()
            case Finding():
                self._submit(streams.FINDINGS, record)
                self.link.add(record)
            case PostMortem():
                self.link.add(record)

    def add_step(self, row: StepMetrics, guardrail: GuardrailRecord | None) -> None:
        self._heartbeat.note_step(row.step)
        job = partial(self._in_the_folder, self._writer.append, streams.STEPS, row)
        self._background.submit(f"writing {streams.STEPS.file}", job, _size_of(row), {STEPS: 1})
        self.link.add(StepTaken(row.step, stability_metrics(row), guardrail))

    def add_log_event(self, event: Event) -> None:
        if self._settings.metrics_file:
            job = partial(self._in_the_folder, self._metric_files.send, event)
            self._background.submit("recording a log row", job, _size_of(event), {OTHER_RECORDS: 1})

    def end_step(self) -> None:
        self._background.wake()
        self.link.send_gathered()

    def new_commands(self, *, is_last: bool = False) -> list[inbox.Delivery]:
        return self._inbox.take(is_last=is_last)

    def count_dropped_events(self, dropped: DroppedEvents) -> None:
        self._heartbeat.dropped_events = dropped

    def bookmark(self, round_counts: Mapping[str, int]) -> Bookmark | None:
        where = "flushing the records"
        marks: list[Bookmark] = []

        def mark() -> None:
            marks.append(bookmark(self._claim.folder, round_counts["train"], round_counts["eval"]))

        if self.link.call(Flush(), where).is_done and self._background.wait_for(where, mark) and marks:
            return replace(marks[0], lost=self._faults.losses())
        return None

    def behavior_shares(self, *, is_last: bool) -> dict[str, float]:
        if not self._settings.behaviors:
            return {}
        if is_last:
            self.link.wait_at_most(LAST_SHARES_SECONDS, LastMarks())
        return self._shares.take()

    def study_findings(self) -> tuple[Finding, ...] | None:
        return self.link.study_findings

    def catch_up(self) -> None:
        self.link.wait_at_most(LAST_SHARES_SECONDS, Explain())
        self._background.wait_at_most(LAST_LABELS_SECONDS, "reading the labels", self._read_labels)

    def close(self, status: Status, reason: str | None) -> None:
        where = "storing the last records"
        is_writing = self._background.wait_for(where, self._refresh)
        is_analysing = self.link.call(Finish(status, reason), where).is_done
        if not is_writing:
            self._background.abandon()
        if not is_analysing:
            self.link.close()
        self._heartbeat.note_end(status, reason)
        is_reported = (
            is_writing
            and is_analysing
            and self._background.wait_for("writing run.json", self._beat)
            and self.link.call(LastReport(), "writing the last report").is_done
        )
        self.link.close()
        self._remote_monitor.detach()
        if not is_reported:
            last_resort = threading.Thread(target=self._write_last_report, name="grpo-guard-last-report", daemon=True)
            last_resort.start()
            last_resort.join(LAST_RESORT_SECONDS)
        # A writer that comes unstuck may yet store an older state, so it ends with the last.
        self._background.close("writing run.json", None if is_writing else self._beat)
        self._claim.lock.close()

    def _submit(self, stream: Stream[object], record: object) -> None:
        job = partial(self._in_the_folder, self._writer.append, stream, record)
        self._background.submit(f"writing {stream.file}", job, _size_of(record), {OTHER_RECORDS: 1}, is_rare=True)

    def _open(self) -> None:
        """Write `run.json` and a first report. The analysis process then fills in what a resumed run has stored."""
        self._heartbeat.beat()
        self._catalog.hand_latest_to(self._claim.folder)
        LiveReport(self._writer, self._catalog, self._settings, self._faults).write(self._heartbeat.info())
        self._read_labels()  # those from before a resume

    def _read_labels(self) -> None:
        with self._faults.shield("reading the labels"):
            self.label_finding = self._labels.finding(step=0)

    def _refresh(self) -> None:
        if not self._has_opened:
            return
        self.link.end_deadlock()
        self.link.send_gathered()
        self._heartbeat.note_text_weight(self.link.text_weight)
        self._restore_folder()
        self._read_labels()
        if self._heartbeat.due():
            self._heartbeat.beat()

    def _beat(self) -> None:
        self._heartbeat.note_text_weight(self.link.text_weight)
        self._heartbeat.beat()

    def _in_the_folder(self, write: Callable[..., None], *arguments: object) -> None:
        try:
            write(*arguments)
        except FileNotFoundError:
            self._restore_folder()
            write(*arguments)

    def _restore_folder(self) -> None:
        """Make the folder again if someone has deleted it."""
        if not self._heartbeat.has_beaten or is_run_folder(self._claim.folder):
            return
        self._claim.renew()
        self._heartbeat.note_deletion()
        self._heartbeat.beat()
        if self._catalog.latest_owner() is None:
            self._catalog.hand_latest_to(self._claim.folder)

    def _write_last_report(self) -> None:
        with self._faults.shield("writing the last report"):
            self._beat()
            rewrite_report(RunReader(self._claim.folder))


def announce_text(folder: Path, settings: GuardSettings) -> None:
    """Print where the text is kept, unless the user has chosen. It may be private, and takes disk space."""
    if settings.keep_text is None and sys.stderr is not None:
        line = (
            f"grpo-guard keeps this run's prompts and completions, up to {settings.text_budget_gb:g} GB, in "
            f"{folder / streams.ROLLOUT_FOLDER}. To keep only numbers and audit samples, pass keep_text=False."
        )
        print(one_line(line), file=sys.stderr)


def _size_of(record: object) -> int:
    return _OBJECT_OVERHEAD * size_of(record)
