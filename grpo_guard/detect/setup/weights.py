"""Updates that never reach the weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from grpo_guard.detect.advice import either
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.run_stats import MOVED, NEARLY_ALL, RunStats
from grpo_guard.detect.setting_names import is_built_on_trl, vocabulary_of
from grpo_guard.detect.setup.reference import ROUNDING_KL
from grpo_guard.records import Finding, Severity, finite_numbers
from grpo_guard.stats.series import Series


@dataclass(frozen=True)
class FrozenWeights(Detector):
    """None of the model's tensors is trainable. The adapter counts them before the first step.

    Numbers: `trainable_tensors`, `frozen_tensors`.
    """

    kind = "frozen_weights"
    subject = "set-up"
    can_be_critical = True
    verdict = "wasted"
    symptoms = ("zero_gradient", "no_learning")

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        # With nothing to train, the optimizer or the first backward pass may raise.
        is_first_crash = other.kind == "crashed" and other.onset_step <= cause.onset_step + 1
        return is_first_crash or super().explains(cause, other)

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        facts = stats.setup.settings
        if facts.get("trainable_tensors") != 0 or not facts.get("tensors") or _weights_have_changed(stats):
            return
        if facts.get("adapter_tensors"):
            frozen = facts["adapter_tensors"]
            evidence = f"No weight is trainable, so this run cannot learn: the adapter's {frozen:,} tensors are frozen."
            advice = "Load the adapter with is_trainable=True, without which PeftModel.from_pretrained freezes it."
        else:
            frozen = facts["tensors"]
            evidence = f"No weight is trainable, so this run cannot learn: the model's {frozen:,} tensors are frozen."
            advice = (
                "Call model.requires_grad_(True) before the trainer is built, or give the trainer a peft_config. "
                "A model is left frozen by merge_and_unload()."
            )
        numbers = finite_numbers(trainable_tensors=0, frozen_tensors=frozen)
        yield self.finding(stats, "critical", 0, evidence, advice, numbers)


@dataclass(frozen=True)
class LostUpdates(Detector):
    """The trained weights have 16 bits, and most updates are too small to change them.

    It takes two measures to agree: the share of weights that the full learning rate could change, which a warm-up does
    not touch, and the share that an update did change.

    bf16 has 8 significant bits, so a weight of 0.02 changes only if its update is over 0.00006, and Adam's updates are
    about as large as the learning rate. The adapter measures neither share under DeepSpeed or with an optimizer that it
    does not know, as those may keep 32-bit copies.

    Numbers: `movable_share`, `changed_share`.
    """

    kind = "lost_updates"
    subject = "set-up"
    needs = (Input(("changed_share",), "the share of weights that change, which only guard() measures"),)
    can_be_critical = True
    verdict = "wasted"
    symptoms = ("no_learning",)

    warn_share: float = 0.5
    # Models do learn, slowly, in bf16 at a rate of 1e-6. That moves 2% of weights whose deviation is 0.02.
    critical_share: float = 0.002

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        movable = stats.setup.settings.get("movable_share")
        changed = stats.series("changed_share", 1)
        if movable is None or not (changed or stats.setup.settings.get("before_training")):
            return
        share = max(movable, changed.high) if changed else movable
        if share >= self.warn_share or _rate_was_raised(stats):
            return
        evidence = (
            "Most updates are lost to rounding, as the weights are trained in 16 bits (bf16 or fp16). "
            f"At the full learning rate only {movable:.1%} of them can change"
        )
        evidence += f", and none of the first updates changed more than {changed.high:.1%}." if changed else "."
        advice = (
            "Load the model in float32, and keep bf16=True for mixed precision. Where that does not fit, train a "
            "LoRA adapter in float32, or use an optimizer with Kahan summation or stochastic rounding."
        )
        is_hopeless = share < self.critical_share and not stats.may_have_gained
        severity: Severity = "critical" if is_hopeless else "warning"
        numbers = finite_numbers(movable_share=movable, changed_share=changed.high if changed else None)
        yield self.finding(stats, severity, changed.first_step if changed else 0, evidence, advice, numbers)


def _rate_was_raised(stats: RunStats) -> bool:
    """Whether a person has set a higher learning rate than the one that the weights were measured against."""
    rate, configured = stats.series("learning_rate", 1), stats.setup.settings.get("learning_rate")
    if "learning_rate" not in stats.curves.commanded or not rate or not isinstance(configured, float):
        return False
    return rate.high > MOVED * configured


# The chance that a sound step has no gradient although its round's rewards differ: its batch may hold only the tied
# groups of that round, or only masked completions. It is set high, so that the error rates below are upper limits.
_CHANCE_OF_ZERO = 0.3
# A row for many steps has the gradient of the last, and the rewards of all. Sparse rewards tie on most steps.
_CHANCE_OF_HIDDEN_TIE = 0.85
# Zeros count once a sound run would have so many in a row less often than this.
_WARN_CHANCE_LIVE = 0.1  # two rounds, with a norm that the guard has seen computed
_WARN_CHANCE = 1e-3
_CRITICAL_CHANCE = 1e-4
_LATE_CHANCE = 1e-10  # after there has been a gradient, since every step of a long run is another try
_FEWEST_ZEROS = 3
# Some trainers log a norm of 0 and train well. Their KL leaves its start soon, and their reward may take far longer.
_STEPS_TO_MOVE_KL = 40
_STEPS_TO_MOVE_REWARD = 150
# A console gives a share to four digits.
_ROUNDING_OF_SHARE = 1e-4
_ROWS_OF_KL = 9
_LOG_KL_GROWTH = 1.0  # in logarithms: more than noise gives a median of several rows


@dataclass(frozen=True)
class ZeroGradient(Detector):
    """The gradient is exactly 0, step after step, in rounds whose rewards differ within a group.

    Some trainers log a norm of 0 and train well, so there is no finding if KL grows, reward rises or weights change.

    Numbers: `zero_rows`, `rows_with_signal`.
    """

    kind = "zero_gradient"
    subject = "set-up"
    needs = (Input.metric("grad_norm"),)
    can_be_critical = True
    verdict = "wasted"
    symptoms = ("no_learning",)

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        still = stats.series("still", _FEWEST_ZEROS)
        if not still or not still.values[-1] or still.streak < _FEWEST_ZEROS:
            return
        is_live = "trainable_tensors" in stats.setup.settings  # only the adapter counts them
        chance, rounds = _chance_of_zeros(stats, still, is_live=is_live)
        from_the_start = still.streak == still.count
        if not from_the_start:
            if chance > _LATE_CHANCE:
                return
        elif chance > (_WARN_CHANCE_LIVE if is_live else _WARN_CHANCE):
            return
        if from_the_start and _trains_anyway(stats):
            return

        numbers = finite_numbers(zero_rows=still.streak)
        may_all_tie = not is_live and _may_hide_ties(stats)
        if may_all_tie:
            evidence = (
                f"The gradient's norm has been exactly 0 for {still.streak:,} logged steps. Rewards differ within "
                "a batch, but the log does not show whether they differ within a group."
            )
        else:
            evidence = (
                f"The gradient is 0 although rewards differ: its norm has been exactly 0 for {still.streak:,} "
                f"logged steps, of which at least {rounds:,} had groups that did not tie."
            )
            numbers |= finite_numbers(rows_with_signal=rounds)
        cause, advice = _why_no_gradient(stats, still, is_live=is_live, may_all_tie=may_all_tie)
        is_norm_trusted = is_live or not from_the_start or _loss_agrees(stats) or _has_had_its_time(stats, still)
        is_certain = chance <= _CRITICAL_CHANCE and is_norm_trusted and not stats.may_have_gained
        severity: Severity = "critical" if is_certain else "warning"
        yield self.finding(stats, severity, still.streak_step, f"{evidence} {cause}", advice, numbers)


def _chance_of_zeros(stats: RunStats, still: Series, *, is_live: bool) -> tuple[float, int]:
    """The chance that a sound run has this streak of zero gradients, and how many of its rows should have had one."""
    tied = stats.series("tied", 1)
    if not tied:
        return 1.0, 0
    has_every_step = stats.curves.steps_are_updates and all(b - a == 1 for a, b in pairwise(still.steps))
    shares_are_logged = "tied_share" in stats.curves.inputs
    chance = 1.0
    rounds = 0
    for step, share in zip(tied.steps, tied.values, strict=True):
        if step < still.streak_step or share >= 1:
            continue
        rounds += 1
        if is_live:
            chance *= _CHANCE_OF_ZERO
        elif shares_are_logged:
            chance *= max(share, _CHANCE_OF_ZERO)
        else:
            chance *= _CHANCE_OF_ZERO if has_every_step else _CHANCE_OF_HIDDEN_TIE
    return chance, rounds


def _may_hide_ties(stats: RunStats) -> bool:
    """Whether what a log says of ties may be about whole batches, so that every group could tie unseen."""
    framework, settings = stats.setup.framework, stats.setup.settings
    tied = stats.series("tied", 1)
    if not tied or not stats.curves.tied_is_logged:
        # Then ties were read from the spread of rewards. The releases of these two that log no share take it by group.
        return not is_built_on_trl(stats.setup)
    if framework != "trl":
        return False
    # Under these settings, TRL's share is 1 for a round whose rewards are all equal, and 0 for any other.
    if "scale_rewards" in settings:
        return (
            settings["scale_rewards"] == "batch" or settings.get("multi_objective_aggregation") == "normalize_then_sum"
        )
    steps_a_row = max((b - a for a, b in pairwise(tied.steps)), default=1)
    for share in tied.values:
        tied_rounds = share * steps_a_row
        if abs(tied_rounds - round(tied_rounds)) > _ROUNDING_OF_SHARE * steps_a_row:
            return False
    return True


def _trains_anyway(stats: RunStats) -> bool:
    """Whether the weights, the reward or the KL show that the logged norm is not the real one."""
    log_kl = stats.series("kl", _FEWEST_ZEROS)
    if log_kl:
        start = max(log_kl.head[0], math.log(ROUNDING_KL))
        if log_kl.typical(_ROWS_OF_KL) > start + _LOG_KL_GROWTH:
            return True
    return _weights_have_changed(stats) or stats.has_gained


def _weights_have_changed(stats: RunStats) -> bool:
    changed = stats.series("changed_share", 1)
    return changed is not None and changed.high > 0


def _has_had_its_time(stats: RunStats, still: Series) -> bool:
    """Whether a run that trains behind a logged norm of 0 would have shown it by now."""
    steps = stats.step - still.streak_step + 1
    return steps >= (_STEPS_TO_MOVE_KL if stats.series("kl") else _STEPS_TO_MOVE_REWARD)


def _loss_agrees(stats: RunStats) -> bool:
    """Whether the loss has been exactly 0 too, and not because the learning rate is still too low to move KL."""
    loss = stats.series("loss", 1)
    rate = stats.series("learning_rate", 2)
    is_warming_up = rate is not None and rate.values[-1] > rate.values[-2]
    return loss is not None and loss.low == loss.high == 0 and not is_warming_up


def _why_no_gradient(stats: RunStats, still: Series, *, is_live: bool, may_all_tie: bool) -> tuple[str, str]:
    """A sentence on the cause, measured or guessed, and the advice for it."""
    setup = stats.setup
    masks = setup.settings.get("mask_truncated_completions")
    cut_off = stats.series("truncated_share", 1)
    are_all_cut_off = cut_off is not None and cut_off.lately(still.streak) > NEARLY_ALL
    if are_all_cut_off and masks is not False:
        advice = either(setup, "raise {max_completion_length}", "turn off {mask_truncated_completions}")
        if masks:
            return "Nearly all completions are cut off, and so masked from the loss.", advice
        return "Nearly all completions are cut off, so the likely cause is that they are masked from the loss.", advice
    words = vocabulary_of(setup)
    checks = []
    if may_all_tie:
        checks.append("see whether every group ties (each prompt always solved or never)")
    if not is_live and words.user_loads_model:
        checks.append("count the weights that have requires_grad, as a loaded adapter needs is_trainable=True")
    elif not is_live:
        checks.append("see whether any weight is trainable")
    if cut_off is None and masks is not False:
        checks.append("see whether {mask_truncated_completions} masks every completion")
    if setup.settings.get("use_vllm") is not False and not stats.series("importance_ratio", 1):
        checks.append(f"see whether {words.sampler}'s importance ratio is 0")
    checks.append("look for a detached tensor in a loss of your own")
    return "The cause was not measured.", f"These are guesses. {either(setup, *checks)}"
