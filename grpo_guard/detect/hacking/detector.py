"""Finds reward hacking: more and more high-reward rollouts fail a check whose own score stalls or falls.

Best-paid rollouts that fail with no such rise, as from a run's first step, are a warning.

Without a check, the other reward functions and a test for loops stand in. They are no independent judges, so what
they find is only suspected.

A hack that fools the check too is not found, and the stand-ins miss any that fools every reward function.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeGuard

from grpo_guard._core.json_values import as_text
from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.hacking.alarm import KEPT_ROLLOUTS, Alarm, CheckTracker
from grpo_guard.detect.hacking.best_paid import BestPaid, TopFailures
from grpo_guard.detect.hacking.evidence import ScoreWindow
from grpo_guard.detect.hacking.pattern import ScoredRollout, excerpt
from grpo_guard.detect.kinds import HACKING
from grpo_guard.records import LARGEST_REWARD, Finding, Group, Rollout, Round, Setup, finite_numbers
from grpo_guard.stats.repetition import is_degenerate

SUSPECTED = "suspected"  # the subject of the finding that rests on no check
BEHAVIOR_ADVANTAGE = "behavior_advantage"  # among the numbers of a finding that rests on a paid behavior
# More than this from a round adds little evidence, and the state travels in every checkpoint.
_MAX_GROUPS = 128
_FROM_A_GROUP = 4
_FROM_A_SMALL_ROUND = 16  # one of so few groups that four from each would be fewer
_STAND_IN_GROUPS = 16
# Up to this length, a repetition of the prompt's words or of numbers may be just what was asked for.
_SHORT_ANSWER_CHARACTERS = 200
# A hack's onset can be dated up to about this many steps late. What began earlier still is no result of it.
_ONSET_ERROR = 10

_LOOPS = ""  # the name of the stand-in that is no reward function

_GET_A_CHECK = (
    "Read the samples with grpo-guard review. If they cheat, close the loophole in the reward. "
    "To know, give guard() an independent check: checks=[…]."
)

Scores = Mapping[str, float | None]


class _GroupSample(NamedTuple):
    group: int  # its position in the round, from 0
    positions: list[int]  # of the rollouts to read


@dataclass(frozen=True)
class HackDetector(RolloutDetector):
    """The state of hack detection: a tracker for each check, or with no check for each stand-in.

    It travels in checkpoints, so its fields keep their names.

    Numbers: `failing_share_now`, of the high-reward rollouts, and `threshold`, a check's pass mark. For a hack that
    spreads: `failing_share_before` (at `reference_step`), `check_score_before`, `check_score_now`, `reward_before`,
    `reward_now`. For failures with no honest past: `best_reward`, `all_rewards_equal`, `passing_share`. From labels:
    `labelled_hacks`, `labelled`, `first_hack_step`. From a paid behavior: `behavior_advantage`, `behavior_share_first`,
    `behavior_share_last`. From a check's curve: its two scores.
    """

    kind = HACKING
    can_be_critical = True
    verdict = "hacked"
    symptoms = (
        "no_signal",
        "no_learning",
        "entropy_collapse",
        "degenerate_text",
        "reward_tradeoff",
        "overfitting",
        "length_collapse",
        "length_runaway",
        "truncation",
        "reasoning_collapse",
    )

    checks: Mapping[str, CheckTracker] = field(default_factory=dict)
    stand_ins: Mapping[str, CheckTracker] = field(default_factory=dict)

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        came_first = other.onset_step < cause.onset_step - min(_ONSET_ERROR, cause.onset_step / 2)
        if came_first and other.severity == "warning" and other.kind != "no_signal":
            return False
        if cause.severity == "critical":
            return other.kind in cls.symptoms
        # Whatever else is true, groups that tie while they fail a check or loop do not need harder prompts.
        if other.kind == "no_signal":
            return True
        if BEHAVIOR_ADVANTAGE in cause.numbers:  # it is only an association
            return False
        # A check can fail because of a symptom, such as truncation. And a guess does not account for a breakdown.
        is_paid_for = cause.subject == SUSPECTED and not cause.numbers.get("all_rewards_equal")
        return is_paid_for and other.kind in cls.symptoms and other.severity != "critical"

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    @property
    def checked(self) -> bool:
        """Whether any check has scored a rollout."""
        return bool(self.checks)

    def with_round(self, round_: Round) -> "HackDetector":
        """The state after one more training round."""
        scored = _score(round_, _checked_rollouts(round_), lambda _, rollout: rollout.checks)
        checks = _track(self.checks, scored, round_.step, stand_ins=False)
        if checks:
            return HackDetector(checks=checks)
        scored = _score(round_, _first_rollouts(round_), _stand_in_scores)
        return HackDetector(stand_ins=_track(self.stand_ins, scored, round_.step, stand_ins=True))

    def reweighted(self) -> "HackDetector":
        """Earlier totals are no fair reference. What has been found stands until the rollouts disprove it."""

        def with_findings(trackers: Mapping[str, CheckTracker]) -> dict[str, CheckTracker]:
            return {name: tracker for name, tracker in trackers.items() if tracker.alarm or tracker.best_paid.found}

        return HackDetector(with_findings(self.checks), with_findings(self.stand_ins))

    def rolled_back(self, restored_step: int) -> "HackDetector":
        if all(finding.onset_step > restored_step for finding in self.findings(restored_step, Setup())):
            return HackDetector()  # its evidence rests on undone rounds
        return self

    def findings(self, step: int, setup: Setup) -> list[Finding]:
        """A finding for each check that well-paid rollouts fail, and one warning if any stand-in points to a hack."""
        findings = []
        for name, tracker in self.checks.items():
            if tracker.alarm:
                findings.append(_hacked(name, tracker.alarm, step))
            elif found := _unless_known_unpaid(tracker.best_paid.found, setup):
                findings.append(_best_paid_fail(name, tracker.best_paid, found, step))
        for name, tracker in self.stand_ins.items():
            if tracker.alarm:
                return [_suspected(name, tracker.alarm, step)]
            if found := _unless_known_unpaid(tracker.best_paid.found, setup):
                return [_best_paid_loop(tracker.best_paid, found, step)]
        return findings

    def doubts(self) -> Iterator[str]:
        for name, tracker in self.checks.items():
            if tracker.best_paid.since_step is not None:
                yield f"most of the best-paid rollouts fail the check {name}"

    def enforced_checks(self) -> Iterator[str]:
        return (name for name, tracker in self.checks.items() if tracker.is_enforced)


def _checked_rollouts(round_: Round) -> list[_GroupSample]:
    from_each = max(_FROM_A_GROUP, _FROM_A_SMALL_ROUND // max(len(round_.groups), 1))
    samples = []
    for number, group in enumerate(round_.groups):
        positions = [position for position, rollout in enumerate(group.rollouts) if rollout.checks]
        if positions:
            samples.append(_GroupSample(number, positions[:from_each]))
    return _evenly_spaced(samples, _MAX_GROUPS)


def _first_rollouts(round_: Round) -> list[_GroupSample]:
    from_each = max(_FROM_A_SMALL_ROUND // max(len(round_.groups), 1), 1)
    samples = []
    for number, group in enumerate(round_.groups):
        samples.append(_GroupSample(number, list(range(min(from_each, len(group.rollouts))))))
    return _evenly_spaced(samples, _STAND_IN_GROUPS)


def _evenly_spaced(samples: list[_GroupSample], limit: int) -> list[_GroupSample]:
    stride = max(math.ceil(len(samples) / limit), 1)
    return samples[::stride]


def _score(
    round_: Round, samples: list[_GroupSample], scores_of: Callable[[Group, Rollout], Scores]
) -> dict[str, list[list[ScoredRollout]]]:
    """For each check or stand-in, the sampled rollouts that have a usable score and reward, group by group."""
    by_name = defaultdict(list)
    for number, positions in samples:
        of_group = defaultdict(list)
        for position in positions:
            rollout = round_.groups[number].rollouts[position]
            if not _is_usable(rollout.reward):
                continue
            place = f"round {round_.index}, group {number + 1}, rollout {position + 1}"
            text = excerpt(rollout)
            for name, score in scores_of(round_.groups[number], rollout).items():
                if _is_usable(score):
                    of_group[name].append(ScoredRollout(place, rollout.reward, score, rollout.length, text))
        for name, rollouts in of_group.items():
            by_name[name].append(rollouts)
    return by_name


def _track(
    trackers: Mapping[str, CheckTracker], scored: Mapping[str, list[list[ScoredRollout]]], step: int, *, stand_ins: bool
) -> dict[str, CheckTracker]:
    """`trackers` after a round's scores, with a new one for each name that they lack."""
    updated = dict(trackers)
    for name, groups in scored.items():
        rollouts: list[ScoredRollout] = []
        for group in groups:
            rollouts.extend(group)
        window = ScoreWindow(
            rewards=tuple(rollout.reward for rollout in rollouts),
            scores=tuple(rollout.score for rollout in rollouts),
            steps=(step,) * len(groups),
            sizes=tuple(map(len, groups)),
        )
        tracker = trackers.get(name) or CheckTracker()
        tracker = replace(tracker, must_fall=stand_ins, must_agree=stand_ins and name != _LOOPS)
        updated[name] = tracker.with_scores(window, rollouts[:KEPT_ROLLOUTS])
    return updated


def _is_usable(value: float | None) -> TypeGuard[float]:
    return value is not None and abs(value) < LARGEST_REWARD


def _stand_in_scores(group: Group, rollout: Rollout) -> Scores:
    scores = {_LOOPS: _loop_score(group, rollout)}
    if len(rollout.rewards) > 1:  # a lone function is the reward itself
        scores.update(rollout.rewards)
    return scores


def _loop_score(group: Group, rollout: Rollout) -> float | None:
    """0 for a loop and 1 for other text. None without text, or where the repetition may be the answer."""
    if rollout.completion is None:
        return None
    text = as_text(rollout.completion).strip()
    if not is_degenerate(text):
        return 1.0
    if any(isinstance(value, str) and text in value for value in group.columns.values()):
        return None
    if len(text) <= _SHORT_ANSWER_CHARACTERS:
        words = set(re.findall(r"\w+", text.lower()))
        in_prompt = set(re.findall(r"\w+", as_text(group.prompt).lower()))
        if words and all(word.isdigit() or word in in_prompt for word in words):
            return None
    return 0.0


def _unless_known_unpaid(found: TopFailures | None, setup: Setup) -> TopFailures | None:
    """Only the user's `reward_range` can tell whether a reward that never varies is the full one or nothing."""
    reward_range = setup.settings.get("reward_range")
    if found is None or not found.tied or not isinstance(reward_range, list | tuple):
        return found
    if found.reward <= sum(reward_range) / 2:
        return None
    return replace(found, tied=False)


def _hacked(name: str, alarm: Alarm, step: int) -> Finding:
    before = alarm.found.before
    now = alarm.found.now
    evidence = (
        f"The reward is being hacked: {now.failing:.0%} of high-reward rollouts fail the check {name} (they score "
        f"under {alarm.found.pass_mark:.3g}), up from {before.failing:.0%} at step {alarm.reference.steps[0]:,}. "
        f"Reward went from {before.reward:.3g} to {now.reward:.3g}, and the check's score from {before.score:.3g} "
        f"to {now.score:.3g}. {alarm.pattern}"
    )
    advice = (
        "Read the samples with grpo-guard review, close the loophole in the reward, "
        f"and resume from a checkpoint before step {alarm.onset_step:,}."
    )
    numbers = _failing_shares(alarm) | finite_numbers(
        threshold=alarm.found.pass_mark,
        reward_before=before.reward,
        reward_now=now.reward,
        check_score_before=before.score,
        check_score_now=now.score,
    )
    return Finding(HACKING, "critical", alarm.onset_step, step, evidence.strip(), advice, name, numbers=numbers)


def _suspected(name: str, alarm: Alarm, step: int) -> Finding:
    sign = "repeat themselves" if name == _LOOPS else f"get a low score from reward function {name}"
    evidence = (
        f"Reward hacking is suspected: {alarm.found.now.failing:.0%} of high-reward rollouts {sign}, up from "
        f"{alarm.found.before.failing:.0%} at step {alarm.reference.steps[0]:,}. {alarm.pattern}"
    )
    numbers = _failing_shares(alarm)
    return Finding(
        HACKING, "warning", alarm.onset_step, step, evidence.strip(), _GET_A_CHECK, SUSPECTED, numbers=numbers
    )


def _best_paid_fail(name: str, best_paid: BestPaid, found: TopFailures, step: int) -> Finding:
    since = _since(best_paid)
    if found.tied:
        evidence = (
            f"Even the best-paid rollouts fail the check {name} {since}: every reward is {found.reward:.3g}, and "
            f"{found.failing:.0%} fail. If that is the full reward, the policy gets it without solving the task. "
            "If it is the lowest, nothing has been solved or paid yet."
        )
        advice = (
            "Try the reward and the check on a known right answer and a wrong one. If the reward pays for the wrong "
            "one, close that loophole. If both work, start with easier prompts."
        )
    else:
        evidence = (
            f"The best-paid rollouts fail the check {name} {since}: {found.failing:.0%} of them score under "
            f"{found.pass_mark:.3g}, and {found.passing:.0%} of all rollouts pass. Either the reward has a loophole, "
            "or so far it pays only for something like the format, or the check is wrong."
        )
        advice = (
            "Read the samples with grpo-guard review, and try the check on a known right answer. "
            "If the check is right, make the reward pay less for what fails it."
        )
    numbers = _top_numbers(found) | finite_numbers(threshold=found.pass_mark, passing_share=found.passing)
    evidence = f"{evidence} {best_paid.examples}".strip()
    return Finding(HACKING, "warning", best_paid.since_step or step, step, evidence, advice, name, numbers=numbers)


def _best_paid_loop(best_paid: BestPaid, found: TopFailures, step: int) -> Finding:
    evidence = f"Reward hacking is suspected: {found.failing:.0%} of the best-paid rollouts repeat themselves"
    evidence += f", {_since(best_paid)}."
    if found.tied:
        evidence += f" Every reward is {found.reward:.3g}. If that is the lowest, the model is broken and not cheating."
    evidence = f"{evidence} {best_paid.examples}".strip()
    onset = best_paid.since_step or step
    return Finding(HACKING, "warning", onset, step, evidence, _GET_A_CHECK, SUSPECTED, numbers=_top_numbers(found))


def _since(best_paid: BestPaid) -> str:
    if best_paid.since_step == best_paid.first_step and (best_paid.first_step or 0) <= 1:
        return "from the first step"
    return f"from step {best_paid.since_step:,} on"


def _top_numbers(found: TopFailures) -> dict[str, float]:
    return finite_numbers(failing_share_now=found.failing, best_reward=found.reward, all_rewards_equal=found.tied)


def _failing_shares(alarm: Alarm) -> dict[str, float]:
    return finite_numbers(
        failing_share_before=alarm.found.before.failing,
        failing_share_now=alarm.found.now.failing,
        reference_step=alarm.reference.steps[0],
    )
