"""Whether a run learns.

A curve cannot show where its top is: a reward that settles at 0.07 may be a solved task, or only its format. So a
plateau is `healthy` only with `reward_range`, or where the functions or the rollouts show that more was learned.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from grpo_guard.detect.advice import either
from grpo_guard.detect.curves.jumps import policy_jump
from grpo_guard.detect.curves.symptom import is_breaking
from grpo_guard.detect.curves.weak_signal import stuck_with_tied_groups, stuck_with_truncation
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.extension import detector_extensions
from grpo_guard.detect.kinds import DOUBTFUL_GAIN
from grpo_guard.detect.reading import Grade
from grpo_guard.detect.run_curves import FINITE
from grpo_guard.detect.run_stats import MOSTLY_TIED, NEAR_THE_END, PATIENCE, SOLVED, SUSTAINED, RunStats
from grpo_guard.records import Finding, Severity, finite_numbers
from grpo_guard.stats import change
from grpo_guard.stats.change import HINT, MIN_VALUES, Change
from grpo_guard.stats.series import HEAD, RECENT, Series

# The policy is still its reference model, to within what rounding adds.
_UNMOVED_KL = 0.005
# A rise of this many standard errors may yet become a clear one.
_FAINT_GAIN = 1.5
# The best of a few evaluations is partly luck, so only a loss of this share of it casts doubt.
_SLIPPED = 0.25
# So many steps show whether a run that has reached its end has learned anything, if each of them was logged.
_WHOLE_RUN = 100
_GIVE_THE_RANGE = "Give reward_range, the lowest and highest reward that a rollout can get, or read some rollouts."


@dataclass(frozen=True)
class Learning(Detector):
    """Reward has clearly risen, or the task is known to be solved. A run is healthy only with this finding.

    Where the curves leave that open, it gives the note `doubtful_gain`, which says what would tell.

    Numbers, of both: `reward_now`, with `reward_before` and `standard_error`, or for a solved task `reward_ceiling`.
    For a held-out score that has not followed: `held_out_before`, `held_out_peak` (by `peak_step`), `held_out_now` and
    `held_out_error`.
    """

    kind = "learning"
    needs = (Input.metric("reward"),)
    reports_missing_input = False  # no_learning does

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        gain = stats.gain
        if not stats.reward or not gain or stats.fall:
            return
        for extension in detector_extensions():
            if extension.explains_gain(stats):
                return
        if stats.has_gained:
            # Reports and packs compare fifths, so those are quoted wherever they show the rise too.
            told, part, last = change.by_fifths(stats.reward, stats.reward_noise), "first fifth", "last"
            if not told.is_clear or stats.curves.task.stage is not None:
                told, part, last = gain, "early part", "late part"
            evidence = (
                f"Reward rose from a mean of {told.before:.3g} in the {part} of the run to {told.after:.3g} "
                f"in the {last}, with a standard error of {told.error:.2g}."
            )
            onset = stats.reward.since(gain.before + gain.size / 4, above=True)
            numbers = finite_numbers(reward_before=told.before, reward_now=told.after, standard_error=told.error)
            finding = _with_held_out(self.finding(stats, "info", onset, evidence, "", numbers), stats)
            yield _doubted(finding, *_reason_to_doubt(stats, stats.reward, gain))
        elif stats.context.reward_range and stats.is_solved:
            _, top = stats.context.reward_range
            evidence = f"Reward is at {stats.reward_now:.3g} of at most {top:.3g}: the task is solved."
            numbers = finite_numbers(reward_now=stats.reward_now, reward_ceiling=top)
            advice = "To learn more, use harder prompts."
            finding = self.finding(stats, "info", stats.reward.first_step, evidence, advice, numbers)
            yield _doubted(finding, *_sign_of_breaking(stats, stats.reward, gain))
        elif stats.may_be_solved and not stats.may_have_gained and stats.reward.count >= HEAD:
            evidence = f"Reward is flat at {stats.reward_now:.3g}."
            numbers = finite_numbers(reward_now=stats.reward_now)
            finding = self.finding(stats, "info", stats.reward.first_step, evidence, "", numbers)
            if stats.context.reward_range:
                yield _doubted(finding, "That is near its top, so little is left to learn.", "Use harder prompts.")
            else:
                yield _doubted(finding, "The task may be solved, or the run stuck.", _GIVE_THE_RANGE)


def _with_held_out(finding: Finding, stats: RunStats) -> Finding:
    """A gain that the held-out score does not share is said to be so. Only a clear fall of that is `overfitting`."""
    held_out = stats.series("held_out", MIN_VALUES)
    if not held_out:
        return finding
    rise = change.by_fifths(held_out, held_out.noise())
    if rise.z_score >= _FAINT_GAIN:
        return finding
    best_step, best = max(held_out.blocks(max(held_out.count // 5, 2)), key=lambda block: block[1])
    evidence = (
        f"{finding.evidence} The held-out score has not followed: {rise.before:.3g} at first, {best:.3g} at its best "
        f"by step {best_step:,}, and {rise.after:.3g} lately, with a standard error of {rise.error:.2g}."
    )
    numbers = finite_numbers(
        held_out_before=rise.before,
        held_out_peak=best,
        peak_step=best_step,
        held_out_now=rise.after,
        held_out_error=rise.error,
    )
    advice = "Read some rollouts, to see what the reward pays for."
    return replace(finding, evidence=evidence, advice=advice, numbers={**finding.numbers, **numbers})


def _doubted(finding: Finding, doubt: str, advice: str) -> Finding:
    if not doubt:
        return finding
    return replace(finding, kind=DOUBTFUL_GAIN, subject="reward", evidence=f"{finding.evidence} {doubt}", advice=advice)


def _reason_to_doubt(stats: RunStats, reward: Series, gain: Change) -> tuple[str, str]:
    """Why a clear rise does not show a healthy run, and what would tell. Both are empty if it does."""
    if _ends_at_one_score(stats, reward, gain) and not _got_beyond_the_format(stats, gain):
        if stats.context.reward_range:
            return "Then it stopped far below its top, with all groups tied.", "Add easier prompts or partial credit."
        doubt = "Since then nearly all rollouts get the same score. That may be a solved task, or only its format."
        return doubt, _GIVE_THE_RANGE
    stage = stats.curves.task.stage
    began_with_a_fall = stage is not None and not (stage.is_reweighted or stage.is_commanded)
    if stage and began_with_a_fall and stats.reward_now < (stage.before + stage.after) / 2:
        doubt = "That is still far under what it was before it fell, which only a harder task excuses."
        return doubt, "If the task has not changed, check the reward functions and read some rollouts."
    return _sign_of_breaking(stats, reward, gain)


def _sign_of_breaking(stats: RunStats, reward: Series, gain: Change) -> tuple[str, str]:
    is_severe = any(reading.grade == Grade.SEVERE for reading in stats.readings.values())
    is_unpaid = stats.gained_little and (is_severe or "length_runaway" in stats.readings)
    if (is_unpaid or (is_breaking(stats) and "kl_blowup" in stats.readings)) and not stats.is_solved:
        return "But the policy has changed far more than that explains.", "Read some rollouts."
    if _few_evaluations_have_slipped(stats):
        return (
            "But the held-out score has fallen far from its best.",
            "Evaluate more often, and keep the best checkpoint.",
        )
    if _last_row_is_bad(stats, reward, gain):
        return "But the last logged step looks broken.", "The next steps will tell."
    return "", ""


def _few_evaluations_have_slipped(stats: RunStats) -> bool:
    """Whether too few held-out scores for `overfitting` have lost much of their best, and half of their gain."""
    held_out = stats.series("held_out", 2)
    if not held_out or held_out.count >= MIN_VALUES:
        return False
    lost = held_out.high - held_out.values[-1]
    return lost > max(_SLIPPED * abs(held_out.high), (held_out.high - held_out.head[0]) / 2)


def _ends_at_one_score(stats: RunStats, reward: Series, gain: Change) -> bool:
    """Whether the groups tie, and all at the same reward. A format pays the same whatever the prompt."""
    window = min(max(reward.count // 3, SUSTAINED), RECENT)
    tied, spread = stats.series("tied"), stats.series("reward_std")
    groups_tie = reward.streak >= window or (tied is not None and tied.lately(window) >= MOSTLY_TIED)
    if spread and spread.lately(window) < max(spread.head) / 10:
        groups_tie = True
    if not groups_tie:
        return False
    values = reward.values[-window:]
    middle = reward.typical(window)
    return sum(abs(value - middle) <= gain.size / 10 for value in values) > len(values) / 2


def _got_beyond_the_format(stats: RunStats, gain: Change) -> bool:
    """Whether the range, the functions or the rollouts show that more was learned than a format."""
    if stats.context.reward_range:
        low, high = stats.context.reward_range
        return stats.is_solved or gain.size >= (high - low) / 3
    if stats.a_function_never_pays:
        return False
    varying = [scores for scores in stats.teaching_functions.values() if scores.low < scores.high]
    if len(varying) > 1 and all(map(_rose_or_is_high, varying)):
        return True
    saw_rollouts = "degenerate_share" in stats.curves.inputs
    return saw_rollouts and stats.is_solved


def _rose_or_is_high(scores: Series) -> bool:
    is_high = scores.lately(HEAD) >= scores.low + SOLVED * (scores.high - scores.low)
    return is_high or (scores.count >= MIN_VALUES and change.since_start(scores, scores.noise()).is_clear)


def _last_row_is_bad(stats: RunStats, reward: Series, gain: Change) -> bool:
    """In a sparse log, one row is all that shows of the last steps. It cannot condemn a run, but it casts doubt."""
    if stats.steps_seen < 1.5 * reward.count:
        return False
    broken = stats.series("broken", 1)
    if (broken and broken.values[-1] != FINITE) or policy_jump(stats, reward.steps[-1], 1):
        return True
    lost = gain.after - reward.values[-1]
    return lost > gain.size / 2 and lost > HINT * stats.reward_noise


@dataclass(frozen=True)
class NoLearning(Detector):
    """Reward is stuck. It is critical if the cause is plain, or late in the run if a useful gain is ruled out.

    The plan is `max_steps`, or else what a learning rate that decays towards 0 shows. A useful gain is ruled out when
    the gain so far plus two standard errors, carried on to the planned end, is less. A policy whose KL has hardly moved
    is credited with half of that.

    Numbers: `steps_seen`, `planned_steps`, `reward_before`, `reward_now`, `standard_error`, `kl_now`, and
    `possible_gain` by the planned end or by `assumed_steps`.
    """

    kind = "no_learning"
    needs = (Input.metric("reward"),)
    can_be_critical = True
    verdict = "wasted"

    warn_share: float = 0.4  # of the planned steps
    critical_share: float = 0.75
    unplanned_steps: float = 4000  # stands in for a plan that is not known
    useful_gain: float = 0.5  # in standard deviations of a rollout's reward, and at least a tenth of its range

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        reward = stats.reward
        if not reward or not stats.stuck:
            return
        share_seen = stats.share_seen
        if share_seen is None:
            share_seen = stats.steps_seen / self.unplanned_steps
        has_a_cause = stuck_with_truncation(stats) or stuck_with_tied_groups(stats)
        is_early = share_seen < self.warn_share and stats.steps_seen < 2 * PATIENCE
        if not has_a_cause and (is_early or stats.steps_seen < HEAD):
            return

        trend = change.by_fifths(reward, stats.reward_noise)
        steps = f"{stats.steps_seen:,}"
        if stats.planned_steps:
            steps += f" of {stats.planned_steps:,}"
        evidence = (
            f"Reward shows no clear rise in {steps} steps: {trend.before:.3g} in the first fifth and "
            f"{trend.after:.3g} in the last, with a standard error of {trend.error:.2g}."
        )
        numbers = finite_numbers(
            steps_seen=stats.steps_seen,
            planned_steps=stats.planned_steps or None,
            reward_before=trend.before,
            reward_now=trend.after,
            standard_error=trend.error,
        )
        # The most that the data allows, carried on to the planned end.
        possible_gain = (max(trend.size, 0.0) + 2 * trend.error) / min(max(share_seen, 0.01), 1.0)
        is_unmoved = stats.series("kl") is not None and stats.kl_now < _UNMOVED_KL
        is_hopeless = self._is_hopeless(stats, reward, trend, share_seen, possible_gain / (2 if is_unmoved else 1))
        if is_unmoved:
            evidence += f" KL is only {round(stats.kl_now, 9):.2g}, so the policy has hardly moved."
            numbers |= finite_numbers(kl_now=round(stats.kl_now, 9))
            advice = either(stats.setup, "raise {learning_rate} (LoRA needs about ten times that of full training)")
        else:
            if is_hopeless and stats.share_seen:
                evidence += f" At this pace all its steps gain {possible_gain:.2g} at most."
                numbers |= finite_numbers(possible_gain=possible_gain)
            elif is_hopeless:
                assumed_steps = max(self.unplanned_steps, stats.steps_seen)
                evidence += f" At this pace {assumed_steps:,.0f} steps gain {possible_gain:.2g} at most."
                numbers |= finite_numbers(possible_gain=possible_gain, assumed_steps=assumed_steps)
            remedies = either(stats.setup, "if they do, raise {num_generations}", "raise {learning_rate}")
            advice = f"The cause is not known. Check first that better rollouts get higher rewards. {remedies}"
        if not stats.reward_bounds:
            advice += " If this reward is already the best there is, say so with reward_range."
        severity: Severity = "critical" if has_a_cause or is_hopeless else "warning"
        yield self.finding(stats, severity, reward.first_step, evidence, advice.strip(), numbers)

    def _is_hopeless(
        self, stats: RunStats, reward: Series, trend: Change, share_seen: float, possible_gain: float
    ) -> bool:
        """Whether the run is late, and has either no useful gain in reach or all but ended without one."""
        is_ending = share_seen >= NEAR_THE_END
        is_late = is_ending or (stats.steps_seen >= PATIENCE and share_seen >= self.critical_share)
        if not is_late or reward.count < 2 * MIN_VALUES:
            return False
        if reward.low == reward.high:  # its means differ by rounding alone
            return True
        is_whole = is_ending and reward.count >= max(_WHOLE_RUN, NEAR_THE_END * stats.steps_seen)
        has_faint_gain = trend.z_score >= _FAINT_GAIN
        if has_faint_gain and not is_whole:
            return False
        low, high = stats.reward_bounds or (reward.low, reward.high)
        useful_gain = max(self.useful_gain * stats.reward_unit, (high - low) / 10)
        useful_gain *= min(stats.steps_seen / _WHOLE_RUN, 1.0)  # less can be asked of a short run
        has_no_trend = trend.size < trend.error / 2
        climb = change.steepest_climb(reward)
        if climb and climb.is_clear and climb.size > 2 * useful_gain:  # as in a curriculum, whose stages each begin low
            return False
        return possible_gain <= useful_gain or (is_whole and has_no_trend and possible_gain <= 2 * useful_gain)
