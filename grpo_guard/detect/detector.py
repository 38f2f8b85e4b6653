"""What a kind of finding is, and the two sorts of detector: those that read curves, and those that read rollouts.

Each detector's docstring lists the keys of its findings' `numbers`: the figures of the evidence, unrounded and finite.
A figure that the evidence does not mention may be absent. A name means the same in every kind. `X_before` and `X_now`
are the earlier and the newest level that were compared. `share` is the part, from 0 to 1, of the groups, completions,
tokens or decisions that the finding is about. `standard_error` is that of `reward_now - reward_before`, and `threshold`
is the limit that a value was held against. Findings of a user's own detector, and those that release 0.1 stored, have
no numbers.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import ClassVar, TypeVar

from grpo_guard.detect.run_stats import RunStats
from grpo_guard.records import Finding, Round, Setup, Severity, StepMetrics, Verdict
from grpo_guard.stats.metrics import METRICS

R = TypeVar("R", bound="RolloutDetector")

_STEP_FIELDS = frozenset(field.name for field in fields(StepMetrics))


@dataclass(frozen=True)
class Input:
    """Something that a run must have logged for a detector to judge it."""

    any_of: tuple[str, ...]  # fields of StepMetrics, of which one is enough
    description: str  # completes "Not checked: needs …"

    def __post_init__(self) -> None:
        for name in self.any_of:
            if name not in _STEP_FIELDS:
                raise ValueError(f"A detector needs {name!r}, which is no field of StepMetrics.")

    @classmethod
    def metric(cls, name: str, *stand_ins: str) -> "Input":
        """A metric, described by its label. Any of `stand_ins` will do where it is not logged."""
        return cls((name, *stand_ins), f"the {METRICS[name].label}")


KL = Input(("kl",), "KL, which is not computed when beta is 0")


class Kind:
    """What the rest of the guard knows of a kind of finding."""

    # The name of its findings, by which users also tune and mute it.
    kind: ClassVar[str]
    # The subject of a finding that names no other. A user's own detector may have the name of a kind with one: its
    # findings have none, which tells them apart.
    subject: ClassVar[str] = ""
    # Without these it is listed as not checked. A note that needs nothing is never listed.
    needs: ClassVar[tuple[Input, ...]] = ()
    reports_missing_input: ClassVar[bool] = True
    can_be_critical: ClassVar[bool] = False
    # What a critical finding makes of the run. Among warnings, those of "diverged" are listed first.
    verdict: ClassVar[Verdict] = "diverged"
    # The kinds that it causes. While it is open they are listed under it, with no advice of their own.
    symptoms: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        """Whether `cause`, an open finding of this kind, is what brought about `other`."""
        return cause.severity != "info" and other.kind in cls.symptoms

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        """Whether this open warning is evidence against the run, so that a rise in reward cannot make it healthy."""
        return False


class Detector(Kind):
    """Reads a run's curves and set-up.

    A subclass is a frozen dataclass. Its fields are the settings that a user can tune: positive numbers, each with a
    default. It keeps no state, as all that is known of the run comes in `RunStats`.
    """

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        """The findings that the run supports at its newest step. It is also asked before the first step."""
        raise NotImplementedError

    def finding(
        self,
        stats: RunStats,
        severity: Severity,
        onset_step: int,
        evidence: str,
        advice: str,
        numbers: Mapping[str, float],
        subject: str = "",
    ) -> Finding:
        """A finding of this detector's kind, raised at the newest step. `numbers` are the figures in `evidence`."""
        subject = subject or self.subject
        return Finding(self.kind, severity, onset_step, stats.step, evidence, advice, subject, numbers=numbers)


class RolloutDetector(Kind):
    """Reads each training round. A step's end may wait for it, so it reads a bounded sample of the text.

    A subclass is a frozen dataclass. Its fields are its state, each with a default, and they travel in checkpoints
    under the name of the class. They pass between processes at every step, and hold short quotes at most.
    """

    def with_round(self: R, round_: Round) -> R:
        """The state after one more training round."""
        raise NotImplementedError

    def findings(self, step: int, setup: Setup) -> Iterable[Finding]:
        """The findings that are open, as raised at `step`."""
        return ()

    def doubts(self) -> Iterable[str]:
        """Reasons not to call the run healthy that are too weak for a finding. Each follows the word "But"."""
        return ()

    def enforced_checks(self) -> Iterable[str]:
        """The checks that it does not pay to fail. If one of them falls, that is no sign of a hack."""
        return ()

    def elaborate(self, finding: Finding) -> Finding:
        """Another detector's finding of the same kind, with what the rollouts add to it."""
        return finding

    def reweighted(self: R) -> R:
        """The state once a person has changed a reward function's weight, which puts the totals on another scale."""
        return self

    def rolled_back(self: R, restored_step: int) -> R:
        """The state once the rounds after `restored_step` have been undone."""
        return self
