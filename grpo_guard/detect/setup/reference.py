"""KL that is not 0 before the first update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from grpo_guard.detect.detector import KL, Detector
from grpo_guard.detect.run_stats import RunStats
from grpo_guard.records import Finding, Setup, Severity, finite_numbers
from grpo_guard.stats import change
from grpo_guard.stats.series import Series

# Two passes over the same float32 weights give a KL under this, so in float32 the bar is far lower than in 16 bits.
ROUNDING_KL = 1e-6
_FULL_PRECISION_FACTOR = 0.05
# A sound run can be anywhere after more steps than this, so a first row that stands for more tells nothing.
_MOST_STEPS_IN_A_ROW = 10
# A log or a loop may not begin with the first update, and a sound run's KL is soon a tenth. So there the bar is higher.
_LOG_FACTOR = 10.0
_ROWS_COMPARED = 3
# KL that grows evenly from 0 has five times the mean in its third row that it has in its first. A spike is further off.
_LEVEL_NOISE = 2.5
# A row of several steps is less noisy, and may hold a quick rise to a plateau, which the next rows then exceed.
_LEVEL_GROWTH = 1.25


@dataclass(frozen=True)
class WrongReference(Detector):
    """The policy differs from the reference before it has been updated.

    Some runs are meant to begin so, and learn well. It is critical once the penalty is seen to undo the model.

    A resumed run is not judged. While the finding is open in a TRL run, `target_kl` does not steer, as a higher beta
    makes it worse.

    Numbers: `kl_first`, `kl_now`, `dropout`.
    """

    kind = "wrong_reference"
    subject = "set-up"
    needs = (KL,)
    can_be_critical = True
    verdict = "wasted"
    symptoms = ("kl_above_target",)

    kl: float = 0.02  # 16-bit kernels and quantized weights explain up to a hundredth

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        if "dropout" in cause.numbers and other.kind in ("no_learning", "kl_blowup"):
            # With a KL this large by chance alone, the penalty's gradient is noise that drowns the reward's.
            return cause.numbers.get("kl_first", 0.0) > _LOG_FACTOR * cls.kl
        if other.kind in ("no_learning", "reward_collapse"):
            return _is_pulled_back(cause.numbers.get("kl_first", 0.0), cause.numbers.get("kl_now", math.inf))
        return super().explains(cause, other)

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        log_kl = stats.series("kl", 1)
        if not log_kl or not stats.curves.steps_are_updates or stats.setup.settings.get("begins_midway"):
            return
        first = math.exp(log_kl.head[0])
        if first <= self.kl * (_FULL_PRECISION_FACTOR if stats.setup.settings.get("full_precision") else 1):
            return
        is_live = "layer_dropout" in stats.setup.settings  # then each step has its row, and dropout has been measured
        if is_live and log_kl.first_step == 1:
            evidence = f"KL is {first:.2g} before the first update, and should be 0"
        elif not is_live and first > _LOG_FACTOR * self.kl and _began_level(log_kl):
            evidence = f"KL should begin at 0, and is already {first:.2g} in the first row and about that in the next"
        else:
            return

        now = math.exp(log_kl.typical(_ROWS_COMPARED))
        numbers = finite_numbers(kl_first=first, kl_now=now)
        dropout = dropout_finding(stats.setup)
        if dropout:
            numbers |= dropout.numbers
            evidence += ": dropout is on, so the policy differs from the reference by chance."
            yield self.finding(stats, "warning", log_kl.first_step, evidence, _dropout_advice(stats.setup), numbers)
            return
        advice = (
            "If you start from a fine-tuned adapter, merge it into the model first (merge_and_unload), and train a "
            "new one. Otherwise load the reference from the same weights as the policy."
        )
        severity: Severity = "warning"
        if is_live:
            evidence += ": the reference is not your starting model, and the KL penalty pulls the policy towards it."
            if _is_pulled_back(first, now) and _reward_has_fallen(stats):
                evidence += f" KL has come down to {now:.2g}, and reward has fallen with it."
                severity = "critical"
        else:
            evidence += ". Unless this run was resumed, the reference is not the starting model, or dropout is on."
            advice += " If the model has dropout, turn that off."
        advice += " A stronger KL penalty makes it worse."
        yield self.finding(stats, severity, log_kl.first_step, evidence, advice, numbers)


def _reward_has_fallen(stats: RunStats) -> bool:
    return stats.reward is not None and change.since_start(stats.reward, stats.reward_noise, sign=-1).is_clear


def _is_pulled_back(first: float, now: float) -> bool:
    """Whether the policy has gone more than half of the way to the reference."""
    return now < first / 2


def _began_level(log_kl: Series) -> bool:
    """Whether a log begins with its run, and KL then stays where it began. Its first row may hold several steps."""
    if log_kl.count <= _ROWS_COMPARED or log_kl.first_step > _MOST_STEPS_IN_A_ROW:
        return False
    stride = (log_kl.steps[-1] - log_kl.first_step) / (log_kl.count - 1)
    if log_kl.first_step > stride:
        return False
    first, *following = log_kl.head[: _ROWS_COMPARED + 1]
    if log_kl.first_step > 1 and max(following) - first > math.log(_LEVEL_GROWTH):
        return False
    return abs(median(following) - first) < math.log(_LEVEL_NOISE)


@dataclass(frozen=True)
class DropoutInflatesKl(Detector):
    """The model trains with dropout, so its KL is partly chance.

    A LoRA adapter's own dropout is not counted.

    Numbers: `dropout`.
    """

    kind = "dropout_inflates_kl"
    symptoms = ("wrong_reference",)

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        finding = dropout_finding(stats.setup)
        log_kl = stats.series("kl", 1)
        is_idle = log_kl is not None and log_kl.head[0] < math.log(ROUNDING_KL)  # as in a part that text never reaches
        if finding and not is_idle:
            yield replace(finding, raised_step=stats.step)


def dropout_finding(setup: Setup) -> Finding | None:
    """The warning for a run that has a KL term, and dropout that the adapter has measured."""
    facts = setup.settings
    highest = max([facts.get("layer_dropout") or 0.0, *(facts.get("config_dropout") or {}).values()])
    if not highest or not facts.get("beta"):
        return None
    evidence = f"The model trains with dropout of up to {highest:g}, which inflates the logged KL."
    numbers = finite_numbers(dropout=highest)
    return Finding(DropoutInflatesKl.kind, "warning", 0, 0, evidence, _dropout_advice(setup), numbers=numbers)


def _dropout_advice(setup: Setup) -> str:
    """TRL's switch reaches only dropout layers. A rate from the config is copied as the model is built."""
    advice = "Turn dropout off, with disable_dropout=True in the trainer's config."
    from_config = ", ".join(f"{name}=0.0" for name in setup.settings.get("config_dropout") or ())
    if from_config:
        advice += (
            f" That does not reach all of it: also pass {from_config} to from_pretrained, or in model_init_kwargs."
        )
    return advice
