"""Makes a run folder of another tool's log and dump, with the same store, audits and report as a live run has."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard._core.faults import FaultLog
from grpo_guard._core.json_values import to_plain
from grpo_guard.ingest.log import Log
from grpo_guard.pipeline.diagnosis import Replay, advance
from grpo_guard.pipeline.replay import Replayer
from grpo_guard.pipeline.reviews import changed_by_review
from grpo_guard.records import Finding, Round, Status, StepMetrics
from grpo_guard.run.analysis.messages import Finish, LastReport, Opening
from grpo_guard.run.analysis.text_recorder import TextRecorder
from grpo_guard.stats.columns import Columns
from grpo_guard.store import streams
from grpo_guard.store.catalog import RunCatalog
from grpo_guard.store.claim import TRAINER_LOCK, Claim, claim_new
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import HEARTBEAT_SECONDS, Imported, RunInfo, now
from grpo_guard.store.writer import RunWriter

NO_ENDING = "Its records end there, and do not show that it finished."
CUT_SHORT = "The import was stopped before it had taken all the records."


class Importer:
    """Judges a foreign run and stores it, at once or as it grows. Leaving its `with` block ends the folder.

    Args:
        reports: The reports folder.
        detectors: The user's choices, as in `guard()`.
        reward_range: The lowest and highest reward that a rollout can get, if the user has said.

    Attributes:
        folder: The run's, once there has been something to store.
    """

    def __init__(self, reports: Path, detectors: Mapping[str, Any], reward_range: tuple[float, float] | None) -> None:
        self.folder: Path | None = None
        self._catalog = RunCatalog(prepare_folder(reports.expanduser().absolute()))
        self._detectors = detectors
        self._reward_range = reward_range
        self._claim: Claim | None = None
        self._attempt: _Attempt | None = None
        self._was_whole = False  # whether the folder has ever held all that there was

    def __enter__(self) -> "Importer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """End the folder. An import that has failed, or was stopped in its first reading, leaves none behind."""
        is_kept = error is None and self._was_whole
        if self._attempt:
            self._attempt.close(is_kept=is_kept)
        if self._claim:
            self._claim.lock.close()
            if not is_kept and not RunReader(self._claim.folder).size(streams.LABELS):
                shutil.rmtree(self._claim.folder, ignore_errors=True)

    def advance(self, log: Log) -> Replay:
        """Take what is new in the run. If its past has changed, the folder is made again, with its labels."""
        if self._claim is None:
            self._claim = claim_new(self._catalog.reports, RunInfo("", now(), now()))
            self.folder = self._claim.folder
        if self._attempt and not self._attempt.can_follow(log):
            self._attempt.close(is_kept=False)
            self._attempt = None
            _empty(self._claim.folder)
        if self._attempt is None:
            self._attempt = _Attempt(log, self._claim.info, self._claim.folder, self._detectors, self._reward_range)
        result = self._attempt.advance(log)
        self._was_whole = True
        if not self._catalog.latest_belongs_to(self._claim.folder) or self._catalog.latest_owner() is None:
            self._take_latest(self._claim.folder)
        return result

    def refresh(self) -> None:
        """Bring the report up to date. Call it every few seconds while a run is followed."""
        if self._attempt:
            self._attempt.refresh()

    @property
    def report(self) -> Path | None:
        """Where a person finds the run's report."""
        if self.folder is None:
            return None
        if self._catalog.latest_owner() == self.folder.name:
            return self._catalog.latest_report
        return self.folder / streams.REPORT.file

    def _take_latest(self, folder: Path) -> None:
        """Make `latest.md` this run's, unless it is that of a newer run or of one that is still training."""
        for entry in self._catalog.runs():
            is_live = entry.info is not None and entry.info.status == "running" and not entry.info.silent
            if entry.folder.name == self._catalog.latest_owner() and (is_live or entry.started > self._started()):
                return
        self._catalog.hand_latest_to(folder)

    def _started(self) -> float:
        return self._claim.info.started_at.timestamp() if self._claim else 0.0


class _Attempt:
    """The records of a run from its first on, for as long as it only grows."""

    def __init__(
        self,
        log: Log,
        info: RunInfo,
        folder: Path,
        detectors: Mapping[str, Any],
        reward_range: tuple[float, float] | None,
    ) -> None:
        self._log = log
        self._faults = FaultLog(is_quiet=True)
        self._writer = RunWriter(folder)
        self._replayer = Replayer(log, detectors, reward_range=reward_range, listener=self._store)
        self._is_behind = True  # while it has not taken all of its log
        self._stored_findings: dict[str, Finding] = {}
        settings = self._replayer.settings.stored() | {"checks": list(log.rollouts.checks if log.rollouts else ())}
        config = to_plain(log.setup.settings) | ({"run_name": log.name} if log.name else {})
        self._info = replace(info, settings={"config": config, "guard": settings})
        self._beat()
        versions = {log.setup.framework: log.setup.version} if log.setup.version else {}
        self._recorder = TextRecorder(Opening(folder, self._info, settings, log.setup, versions), None, self._faults)

    def can_follow(self, log: Log) -> bool:
        return self._replayer.can_follow(log)

    def advance(self, log: Log) -> Replay:
        self._log = log
        self._is_behind = True
        result = advance(self._replayer, log)
        self._is_behind = False
        current = {finding.key: finding for finding in result.diagnosis.findings}
        for finding in list(self._stored_findings.values()):
            if finding.key not in current and finding.cleared_step is None:  # such as an error that it has survived
                current[finding.key] = replace(finding, cleared_step=self._info.step)
        for finding in current.values():
            if finding != self._stored_findings.get(finding.key):
                self._store(finding)
        self._info = replace(self._info, notes=result.diagnosis.notes)
        self._beat(has_news=True)
        self._require_stored()
        return result

    def refresh(self) -> None:
        if (now() - self._info.heartbeat).total_seconds() >= HEARTBEAT_SECONDS:
            self._beat()
        self._recorder.refresh(is_idle=True, at_once=True)

    def close(self, *, is_kept: bool) -> None:
        try:
            if is_kept:
                self._finish()
        finally:
            self._recorder.release()

    def _finish(self) -> None:
        log = self._log
        status: Status = "crashed" if log.error else "finished"
        is_complete = log.finished or 0 < (log.planned_steps or 0) <= self._info.step
        reason = log.error or (None if is_complete else NO_ENDING)
        if self._is_behind:
            status, reason = "interrupted", CUT_SHORT
        self._recorder.do(Finish(status, reason), hurry=False)
        self._info = replace(self._info, status=status, reason=reason)
        self._beat()
        for finding in changed_by_review(RunReader(self._writer.folder)):
            self._writer.append(streams.FINDINGS, finding)
        self._recorder.do(LastReport(), hurry=False)
        self._require_stored()

    def _store(self, record: Round | StepMetrics | Columns | Finding) -> None:
        match record:
            case Round():
                self._recorder.add_round(
                    record, with_text=self._log.rollouts is not None and self._log.rollouts.has_text
                )
            case StepMetrics():
                self._writer.append(streams.STEPS, record)
                self._info = replace(self._info, step=record.step)
            case Columns():
                self._writer.append_all(streams.STEPS, record.rows())
                self._info = replace(self._info, step=record.steps[-1])
            case Finding():
                known = self._stored_findings.get(record.key)
                self._stored_findings[record.key] = record
                self._writer.append(streams.FINDINGS, record)
                if known is None or (known.severity, known.cleared_step) != (record.severity, record.cleared_step):
                    self._recorder.do(record, hurry=False)
        if (now() - self._info.heartbeat).total_seconds() >= HEARTBEAT_SECONDS:
            self._beat()

    def _beat(self, *, has_news: bool = False) -> None:
        log, earlier = self._log, self._info.imported
        changed_at = now() if has_news or earlier is None else earlier.changed_at
        source = log.path.absolute().resolve().name
        self._info = replace(
            self._info,
            heartbeat=now(),
            max_steps=log.planned_steps or 0,
            faults=self._faults.entries(),
            text_weight=self._recorder.text_weight if earlier else 1,
            imported=Imported(source, log.format, log.setup.framework, log.numbered, log.steps_are_updates, changed_at),
        )
        self._writer.write(streams.RUN, self._info)

    def _require_stored(self) -> None:
        """Raise if a record was lost. The recorder goes on past a full disk, but an import must not."""
        if self._faults.losses():
            fault = self._faults.entries()[0]
            raise InputError(f"The import failed while {fault.where}: {fault.error}")


def _empty(folder: Path) -> None:
    """Delete all in a folder but the reviewers' labels, and what shows the run until it has been made again."""
    kept_streams = (streams.LABELS, streams.RUN, streams.REPORT, streams.PLOT, streams.FINDINGS_PAGE)
    kept = {TRAINER_LOCK, *(stream.file for stream in kept_streams)}
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in kept:
            path.unlink()
