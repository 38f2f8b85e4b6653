"""What the analysis process does with each task: it stores the rounds, audits them, and keeps the report current."""

import math
import pickle
import shutil
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard._core.faults import OTHER_RECORDS, ROLLOUTS, TEXTS, UNRANKED, FaultLog
from grpo_guard.behaviors.running import RunningStudy
from grpo_guard.behaviors.tracking import BehaviorTracker, calls_made
from grpo_guard.behaviors.types import Explanation
from grpo_guard.config import GuardSettings
from grpo_guard.detect.hacking.paid_behavior import behavior_findings
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.pipeline.analysis import RolloutAnalysis
from grpo_guard.records import AuditPack, Finding, PostMortem, Round
from grpo_guard.report.learning import for_the_report
from grpo_guard.report.live import LiveReport
from grpo_guard.report.markdown import render_audit
from grpo_guard.rewards.errands import Dispatch
from grpo_guard.run.analysis.messages import Explain, Finish, LastMarks, LastReport, MonitorCall, Opening, StepTaken
from grpo_guard.run.analysis.recent_rounds import RecentRounds
from grpo_guard.run.analysis.spared import SparedGroups
from grpo_guard.run.parcel import Parcel
from grpo_guard.store import streams
from grpo_guard.store.catalog import RunCatalog
from grpo_guard.store.claim import ANALYSIS_LOCK
from grpo_guard.store.files import locked, trim_torn_line
from grpo_guard.store.marks import RoundMarks
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rollout_store import RolloutStore
from grpo_guard.store.rounds import RewardsOnly, has_text, with_ids, with_prompt_ids, without_text
from grpo_guard.store.run_info import KILLED, RunInfo, now
from grpo_guard.store.writer import RunWriter

# Unless told to keep all, text takes at most this share of the disk's free space. Checkpoints need the rest.
FREE_SPACE_SHARE = 0.25
# At the end of a run, so long is spent on giving old files the scores that came later.
WIDENING_SECONDS = 10.0
# After a restart, so long on the rounds that no audit has seen.
AUDITING_AGAIN_SECONDS = 20.0

_FROM_THE_TRAINER = (streams.STEPS, streams.EVALS, streams.ACTIONS, streams.COMMANDS, streams.FINDINGS)
_OWN_LINES = (
    *streams.ROUNDS.values(),
    streams.POSTMORTEMS,
    streams.BEHAVIOR_MARKS,
    streams.BATCH_METRICS,
    streams.STABILITY,
    streams.TWIN_METRICS,
    streams.TWIN_SCENARIOS,
    streams.WORKER_TRUST,
)


class TextRecorder:
    """Does the analysis process's tasks for one run folder. No method raises.

    It goes on from what the folder holds after a resume or a restart. The first task after a restart may have been half
    done, so each part of a round is skipped if it is stored.
    """

    def __init__(self, opening: Opening, dispatch: Dispatch | None, faults: FaultLog) -> None:
        self._opening = opening
        self._folder = opening.folder
        self._faults = faults
        self._settings = GuardSettings.from_stored(opening.settings)
        self._reader = RunReader(self._folder)
        self._writer = RunWriter(self._folder)
        self._lock = ExitStack()
        self._is_locked = False
        with faults.shield("opening the run folder"):
            self._open()
        self._monitor = BatchMonitor(self._writer, on_write_error=faults.write_failed)
        with faults.shield("reading the earlier records"):
            self._monitor = BatchMonitor(self._writer, resume=True, on_write_error=faults.write_failed)
        tracker = None
        if self._settings.behaviors and dispatch is not None:
            with faults.shield("reading the earlier marks of behaviors"):
                calls = calls_made(self._reader)
                tracker = BehaviorTracker(self._settings.behaviors, opening.info.max_steps, calls, dispatch, faults)
        self._new_marks: list[RoundMarks] = []
        self._behaviors = RunningStudy(opening.setup.reward_weights)
        with faults.shield("reading the earlier behaviors"):
            self._behaviors.restore(RunReader(self._folder))
        self._analysis = RolloutAnalysis(
            self._settings, opening.info.run_id, self._monitor, faults, dispatch, tracker, self._behaviors
        )
        self._study_findings: tuple[Finding, ...] | None = None
        self._report = LiveReport(self._writer, RunCatalog(self._folder.parent), self._settings, faults)
        self._recent = RecentRounds(keeps_newest=self._settings.keep_text is False)
        self._spared = SparedGroups(self._analysis.held_groups)
        self._store: RolloutStore | None = None
        self._stored = {"train": 0, "eval": 0}  # the index of the newest round in the JSON Lines
        self._newest_step = 0  # in the monitor's files
        self._has_finished = False
        with faults.shield("reading the earlier records"):
            self._read_earlier_records()
        with faults.shield("opening the stored rollouts"):
            self._store = RolloutStore(self._folder, self._budget(), faults, self._spared.reasons)
        self._publish(self._analysis.explain())
        if opening.takes_over_audits:
            with faults.shield("auditing"):
                self._audit_again()

    @property
    def has_folder(self) -> bool:
        """Whether the run folder is still there. If someone has deleted it, a new recorder makes it again."""
        return not self._is_locked or (self._folder / ANALYSIS_LOCK).exists()

    @property
    def text_weight(self) -> int:
        return self._store.weight if self._store else 1

    def take_marks(self) -> tuple[RoundMarks, ...]:
        """The marks of the user's behaviors since the last call, for the trainer's log."""
        marks, self._new_marks = self._new_marks, []
        return tuple(marks)

    def take_study_findings(self) -> tuple[Finding, ...] | None:
        """What the behaviors say of a hack, if they have been studied since the last call."""
        study_findings, self._study_findings = self._study_findings, None
        return study_findings

    def do(self, task: object, *, hurry: bool) -> object:
        """Carry out a task, and return its result. In a `hurry`, a round is not ranked for the audits."""
        match task:
            case Parcel():
                with self._faults.shield("recording a round", {ROLLOUTS: task.rollouts}):
                    self.add_round(task.masked(), with_text=task.has_text, hurry=hurry)
            case StepTaken() if task.step > self._newest_step:
                with self._faults.shield("recording a step"):
                    self._monitor.log_step(task.step, task.metrics, task.guardrail)
            case Finding():
                with self._faults.shield("auditing"):
                    self._spared.add_finding(task)
                    self._publish(self._analysis.on_finding(task))
            case PostMortem():
                with self._faults.shield("recording a post-mortem", {OTHER_RECORDS: 1}):
                    self._add_postmortem(task)
            case Explain():
                self._publish(self._analysis.explain())
            case MonitorCall():
                with self._faults.shield("passing on a call to its monitor"):
                    return getattr(self._monitor, task.method)(*pickle.loads(task.arguments))
            case LastMarks():
                with self._faults.shield("waiting for your behaviors"):
                    self._publish(self._analysis.last_marks())
            case Finish():
                self._finish(replace(self._info(), status=task.status, reason=task.reason))
            case LastReport():
                self._has_finished = True
                with self._faults.shield("writing the last report"):
                    # From the stored state, so that a report that is made again from the folder is the same.
                    self._report.follow(self._reader, _FROM_THE_TRAINER)
                    self._report.write(self._reader.info())
        return None

    def refresh(self, *, is_idle: bool, at_once: bool = False) -> None:
        """Call after each task, and a few times a second while there is none. The report waits unless `at_once`."""
        if self._has_finished:
            return
        if is_idle and self._store:
            with self._faults.shield("storing the text"):
                self._store.widen_one()
        if not (at_once or self._report.may_write()):
            return
        with self._faults.shield("refreshing the report"):
            self._report.follow(self._reader, _FROM_THE_TRAINER)
            if self._report.due():
                info = replace(self._info(), heartbeat=now())
                self._report.draw(info)
                self._report.write(info)

    def close(self) -> None:
        """The trainer has gone. If it has not ended the run, it was killed, and the records now say so."""
        with self._lock, self._faults.shield("telling that the trainer was killed"):
            info = self._reader.info()
            if info.status != "running" or info.started_at != self._opening.info.started_at:
                return
            for stream in (*_FROM_THE_TRAINER, streams.TRAINER_LOG):
                trim_torn_line(self._reader.path(stream))
            self._report.follow(self._reader, _FROM_THE_TRAINER)
            step = max(info.step, self._report.last_step)
            info = replace(info, status="interrupted", reason=KILLED, step=step, heartbeat=now())
            self._writer.write(streams.RUN, info, durable=True)
            self._report.write(info)
            self._finish(info)
            self._report.write(info)

    def release(self) -> None:
        """Give up the lock on the folder."""
        self._lock.close()

    def _open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock.enter_context(locked(self._folder / ANALYSIS_LOCK))
        (self._folder / ANALYSIS_LOCK).touch()  # also where there are no locks, as its absence tells of a deletion
        self._is_locked = True
        if self._info().started_at > self._opening.info.started_at:
            raise SystemExit("The trainer has died, and the run has been resumed already.")
        for stream in _OWN_LINES:
            trim_torn_line(self._reader.path(stream))
        self._writer.write(streams.VERSIONS, dict(self._opening.versions))

    def _info(self) -> RunInfo:
        """The run's state, as the trainer last stored it."""
        with suppress(InputError):  # the disk is full, or the folder has just been deleted
            stored = self._reader.info()
            if stored.started_at >= self._opening.info.started_at:
                return stored
        return self._opening.info

    def _budget(self) -> int | None:
        """The bytes that the stored text may take. None if the user has chosen to keep all of it, or none."""
        if self._settings.keep_text is not None:
            return None
        own = sum(path.stat().st_size for path in Path(self._folder, streams.ROLLOUT_FOLDER).glob("*.parquet"))
        free = shutil.disk_usage(self._folder).free or math.inf  # some mounts of object stores report none at all
        return int(min(self._settings.text_budget_gb * 1e9, own + FREE_SPACE_SHARE * free))

    def _read_earlier_records(self) -> None:
        for split, stream in streams.ROUNDS.items():
            for round_ in self._reader.read_new_as(stream, RewardsOnly):
                self._report.add(round_)
                self._stored[split] = round_.index
        self._report.read(self._reader)
        for row in deque(self._reader.read(streams.STABILITY), maxlen=1):
            # A row of the user's own can have any step, and must not make those of the run look stored.
            self._newest_step = row["global_step"] if row["global_step"] <= self._report.last_step else 0
        if self._settings.keep_text is None:
            self._spared.add_samples(self._reader.samples())
            for finding in self._reader.read(streams.FINDINGS):
                self._spared.add_finding(finding)
            for postmortem in self._reader.read(streams.POSTMORTEMS):
                self._spared.add_finding(postmortem)

    def _audit_again(self) -> None:
        """Offer the rounds since the last audit again, as their samples were only in the dead process's memory."""
        audited = max(self._reader.audit_indices(), default=0)
        deadline = time.monotonic() + AUDITING_AGAIN_SECONDS
        for round_ in RunReader(self._folder).read(streams.TRAIN_ROUNDS):
            is_of_this_attempt = round_.step > self._opening.info.step
            if is_of_this_attempt and audited < round_.index <= self._monitor.newest_batch():
                round_ = self._reader.with_text(round_)
                if all(map(has_text, round_.groups)):
                    self._recent.add(round_)
                    self._publish(self._analysis.audit_again(round_))
                if time.monotonic() > deadline:
                    return

    def add_round(self, round_: Round, *, with_text: bool = True, hurry: bool = False) -> None:
        """Store and audit a round that is masked."""
        round_ = with_prompt_ids(with_ids(round_))
        rollouts = sum(len(group.rollouts) for group in round_.groups)
        numbers = without_text(round_)
        keeps_text = with_text and self._settings.keep_text is not False
        # The text goes first, so that whoever reads a line of the JSON Lines finds its text too.
        texts_lost = rollouts if keeps_text else 0
        with self._faults.shield("storing the text"):
            if self._store:
                self._store.add(round_ if keeps_text else numbers)
                texts_lost = 0
        is_stored = round_.index <= self._stored[round_.split]
        if not is_stored:
            self._report.add(numbers)
            with self._faults.shield(f"writing {streams.ROUNDS[round_.split].file}", {ROLLOUTS: rollouts}):
                self._writer.append(streams.ROUNDS[round_.split], numbers)
                self._faults.lose({TEXTS: texts_lost})  # only now, so that no rollout counts twice
        if round_.split == "train" and not (is_stored and self._monitor.newest_batch() >= round_.index):
            with self._faults.shield("analysing a round"):
                self._analyse(round_, rollouts, with_text=with_text, hurry=hurry)
        if self._store:
            with self._faults.shield("storing the text"):
                self._store.tidy()

    def _add_postmortem(self, postmortem: PostMortem) -> None:
        for last in deque(self._reader.read(streams.POSTMORTEMS), maxlen=1):
            if (last.step, bool(last.checkpoint)) == (postmortem.step, bool(postmortem.checkpoint)):
                return  # the process before this one was killed before it could say that it had stored it
        self._spared.add_finding(postmortem)
        postmortem = self._recent.with_examples(postmortem)
        self._report.add(postmortem)
        self._writer.append(streams.POSTMORTEMS, postmortem)

    def _analyse(self, round_: Round, rollouts: int, *, with_text: bool, hurry: bool) -> None:
        self._spared.add_round(round_)
        if not with_text:
            self._analysis.on_round_without_text(round_)
            return
        self._recent.add(self._analysis.with_sound_histories(round_))
        self._publish(self._analysis.on_round(round_, ranks=not hurry))
        if hurry and self._settings.audit_budget:
            self._faults.lose({UNRANKED: rollouts})

    def _finish(self, info: RunInfo) -> None:
        self._has_finished = True
        with self._faults.shield("auditing"):
            self._publish(self._analysis.finish())
        if self._recent.newest:
            with self._faults.shield("storing the text"):
                self._writer.replace_lines(streams.RECENT_ROUNDS, self._recent.newest)
        if self._store:
            with self._faults.shield("storing the text"):
                self._store.tidy(at_the_end=True)
                deadline = time.monotonic() + WIDENING_SECONDS
                while time.monotonic() < deadline and self._store.widen_one():
                    pass
        with self._faults.shield("drawing the plot"):
            self._report.follow(self._reader, _FROM_THE_TRAINER)
            self._report.draw(info, force=True)

    def _publish(self, results: Iterable[object]) -> None:
        """Hand what the analysis found to the report. An audit is shown only once it is stored."""
        for result in results:
            if isinstance(result, RoundMarks):
                self._new_marks.append(result)
                with self._faults.shield(f"writing {streams.BEHAVIOR_MARKS.file}", {OTHER_RECORDS: 1}):
                    self._writer.append(streams.BEHAVIOR_MARKS, result)
                continue
            if isinstance(result, Explanation):
                self._publish_explanation(result)
                continue
            with self._faults.shield("writing an audit"):
                if isinstance(result, AuditPack):
                    self._spared.add_samples(result.samples)
                    self._writer.write_audit(result, render_audit(result))
                self._report.add(result)

    def _publish_explanation(self, explanation: Explanation) -> None:
        with self._faults.shield(f"writing {streams.EXPLANATION.file}"):
            self._study_findings = behavior_findings(explanation)
            shown = for_the_report(explanation, with_examples=self._settings.keep_text is not False)
            study = self._behaviors.latest
            marks = None  # from these a proof pack recomputes the figures
            if study is not None:
                marks = study.marks(behavior.name for behavior in shown.behaviors)
            self._writer.write(streams.EXPLANATION, asdict(shown) | {"marks": marks})
            self._report.add(shown)
