"""Feeds a stored run or a foreign log through the same pipeline as a live run."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard._core.faults import FaultLog
from grpo_guard.behaviors.running import RunningStudy
from grpo_guard.config import GuardSettings
from grpo_guard.control.policy import Decision, Orders
from grpo_guard.detect.assessment import Assessment
from grpo_guard.detect.hacking.paid_behavior import behavior_findings, is_from_a_behavior
from grpo_guard.detect.held_out import is_from_a_comparison
from grpo_guard.detect.judge import Judge, is_built_in
from grpo_guard.detect.kinds import DOUBTFUL_GAIN, HACKING, LEARNING
from grpo_guard.detect.labels import is_from_labels
from grpo_guard.detect.registry import KINDS
from grpo_guard.detect.run_curves import RunCurves
from grpo_guard.detect.settings import require_valid, user_detectors
from grpo_guard.ingest.log import Log
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.pipeline.analysis import RolloutAnalysis
from grpo_guard.pipeline.reviews import ComparisonFollower, LabelFollower, reviewed, undoubted
from grpo_guard.pipeline.steps import Pipeline
from grpo_guard.records import AuditPack, CommandReply, Finding, Round, Setup, StepMetrics, is_finite
from grpo_guard.stats.columns import Columns, in_batches
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader, Timed
from grpo_guard.store.run_info import Resume, RunInfo

_BESIDE_THE_STEPS = (streams.TRAIN_ROUNDS, streams.EVAL_ROUNDS, streams.EVALS, streams.ACTIONS)
_GAINS = (LEARNING, DOUBTFUL_GAIN)
# These come of the curves alone, and depend on how near its top the reward is taken to be.
_REST_ON_THE_RANGE = (*_GAINS, "no_learning", "no_signal", "truncation", "entropy_collapse", "length_collapse")


@dataclass
class RewardedRows:
    """The steps that have a reward: how many, and the first and last of them."""

    count: int = 0
    first: tuple[int, float] | None = None  # the step and its reward
    last: tuple[int, float] | None = None

    def add(self, steps: Iterable[int], rewards: Iterable[float | None]) -> None:
        rewarded = [(step, reward) for step, reward in zip(steps, rewards, strict=True) if is_finite(reward)]
        if rewarded:
            self.count += len(rewarded)
            self.first = self.first or rewarded[0]
            self.last = rewarded[-1]


@dataclass(frozen=True)
class _Past:
    """What a replay must know of a stored run before it begins. If this changes, it has to begin again."""

    started_at: datetime | None = None
    rollbacks: Mapping[int, int] = field(default_factory=dict)  # the restored step, by the step of the rollback
    resumes: Mapping[int, Resume] = field(default_factory=dict)  # by the step of the checkpoint
    has_rounds: bool = False  # whether its rollouts can be judged as the live run judged them
    keeps_infinities: bool = False
    commands: tuple[CommandReply, ...] = ()  # those that bear on the findings


class _RecordedPolicy:
    """Does to the judge what the live run did to the weights. Nothing else that it did bears on the findings."""

    def __init__(self, rollbacks: Mapping[int, int]) -> None:
        self._rollbacks = rollbacks

    def decide(self, row: StepMetrics, assessment: Assessment) -> Decision:
        return Decision(Orders(restore_step=self._rollbacks.get(row.step)))

    def apply_stop_on(self, step: int, changes: Iterable[Finding], decision: Decision) -> None:
        pass


class Replayer:
    """Judges a log. A run folder that is still growing can be followed, by calling `advance` again.

    A folder that holds all that the live run judged, its text too, is judged afresh by every detector. Where anything
    is lacking, the findings that the live run stored hold over those of the replay. Reviewers' labels and the
    held-out comparison count as they stand now.

    Args:
        log: The run.
        detectors: The user's choices, as in `guard()`. They replace the run's own, kind by kind.
        reward_range: The lowest and highest reward that a rollout can get, in place of the run's own.
        audits: Whether to choose the audit samples again too. That needs the run's text.
        listener: Gets each round, each step or batch of steps, and each change of a finding, once it has been judged.
    """

    def __init__(
        self,
        log: Log,
        detectors: Mapping[str, Any],
        *,
        reward_range: tuple[float, float] | None = None,
        audits: bool = False,
        listener: Callable[[Round | StepMetrics | Columns | Finding], None] = lambda record: None,
    ) -> None:
        self._listener = listener
        self._log = log
        self._range_now = reward_range
        self._chosen_now = detectors
        self._past = _read_past(RunReader(log.path), log.info) if log.info else _Past()
        self._begin(with_rounds=self._past.has_rounds)
        self._labels = LabelFollower(log.path, self.settings.detectors)
        self._labels_are_damaged = False
        self._comparison = ComparisonFollower(log.path, self.settings.detectors)
        self._audits: _AuditReplay | None = None
        if audits:
            if log.info is None or not self._past.has_rounds:
                raise InputError(
                    f"{log.shown_path} does not hold all of a run's text, so its audits cannot be replayed."
                )
            self._audits = _AuditReplay(log.info.run_id, self._past.resumes, self.settings, log.setup, self.faults)

    def _begin(self, *, with_rounds: bool) -> None:
        """Start from the run's first record."""
        self.faults = FaultLog()
        self.rewarded = RewardedRows()
        self.checked_steps: Counter[str] = Counter()  # on how many steps each independent check gave a score
        self.notes: tuple[str, ...] = ()
        self._with_rounds = with_rounds
        self._reader = RunReader(self._log.path)
        self.settings = self._settings()
        self._judge = Judge(self.settings, self._log.planned_steps, self.faults, setup=self._log.setup)
        self._judge.curves.steps_are_updates = self._log.steps_are_updates
        self._policy = _RecordedPolicy(self._past.rollbacks)
        self._pipeline = Pipeline(self._judge, self._policy, self.faults)
        self._commands = deque(self._past.commands)
        self._judge.begin()
        self._behaviors = RunningStudy(self._log.setup.reward_weights, recent_size=0)
        # A run that has studied its own behaviors has stored what they showed.
        self._was_studied = self._log.info is not None and (
            not self._log.finished or bool(self._reader.size(streams.EXPLANATION))
        )
        self.rollouts = 0  # of a dump, in training
        self._last_step = 0
        self._steps_seen = 0
        self._last_round_step: int | None = None
        self._saw_everything = with_rounds and self._past.keeps_infinities

    def can_follow(self, log: Log) -> bool:
        """Whether `log`, read a moment ago, is the same run with nothing but new records in it."""
        if log.info is None:
            return log.past is not None and log.past is self._log.past
        if (log.path, log.planned_steps) != (self._log.path, self._log.planned_steps):
            return False
        return _read_past(self._reader, log.info) == self._past

    def advance(self, log: Log) -> None:
        """Take the records that are new. `log` is the first one, or one that `can_follow` has accepted."""
        self._log = log
        if log.rollouts:
            for foreign in log.rollouts.records():
                self._add_foreign(foreign)
            return
        if self._with_rounds:
            try:
                has_ended = log.finished or bool(log.info and log.info.silent)
                for record in self._reader.read_new_in_order(_BESIDE_THE_STEPS, to_the_end=has_ended):
                    if isinstance(record, Round) and record.split == "train":
                        record = self._reader.with_text(record)
                    self._add(record)
                return
            except InputError as error:
                if self._audits:
                    raise
                self._begin(with_rounds=False)  # a damaged round must not cost the run its verdict
                self.notes = (f"Only the curves were judged again. {error}",)
        if self._past.rollbacks or self._past.commands or user_detectors(self.settings.detectors):
            foreign_rows = (row for batch in self._new_batches() for row in batch.rows())
            for row in self._reader.read_new(streams.STEPS) if log.info else foreign_rows:
                self._add(row)
            return
        for batch in self._new_batches():
            self.rewarded.add(batch.steps, batch.get("reward"))
            for name, scores in batch.parts("checks").items():
                self.checked_steps[name] += sum(map(is_finite, scores))
            self._judge.add_batch(batch)
            self._last_step = batch.steps[-1]
            self._steps_seen += len(batch.steps)
            self._listener(batch)

    def findings(self) -> tuple[list[Finding], RunCurves]:
        """The findings and the curves as they would be if the run ended here. The replay itself can go on."""
        self._study_the_behaviors()
        judge, _ = self._finished_judge()
        findings = {}
        for finding in judge.findings:
            if self._chosen_now.get(finding.kind) is not False:
                findings[finding.key] = finding
        if self._log.info is None:
            return list(findings.values()), judge.curves
        stored = {finding.key: finding for finding in self._stored_findings(self._log.info)}
        if any(finding.kind == HACKING and finding.cleared_step is None for finding in findings.values()):
            stored = {
                key: found for key, found in stored.items() if not (key in findings and is_from_a_behavior(found))
            }
        merged = _merged(findings.values(), stored.values(), has_every_step=self._has_every_step)
        merged = reviewed(merged, self._from_labels(merged), self._last_step)
        merged = self._comparison.applied_to(merged, self._last_step)
        if self._comparison.problem and self._comparison.problem not in self.notes:
            self.notes += (self._comparison.problem,)
        return merged, judge.curves

    def audits(self) -> list[AuditPack]:
        """The audits of the whole run, oldest first. Call it once, at the end."""
        if self._audits is None:
            raise ValueError("This replay was made without audits.")
        _, changes = self._finished_judge()
        return self._audits.finish(changes, has_ended=self._log.finished)

    def _add(self, record: Timed) -> None:
        if isinstance(record, StepMetrics):
            self._add_step(record)
            return
        self._pipeline.add(record)
        if isinstance(record, Round) and record.split == "train":
            self._last_round_step = record.step
            if not self._was_studied:
                with self.faults.shield("reading the behaviors"):
                    self._behaviors.add(record)
            if self._audits:
                self._audits.on_round(record)

    def _add_foreign(self, record: Round | StepMetrics) -> None:
        """A step of a dump already holds the score of an evaluation's round, so the judge is not shown that."""
        if isinstance(record, StepMetrics):
            self._add_step(record)
            return
        if record.split == "train":
            self.rollouts += sum(len(group.rollouts) for group in record.groups)
            self._add(record)
        self._listener(record)

    def _study_the_behaviors(self) -> None:
        if self._behaviors.is_due or (self._behaviors.has_news and self._log.finished):
            with self.faults.shield("studying the behaviors"):
                study = self._behaviors.study()
                self._judge.on_study(behavior_findings(study.explanation) if study else ())

    def _add_step(self, row: StepMetrics) -> None:
        had_text = row.degenerate_share is not None  # only rollouts give it
        if had_text and self._last_round_step != row.step:
            self._saw_everything = False
        changes = self._add_commands(until=row.step - 1)  # of a run's start, or of a step that was not stored
        outcome = self._pipeline.step(row, is_complete=self._log.rollouts is not None)
        changes += outcome.changes + self._add_commands(until=row.step)
        self.rewarded.add([row.step], [outcome.row.reward])
        self.checked_steps.update(name for name, score in outcome.row.checks.items() if is_finite(score))
        self._last_step = row.step
        self._steps_seen += 1
        if row.step in self._past.resumes:
            self._judge.on_resume()
        if self._audits:
            self._audits.on_step(row.step, changes)
        self._listener(outcome.row)
        for finding in changes:
            self._listener(finding)

    def _add_commands(self, until: int) -> list[Finding]:
        changes = []
        while self._commands and self._commands[0].step <= until:
            changes += self._judge.on_command(self._commands.popleft())
        return changes

    def _new_batches(self) -> Iterator[Columns]:
        if self._log.info is not None:
            yield from in_batches(self._reader.read_new(streams.STEPS))
            return
        for batch in self._log.batches():
            seen = bisect_right(batch.steps, self._last_step) if self._steps_seen else 0
            if not seen:
                yield batch
            elif seen < len(batch.steps):
                rest = Columns()
                rest.add(batch, seen, len(batch.steps))
                yield rest

    def _finished_judge(self) -> tuple[Judge, list[Finding]]:
        # The log of faults holds a lock, and a user's detector may hold anything. Neither is copied.
        shared = (self.faults, *user_detectors(self.settings.detectors).values())
        judge = deepcopy(self._judge, {id(value): value for value in shared})
        return judge, judge.finish(self._last_step, self._log.error)

    @property
    def _has_every_step(self) -> bool:
        return self._steps_seen >= self._last_step > 0

    def _from_labels(self, findings: Iterable[Finding]) -> Finding | None:
        """What the labels say now, or if they cannot be read, what they said when the run last stored it."""
        try:
            from_labels = self._labels.finding(self._last_step)
        except InputError as error:
            self._labels_are_damaged = True
            self.notes += (f"The labels were not judged again. {error}",)
        if self._labels_are_damaged:
            return next((found for found in findings if is_from_labels(found) and found.cleared_step is None), None)
        return from_labels

    def _stored_findings(self, info: RunInfo) -> Iterator[Finding]:
        """The live run's word on what this replay cannot judge, unless the user now chooses otherwise."""
        users_kinds = _users_kinds(info.guard)
        # Release 0.1, whose records keep no infinities, guessed the reward's range.
        has_other_range = self._range_now is not None or not info.keeps_infinities
        for finding in {finding.key: finding for finding in self._reader.read(streams.FINDINGS)}.values():
            is_from_outside = is_from_labels(finding) or is_from_a_comparison(finding) or is_from_a_behavior(finding)
            was_replayed = self._saw_everything and is_built_in(finding.kind) and not is_from_outside
            if has_other_range and self._has_every_step and finding.kind in _REST_ON_THE_RANGE:
                was_replayed = True
            if finding.kind not in self._chosen_now and (finding.kind in users_kinds or not was_replayed):
                yield finding

    def _settings(self) -> GuardSettings:
        if self._log.info is None:
            return GuardSettings(detectors=self._chosen_now, reward_range=self._range_now)
        stored = self._log.info.guard
        chosen_live = {kind: choice for kind, choice in stored.detectors.items() if kind in KINDS}
        for kind in _users_kinds(stored) & KINDS.keys():  # the user's detector ran in place of ours
            chosen_live[kind] = False
        try:
            require_valid(chosen_live, ())
        except ValueError as error:
            raise InputError(f"{self._reader.path(streams.RUN)}: {error}") from None
        detectors = {**chosen_live, **self._chosen_now}
        reward_range = self._range_now or stored.reward_range
        return replace(stored, detectors=detectors, reward_range=reward_range, audit_scorers=())


def _users_kinds(stored: GuardSettings) -> set[str]:
    """The kinds of a stored run's own detectors. Of such a function, only a note like "<function>" was stored."""
    return {kind for kind, choice in stored.detectors.items() if kind not in KINDS or str(choice).startswith("<")}


def _merged(replayed: Collection[Finding], stored: Collection[Finding], *, has_every_step: bool) -> list[Finding]:
    """The stored findings over the replayed ones, with one word on the reward's gain. They are yet to be settled."""
    is_learning = any(finding.kind == LEARNING and finding.cleared_step is None for finding in replayed)
    open_kinds = {finding.kind for finding in (*replayed, *stored) if finding.cleared_step is None}
    replayed_keys = {finding.key for finding in replayed if finding.cleared_step is None}
    holding = []
    for finding in stored:
        if finding.kind == LEARNING and finding.cleared_step is None and has_every_step and not is_learning:
            continue  # the steps do not bear it out
        if finding.explained_by not in (None, *open_kinds) and finding.key in replayed_keys:
            continue  # its cause is muted now, and the replay still has its advice
        if is_learning and finding.cleared_step is None:
            finding = undoubted(finding)  # settling doubts it again, if the evidence against the run still stands
        holding.append(finding)
    if any(finding.kind in _GAINS and finding.cleared_step is None for finding in holding):
        replayed = [finding for finding in replayed if finding.kind not in _GAINS]
    # Of two with one key the later holds, and an open gain must not be hidden by one that has cleared.
    holding.sort(key=lambda finding: finding.kind in _GAINS and finding.cleared_step is None)
    return list({finding.key: finding for finding in (*replayed, *holding)}.values())


class _AuditReplay:
    """Runs the slow half of the pipeline. As in the live run, it starts afresh at each resume."""

    def __init__(
        self, run_id: str, resumes: Mapping[int, Resume], settings: GuardSettings, setup: Setup, faults: FaultLog
    ) -> None:
        behaviors = RunningStudy(setup.reward_weights)
        self._start = partial(RolloutAnalysis, settings, run_id, BatchMonitor(None), faults, behaviors=behaviors)
        self._analysis = self._start()
        self._packs: dict[int, AuditPack] = {}
        self._resumes = resumes

    def on_round(self, round_: Round) -> None:
        self._keep(self._analysis.on_round(round_))

    def on_step(self, step: int, changes: Iterable[Finding]) -> None:
        self._on_findings(changes)
        resume = self._resumes.get(step)
        if resume is None:
            return
        ended_here = resume.steps_set_aside == 0 and resume.earlier_status != "running"
        if ended_here:
            self._keep(self._analysis.finish())
        self._analysis = self._start()
        self._analysis.explain()

    def finish(self, changes: Iterable[Finding], *, has_ended: bool) -> list[AuditPack]:
        if has_ended:
            self._on_findings(changes)
            self._keep(self._analysis.finish())
        return list(self._packs.values())

    def _on_findings(self, changes: Iterable[Finding]) -> None:
        for finding in changes:
            self._keep(self._analysis.on_finding(finding))

    def _keep(self, records: Iterable[object]) -> None:
        for record in records:
            if isinstance(record, AuditPack):
                self._packs[record.batch_index] = record


def _read_past(reader: RunReader, info: RunInfo) -> _Past:
    rollbacks = {}
    for postmortem in reader.read(streams.POSTMORTEMS):
        if postmortem.rolled_back_to is not None:
            rollbacks[postmortem.step] = postmortem.rolled_back_to
    resumes: dict[int, Resume] = {}
    for resume in info.resumes:  # one that goes back behind an earlier one undoes it
        resumes = {step: earlier for step, earlier in resumes.items() if step < resume.step}
        resumes[resume.step] = resume
    commands = []
    for reply in reader.read(streams.COMMANDS):
        if reply.is_lasting or reply.is_withdrawal or reply.rolled_back_to is not None:
            commands.append(reply)
    has_rounds = _has_rounds(reader, info)
    return _Past(info.started_at, rollbacks, resumes, has_rounds, info.keeps_infinities, tuple(commands))


def _has_rounds(reader: RunReader, info: RunInfo) -> bool:
    """With all their text, from step 1, with no fault that may have cost a record, and under one set of settings."""
    if not info.guard.keep_text or info.lost:
        return False
    first_step = next(reader.read(streams.STEPS), None)
    if info.faults or first_step is None or first_step.step != 1 or not reader.has_text():
        return False
    for attempt in reader.attempts():
        if not attempt.size(streams.RUN):
            continue
        earlier = attempt.info()
        if (earlier.max_steps, earlier.settings.get("guard")) != (info.max_steps, info.settings.get("guard")):
            return False
    return True
