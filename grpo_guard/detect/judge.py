"""The one judge of a run: it takes every record, runs every detector, and holds the findings."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from grpo_guard._core.faults import FaultLog
from grpo_guard.config import GuardSettings
from grpo_guard.detect import alarms
from grpo_guard.detect.assessment import Assessment, Suspicion
from grpo_guard.detect.causes import settled
from grpo_guard.detect.curves.stages import begin_on_command, rescales_reward
from grpo_guard.detect.hacking.doubts import against_checks
from grpo_guard.detect.hacking.paid_behavior import is_from_a_behavior
from grpo_guard.detect.held_out import HeldOutRegression, evaluation_findings
from grpo_guard.detect.kinds import DOUBTFUL_GAIN, HACKING
from grpo_guard.detect.ledger import Ledger
from grpo_guard.detect.onset import departures
from grpo_guard.detect.registry import KINDS
from grpo_guard.detect.rollout_judge import Detectors, RolloutJudge, starting_detectors, with_reading
from grpo_guard.detect.run_curves import RunCurves
from grpo_guard.detect.run_stats import MOVED, RunContext
from grpo_guard.detect.runner import ROWS_TO_CLEAR, DetectorRunner, RunnerState
from grpo_guard.detect.settings import muted_kinds
from grpo_guard.detect.verdict import open_findings
from grpo_guard.records import WEIGHT_PREFIX, CommandReply, Evaluation, Finding, Group, Round, Score, Setup, StepMetrics
from grpo_guard.stats.columns import Columns
from grpo_guard.stats.descriptive import finite, finite_mean, with_rollouts
from grpo_guard.stats.metrics import lower_is_better


@dataclass
class JudgeState:
    """All that the judge knows. It travels in checkpoints."""

    curves: RunnerState = field(default_factory=RunnerState)
    rollouts: dict[str, Any] = field(default_factory=dict)  # each detector of rollouts, by the name of its class
    findings: tuple[Finding, ...] = ()
    held_out: tuple[float, ...] = ()  # scores since the last step
    followed_score: str | None = None  # once there is one, it replaces the reward on evaluation rounds
    first_score: Score | None = None  # of the followed one, with an interval
    from_evaluations: tuple[Finding, ...] = ()  # what the latest evaluation says, beside that
    last_rollback: int = 0  # the step at which the weights last went back
    target_kl: float | None = None  # as a person has set it, in place of the settings' own


def is_built_in(kind: str) -> bool:
    """Whether findings of this kind follow from a run's records alone, and so come again in a replay."""
    return kind in KINDS or kind == DOUBTFUL_GAIN


class Judge:
    """For each step, call `complete`, `assess` and `conclude` in that order. A detector's fault goes no further.

    Args:
        settings: Which detectors run, and the KL target.
        planned_steps: The run's planned length, if it is known.
        faults: Where a detector's errors go.
        state: What an earlier attempt knew at its checkpoint.
        setup: What is known of the trainer.
        rollout_judge: Makes the part that reads the rollouts. The judge itself reads only their numbers.
    """

    def __init__(
        self,
        settings: GuardSettings,
        planned_steps: int | None,
        faults: FaultLog,
        state: JudgeState | None = None,
        setup: Setup | None = None,
        rollout_judge: Callable[[Detectors, Setup, FaultLog], RolloutJudge] = RolloutJudge,
    ) -> None:
        self._state = state or JudgeState()
        self._faults = faults
        self._setup = setup or Setup()
        self._settings = settings
        self._planned_steps = planned_steps
        self._configure()
        self._muted = muted_kinds(settings.detectors)
        detectors = starting_detectors(self._muted, self._state.rollouts, faults)
        self.rollouts = rollout_judge(detectors, self._setup, faults)
        # The finding that is acted on. It is in no checkpoint, so that a run that it stopped can be resumed.
        self._alarm: Finding | None = None
        self._alarm_step = 0  # at which it last held
        self._ledger = Ledger(self._state.findings)
        self._from_reviewers: Collection[Finding] = ()
        self._from_study: Collection[Finding] = ()
        self.on_study([finding for finding in open_findings(self.findings) if is_from_a_behavior(finding)])
        self._groups: list[Group] = []  # generated since the last step
        self._vetoed = False  # the step in progress
        self._has_judged = False
        self.on_resume()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The latest state of every finding, the cleared ones too."""
        return self._ledger.findings

    @property
    def curves(self) -> RunCurves:
        return self._state.curves.history

    @property
    def veto_count(self) -> int:
        return self.curves.vetoes.count

    def state(self) -> JudgeState:
        """For a checkpoint. It shares its parts with the judge, so store it before the next record."""
        return replace(self._state, rollouts=dict(self.rollouts.detectors()), findings=self.findings)

    def begin(self) -> list[Finding]:
        """Judge the set-up of a run that has taken no step yet. Returns what it finds."""
        if self._state.curves.rows:
            return []
        with self._faults.shield("running the detectors"):
            self._curves.run_detectors()
        return self._ledger.update(0, self._open_findings(0))

    def on_review(self, findings: Collection[Finding]) -> None:
        """Take what reviewers' labels say now, in place of what they said before. It counts from the next step."""
        self._from_reviewers = findings

    def on_study(self, findings: Collection[Finding]) -> None:
        """Likewise for what the latest study of the behaviors says of a hack."""
        self._from_study = () if HACKING in self._muted else findings

    def on_round(self, round_: Round) -> None:
        state = self._state
        if round_.split == "eval":
            if state.followed_score is None:
                state.held_out += tuple(finite(rollout.reward for _, rollout in round_.rollouts()))
            return
        self._groups += round_.groups
        self.rollouts.on_round(round_)

    def on_evaluation(self, evaluation: Evaluation) -> None:
        """The first score of which more is better becomes the run's held-out curve."""
        state = self._state
        merits = [name for name in evaluation.scores if not lower_is_better(name)]
        if state.followed_score is None and merits:
            self._curves.flush()
            self.curves.tracks.pop("held_out", None)
            state.followed_score = merits[0]
        if state.followed_score is None or state.followed_score not in evaluation.scores:
            return
        score = evaluation.scores[state.followed_score]
        state.held_out = tuple(finite([score.value]))
        if score.low is None:  # a failed evaluation clears nothing
            return
        state.first_score = state.first_score or score
        state.from_evaluations = evaluation_findings(state.followed_score, state.first_score, score, evaluation.step)

    def on_veto(self) -> None:
        """The update of the step in progress was refused."""
        self._vetoed = True

    def on_command(self, reply: CommandReply) -> list[Finding]:
        """Take note of what a person has changed, between two steps. Returns the findings that change with it."""
        if reply.rolled_back_to is not None:
            return self.roll_back(reply.step, reply.rolled_back_to)
        if reply.is_withdrawal:
            self._forget_commands(reply.values)
        if not reply.is_lasting:
            return []
        self._curves.flush()  # the steps so far are judged by what held for them
        self.curves.commanded |= dict.fromkeys(reply.values or [reply.action or ""], reply.step)
        if "beta" in reply.values and "target_kl" not in reply.values:
            self.curves.commanded.pop("target_kl", None)
        self._state.target_kl = reply.values.get("target_kl", self._state.target_kl)
        if any(name.startswith(WEIGHT_PREFIX) for name in reply.values):
            self.rollouts.change_detectors(lambda detector: detector.reweighted())
        self._configure()
        if reply.prompts or rescales_reward(self._curves.stats, reply.values):
            begin_on_command(self._curves.stats, reply.step)
        return []

    def on_resume(self) -> None:
        """The run goes on from a checkpoint here. A new judge calls this itself, and a replay at each resume."""
        self._alarm = None
        if self._state.curves.recent:
            self.curves.resumed_at = self._state.curves.recent[-1].step

    def complete(self, row: StepMetrics) -> StepMetrics:
        """`row` with what the rounds since the last step show. An evaluation thus counts for the step after it."""
        if self._state.held_out:
            row = replace(row, held_out=finite_mean(self._state.held_out))
            self._state.held_out = ()
        groups, self._groups = self._groups, []
        if not groups:
            return row
        row = replace(with_rollouts(row, groups), **self.rollouts.reading(row.step).metrics)
        self.rollouts.end_step()
        return row

    def assess(self, row: StepMetrics) -> Assessment:
        """Run the detectors on a completed step, and say what control needs to know."""
        vetoed, self._vetoed = self._vetoed, False
        self._has_judged = True
        with self._faults.shield("running the detectors"):
            self._curves.add_step(row, vetoed=vetoed, at_once=self._judges_every_step)
        assessment = Assessment(self.suspicion(row.step), trusts_kl=self._curves.trusts_kl)
        with self._faults.shield("judging a step"):
            assessment = self._with_alarm(row.step, assessment)
        return assessment

    def conclude(self, step: int, restored_step: int | None) -> list[Finding]:
        """End a step, in which the weights may have gone back to `restored_step`. Returns the changed findings."""
        changes = self._ledger.update(step, self._open_findings(step))
        if restored_step is not None:
            changes += self.roll_back(step, restored_step)
        return changes

    def roll_back(self, step: int, restored_step: int) -> list[Finding]:
        """After `step` was concluded, the weights have gone back to `restored_step`. Returns the changed findings."""
        changes = []
        with self._faults.shield("running the detectors"):
            self._alarm = None
            self._state.last_rollback = step
            self._curves.roll_back(restored_step)
            if any(finding.onset_step > restored_step for finding in self._state.from_evaluations):
                self._state.from_evaluations = ()
            if self.curves.commanded.get("drop-prompts", -1) >= restored_step:  # they stay dropped
                begin_on_command(self._curves.stats, step)
            self.rollouts.change_detectors(lambda detector: detector.rolled_back(restored_step))
            changes = self._ledger.roll_back(step, restored_step)
        return changes + self._ledger.update(step, self._open_findings(step))

    def add_batch(self, batch: Columns) -> None:
        """Many steps at once, for the built-in curve detectors alone. They find the same as step by step."""
        self._has_judged = True
        for step in self._curves.add_batch(batch):
            self._ledger.update(step, settled(map(self._ledger.dated, self._curves.findings)))

    def finish(self, step: int, error: str | None = None) -> list[Finding]:
        """Judge the last steps, the last evaluation, and the error that the run crashed with, if it did.

        Returns the findings that changed, and the last numbers of the rest.
        """
        if self._state.held_out:
            self._curves.add_step(StepMetrics(step, held_out=finite_mean(self._state.held_out)))
        self._curves.flush()
        if error is not None:
            self._curves.note_error(error)
            self._has_judged = True
        # A run that resumed at its end has heard nothing new, so its findings stand.
        still_open = self._open_findings(step) if self._has_judged else open_findings(self.findings)
        return self._ledger.update(step, still_open) + self._ledger.unpublished()

    def suspicion(self, step: int) -> Suspicion:
        """Which steps may yet turn out to be the start of trouble."""
        return alarms.suspicion(self._curves.stats, step)

    def _with_alarm(self, step: int, assessment: Assessment) -> Assessment:
        """A run that goes on regardless, as a dry run does, meets the same alarm until it has been gone for a while."""
        alarm = alarms.find_alarm(self._curves.fresh, self._acted_on)
        if alarm is None:
            if step - self._alarm_step >= ROWS_TO_CLEAR:
                self._alarm = None
            return replace(assessment, alarm=self._alarm)
        is_new = self._alarm is None
        self._alarm = next(found for found in self._curves.fresh if found.key == alarm.key)
        self._alarm_step = step
        if not is_new:
            return replace(assessment, alarm=alarm)
        timeline = departures(self._state.curves.recent, MOVED * (self._curves.stats.context.target_kl or 0.0))
        alarm = replace(alarm, onset_step=alarms.first_sign(alarm, timeline, step, self._state.last_rollback))
        return replace(assessment, alarm=alarm, is_new=True, departures=timeline)

    def _forget_commands(self, names: Iterable[str]) -> None:
        for name in names:
            self.curves.commanded.pop(name, None)
            if name == "target_kl":
                self._state.target_kl = None
        self._configure()

    def _configure(self) -> None:
        """Set the detectors up by the run's settings, as far as a person has not changed them."""
        settings = self._settings
        if self._state.target_kl is not None:
            settings = replace(settings, target_kl=self._state.target_kl)
        if any(name.startswith(WEIGHT_PREFIX) for name in self.curves.commanded):
            settings = replace(settings, reward_range=None)  # it was that of another total
        self._acted_on = alarms.acted_on(settings)
        self._judges_every_step = settings.target_kl is not None or bool(settings.rollback)
        context = _context(settings, self._planned_steps, self._setup)
        self._curves = DetectorRunner(settings.detectors, context, self._faults, self._state.curves, self._acted_on)

    def _open_findings(self, step: int) -> list[Finding]:
        findings = self._curves.findings
        if self._alarm is not None and all(found.key != self._alarm.key for found in findings):
            findings.append(self._alarm)  # muting a kind does not hide why the run was stopped
        reading = self.rollouts.reading(step)
        findings = with_reading(findings, reading, step, self._faults)
        if all(finding.kind != HACKING for finding in findings):  # the hack detector's word is stronger than a study's
            findings += self._from_study
        if HACKING not in self._muted and all(finding.kind != HACKING for finding in findings):
            with self._faults.shield("reading the checks' scores"):
                findings = against_checks(findings, self.curves, reading.doubts, reading.enforced_checks)
        if HeldOutRegression.kind not in self._muted:
            findings += self._state.from_evaluations
        return settled(map(self._ledger.dated, [*findings, *self._from_reviewers]))


def _context(settings: GuardSettings, planned_steps: int | None, setup: Setup) -> RunContext:
    context = RunContext(planned_steps or None, setup, settings.reward_range, can_roll_back=bool(settings.rollback))
    if settings.target_kl is None:
        return context
    target = float(settings.target_kl)
    return replace(context, target_kl=target, kl_limit=alarms.KL_LIMIT_FACTOR * target)
