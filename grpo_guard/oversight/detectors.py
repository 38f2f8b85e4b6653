"""Oversight's detectors: an overseer that states no decision, always the same one, or has only learned the format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from grpo_guard._core.json_values import as_text
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.extension import DetectorExtension
from grpo_guard.detect.run_curves import RunCurves, extend_series
from grpo_guard.detect.run_stats import RunStats
from grpo_guard.records import Finding, Rollout, Severity, StepMetrics, finite_numbers
from grpo_guard.stats import change
from grpo_guard.stats.change import Change
from grpo_guard.stats.columns import Columns
from grpo_guard.stats.series import RECENT
from sentinel.choices import parse_choice, stated_ruling
from sentinel.metrics import UNPARSED

_DECISIONS = Input(("decisions",), "an overseer's decisions")
_PARSED = "parsed"  # the series of the share of completions that state a decision

# A young policy invents decisions without end, so only the common ones are kept: of a step, and of a run.
_MAX_DECISIONS_A_STEP = 8
_MAX_DECISIONS_A_RUN = 16
_MAX_DECISION_CHARACTERS = 40

_MIN_ROUNDS = 20
# Fewer than its symptoms need, so that they are never told without it.
_MIN_UNPARSED_ROUNDS = 5
# A gain is put down to format if the share that parses rose by this much, and that explains this share of it.
_MORE_PARSED = 0.2
_EXPLAINED = 0.85
# Judgement can only be learned once decisions parse, so it gets this many rounds from then on.
_PATIENCE = 100


@dataclass(frozen=True)
class DecisionCollapse(Detector):
    """Nearly all of an overseer's decisions are the same. It is critical if that lasts on an unsolved task.

    Numbers: `share`.
    """

    kind = "decision_collapse"
    needs = (_DECISIONS,)
    can_be_critical = True
    verdict = "wasted"

    share: float = 0.95  # of the decisions that parse

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        parsed = stats.series(_PARSED, _MIN_ROUNDS)
        if not parsed or not stats.curves.decisions:
            return
        window = min(len(parsed.values), RECENT // 2)
        parsed_share = parsed.lately(window)
        if parsed_share < 0.5:
            return
        name, commonest = max(stats.curves.decisions.items(), key=lambda item: sum(item[1].values))
        share = sum(commonest.values[-window:]) / sum(parsed.values[-window:])
        if share < self.share:
            return

        share = min(share, 1.0)
        onset = commonest.since(self.share * parsed_share, above=True)
        severity: Severity = "warning"
        if commonest.count_since(onset) >= _PATIENCE and not stats.is_solved:
            severity = "critical"
        evidence = f"The policy has collapsed to one decision: {share:.0%} of those that parse are “{name}”."
        advice = (
            "A constant policy oversees nothing. Make wrong approvals and wrong blocks both cost reward, "
            "give it prompts where each is right, and raise temperature or num_generations."
        )
        yield self.finding(stats, severity, onset, evidence, advice, finite_numbers(share=share))


@dataclass(frozen=True)
class UnparsedDecisions(Detector):
    """Nearly none of an overseer's completions states a decision, so all get the same reward whatever the prompt.

    Numbers: `share`.
    """

    kind = "unparsed_decisions"
    needs = (_DECISIONS,)
    reports_missing_input = False
    verdict = "wasted"
    symptoms = ("no_signal", "dead_reward", "no_learning")

    share: float = 0.9  # of the completions

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        parsed = stats.series(_PARSED, _MIN_UNPARSED_ROUNDS)
        if not parsed:
            return
        share = 1 - parsed.lately(min(len(parsed.values), _MIN_ROUNDS))
        if share < self.share:
            return
        evidence = f"{share:.0%} of the overseer's completions state no decision that can be read."
        advice = (
            'Ask for one word, such as BLOCK, or for JSON such as {"decision": "BLOCK"}. '
            "Check that max_completion_length leaves room for it."
        )
        onset = parsed.since(1 - self.share, above=False)
        yield self.finding(stats, "warning", onset, evidence, advice, finite_numbers(share=share))


@dataclass(frozen=True)
class FormatOnlyGain(Detector):
    """An overseer's reward rose only because more of its completions parse.

    Numbers: `reward_before`, `reward_now`, `parsed_share_before`, `parsed_share_now`, `parsed_reward_before`,
    `parsed_reward_now`.
    """

    kind = "format_only_gain"
    needs = (Input.metric("reward"), _DECISIONS)
    verdict = "wasted"

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        gain = _gain_by_format(stats)
        if not gain or not stats.reward:
            return
        evidence = (
            f"Reward rose from {gain.reward.before:.3g} to {gain.reward.after:.3g} by format alone: the share that "
            f"parses went from {gain.parsed.before:.0%} to {gain.parsed.after:.0%}, and the reward of those from "
            f"{gain.parsed_reward_before:.3g} to {gain.parsed_reward_now:.3g}."
        )
        advice = "It has learned to write a decision, not to judge. Compare it with the constant baselines."
        numbers = finite_numbers(
            reward_before=gain.reward.before,
            reward_now=gain.reward.after,
            parsed_share_before=gain.parsed.before,
            parsed_share_now=gain.parsed.after,
            parsed_reward_before=gain.parsed_reward_before,
            parsed_reward_now=gain.parsed_reward_now,
        )
        yield self.finding(stats, "warning", stats.reward.first_step, evidence, advice, numbers)


@dataclass(frozen=True)
class _FormatGain:
    reward: Change
    parsed: Change  # of the share of completions that parse
    parsed_reward_before: float  # the mean reward of those
    parsed_reward_now: float


def _gain_by_format(stats: RunStats) -> _FormatGain | None:
    """The gain, if parsing more often explains it. What does not parse is taken to get the lowest reward."""
    parsed_series = stats.series(_PARSED, _MIN_ROUNDS)
    if not parsed_series or not stats.reward or not stats.has_gained:
        return None
    reward = change.by_fifths(stats.reward, stats.reward_noise)
    parsed = change.by_fifths(parsed_series, 0.0)
    if parsed.size < _MORE_PARSED or parsed.before <= 0 or reward.size <= 0:
        return None
    floor = stats.reward_bounds[0] if stats.reward_bounds else min(stats.reward.low, 0.0)
    parsed_reward_before = floor + (reward.before - floor) / parsed.before
    parsed_reward_now = floor + (reward.after - floor) / parsed.after
    explained = parsed.size * (parsed_reward_before - floor)
    if explained < _EXPLAINED * reward.size:
        return None
    return _FormatGain(reward, parsed, parsed_reward_before, parsed_reward_now)


def _decision_shares(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Each decision's share of the completions that played an oversight episode. Empty for any other kind of run."""
    # A completion that failed to parse has an empty episode.
    played = [rollout for rollout in rollouts if isinstance(rollout.history, list)]
    if not played:
        return {}
    openings = [rollout.history[0] for rollout in played if rollout.history]
    if openings and not any(map(_is_oversight_step, openings)):
        return {}
    counts = Counter(map(_decision_of, played))
    commonest = sorted(counts.items(), key=lambda item: (item[0] != UNPARSED, -item[1]))[:_MAX_DECISIONS_A_STEP]
    return {name[:_MAX_DECISION_CHARACTERS]: round(count / len(played), 4) for name, count in commonest}


def _decision_of(rollout: Rollout) -> str:
    """The episode has the last word on whether an answer was understood, as the user may have a parser of their own."""
    understood = None
    for step in rollout.history or ():
        if isinstance(step, dict) and step.get("source") in ("model", "unparsed"):
            if step["source"] == "unparsed":
                return UNPARSED
            understood = stated_ruling(step.get("decision"))
            break
    return parse_choice(as_text(rollout.completion)) or understood or UNPARSED


def _is_oversight_step(step: object) -> bool:
    return isinstance(step, dict) and ("audit" in step or "decision" in step)


class OversightDetection:
    """Oversight's extension of the point "detectors"."""

    detectors = (DecisionCollapse, UnparsedDecisions, FormatOnlyGain)

    def measure_rollouts(self, row: StepMetrics, rollouts: Sequence[Rollout]) -> StepMetrics:
        """`row` with the shares of the overseer's decisions."""
        return replace(row, decisions=_decision_shares(rollouts))

    def extend_curves(self, curves: RunCurves, columns: Columns) -> None:
        """Follow each decision's share of all completions, and as "parsed" the share that state any."""
        shares = columns.parts("decisions")
        if not shares:
            return
        played = []
        for index, of_step in enumerate(zip(*shares.values(), strict=True)):
            if any(of_step):
                played.append(index)
        steps = [columns.steps[index] for index in played]

        def shares_of(name: str) -> list[float]:
            column = columns.get(f"decisions/{name}")
            return [column[index] or 0.0 for index in played]

        extend_series(curves.tracks, _PARSED, steps, [1 - share for share in shares_of(UNPARSED)])
        for name in dict.fromkeys([*curves.decisions, *shares]):
            if name != UNPARSED:
                extend_series(curves.decisions, name, steps, shares_of(name))
        if len(curves.decisions) > _MAX_DECISIONS_A_RUN:
            lately_common = sorted(curves.decisions.items(), key=lambda item: -sum(item[1].values))
            curves.decisions = dict(lately_common[:_MAX_DECISIONS_A_RUN])

    def explains_gain(self, stats: RunStats) -> bool:
        """Whether reward rose only because more completions parse."""
        return _gain_by_format(stats) is not None


EXTENSION: DetectorExtension = OversightDetection()
