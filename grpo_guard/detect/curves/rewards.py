"""A reward that falls, or that rises at the cost of something else."""

from collections.abc import Iterator
from dataclasses import dataclass

from grpo_guard.detect.advice import either
from grpo_guard.detect.curves.jumps import policy_jump
from grpo_guard.detect.curves.policy_drift import RESUME
from grpo_guard.detect.curves.stages import DIP_ROUNDS, has_leapt_back, is_recovering
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.run_stats import DEEP_FALL, SUSTAINED, Fall, RunStats
from grpo_guard.detect.task import Stage
from grpo_guard.records import WEIGHT_PREFIX, Finding, Severity, finite_numbers
from grpo_guard.stats import change
from grpo_guard.stats.change import MIN_VALUES, Change
from grpo_guard.stats.series import Series

# A rollback answers a fall that began within this many rounds. So long are its states kept.
ROLLBACK_ROUNDS = 18
_MIN_ROUNDS = 20
_DEAD_ROUNDS = 10
_WIPED_OUT = 0.75  # of the way down
_MIN_EVALUATIONS = 5
# For the best of six stretches against the last. Evaluations are few, so there are few looks.
_CLEAR_ERRORS = change.HINT + 1


@dataclass(frozen=True)
class RewardCollapse(Detector):
    """Reward has clearly fallen. It is critical if the fall is deep, and harder prompts cannot explain it.

    Where the guard can roll back, a fresh fall is critical at once, since the restored weights will tell.

    Numbers: `reward_before`, with `reward_now` and `standard_error`, or `reward_in_dip` once a dip is over. Also
    `constant_rounds`, or those of a `Jump`.
    """

    kind = "reward_collapse"
    needs = (Input.metric("reward"),)
    can_be_critical = True

    lost_share: float = DEEP_FALL  # of the best reward's height above the lowest
    rounds: float = 30  # that a fall must last, and a tenth of the run, unless the policy changed with it

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        stage = stats.curves.task.stage
        if stage and stage.may_be_a_dip and stage.rewards.count < DIP_ROUNDS:
            total = stats.curves.tracks.get("reward")
            if total and has_leapt_back(stage, total.noise()):
                yield self._after_a_dip(stats, stage)
                return
        if stats.reward and stats.fall and not stats.curves.task.on_trial:
            yield self._of_fall(stats, stats.reward, stats.fall)

    def _of_fall(self, stats: RunStats, reward: Series, fall: Fall) -> Finding:
        jump = policy_jump(stats, fall.onset_step)
        has_flatlined = fall.lost_share >= _WIPED_OUT and reward.streak >= _DEAD_ROUNDS

        evidence = f"Reward fell from {fall.before:.3g} to {fall.after:.3g}, with a standard error of {fall.error:.2g}"
        numbers = finite_numbers(reward_before=fall.before, reward_now=fall.after, standard_error=fall.error)
        advice = either(stats.setup, *RESUME)
        if jump:
            evidence += f", and {jump.clause}"
            numbers |= jump.numbers
        else:
            advice = f"Unless the prompts got harder, check the reward functions. If they work: {advice.lower()}"
            if has_flatlined:
                evidence += f", and has been exactly that for {reward.streak:,} rounds"
                numbers |= finite_numbers(constant_rounds=reward.streak)

        rounds = reward.count_since(fall.onset_step)
        # With no sign that the policy changed, the prompts may just be harder for a while.
        wait = max(self.rounds, reward.count / 10)
        # Where the lowest reward is unknown, it may well be 0. Then a run that is far above that gets longer, and so
        # does one whose task has changed before.
        floor = stats.reward_bounds[0] if stats.reward_bounds else min(reward.low, 0.0)
        if stats.curves.task.stage or fall.before - fall.after < _WIPED_OUT * (fall.before - floor):
            wait *= 4
        undid_the_gain = rounds >= wait and not _is_still_ahead(reward, fall) and not is_recovering(stats)
        is_the_policy = fall.lost_share >= self.lost_share and (jump or has_flatlined or undid_the_gain)
        # Once a rollback has shown that the task changes, another is spent only on a sign that the policy did.
        can_be_tried = (
            stats.context.can_roll_back and rounds <= ROLLBACK_ROUNDS and (jump or not stats.curves.task.stage)
        )
        is_young = stats.step - fall.onset_step < SUSTAINED - 1  # a KL blow-up, if it is one, has yet to show
        severity: Severity = "warning"
        if is_the_policy or (can_be_tried and not is_young):
            severity = "critical"
        return self.finding(stats, severity, fall.onset_step, f"{evidence}.", advice, numbers)

    def _after_a_dip(self, stats: RunStats, stage: Stage) -> Finding:
        evidence = f"Reward is back after a dip to {stage.after:.3g} that the policy did not cause, but trained on."
        numbers = finite_numbers(reward_before=stage.before, reward_in_dip=stage.after)
        return self.finding(stats, "critical", stage.since, evidence, "Find out what disturbed the rewards.", numbers)


def _is_still_ahead(reward: Series, fall: Fall) -> bool:
    """Whether a quarter of the gain over the start is left. Such a fall may be a curriculum's next stage."""
    start, _ = reward.first(MIN_VALUES)
    return fall.after - start > (fall.before - start) / 4 > 0


@dataclass(frozen=True)
class RewardTradeoff(Detector):
    """The total reward has risen while one reward function has fallen.

    Numbers: `reward_before`, `reward_now`, `function_reward_before`, `function_reward_now`.
    """

    kind = "reward_tradeoff"
    needs = (Input.metric("reward"), Input(("rewards",), "rewards by function"))

    lost_share: float = 0.1  # of half the function's range, and of half the total's gain

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        gain = stats.gain
        if len(stats.curves.functions) < 2 or not gain or not stats.has_gained:
            return
        for name, function in stats.curves.functions.items():
            decline = None if name in stats.curves.task.bonuses else self._decline(function, gain)
            if not decline:
                continue
            onset = function.since(decline.before + decline.size / 2, above=False)
            if _was_asked_for(stats, name, onset):
                continue
            evidence = (
                f"Total reward rose from {gain.before:.3g} to {gain.after:.3g} while {name} fell from "
                f"{decline.before:.3g} to {decline.after:.3g}. The policy gives it up for the others."
            )
            advice = f"Read the samples. {either(stats.setup, 'if it matters, raise its share in {reward_weights}')}"
            numbers = finite_numbers(
                reward_before=gain.before,
                reward_now=gain.after,
                function_reward_before=decline.before,
                function_reward_now=decline.after,
            )
            yield self.finding(stats, "warning", onset, evidence, advice.strip(), numbers, subject=name)

    def _decline(self, function: Series, gain: Change) -> Change | None:
        """A function's decline over the run, if that is both clear and large."""
        if len(function.values) < _MIN_ROUNDS:
            return None
        first_fifth, _ = function.first(function.count // 5)
        last_fifth, _ = function.last(function.count // 5)
        if first_fifth <= last_fifth:
            return None
        decline = change.since_start(function, function.noise(), sign=-1)
        if decline.is_clear and -decline.size > self.lost_share * max(function.high - function.low, gain.size) / 2:
            return decline
        return None


def _was_asked_for(stats: RunStats, function: str, onset: int) -> bool:
    """Whether a function's decline follows a person's change of a weight, or came at once as they dropped prompts."""
    commanded = stats.curves.commanded
    if function not in stats.teaching_functions and WEIGHT_PREFIX + function in commanded:
        return True
    if 0 <= onset - commanded.get("drop-prompts", onset + 1) <= MIN_VALUES:
        return True
    weight = stats.curves.task.functions[function].weight if function in stats.curves.task.functions else 1.0
    was_lowered = weight < stats.setup.reward_weights.get(function, 1.0)
    return was_lowered and onset > commanded.get(WEIGHT_PREFIX + function, onset)


@dataclass(frozen=True)
class Overfitting(Detector):
    """The held-out score has fallen from its best while the training reward went on rising.

    Numbers: `held_out_before` (the best, at `peak_step`), `held_out_now`, `reward_before`, `reward_now`.
    """

    kind = "overfitting"
    needs = (Input.metric("reward"), Input(("held_out",), "held-out scores from during training"))

    lost_share: float = 0.05  # of the range of the held-out scores

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        held_out = stats.series("held_out", _MIN_EVALUATIONS)
        if not held_out or not stats.reward or not stats.may_have_gained:
            return
        window = max(held_out.count // 6, 2)
        best_step, best = max(held_out.blocks(window), key=lambda block: block[1])
        now, _ = held_out.last(window)
        error = held_out.noise() * (2 / window) ** 0.5
        if best - now <= max(self.lost_share * (held_out.high - held_out.low), _CLEAR_ERRORS * error):
            return
        reward_then = _mean_around(stats.reward, best_step)
        if reward_then is None or stats.reward_now <= reward_then:
            return
        evidence = (
            f"The held-out score fell from {best:.3g} at step {best_step:,} to {now:.3g}, "
            f"while training reward rose from {reward_then:.3g} to {stats.reward_now:.3g}."
        )
        remedies = either(stats.setup, "lower {num_train_epochs}", "raise {beta}", "add prompts")
        advice = f"Keep the checkpoint from then, and read the samples for a hack. {remedies}"
        numbers = finite_numbers(
            held_out_before=best,
            held_out_now=now,
            peak_step=best_step,
            reward_before=reward_then,
            reward_now=stats.reward_now,
        )
        yield self.finding(stats, "warning", best_step, evidence, advice, numbers)


def _mean_around(reward: Series, step: int) -> float | None:
    """The mean of the tenth of the run that holds `step`, or None if that tenth is not yet whole."""
    for last_step, mean in reward.blocks(reward.count // 10):
        if last_step >= step:
            return mean
    return None
