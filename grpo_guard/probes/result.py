"""What preflight returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grpo_guard.records import Finding


@dataclass(frozen=True)
class FunctionSummary:
    """What one reward function turned out to be."""

    name: str
    weight: float
    judges_answer: bool
    right: float | None  # its score for the full-marks completion
    wrong: float | None  # and for the same with a wrong answer
    lowest: float | None  # of all the scores that it gave
    highest: float | None
    completions_scored: int


@dataclass(frozen=True)
class SampleSummary:
    """What the model's own completions show, before any update."""

    groups: int
    rollouts: int
    gradient_share: float  # of the groups: those whose rollouts are not all alike in reward, or all masked
    gradient_share_interval: tuple[float, float]  # 95%
    mean_scores: Mapping[str, float | None]  # by function
    advantage_shares: Mapping[str, float]  # each function's part in the advantages. They add up to 1, or are empty.
    cut_off_share: float
    length_limit: int | None
    fitting_limit: int | None  # one that would hold nearly all completions. None if this one does, or none was found.
    longest_limit_tried: int | None
    planned_steps: int | None
    estimated_seconds: float | None  # of the whole run


@dataclass(frozen=True)
class Preflight:
    """A review of a reward, and of the trainer if there is one. No finding is no proof."""

    findings: tuple[Finding, ...] = ()  # the worst first
    functions: tuple[FunctionSummary, ...] = ()
    full_marks: str | None = None  # the best-paid completion that was found for one of the rows
    answer_column: str | None = None
    sample: SampleSummary | None = None
    tried: Mapping[str, int] = field(default_factory=dict)  # the completions scored, by stage
    not_checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether no finding is critical."""
        return all(finding.severity != "critical" for finding in self.findings)
