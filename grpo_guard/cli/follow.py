"""Follows a growing run, for `watch`: a run folder, or another tool's log and dump."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard._core.faults import FaultLog
from grpo_guard._core.findings_page import entry_url
from grpo_guard._core.text import number, one_line
from grpo_guard.cli.importing import require_apart
from grpo_guard.detect.cures import with_folder
from grpo_guard.detect.registry import has_entry
from grpo_guard.ingest.foreign import ForeignRun
from grpo_guard.ingest.growing_run import GrowingRun
from grpo_guard.ingest.log import Log, read_log, with_plan
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.pipeline.diagnosis import Replay, advance
from grpo_guard.pipeline.replay import Replayer
from grpo_guard.records import Finding, Sink
from grpo_guard.report.builder import SummaryBuilder, summarize_replay
from grpo_guard.report.summary import FindingSummary, RunSummary
from grpo_guard.report.wording import format_finding, note_text, verdict_title
from grpo_guard.run.importer import Importer
from grpo_guard.sinks.outputs import Outputs
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_guarded_run
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import HEARTBEAT_SECONDS

# So that watching cannot take a core from training, a pause is at least this many times the last reading.
_REST_FACTOR = 10
# But the first reading of a long run takes minutes, and the next ones do not.
_LONGEST_REST_SECONDS = 30.0


@dataclass(frozen=True)
class Choices:
    """The options of `watch` that say how a run is read and judged."""

    run: str | None
    max_steps: int | None
    names: NameMap
    detectors: Mapping[str, object]
    reward_range: tuple[float, float] | None


class Follower:
    """Judges a path again whenever its files change, and reads only what is new.

    Args:
        path: What the user gave.
        choices: The user's.
        reports: Where a foreign run gets its folder and its report. A guarded run keeps its own.
        closing: Ends that folder.

    Attributes:
        importer: Keeps that folder, once the run has turned out to be a foreign one.
        problem: Why it cannot be kept, if so.
        fatal: The error that ended the updates, if one did.
    """

    def __init__(self, path: Path, choices: Choices, reports: Path, closing: ExitStack) -> None:
        self.importer: Importer | None = None
        self.problem: str | None = None
        self.fatal: InputError | None = None
        self._path = path
        self._choices = choices
        self._reports = reports
        self._closing = closing
        self._foreign: GrowingRun | None = None
        self._replayer: Replayer | None = None
        self._seen: object = None  # the state of a run folder's files
        self._steps = RunReader(path)
        self._summary = SummaryBuilder()
        self._is_at_work = False

    def updates(self, interval: float) -> Iterator[Replay | InputError]:
        """A new diagnosis at each change, until the run ends. A log that cannot be read yet gives its error.

        It also ends at an error that comes again when all has been read anew, as waiting will not mend that.
        """
        failure = None
        while True:
            began = time.monotonic()
            try:
                result = self._judge_news()
                failure = None
                if result is not None:
                    yield result
                    if result.log.finished:
                        return
            except InputError as error:
                if self._is_at_work and self._foreign and str(error) == failure:
                    self.fatal = error
                    return
                failure = str(error)
                yield error
            except FileNotFoundError:  # a checkpoint was rotated away just now
                pass
            rest = min(_REST_FACTOR * (time.monotonic() - began), _LONGEST_REST_SECONDS)
            self._wait(max(interval, rest))

    def last_update(self) -> Replay | None:
        """What a foreign run holds beyond its last update, such as a last line with no end."""
        if self._foreign is None or self._is_at_work:
            return None
        with suppress(InputError, FileNotFoundError):
            return self._judge_news(to_the_end=True)
        return None

    def summary(self, latest: Replay) -> RunSummary:
        """The summary of the newest update."""
        if latest.log.info is None:
            return summarize_replay(latest)
        for row in self._steps.read_new(streams.STEPS):
            self._summary.add(row)
        return self._summary.replay_summary(latest)

    def _wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, HEARTBEAT_SECONDS / 2))
            if self.importer:
                self.importer.refresh()

    def _judge_news(self, *, to_the_end: bool = False) -> Replay | None:
        if self._is_at_work:  # the last reading failed, and may have taken half of the new records
            self._foreign = self._replayer = self._seen = None
        self._is_at_work = True
        folder = find_guarded_run(self._path)
        log = self._guarded(folder) if folder else self._new_foreign(to_the_end)
        result = self._judge(log) if log else None
        self._is_at_work = False
        return result

    def _guarded(self, folder: Path) -> Log | None:
        earlier = self._seen
        self._seen = folder, RunReader(folder).fingerprint(), time.time() // 60  # as silence is news too
        return read_log(self._path, max_steps=self._choices.max_steps) if self._seen != earlier else None

    def _new_foreign(self, to_the_end: bool) -> Log | None:
        if self._foreign is None:
            self._foreign = GrowingRun(ForeignRun(self._path, self._choices.run, self._choices.names))
        try:
            log = self._foreign.follow(to_the_end=to_the_end)
        except LogError as error:
            self._is_at_work = self._foreign.run.is_half_read
            raise LogError(f"Cannot read {self._path}: {error}") from None
        return with_plan(log, self._choices.max_steps) if log else None

    def _judge(self, log: Log) -> Replay:
        detectors, reward_range = self._choices.detectors, self._choices.reward_range
        if log.info is None and self.importer is None and self.problem is None:
            try:
                require_apart(self._path, self._reports)
                self.importer = self._closing.enter_context(Importer(self._reports, detectors, reward_range))
            except (InputError, OSError) as error:
                self.problem = str(error)
        if log.info is None and self.importer:
            result = self.importer.advance(log)
            self.importer.refresh()
            return result
        if self._replayer is None or not self._replayer.can_follow(log):
            self._replayer = Replayer(log, detectors, reward_range=reward_range)
            self._steps = RunReader(log.path)
            self._summary = SummaryBuilder()
        return advance(self._replayer, log)


class Alerts:
    """Tells the sinks of a followed run's findings and of its crash, as a guarded run would."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks
        self._outputs: Outputs | None = None
        self._error: str | None = None

    def tell(self, update: Replay) -> None:
        log, step = update.log, update.history.step
        name = log.name or (log.info.run_id if log.info else log.path.absolute().name)
        self._outputs = self._outputs or Outputs(name, (), self._sinks, FaultLog())
        findings = update.diagnosis.findings
        for finding in sorted(findings, key=lambda finding: finding.explained_by is not None):  # the causes first
            self._outputs.finding(step, finding)
        if log.error and log.error != self._error:
            self._error = log.error
            # An ending closes the sinks, and the run may yet be started again.
            self._outputs.status(step, "crashed", log.error)
            self._outputs = Outputs(name, (), self._sinks, FaultLog(), known=findings)

    def close(self) -> dict[str, tuple[int, str]]:
        """Wait a little for the sinks. Returns how many alerts each did not take, and why."""
        if self._outputs is None:
            return {}
        self._outputs.status(0, "finished")
        return self._outputs.dropped()


def changed_lines(before: Replay | None, now: Replay) -> Iterator[str]:
    """A plain line for each thing that has changed between two updates."""
    open_before = {}
    if before is not None:
        for finding in before.diagnosis.findings:
            if finding.cleared_step is None:
                open_before[finding.key] = finding.severity

    folder = None if now.log.finished else now.log.path
    findings = FindingSummary.of(now.diagnosis.findings)
    for finding in findings.problems:
        if open_before.get(finding.key) != finding.severity:
            cause = f" This is a result of {finding.explained_by}." if finding.explained_by else ""
            yield one_line(with_folder(format_finding(finding), folder) + cause, 2000) + _link(finding)
    notes = list(findings.reward_notes)
    if findings.verdict == "unclear" and findings.doubt and findings.doubt.advice:  # it says what would tell
        notes.append(findings.doubt)
    for note in notes:
        if note.key not in open_before:
            yield one_line(with_folder(note_text(note), folder), 2000) + _link(note)
    for finding in findings.cleared:
        if finding.key in open_before:
            yield one_line(f"Cleared at step {finding.cleared_step:,}: {finding.kind}")
    if before is None or (before.history.step, before.diagnosis.verdict) != (now.history.step, findings.verdict):
        title = verdict_title(findings).lower()
        yield f"step {now.history.step}  reward {number(now.diagnosis.reward_last)}  {title}"
    if now.log.info and now.log.info.silent:
        yield "The run is not responding, so it was probably killed."


def _link(finding: Finding) -> str:
    if not has_entry(finding.kind, finding.subject):
        return ""
    return f" More: {entry_url(finding.kind)}"
