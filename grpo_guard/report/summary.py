"""The summary of a run: all that a report says, as numbers and records. `builder.py` makes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_guard.audit.prompt_ledger import PromptLedger, PromptStatus
from grpo_guard.behaviors.types import Explanation
from grpo_guard.detect.causes import is_evidence_against
from grpo_guard.detect.kinds import DOUBTFUL_GAIN, LEARNING
from grpo_guard.detect.registry import has_entry, kind_of
from grpo_guard.detect.verdict import cleared_findings, open_findings, verdict_of
from grpo_guard.records import Action, ActionKind, AuditPack, CommandReply, Finding, PostMortem, Score, Verdict
from grpo_guard.report.extension import SectionSummary
from grpo_guard.report.trends import StepCurves, Trend
from grpo_guard.stats.forecast import Forecast
from grpo_guard.store.run_info import RunInfo

_ABOUT_THE_REWARD = ("reward_shift", "kl_limits_reward")
CRASHED = "crashed"


@dataclass(frozen=True)
class Problem:
    """An open warning or critical finding that no other explains, with those that it explains."""

    finding: Finding
    symptoms: tuple[Finding, ...]

    @property
    def leads(self) -> bool:
        """Whether it belongs in the headline: it is critical, a known cause, evidence against the run, or a crash."""
        finding = self.finding
        kind = kind_of(finding)
        is_cause = bool(self.symptoms or (kind and kind.symptoms))
        return finding.severity == "critical" or is_cause or is_evidence_against(finding) or finding.kind == CRASHED

    @property
    def is_critical(self) -> bool:
        """Whether it, or one of its symptoms, decides the verdict."""
        return any(finding.severity == "critical" for finding in (self.finding, *self.symptoms))


@dataclass(frozen=True)
class FindingSummary:
    """A run's findings, sorted by what they mean to a reader, and the verdict that they give."""

    verdict: Verdict
    nested: tuple[Problem, ...]  # the open warnings and critical findings, the most important first
    learning: Finding | None  # the evidence that the run learns
    doubt: Finding | None  # in its place: why the reward does not make the run healthy
    reward_notes: tuple[Finding, ...]  # what else than the policy sets its level: a change of task, or the KL target
    benign: tuple[Finding, ...]  # what looks alarming and is normal
    cleared: tuple[Finding, ...]  # earlier problems

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "FindingSummary":
        """From the latest state of each finding."""
        findings = tuple(findings)
        problems, reward_notes, benign = [], [], []
        learning = doubt = None
        for finding in open_findings(findings):
            if finding.kind == LEARNING and learning is None:
                learning = finding
            if finding.severity != "info":
                problems.append(finding)
            elif finding.kind == DOUBTFUL_GAIN:
                doubt = finding
            elif finding.kind in _ABOUT_THE_REWARD:
                reward_notes.append(finding)
            elif finding.kind != LEARNING and finding.explained_by is None:  # what a fault brings about is not normal
                benign.append(finding)
        return cls(
            verdict=verdict_of(findings),
            nested=_nested(problems),
            learning=learning,
            doubt=doubt,
            reward_notes=tuple(reward_notes),
            benign=tuple(benign),
            cleared=tuple(cleared_findings(findings)),
        )

    @property
    def problems(self) -> tuple[Finding, ...]:
        """The same as `nested` in one row, with each cause before its symptoms."""
        return tuple(finding for problem in self.nested for finding in (problem.finding, *problem.symptoms))

    @property
    def kinds_with_entries(self) -> list[str]:
        """The kinds that a report tells of and the manual describes, the most important first."""
        doubts = (self.doubt,) if self.doubt and self.verdict == "unclear" else ()
        shown = (*self.problems, *doubts, *self.reward_notes, *self.cleared, *self.benign)
        return list(dict.fromkeys(finding.kind for finding in shown if has_entry(finding.kind, finding.subject)))

    def open_at(self, step: int) -> list[Finding]:
        """The warnings and critical findings that held at a step, such as that of a stop."""
        findings = []
        for finding in (*self.problems, *self.cleared):
            if finding.onset_step <= step and (finding.cleared_step is None or step <= finding.cleared_step):
                findings.append(finding)
        return findings

    @property
    def lead(self) -> Finding | None:
        """The finding that the headline is about, if any deserves that."""
        if self.nested and self.nested[0].leads:
            return self.nested[0].finding
        return None


def _nested(problems: Sequence[Finding]) -> tuple[Problem, ...]:
    """Each symptom goes under the first finding of the kind that explains it. Otherwise the order is kept."""
    causes = {finding.kind for finding in problems if finding.explained_by is None}
    symptoms: dict[str | None, list[Finding]] = {}
    heads = []
    for finding in problems:
        if finding.explained_by in causes:
            symptoms.setdefault(finding.explained_by, []).append(finding)
        else:
            heads.append(finding)
    nested = [Problem(finding, tuple(symptoms.pop(finding.kind, ()))) for finding in heads]
    return tuple(sorted(nested, key=lambda problem: (not problem.is_critical, not problem.leads)))


@dataclass(frozen=True)
class ActionSummary:
    """What the guard did to a run, or in a dry run would have done."""

    counts: Mapping[tuple[ActionKind, bool], int]  # by kind, and by whether it was applied
    latest: tuple[Action, ...]
    interventions: tuple[Action, ...]  # the latest stops and rollbacks
    vetoes: tuple[Action, ...]  # the first ones

    @property
    def left_out(self) -> int:
        """How many actions came before `latest`."""
        return sum(self.counts.values()) - len(self.latest)


@dataclass(frozen=True)
class ColumnValueSummary:
    """The groups that share one value of the dataset column that `group_by` names."""

    value: str | None  # None for all the values that came after the limit was reached
    groups: int
    reward_at_first: float | None
    reward_lately: float | None
    tied_lately: float | None  # the share of zero-variance groups


@dataclass(frozen=True)
class ScoreSummary:
    """One named score over a run's evaluations."""

    first_step: int
    first: Score
    latest_step: int
    latest: Score
    trend: Trend


@dataclass(frozen=True)
class EvalRewardSummary:
    """The mean reward of the rollouts of each evaluation."""

    latest_step: int
    latest: float | None
    rollouts: int  # those of the latest evaluation that were scored
    trend: Trend


@dataclass(frozen=True)
class PromptSummary:
    """How many prompts always tie, and what they cost."""

    totals: Mapping[PromptStatus, tuple[int, int]]  # prompts and completion tokens, by status
    complete: bool  # False if only the first prompts were followed
    min_groups: int  # how often a prompt must have tied to count as always tied

    @classmethod
    def of(cls, ledger: PromptLedger) -> "PromptSummary":
        """The totals of a ledger as it stands."""
        return cls(ledger.totals(), ledger.complete, ledger.min_groups)


@dataclass(frozen=True)
class Timing:
    """Where a run's time has gone, in seconds."""

    by_phase: Mapping[str, float]  # summed over the steps
    recent_step: float | None  # the mean of the newest steps

    @property
    def total(self) -> float:
        """Of all the steps."""
        return sum(self.by_phase.values())


@dataclass(frozen=True)
class LogSource:
    """The log or run folder that a diagnosis read."""

    path: Path
    format: str
    rows: int  # those that have a reward
    rows_are_completions: bool
    first_step: int | None
    last_step: int | None
    settings: Mapping[str, object]  # as far as the log states them
    notes: tuple[str, ...]  # what the reader left out or had to assume


@dataclass(frozen=True)
class RunSummary:
    """A live run, a stored run or a foreign log, as it stands. Its size does not grow with the run.

    The Markdown report, the plot, the HTML page and the terminal text are all rendered from it. A foreign log has
    only steps, so the fields that come from other records are empty.
    """

    info: RunInfo | None  # None for a foreign log
    source: LogSource | None  # None unless it was diagnosed
    findings: FindingSummary
    not_checked: Mapping[str, str]  # why, by kind of finding
    steps: int  # how many the records hold
    last_step: int
    planned_steps: int | None
    metrics: Mapping[str, Trend]  # by name in METRICS; one that was never measured has an empty trend
    functions: Mapping[str, Trend]  # each reward function's score
    observers: frozenset[str]  # the functions whose weight is 0
    checks: Mapping[str, Trend]  # each independent check's score
    kl_is_placeholder: bool  # it was only ever logged as exactly 0, so its trend is empty
    step_curves: StepCurves | None  # only if the builder was asked for them
    forecast: Forecast | None  # of the reward, while the run goes on
    timing: Timing
    rollouts: int  # of the training rounds
    unscored_rollouts: int
    group_by: str | None
    column_values: tuple[ColumnValueSummary, ...]  # the lowest recent reward first
    prompts: PromptSummary
    scores: Mapping[str, ScoreSummary]
    eval_reward: EvalRewardSummary | None
    actions: ActionSummary
    commands: tuple[CommandReply, ...]  # the latest, oldest first, the refused ones too
    postmortem: PostMortem | None  # the latest
    audit: AuditPack | None  # the latest
    explanation: Explanation | None  # the latest, cut down to what a report shows
    sections: tuple[SectionSummary, ...]  # the plug-ins'
