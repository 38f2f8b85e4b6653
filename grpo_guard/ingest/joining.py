"""Makes one stream of records of a dump and the log beside it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from grpo_guard.ingest.dumps.dump import Dump
from grpo_guard.ingest.run_log import Keeps
from grpo_guard.records import Group, Round, Split, StepMetrics, is_finite
from grpo_guard.stats.descriptive import deviation, finite, finite_mean, with_rollouts
from grpo_guard.stats.repetition import degenerate_share

# A dump may hold only a sample of a step, and a log's row may be a mean over several steps.
_STANDARD_ERRORS = 3
_AGREEING_SHARE = 0.75
_ROUNDING = 0.002
# Any two runs of one task agree on a step or two.
_FEWEST_SHARED_STEPS = 3


@dataclass(frozen=True)
class Fit:
    """How a dump goes with a log."""

    shift: int = 0  # what to add to the dump's steps. Some trainers number a round before its update, and some after.
    overlaps: bool = False  # whether they have a step in common
    agrees: bool = False  # whether their rewards show that they are of one run


def fit_of(dump: Dump, logged: Mapping[int, StepMetrics]) -> Fit:
    """From the dump's sample. `logged` has the log's rows by their step."""
    samples = {}
    for step, groups in dump.sampled_groups().items():
        means = finite(finite_mean(rollout.reward for rollout in group.rollouts) for group in groups)
        if means:
            samples[step] = means
    # A few groups may well be alike, so their spread is taken to be at least the usual one.
    usual = finite_mean(deviation(means) for means in samples.values() if len(means) > 1)
    if usual is None:
        usual = deviation([mean for means in samples.values() for mean in means])

    exact, fit = _compared(samples, usual, logged, 0)
    for shift in (1, -1):
        shifted_exact, shifted = _compared(samples, usual, logged, shift)
        if shifted_exact > exact or (shifted.agrees and not fit.overlaps and len(samples) >= _FEWEST_SHARED_STEPS):
            exact, fit = shifted_exact, shifted
    return fit


def _compared(
    samples: Mapping[int, Sequence[float]], spread: float, logged: Mapping[int, StepMetrics], shift: int
) -> tuple[float, Fit]:
    """The share of steps whose rewards are the same in both, or 0 if that may be chance, and the fit."""
    close = same = shared = 0
    for step, means in samples.items():
        reward = logged[step + shift].reward if step + shift in logged else None
        if is_finite(reward):
            gap = abs(reward - sum(means) / len(means))
            rounding = _ROUNDING * max(abs(reward), 0.5)
            shared += 1
            same += gap <= rounding
            close += gap <= rounding + _STANDARD_ERRORS * max(deviation(means), spread) / math.sqrt(len(means))
    is_same = same >= max(_AGREEING_SHARE * shared, _FEWEST_SHARED_STEPS)
    agrees = shared > 0 and (same == shared or (shared >= _FEWEST_SHARED_STEPS and close >= _AGREEING_SHARE * shared))
    return same / shared if is_same else 0.0, Fit(shift, shared > 0, agrees)


class Joiner:
    """Gives a run's rounds and steps in order, each step after its rounds.

    Attributes:
        last_step: The newest that it has given.
        rows: The steps that it has given, with what their rollouts show.
    """

    def __init__(self, dump: Dump, fit: Fit) -> None:
        self.last_step = -1
        self.rows: list[StepMetrics] = []
        self._dump = dump
        self._fit = fit
        self._rounds = {"train": 0, "eval": 0}
        self._waiting: list[Group] = []  # of steps that the log has no row for
        self._late_score: float | None = None

    def records(
        self, logged: Mapping[int, StepMetrics], until: float, keeps: Keeps | None = None
    ) -> Iterator[Round | StepMetrics]:
        """Those up to step `until` that it has not given yet.

        Args:
            logged: The log's rows by their step, in order. Empty for a dump alone.
            until: In the log's steps.
            keeps: Which training groups are wanted. The others are given empty, which is far quicker.
        """
        dump, shift = self._dump, self._fit.shift
        if self.rows and self.rows[-1].held_out is None and self.rows[-1].step in logged:
            self._late_score = logged[self.rows[-1].step].held_out  # it counts for the next step, as in a live run
        steps = {step for step in logged if step > self.last_step} | {step + shift for _, step in dump.steps}
        first, last = min(logged, default=math.inf), max(logged, default=math.inf)
        has_scores = any(row.held_out is not None for row in logged.values())

        for step in sorted(step for step in steps if 0 <= step <= until):
            row = logged.get(step)
            training = self._groups("train", step - shift, keeps)
            evaluation = self._groups("eval", step - shift)
            if training and not evaluation and row and self._is_an_evaluation(training, row):
                training, evaluation = (), training
            if training:
                self._rounds["train"] += 1
                yield Round(self._rounds["train"], step, "train", training)
                self._waiting += training
            if evaluation:
                self._rounds["eval"] += 1
                yield Round(self._rounds["eval"], step, "eval", evaluation)

            if row is None and training and (not logged or (self._fit.agrees and not first <= step <= last)):
                row = StepMetrics(step)
            if evaluation and not has_scores:
                self._late_score = finite_mean(rollout.reward for group in evaluation for rollout in group.rollouts)
            if row is not None and step > self.last_step:
                self.rows.append(self._completed(row, has_log=bool(logged)))
                yield self.rows[-1]
            self.last_step = max(self.last_step, step)

    def _groups(self, split: Split, step: int, keeps: Keeps | None = None) -> tuple[Group, ...]:
        if (split, step) not in self._dump.steps:
            return ()
        return self._dump.groups((split, step), keeps and partial(keeps, self._rounds[split] + 1))

    def _is_an_evaluation(self, groups: Sequence[Group], row: StepMetrics) -> bool:
        """After an evaluation TRL writes the step's file again, with the evaluation's rollouts, and no mark."""
        if self._dump.format != "completions parquet" or row.held_out is None:
            return False
        mean = finite_mean(rollout.reward for group in groups for rollout in group.rollouts)
        return (
            mean is None
            or row.reward is None
            or not math.isclose(mean, row.reward, abs_tol=1e-5)
            or math.isclose(mean, row.held_out, abs_tol=1e-5)
        )

    def _completed(self, logged: StepMetrics, *, has_log: bool) -> StepMetrics:
        """The log's numbers win, as the dump may be only a sample."""
        groups, self._waiting = self._waiting, []
        row = StepMetrics(logged.step, held_out=self._late_score)
        self._late_score = None
        if groups:
            texts = [rollout.completion for group in groups for rollout in group.rollouts]
            weights = self._dump.weights.values if self._dump.weights else {}
            row = replace(with_rollouts(row, groups), degenerate_share=degenerate_share(texts), weights=weights)
        if has_log and not self._fit.agrees:  # one curve must not mix two scales
            row = replace(row, reward=None, reward_low=None, reward_high=None, rewards={}, reward_stds={}, weights={})
        if logged.tied_share == 0 and row.tied_share is not None:  # TRL's may be that of the whole batch
            logged = replace(logged, tied_share=None)
        if logged.rewards.keys() - row.rewards.keys():
            row = replace(row, reward_stds={}, weights={})
        return replace(row, **{name: value for name, value in vars(logged).items() if value not in (None, {})})
