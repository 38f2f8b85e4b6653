"""The statistics of a run that several detectors rest on, such as whether reward has risen and how far it could.

GRPO ignores the reward's offset and scale, and so do the tests here. Where a run's range is unknown, its values may
still suggest a top. Such a guess can make a verdict `unclear`, and never makes one `healthy`.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

from grpo_guard.detect.reading import Reading
from grpo_guard.detect.run_curves import HEAVY_TAILED, RunCurves
from grpo_guard.records import Setup
from grpo_guard.stats import change
from grpo_guard.stats.change import MIN_VALUES, Change
from grpo_guard.stats.series import RECENT, Series

# No rule rests on fewer values, as one token can lift a healthy step's KL a millionfold.
SUSTAINED = 6
# Where the reward stands between its lowest and its highest value. Between the two it may be solved.
SOLVED = 0.85
FAR_FROM_SOLVED = 0.75
MOSTLY_TIED = 0.8
NEARLY_ALL = 0.9
# Healthy runs can sit still for a hundred steps and more before they take off.
PATIENCE = 150
NEAR_THE_END = 0.9
# A metric has moved, for the purpose of saying what came with what, once it is this many times what it was.
MOVED = 1.5
# In a very long run any drift is clear. So a gain must also be this share of the rollouts' spread, and a fall this.
_SMALLEST_GAIN = 0.05
_SMALLEST_FALL = 0.5
# A fall counts from this share of the way from the best reward to the lowest, and is deep from this.
_NOTABLE_FALL = 0.25
DEEP_FALL = 0.5


@dataclass(frozen=True)
class RunContext:
    """What is known of a run beside its curves."""

    planned_steps: int | None = None
    setup: Setup = field(default_factory=Setup)
    reward_range: tuple[float, float] | None = None
    error: str | None = None  # what it crashed with, once it has
    target_kl: float | None = None
    kl_limit: float | None = None  # from which KL counts as high, under a target
    can_roll_back: bool = False


@dataclass(frozen=True)
class Fall:
    """A fall in reward that is both clear and large."""

    before: float
    after: float
    error: float  # the standard error of their difference
    onset_step: int
    lost_share: float  # of the way from `before` to the lowest reward of any step


class RunStats:
    """A run's statistics at its newest step. Each is worked out when a detector first asks, and then shared.

    Attributes:
        reward: As far as it is the policy's doing. None while it has too few values to judge.
        readings: The symptoms that the run has, by kind. The runner fills them in before any detector is asked.
    """

    def __init__(self, curves: RunCurves, context: RunContext) -> None:
        self.curves = curves
        self.context = context
        self.setup = context.setup
        self.step = curves.step
        self.planned_steps = context.planned_steps
        self.readings: dict[str, Reading] = {}
        self.reward = curves.judged_reward
        if self.reward and len(self.reward.values) < MIN_VALUES:
            self.reward = None

    # Any metric

    def series(self, name: str, at_least: int = SUSTAINED) -> Series | None:
        """A metric's series, or None while it has fewer than `at_least` values."""
        series = self.curves.tracks.get(name)
        if name == "kl" and name not in self.curves.inputs:
            return None
        if series and len(series.values) >= at_least:
            return series
        return None

    def late_mean(self, name: str) -> float:
        """A metric's mean over the later half of the run, or 0 if it is unknown."""
        series = self.series(name)
        if not series:
            return 0.0
        mean, _ = series.last(max(series.count // 2, SUSTAINED))
        return mean

    def before_and_now(self, name: str, step: int, newest: int = 3) -> tuple[float, float] | None:
        """A metric's typical value shortly before `step`, and that of its newest values. None if either is unknown."""
        series = self.series(name, newest + 1)
        before = series.before(step) if series else None
        if series is None or before is None:
            return None
        if name in HEAVY_TAILED:
            return math.exp(before), math.exp(series.typical(newest))
        return before, series.typical(newest)

    @cached_property
    def kl_now(self) -> float:
        """The median of the newest KL values, or 0 if KL is not logged."""
        log_kl = self.series("kl")
        if not log_kl:
            return 0.0
        return math.exp(log_kl.typical(SUSTAINED))

    @cached_property
    def teaching_functions(self) -> dict[str, Series]:
        """The reward functions' scores, without the observers: those of weight 0."""
        configured = {} if "weights" in self.curves.inputs else self.setup.reward_weights
        teaching = {}
        for name, scores in self.curves.functions.items():
            function = self.curves.task.functions.get(name)
            if scores.values and configured.get(name, function.weight if function else 1) != 0:
                teaching[name] = scores
        return teaching

    # How far the run has come

    @cached_property
    def steps_seen(self) -> int:
        """How many steps the rewards span. A log may begin in the middle of a run, or have only every n-th step."""
        reward = self.reward
        if not reward:
            return 0
        if not self.curves.steps_are_updates:
            return reward.count
        first, last = reward.first_step, reward.steps[-1]
        undone = sum(count for restored, count in self.curves.undone.items() if first <= restored < last - count)
        span = (last - first - undone) * reward.count / (reward.count - 1)
        return min(round(span), self.step)

    @cached_property
    def share_seen(self) -> float | None:
        """The share of the planned run that was seen. With no plan, a learning rate that decays to 0 tells as much."""
        if self.planned_steps:
            return min(self.steps_seen / self.planned_steps, 1.0)
        rate = self.series("learning_rate")
        if not rate or rate.high <= 0:
            return None
        is_decaying = rate.values[-1] < rate.values[-SUSTAINED // 2] < rate.values[-SUSTAINED]
        if not is_decaying:
            return None
        share_gone = 1 - max(rate.values[-1], 0.0) / rate.high
        if not self.curves.steps_are_updates:
            return share_gone
        share_logged = self.steps_seen / max(self.step, 1)
        return share_gone * share_logged

    # How reward has changed

    @cached_property
    def reward_noise(self) -> float:
        """The standard deviation of one step's reward around its trend."""
        if not self.reward:
            return 0.0
        return self.reward.noise()

    @cached_property
    def reward_unit(self) -> float:
        """What a change in reward is measured against: how far the rollouts of a step differ, or else the steps."""
        spread = self.series("reward_std", 1)
        if not spread:
            return self.reward_noise
        return max(spread.total / spread.count, self.reward_noise)

    @cached_property
    def gain(self) -> Change | None:
        """The clearest rise in reward from the start to now, however faint or negative."""
        if not self.reward:
            return None
        gain = change.since_start(self.reward, self.reward_noise)
        stage = self.curves.task.stage
        if stage and stage.earlier_gain and not gain.is_clear:
            return stage.earlier_gain
        return gain

    @cached_property
    def may_have_gained(self) -> bool:
        """Whether reward shows a hint of a rise, and of more than a trifle."""
        return self.gain is not None and self.gain.is_hinted and self.gain.size > _SMALLEST_GAIN * self.reward_unit

    @cached_property
    def has_gained(self) -> bool:
        """Whether that rise is clear."""
        if self.gain is None or not self.gain.is_clear or not self.may_have_gained:
            return False
        if self.curves.task.reweighted_at is None:
            return True
        # What a new weight adds is only estimated, so a function must have risen too.
        functions = [scores for scores in self.curves.functions.values() if len(scores.values) >= MIN_VALUES]
        return any(change.since_start(scores, scores.noise()).is_clear for scores in functions)

    @cached_property
    def gained_little(self) -> bool:
        """Whether the gain, if it is clear at all, is under a third of the way from the start to the best step."""
        if not self.reward or not self.gain or not self.has_gained:
            return True
        return self.reward_now - self.gain.before < (self.reward.high - self.gain.before) / 3

    def change_across(self, step: int) -> Change | None:
        """The rise in reward from shortly before `step` to since then, even in a run's first steps."""
        reward = self.curves.judged_reward
        return change.across(reward, step, reward.noise()) if reward else None

    @cached_property
    def decline(self) -> Fall | None:
        """The fall in reward from its best to now, whatever brought it about."""
        found = change.fall(self.reward, self.reward_noise) if self.reward else None
        if not self.reward or not found or found.size >= 0:
            return None
        lost_share = -found.size / max(found.before - self.reward.low, -found.size)
        if lost_share < _NOTABLE_FALL or -found.size < _SMALLEST_FALL * self.reward_unit:
            return None
        onset = self.reward.since(found.before + found.size / 2, above=False, after=self.reward.high_step)
        return Fall(found.before, found.after, found.error, onset, lost_share)

    @cached_property
    def fall(self) -> Fall | None:
        """That fall, unless it is the price of steering, or of a beta that a person has raised."""
        fall = self.decline
        log_kl, log_beta = self.series("kl"), self.series("beta")
        beta_is_moved = self.context.target_kl is not None or "beta" in self.curves.commanded
        if not self.reward or not fall or not log_kl or not log_beta or not beta_is_moved:
            return fall
        # A higher beta pulls the policy back towards its reference. That may have begun at the best reward, long
        # before the fall was clear, but only a firm pull takes reward all the way back to its start.
        start, _ = self.reward.first(MIN_VALUES)
        is_still_ahead = fall.after - start > _NOTABLE_FALL * (fall.before - start)
        for step in (fall.onset_step - 1, self.reward.high_step) if is_still_ahead else (fall.onset_step - 1,):
            log_kl_then = log_kl.before(step + 1, SUSTAINED // 2)  # it was still climbing then
            log_beta_then = log_beta.before(step + 1)
            if log_kl_then is None or log_beta_then is None:
                continue
            was_raised = max(log_beta.values[-max(log_beta.count_since(step), 1) :]) > log_beta_then
            if not is_still_ahead:  # then one of the controller's twitches will not do
                was_raised = log_beta.typical(SUSTAINED) > log_beta_then + math.log(MOVED)
            kl_then = math.exp(log_kl_then)
            # If KL has hardly come down, that costs little.
            fits = self.kl_now * MOVED < kl_then or (self.kl_now < MOVED * kl_then and fall.lost_share < DEEP_FALL)
            if was_raised and fits:
                return None
        return fall

    # Where reward stands

    @cached_property
    def reward_now(self) -> float:
        """The mean reward over the last fifth of the run, within the newest values that are kept."""
        return self.reward.lately(self._last_fifth(self.reward)) if self.reward else 0.0

    @cached_property
    def reward_bounds(self) -> tuple[float, float] | None:
        """The lowest and highest reward of a rollout: as the user gave them, or else as far as they were seen."""
        if self.context.reward_range:
            low, high = self.context.reward_range
            return low, high
        lows, highs = self.series("reward_low", 1), self.series("reward_high", 1)
        if not lows or not highs or lows.low >= highs.high or self.curves.task.total_is_shifted:
            return None
        return lows.low, highs.high

    @cached_property
    def reward_height(self) -> float | None:
        """Where reward stands, from 0 at the lower of its bounds to 1 at the upper. None if they are unknown."""
        total = self.series("reward")
        if not total or not self.reward_bounds:
            return None
        low, high = self.reward_bounds
        return (total.lately(self._last_fifth(total)) - low) / (high - low)

    @cached_property
    def a_function_never_pays(self) -> bool:
        """Whether one of the functions that teach has been 0 all along. For a penalty, that is full marks."""
        functions = self.teaching_functions.items()
        return any(scores.low == scores.high == 0 and "penal" not in name.lower() for name, scores in functions)

    @cached_property
    def is_solved(self) -> bool:
        """Whether reward is at the top of the user's range, or else at that of the best rollout so far."""
        return self._top_is_credible and (self.reward_height or 0.0) >= SOLVED

    @property
    def _top_is_credible(self) -> bool:
        """The best rollout so far need not be the best there is. A small positive score is seldom full marks."""
        if self.context.reward_range:
            return True
        return self.reward_bounds is not None and not 0 < self.reward_bounds[1] < 0.5

    @cached_property
    def may_be_solved(self) -> bool:
        """Whether reward may be so near its top that a flat curve cannot be held against the run."""
        reward = self.reward
        if not reward:
            return False
        if self.reward_height is not None:
            is_mostly_tied = self.late_mean("tied") >= MOSTLY_TIED and not self.context.reward_range
            is_format_only = is_mostly_tied and self.a_function_never_pays
            return self.reward_height >= FAR_FROM_SOLVED and not is_format_only
        # Near a bound, the steps pile up against it.
        height = (self.reward_now - reward.low) / (reward.high - reward.low) if reward.high > reward.low else 0.5
        is_a_high_share = reward.low >= 0 and reward.high <= 1 and self.reward_now >= SOLVED
        if self.late_mean("tied") < 0.5:
            return height >= FAR_FROM_SOLVED or is_a_high_share
        # Groups tie when the prompts are too easy, and when they are too hard.
        if self.a_function_never_pays or height <= 1 - FAR_FROM_SOLVED:
            return False
        # Where steps differ more than the rollouts of one do, some prompts are far from solved.
        prompts_differ = self.series("reward_std") is not None and 0 < self.reward_noise == self.reward_unit
        return height >= FAR_FROM_SOLVED or is_a_high_share or (self.reward_now > 0.5 and not prompts_differ)

    @cached_property
    def stuck(self) -> bool:
        """Whether there is room to learn, and no hint of a gain in reward or in the held-out score."""
        if self.reward is None or self.may_be_solved or self.may_have_gained:
            return False
        held_out = self.series("held_out", MIN_VALUES // 2)
        return not held_out or not change.since_start(held_out, held_out.noise()).is_hinted

    @staticmethod
    def _last_fifth(series: Series) -> int:
        return min(max(series.count // 5, SUSTAINED), RECENT)
