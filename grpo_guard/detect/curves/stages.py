"""Tells a change of task from a failure of the policy, and says when there has been one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from grpo_guard.detect.curves.jumps import policy_is_watched, policy_jump
from grpo_guard.detect.detector import Detector
from grpo_guard.detect.reading import Grade
from grpo_guard.detect.run_curves import RunCurves
from grpo_guard.detect.run_stats import Fall, RunStats
from grpo_guard.detect.task import Stage
from grpo_guard.records import WEIGHT_PREFIX, Finding, Severity, finite_numbers
from grpo_guard.stats import change
from grpo_guard.stats.change import MIN_VALUES
from grpo_guard.stats.series import Series

# A broken grader is mended within this many rounds. After them, the lower reward is simply the run's level.
DIP_ROUNDS = 40
# Learning takes many updates, so what happens within this many rounds is not learned.
_ABRUPT = 3
# The shift from a new weight is estimated. Past this factor, its error is as large as the earlier steps' noise.
_RESCALED = 4.0

RESTORED_AS_LOW = "The restored weights score as low."


def begins_a_stage(stats: RunStats) -> bool:
    """Follow the run's latest fall in reward. Returns whether it has just been put down to the task."""
    task = stats.curves.task
    stage = _verdict_of_the_trial(stats)
    if stage is None and not task.on_trial:
        stage = _from_the_curves(stats)
    if stage is None:
        return False
    task.stage = stage
    task.candidate = None
    return True


def begin_on_command(stats: RunStats, step: int) -> None:
    """A person has changed the task after `step`, so that later rewards cannot be compared with earlier ones.

    What the run has gained stays to its credit. A fall that it is in stays on its account too.
    """
    if stats.fall:
        return
    task = stats.curves.task
    gain = stats.gain if stats.has_gained else None
    if stats.reward is None and task.stage is not None:
        gain = task.stage.earlier_gain
    task.stage = Stage(step + 1, stats.reward_now, stats.reward_now, is_commanded=True, earlier_gain=gain)
    task.candidate = None


def rescales_reward(stats: RunStats, values: Mapping[str, float]) -> bool:
    """Whether a command's weights make the total so much larger that its earlier noise is no guide."""
    before = after = 0.0
    for name, function in stats.curves.task.functions.items():
        before += abs(function.weight)
        after += abs(values.get(WEIGHT_PREFIX + name, function.weight))
    return after > _RESCALED * before


def with_present_reward(finding: Finding, stats: RunStats) -> Finding:
    """After a change of weights, a finding's rewards are not those that the trainer logs. It must say so."""
    task = stats.curves.task
    if task.reweighted_at is None or not task.offset or "reward_now" not in finding.numbers:
        return finding
    present = finding.numbers["reward_now"] + task.offset
    note = f"That leaves out the change of weights, with which reward is {present:.3g}."
    return replace(finding, evidence=f"{finding.evidence} {note}")


def put_on_trial(curves: RunCurves, fall: Fall | None) -> None:
    """Call after a rollback. If reward had fallen, what the restored weights score will tell whose fault that was.

    Weights from long before the fall never scored much more than it left, and can tell nothing.
    """
    curves.task.on_trial = None
    if fall is None:
        return
    reward = curves.judged_reward
    if reward is None or not reward.values or reward.lately(MIN_VALUES) > (fall.before + fall.after) / 2:
        curves.task.on_trial = Stage(curves.step + 1, fall.before, fall.after)


def is_recovering(stats: RunStats) -> bool:
    """Whether reward shows a hint of being learned anew since its fall."""
    candidate = stats.curves.task.candidate
    if candidate is None or candidate.is_blamed or candidate.rewards.count < MIN_VALUES:
        return False
    return change.since_start(candidate.rewards, candidate.rewards.noise()).is_hinted


def has_leapt_back(stage: Stage, noise: float) -> bool:
    """Whether the reward has just returned to its earlier level, faster than any policy learns."""
    values = stage.rewards.values
    if len(values) <= _ABRUPT or min(values[-_ABRUPT:]) <= (stage.before + stage.after) / 2:
        return False
    leap = fmean(values[-_ABRUPT:]) - fmean(values[-2 * _ABRUPT : -_ABRUPT])
    return leap > max((stage.before - stage.after) / 2, change.HINT * noise)


def _verdict_of_the_trial(stats: RunStats) -> Stage | None:
    task = stats.curves.task
    trial = task.on_trial
    if trial is None or trial.rewards.count < 2:
        return None
    task.on_trial = None
    if fmean(trial.rewards.head[:2]) >= (trial.before + trial.after) / 2:
        return None
    return replace(trial, reason=RESTORED_AS_LOW, may_be_a_dip=True)


def _from_the_curves(stats: RunStats) -> Stage | None:
    task, fall, reward = stats.curves.task, stats.fall, stats.reward
    if fall and reward:
        is_ill = any(reading.grade > Grade.MILD and reading.is_notable for reading in stats.readings.values())
        is_the_policy = is_ill or policy_jump(stats, fall.onset_step) is not None or _kl_rose_with(stats, fall)
        is_abrupt = _is_abrupt(reward, fall)
        if is_abrupt and not is_the_policy and _no_function_fell(stats, fall):
            reason = "No reward function fell with it, so a weight has changed."
            return replace(_stage_from(reward, fall), reason=reason, is_reweighted=True)
        is_another_fall = task.candidate is None or fall.onset_step > task.candidate.since + MIN_VALUES
        if is_another_fall and is_abrupt and policy_is_watched(stats):
            task.candidate = _stage_from(reward, fall)
        if task.candidate and is_the_policy:
            task.candidate.is_blamed = True
    return _learned_anew(stats)


def _learned_anew(stats: RunStats) -> Stage | None:
    """The candidate, once the policy has won back a third of the fall step by step."""
    task = stats.curves.task
    candidate = task.candidate
    if candidate is None:
        return None
    rewards = candidate.rewards
    if has_leapt_back(candidate, stats.reward_noise):
        task.candidate = None
        return None
    if rewards.count < MIN_VALUES:
        return None
    lately_gained = max(rewards.values[-_ABRUPT:]) - fmean(rewards.values[-2 * _ABRUPT : -_ABRUPT])
    if lately_gained > (candidate.before - candidate.after) / 2:  # it may be leaping back
        return None
    gain = change.since_start(rewards, rewards.noise())
    if not candidate.is_blamed and gain.is_clear and gain.size >= (candidate.before - candidate.after) / 3:
        return replace(candidate, reason="Nothing else about the policy moved, and it has been learning since.")
    if not stats.fall and rewards.count >= DIP_ROUNDS:
        task.candidate = None
    return None


def _stage_from(reward: Series, fall: Fall) -> Stage:
    stage = Stage(fall.onset_step, fall.before, fall.after)
    count = min(max(reward.count_since(fall.onset_step), 1), len(reward.values))
    stage.rewards.record(reward.steps[-count:], list(reward.values[-count:]))
    return stage


def _is_abrupt(reward: Series, fall: Fall) -> bool:
    """Whether most of the fall came at once."""
    count = reward.count_since(fall.onset_step)
    earlier = reward.values[:-count][-_ABRUPT:]
    if not count or not earlier:
        return False
    return fmean(earlier) - fmean(reward.values[-count:][:_ABRUPT]) >= 2 / 3 * (fall.before - fall.after)


def _kl_rose_with(stats: RunStats, fall: Fall) -> bool:
    """Whether KL is over the user's limit, and has doubled since the fall began."""
    kl = stats.before_and_now("kl", fall.onset_step)
    return "kl_blowup" in stats.readings and kl is not None and kl[1] > 2 * kl[0]


def _no_function_fell(stats: RunStats, fall: Fall) -> bool:
    """For logs, which hold no weights. The total must be the functions' own, and their noise too small to hide it."""
    if "weights" in stats.curves.inputs or len(stats.curves.functions) < 2:
        return False
    hidden = 0.0
    for scores in stats.curves.functions.values():
        moved = change.across(scores, fall.onset_step, scores.noise())
        if moved is None or moved.z_score < -change.HINT:
            return False
        hidden += max(-moved.size, 0.0)
    return hidden < (fall.before - fall.after) / 4


@dataclass(frozen=True)
class RewardShift(Detector):
    """The reward has moved because the task did. It is a warning while a fall that a rollback met is young.

    Numbers: `reward_before` and `reward_now` for a new stage, `function_reward_before` and `function_reward_now` for a
    bonus, or `shift` for a new weight.
    """

    kind = "reward_shift"

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        task = stats.curves.task
        if task.stage is not None:
            yield self._of_stage(stats, task.stage)
        elif task.reweighted_at is not None:
            evidence = (
                "The reward was shifted by a change in the functions' weights. The run is judged without that, so "
                f"findings give it as {abs(task.offset):.3g} {'lower' if task.offset > 0 else 'higher'} than it is now."
            )
            yield self.finding(stats, "info", task.reweighted_at, evidence, "", {"shift": task.offset})
        elif stats.reward and stats.reward.count >= 2 * MIN_VALUES and task.bonuses:
            name, bonus = next(iter(task.bonuses.items()))
            now = stats.teaching_functions[name].values[-1] if name in stats.teaching_functions else bonus.first_score
            evidence = (
                f"The reward was shifted: {name} went from {bonus.first_score:.3g} to {now:.3g}. It gives all the "
                "rollouts of a group the same score, so it moves no advantage, and the run is judged without it."
            )
            numbers = finite_numbers(function_reward_before=bonus.first_score, function_reward_now=now)
            yield self.finding(stats, "info", bonus.changed_at or stats.step, evidence, "", numbers)

    def _of_stage(self, stats: RunStats, stage: Stage) -> Finding:
        if stage.is_commanded:
            evidence = f"A command changed the task, so the reward is judged anew from step {stage.since:,} on."
            return self.finding(stats, "info", stage.since, evidence, "", finite_numbers(reward_before=stage.before))
        evidence = (
            f"Reward fell from {stage.before:.3g} to {stage.after:.3g}, and the reward or the prompts seem to have "
            f"changed. {stage.reason} The run is judged from there on."
        )
        severity: Severity = "warning" if stage.may_be_a_dip and stage.rewards.count < DIP_ROUNDS else "info"
        advice = "If that was not meant, stop the run and check the reward functions."
        numbers = finite_numbers(reward_before=stage.before, reward_now=stage.after)
        return self.finding(stats, severity, stage.since, evidence, advice, numbers)
