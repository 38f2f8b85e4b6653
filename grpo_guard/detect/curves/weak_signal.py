"""What starves a run of its learning signal: zero-variance groups, cut-off completions, a constant reward function."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_guard.detect.advice import either
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.kinds import HACKING
from grpo_guard.detect.run_stats import FAR_FROM_SOLVED, MOSTLY_TIED, NEAR_THE_END, NEARLY_ALL, PATIENCE, RunStats
from grpo_guard.records import Finding, Severity, finite_numbers
from grpo_guard.stats.change import MIN_VALUES
from grpo_guard.stats.series import RECENT, Series

# With so few groups that teach anything, 40 steps hold about two steps' worth of signal.
_STARVED = 0.95
_STARVED_STEPS = 40
_LAST_FEW = 12
_EASIER = ("add easier prompts or partial credit", "raise {num_generations}", "raise {temperature}")


@dataclass(frozen=True)
class NoSignal(Detector):
    """Most groups are zero-variance groups. It is critical if the run has long been stuck with them.

    Numbers: `share`, `reward_now`.
    """

    kind = "no_signal"
    needs = (Input(("tied_share", "reward_std", "grad_norm"), "the share of zero-variance groups"),)
    can_be_critical = True
    verdict = "wasted"

    tied_share: float = MOSTLY_TIED

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        return other.kind == "no_learning"

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        tied = stats.series("tied", MIN_VALUES)
        if not tied:
            return
        share = _recent_share_over(tied, self.tied_share)
        if share is None:
            return
        if stats.curves.tied_is_logged:
            evidence = f"In {share:.0%} of groups all rollouts got the same reward"
        else:
            evidence = f"In {share:.0%} of steps every group tied"
        evidence += f". Such zero-variance groups teach nothing. Reward is about {stats.reward_now:.3g}."
        advice = _advice_for_ties(stats)  # with the likely cause, so that a known one silences it
        severity: Severity = "critical" if stuck_with_tied_groups(stats, self.tied_share) else "warning"
        numbers = finite_numbers(share=share, reward_now=stats.reward_now)
        yield self.finding(stats, severity, tied.since(self.tied_share, above=True), evidence, advice, numbers)


def _advice_for_ties(stats: RunStats) -> str:
    height = stats.reward_height
    if height is not None and stats.may_be_solved:
        shorter = either(stats.setup, "if that is the best there is, use harder prompts", "lower {max_steps}")
        return f"Rollouts are as good as the best so far, so the prompts may be too easy by now. {shorter}"
    if height is not None and height <= 1 - FAR_FROM_SOLVED:
        return f"Rollouts are far under the best, so the prompts seem too hard. {either(stats.setup, *_EASIER)}"
    advice = "The prompts may be too easy or too hard, so read some tied groups. If they are right, use harder prompts."
    return f"{advice} {either(stats.setup, f'otherwise {_EASIER[0]}', *_EASIER[1:])}"


@dataclass(frozen=True)
class Truncation(Detector):
    """Many completions are cut off by the length limit. It is critical if the run has long been stuck with that.

    Numbers: `share`, `length_limit`, and `reward_now` if it has risen all the same.
    """

    kind = "truncation"
    needs = (Input(("truncated_share", "length"), "the share of cut-off completions"),)
    can_be_critical = True
    verdict = "wasted"
    symptoms = ("no_signal", "dead_reward", "no_learning")

    cut_off_share: float = 0.5

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        """Only when nearly all are cut off, and the reward shows no way round that."""
        is_total = cause.numbers.get("share", 0.0) >= NEARLY_ALL and "reward_now" not in cause.numbers
        return is_total and super().explains(cause, other)

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        truncated = stats.series("truncated_share", MIN_VALUES)
        length = stats.series("length", MIN_VALUES)
        if truncated:
            share = _recent_share_over(truncated, self.cut_off_share)
            if share is None:
                return
            evidence = f"{share:.0%} of completions are cut off"
            onset = truncated.since(self.cut_off_share, above=True)
        elif length:
            share = _share_of_steps_at_limit(length)
            if share < self.cut_off_share:
                return
            evidence = f"In {share:.0%} of steps all completions are cut off"
            onset = length.since(length.high, above=True)
        else:
            return

        numbers = finite_numbers(share=share)
        if length and share > NEARLY_ALL:
            evidence += f", at about {length.high:,.0f} tokens."
            numbers |= finite_numbers(length_limit=length.high)
        else:
            evidence += " by the length limit."
        if stats.may_have_gained:
            evidence += " Reward has risen all the same."
            numbers |= finite_numbers(reward_now=stats.reward_now)
        severity: Severity = "critical" if stuck_with_truncation(stats) else "warning"
        longer = either(stats.setup, "raise {max_completion_length}") or "Allow longer completions."
        advice = f"{longer} If the text is complete, check that the model writes the EOS token."
        yield self.finding(stats, severity, onset, evidence, advice, numbers)


@dataclass(frozen=True)
class DeadReward(Detector):
    """A reward function gives the same score in every round: from the start, or after it used to pay.

    A function of weight 0 only observes, and is never called dead.

    Numbers: `function_reward_now`, `constant_rounds`, `reward_now` if the total is constant too, and
    `function_reward_before` if it was a main part of the reward.
    """

    kind = "dead_reward"
    needs = (Input(("rewards", "reward"), "the reward"),)
    verdict = "wasted"

    rounds: float = 20

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return "function_reward_before" in finding.numbers

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        """Only where no other function is left to teach."""
        if "reward_now" not in cause.numbers:
            return False
        if other.kind == HACKING:  # that nothing passes a check is no news where nothing is paid
            return bool(other.numbers.get("all_rewards_equal")) and cause.numbers["reward_now"] <= 0
        return other.kind in ("no_signal", "no_learning")

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        total = stats.curves.tracks.get("reward")
        functions = stats.teaching_functions
        if total and not stats.curves.functions:
            functions = {"reward": total}
        # A short run is condemned for its ties sooner than that, and the cause must not come after its symptom.
        rounds = self.rounds
        if stuck_with_tied_groups(stats) and stats.steps_seen < _STARVED_STEPS:
            rounds = min(rounds, MIN_VALUES)
        for name, function in functions.items():
            if function.streak < rounds or name in stats.curves.task.bonuses:
                continue
            score = function.values[-1]
            earlier_rounds = function.count - function.streak
            title = "The reward" if function is total else f"Reward function {name}"
            if not earlier_rounds and (score <= 0 or not stats.may_be_solved):
                evidence = f"{title} has been {score:.3g} in all {function.count:,} rounds so far"
            elif earlier_rounds >= MIN_VALUES and score <= function.low and _stopped_paying(function):
                evidence = f"{title} used to pay, and has been {score:.3g} for {function.streak:,} rounds"
            else:
                continue
            numbers = finite_numbers(function_reward_now=score, constant_rounds=function.streak)
            before = (function.total - score * function.streak) / max(earlier_rounds, 1)
            if earlier_rounds and before - score > stats.reward_unit / 2:  # it was no minor part of the reward
                numbers |= finite_numbers(function_reward_before=before)
            if total and total.streak >= rounds:
                evidence += ", and nothing else tells rollouts apart"
                numbers |= finite_numbers(reward_now=total.values[-1])
            mend = either(stats.setup, "if that scores no better, mend it in {reward_funcs}")
            easier = either(stats.setup, f"if it does, {_EASIER[0]}", *_EASIER[1:])
            advice = (
                "Try it on a known right answer, written as the model writes. "
                f"{mend or 'If that scores no better, mend it.'} {easier}"
            )
            yield self.finding(stats, "warning", function.streak_step, f"{evidence}.", advice, numbers, subject=name)


def _stopped_paying(function: Series) -> bool:
    """Whether its streak is too long for a function that merely pays seldom."""
    earlier_rounds = function.count - function.streak
    earlier_excess = (function.total - function.values[-1] * function.count) / earlier_rounds
    noise = math.sqrt(function.squares / (2 * earlier_rounds))
    return earlier_excess * math.sqrt(function.streak) > 5 * noise


def stuck_with_tied_groups(stats: RunStats, mostly: float = MOSTLY_TIED) -> bool:
    """Whether most groups tie, and reward has been stuck for long enough to blame that."""
    tied = stats.series("tied", MIN_VALUES)
    late_share = stats.late_mean("tied")
    # With the user's range, a rise that ended in ties near the bottom of it is known to have been the format.
    is_low = stats.context.reward_range is not None and (stats.reward_height or 0.0) <= 1 - FAR_FROM_SOLVED
    if is_low and late_share >= _STARVED and stats.steps_seen >= _patience(stats):
        return True
    if _began_lower(stats):
        return False
    if tied and min(tied.total / tied.count, late_share) >= _STARVED and _stuck_for(stats, _STARVED_STEPS):
        return True
    return late_share >= max(mostly, MOSTLY_TIED) and _stuck_for(stats, _patience(stats))


def _began_lower(stats: RunStats) -> bool:
    """Whether the first reward is under nearly all later ones. In a sparse log, a quick rise leaves no more."""
    reward = stats.reward
    if not reward or stats.steps_seen < 2 * reward.count:
        return False
    later = sorted(reward.values[len(reward.values) // 2 :])
    return reward.head[0] < later[len(later) // 10]


def stuck_with_truncation(stats: RunStats) -> bool:
    """Whether nearly all completions are cut off, and reward has been stuck for long enough to blame that."""
    length = stats.series("length")
    if length and not stats.series("truncated_share"):
        share = _share_of_steps_at_limit(length)
    else:
        share = stats.late_mean("truncated_share")
    return share >= NEARLY_ALL and _stuck_for(stats, _patience(stats))


def _stuck_for(stats: RunStats, steps: float) -> bool:
    """Whether the run is stuck, and has had that many steps or is near its end."""
    return stats.stuck and (stats.steps_seen >= steps or (stats.share_seen or 0.0) >= NEAR_THE_END)


def _patience(stats: RunStats) -> float:
    """How many steps a run with a weak signal gets to take off."""
    return min(max((stats.planned_steps or 0) / 4, PATIENCE), 2 * PATIENCE)


def _recent_share_over(series: Series, threshold: float) -> float | None:
    """The recent mean of a share, or None if it is under `threshold`.

    A step may hold just one group, so the mean is over many steps, unless the share is total in the last few.
    """
    share = series.lately(RECENT)
    if share >= threshold:
        return share
    share = series.lately(_LAST_FEW)
    if share >= max(threshold, 0.99):
        return share
    return None


def _share_of_steps_at_limit(length: Series) -> float:
    """For older TRL, which logs no cut-off share: a mean length that sits on a round number is at the limit."""
    shortest_limit = 64 if length.low < length.high else 128  # a short constant may be the length of the answers
    is_round = length.high >= shortest_limit and (length.high % 32 == 0 or length.high % 50 == 0)
    if not is_round:
        return 0.0
    return length.values.count(length.high) / len(length.values)
