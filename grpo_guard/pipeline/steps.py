"""The quick half of the pipeline: records go to the judge, and its findings to a policy, which gives the actions."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from grpo_guard._core.faults import FaultLog
from grpo_guard.control.policy import Decision
from grpo_guard.detect.assessment import Assessment
from grpo_guard.detect.judge import Judge
from grpo_guard.records import Action, Evaluation, Finding, Round, StepMetrics


class Policy(Protocol):
    """Says what is done after each step. A live run's policy chooses; a replay's repeats what was done."""

    def decide(self, row: StepMetrics, assessment: Assessment) -> Decision: ...

    def apply_stop_on(self, step: int, changes: Iterable[Finding], decision: Decision) -> None: ...


@dataclass(frozen=True)
class StepOutcome:
    """What came of one optimizer step."""

    row: StepMetrics  # with what its rollouts show
    changes: list[Finding]  # that opened, changed or cleared
    decision: Decision


class Pipeline:
    """The one fold over a run's records. It touches no trainer and no file, and runs on the training thread."""

    def __init__(self, judge: Judge, policy: Policy, faults: FaultLog) -> None:
        self._judge = judge
        self._policy = policy
        self._faults = faults

    def add(self, record: Round | Evaluation | Action) -> None:
        """Take what comes between two steps."""
        match record:
            case Round():
                self._judge.on_round(record)
            case Evaluation():
                self._judge.on_evaluation(record)
            case Action(kind="veto"):
                self._judge.on_veto()

    def step(self, row: StepMetrics, *, is_complete: bool = False, may_fail_to_restore: bool = False) -> StepOutcome:
        """Take an optimizer step: judge it, choose the actions, and settle the findings in their light.

        Args:
            row: Its metrics.
            is_complete: Whether it has its own word on the rollouts, of which the rounds may be only a sample.
            may_fail_to_restore: Whether the caller will tell the judge of a rollback, once that has worked.
        """
        completed = self._judge.complete(row)
        if is_complete:
            completed = replace(row, decisions=row.decisions or completed.decisions)
        row = completed
        assessment = self._judge.assess(row)
        decision = Decision()
        with self._faults.shield("judging a step"):
            decision = self._policy.decide(row, assessment)
        changes = self._judge.conclude(row.step, None if may_fail_to_restore else decision.orders.restore_step)
        self._policy.apply_stop_on(row.step, changes, decision)
        return StepOutcome(row, changes, decision)
