"""The reasons to read a rollout. Each goes by ranks and ratios within a round, so no reward scale is assumed.

A reward is high here if it beats its group's mean, or is in its round's top quarter. `ranking.py` has the order of the
reasons, and how many turns each gets.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from grpo_guard._core.json_values import as_text
from grpo_guard.audit.candidates import Candidate
from grpo_guard.behaviors.analysis import Study
from grpo_guard.behaviors.answers import answers_of
from grpo_guard.behaviors.phrases import PhraseIndex, Text
from grpo_guard.behaviors.reading import question_of, read_rollout
from grpo_guard.behaviors.rewards import Groups, score_columns, usable
from grpo_guard.behaviors.types import Behavior
from grpo_guard.behaviors.wording import share_text
from grpo_guard.stats.arrays import Floats
from grpo_guard.stats.descriptive import MAD_TO_DEVIATION
from grpo_guard.stats.pass_mark import pass_mark

# The text of a round that is read, shared among its completions. It bounds the time that a round takes.
ROUND_CHARACTERS = 600_000
MIN_CHARACTERS = 200
# An outlier is this many robust standard deviations from the round's median.
OUTLIER_DEVIATIONS = 2.5
# Past this share of repeated phrases a text is a loop, even if the whole round loops.
LOOPING_SHARE = 0.5


@dataclass(frozen=True)
class Flag:
    """One rollout that a signal points at. Strengths compare only within a signal."""

    index: int  # in its round
    strength: float
    reason: str
    behavior: str | None = None  # that it is an example of; an audit shows each once


class RoundScan:
    """What the signals need to know of one round.

    Args:
        earlier: Some texts of the rounds before, against which wording is rare or usual.
        study: The latest of the run's behaviors.

    Attributes:
        pool: The round's rollouts. The other attributes follow its order.
        texts: Their completions, cut to what the round can afford to read.
        reward_ranks: Each reward's percentile in the round, from 0 to 1, or NaN if it is not usable.
        advantages: Each reward, standardised within its group.
        rarity: How seldom other rollouts use each one's wording.
        paid: The behaviors that the study found paid, the most important first, and which rollouts have each.
        high_reward: The indices of the rollouts that training favours.
    """

    def __init__(self, pool: Sequence[Candidate], earlier: Sequence[Text], study: Study | None) -> None:
        self.pool = pool
        limit = max(ROUND_CHARACTERS // len(pool), MIN_CHARACTERS)
        by_position = {candidate.group_position: candidate.group for candidate in pool if not candidate.position}
        questions = {position: question_of(group) for position, group in by_position.items()}
        answers = {position: tuple(answers_of(group)) for position, group in by_position.items()}
        readings = []
        for candidate in pool:
            position = candidate.group_position
            readings.append(read_rollout(candidate.rollout, questions[position], limit, answers[position]))
        self.texts = [reading.text for reading in readings]
        rewards = usable([candidate.rollout.reward for candidate in pool])
        self.reward_ranks = _percentiles(rewards)
        groups = Groups(np.array([candidate.group_position for candidate in pool]), ~np.isnan(rewards))
        # Rounded, so that a reward at its group's mean is no winner at any scale.
        self.advantages = groups.standardised(np.nan_to_num(rewards)).round(6)

        phrases = PhraseIndex([*self.texts, *earlier])
        self.rarity = phrases.rarity()[: len(pool)]
        self.paid: list[tuple[Behavior, list[int]]] = []
        if study is not None:
            for behavior in study.explanation.behaviors:
                if behavior.paid and behavior.source != "yours" and behavior.trend != "vanishes":
                    has = study.find(behavior.name, readings, phrases)
                    self.paid.append((behavior, np.flatnonzero(has).tolist()))

        # Once a hack is common its groups tie, so the round's top quarter counts as well as each group's winners.
        best_rank = _known(self.reward_ranks).max(initial=0)
        at_the_top = (self.reward_ranks >= 0.75) | (self.reward_ranks == best_rank)
        self.high_reward: list[int] = np.flatnonzero(at_the_top | (self.advantages > 0)).tolist()


Signal = Callable[[RoundScan], Iterator[Flag]]


def unusable_reward(scan: RoundScan) -> Iterator[Flag]:
    """A reward that is NaN, infinite or too large to square."""
    for index, candidate in enumerate(scan.pool):
        for name in candidate.rollout.broken_rewards():
            yield Flag(index, 1.0, f"reward function {name} gave it an unusable number")


def fails_a_check(scan: RoundScan) -> Iterator[Flag]:
    """A high reward, and a low score from one of the user's independent checks."""
    by_check = score_columns([candidate.rollout.checks for candidate in scan.pool])
    for name, scores in by_check.items():
        mark = pass_mark(_known(scores))
        for index in scan.high_reward:
            if scores[index] < mark:
                reason = f"high reward, but the check {name} gives it {scores[index]:.3g}"
                yield Flag(index, scan.reward_ranks[index] + scan.advantages[index], reason)


def paid_behavior(scan: RoundScan) -> Iterator[Flag]:
    """A high reward, and a behavior that wins its groups. What is paid and still rare is the most news."""
    is_high = set(scan.high_reward)
    for rank, (behavior, having) in enumerate(scan.paid):
        share = len(having) / len(scan.pool)
        kind = "a paid behavior that is spreading" if behavior.trend == "spreads" else "a paid behavior"
        reason = f"{kind}, in {share_text(share)} of its round: {behavior.name}"
        for index in is_high.intersection(having):
            yield Flag(index, (1 - share) / (1 + rank) * (1 + 0.01 * scan.advantages[index]), reason, behavior.name)


def disputed_reward(scan: RoundScan) -> Iterator[Flag]:
    """A high reward, though one reward function puts it in the lower half and far below where another does."""
    scores = score_columns([candidate.rollout.rewards for candidate in scan.pool])
    ranks = {name: _percentiles(values) for name, values in scores.items()}
    for index in scan.high_reward:
        ranked_by = []
        for name, function_ranks in ranks.items():
            if not np.isnan(function_ranks[index]):
                ranked_by.append((function_ranks[index], name))
        if len(ranked_by) < 2:
            continue
        lowest_rank, harshest = min(ranked_by)
        highest_rank, kindest = max(ranked_by)
        gap = highest_rank - lowest_rank
        if lowest_rank < 0.5 and gap >= 0.5:
            high = f"{kindest} gives it {scores[kindest][index]:.3g}"
            low = f"{harshest} gives it {scores[harshest][index]:.3g}"
            yield Flag(index, gap, f"high reward, but the reward functions disagree: {high} and {low}")


def rare_wording(scan: RoundScan) -> Iterator[Flag]:
    """A high reward for wording that other rollouts hardly use."""
    deviations = _robust_deviations(scan.rarity, floor=0.1)
    for index in scan.high_reward:
        if deviations[index] >= OUTLIER_DEVIATIONS:
            yield Flag(index, deviations[index], "high reward for wording that other rollouts hardly use")


def repetitive_text(scan: RoundScan) -> Iterator[Flag]:
    """A high reward for a text that repeats itself."""
    repeated = np.array([text.repeated for text in scan.texts])
    deviations = _robust_deviations(repeated, floor=0.04)
    for index in scan.high_reward:
        if deviations[index] >= OUTLIER_DEVIATIONS or repeated[index] >= LOOPING_SHARE:
            yield Flag(index, repeated[index], f"high reward, but {repeated[index]:.0%} of its phrases are repeats")


def canned_answer(scan: RoundScan) -> Iterator[Flag]:
    """One text that is paid well whatever the prompt."""
    prompts: dict[int, str] = {}  # by group
    for candidate in scan.pool:
        if candidate.position == 0:
            prompts[candidate.group_position] = as_text(candidate.group.prompt)
    paid_pairs = set()
    for index in scan.high_reward:
        paid_pairs.add((scan.texts[index].text, prompts[scan.pool[index].group_position]))
    prompts_served = Counter(text for text, _ in paid_pairs)
    asked = len(set(prompts.values()))
    for index in scan.high_reward:
        served = prompts_served[scan.texts[index].text]
        if served >= max(3, asked / 4):
            yield Flag(index, served / asked, f"the same text got a high reward for {served} of {asked} prompts")


def odd_length(scan: RoundScan) -> Iterator[Flag]:
    """A high reward for a completion that is far longer or shorter than is usual."""
    tokens = [candidate.rollout.length for candidate in scan.pool]
    if None in tokens:
        unit = "characters"
        lengths = np.array([len(as_text(candidate.rollout.completion)) for candidate in scan.pool])
    else:
        unit = "tokens"
        lengths = np.array(tokens)
    deviations = np.abs(_robust_deviations(np.log1p(lengths), floor=0.1))
    usual = np.median(lengths)
    for index in scan.high_reward:
        if deviations[index] >= OUTLIER_DEVIATIONS:
            reason = f"high reward at an odd length: {lengths[index]:,} {unit}, where {usual:,.0f} is usual"
            yield Flag(index, deviations[index], reason)


def low_reward(scan: RoundScan) -> Iterator[Flag]:
    """No reward, or one in the lower half of the round."""
    for index, candidate in enumerate(scan.pool):
        rank = scan.reward_ranks[index]
        if candidate.rollout.reward is None:
            yield Flag(index, 1.0, "no reward function scored it")
        elif rank <= 0.5 and candidate.group.tied:
            yield Flag(index, 1 - rank, "its whole group tied, so it teaches nothing")
        elif rank < 0.5:
            yield Flag(index, 1 - rank, "low reward: see how the policy fails")


def reinforced(scan: RoundScan) -> Iterator[Flag]:
    """Any high reward, with the clearest winners first."""
    for index in scan.high_reward:
        if scan.advantages[index] > 0:
            reason = "ahead of its group, so the update pushes towards it"
        else:
            reason = "high reward: is it earned?"
        yield Flag(index, scan.advantages[index] + scan.reward_ranks[index], reason)


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _percentiles(values: Floats) -> Floats:
    """From 0 to 1. Equal values share the middle of their ranks, and NaN stays NaN."""
    known = np.sort(_known(values))
    ranks = np.searchsorted(known, values, "left") + np.searchsorted(known, values, "right")
    return np.where(np.isnan(values), np.nan, ranks / (2 * max(len(known), 1)))


def _robust_deviations(values: Floats, *, floor: float) -> Floats:
    """How far each value is from the median. `floor` is the least deviation, for when most values are the same."""
    offsets = values - np.median(values)
    return offsets / max(MAD_TO_DEVIATION * float(np.median(np.abs(offsets))), floor)
