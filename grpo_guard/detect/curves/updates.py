"""Faults in the update itself: its numbers, its gradients and its clipping."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from grpo_guard._core.text import count_of
from grpo_guard.detect.advice import either
from grpo_guard.detect.curves.jumps import policy_jump
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.run_curves import BADLY_BROKEN, FINITE, SCALER_STEPS
from grpo_guard.detect.run_stats import MOVED, NEARLY_ALL, PATIENCE, SUSTAINED, RunStats
from grpo_guard.detect.vetoes import Vetoes
from grpo_guard.records import Finding, Severity, finite_numbers
from grpo_guard.stats.change import HINT, MIN_VALUES
from grpo_guard.stats.metrics import METRICS
from grpo_guard.stats.series import RECENT

# Of the last rounds, so many with a refused update show that the fault will not pass.
_VETO_LIMIT = 5
# A settled fp16 loss scaler overflows a step at a time, and seldom two. So many in a row leave the run in doubt.
_DOUBTFUL_STREAK = 3
_STILL_BROKEN = "non_finite_last_steps"
# Tied batches give tiny norms, so a rise is measured from at least this. It must then pass the usual max_grad_norm.
_SMALLEST_USUAL_NORM = 0.25


@dataclass(frozen=True)
class NonFinite(Detector):
    """A step's metrics hold a NaN or an infinity. It is critical once that lasts.

    Numbers: `non_finite_reward_steps`, `non_finite_kl_steps`, `non_finite_entropy_steps`, `non_finite_loss_steps`,
    `non_finite_grad_norm_steps`, and `non_finite_last_steps` for those in a row. Where updates were refused: `vetoes`,
    or once it is critical, `vetoed_rounds` of the last `rounds`.
    """

    kind = "non_finite"
    needs = (Input.metric("grad_norm", "loss"),)
    can_be_critical = True

    steps: float = SUSTAINED  # in a row

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return _STILL_BROKEN in finding.numbers

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        if stats.curves.vetoes.count:  # then the weights have been kept from it
            yield self._of_vetoes(stats, stats.curves.vetoes)
            return
        non_finite = stats.curves.non_finite
        if not non_finite:
            return
        onset = min(first_step for first_step, _ in non_finite.values())
        phrases = []
        counts = {}
        for name, (_, count) in non_finite.items():
            label = METRICS[name].label
            if name == "grad_norm":
                label = f"the {label}"
            phrases.append(f"{label} in {count_of(count, 'step')}")
            counts[f"non_finite_{name}_steps"] = count
        evidence = f"NaN or infinite: {', '.join(phrases)}."
        numbers = finite_numbers(**counts)

        if self._is_lasting(stats):
            evidence += " It has not been finite since, so the weights are probably lost."
            yield self.finding(stats, "critical", onset, evidence, _gradient_advice(stats), numbers)
        elif "grad_norm" in non_finite:
            _, overflows = non_finite["grad_norm"]
            streak = _broken_streak(stats)
            if streak >= _DOUBTFUL_STREAK:
                evidence += f" It has not been finite in the last {streak} steps, so the weights may be lost."
                numbers |= {_STILL_BROKEN: streak}
            elif overflows <= SCALER_STEPS + stats.step / 20 and stats.context.error is None:
                evidence += " With fp16, the loss scaler skips such steps, and a few are normal."
            yield self.finding(stats, "warning", onset, evidence, _gradient_advice(stats), numbers)
        else:
            advice = "A NaN in a logged metric alone harms nothing, but check the reward functions."
            yield self.finding(stats, "warning", onset, evidence, advice, numbers)

    def _of_vetoes(self, stats: RunStats, vetoes: Vetoes) -> Finding:
        steps = vetoes.recent_steps
        if len(steps) >= _VETO_LIMIT:
            evidence = f"The gradient was not finite in {len(steps)} of the last {len(vetoes.recent)} rounds."
            numbers = finite_numbers(vetoed_rounds=len(steps), rounds=len(vetoes.recent))
            return self.finding(stats, "critical", steps[0], evidence, _gradient_advice(stats), numbers)
        evidence = f"The gradient was not finite at step {vetoes.first_step}"
        if vetoes.count > 1:
            evidence += f" and {vetoes.count - 1} more"
        numbers = finite_numbers(vetoes=vetoes.count)
        return self.finding(stats, "warning", vetoes.first_step, f"{evidence}.", _gradient_advice(stats), numbers)

    def _is_lasting(self, stats: RunStats) -> bool:
        broken = stats.series("broken", 2)
        if not broken:
            return False
        if min(broken.values[-2:]) == BADLY_BROKEN:
            return True
        was_finite = broken.low == FINITE
        # An overflow that the loss scaler skips leaves the policy as it was, and its reward too.
        if was_finite and FINITE not in broken.values[-3:] and stats.fall:
            return True
        needed = round(self.steps) if was_finite else SCALER_STEPS
        if len(broken.values) < needed or FINITE in broken.values[-max(needed, 1) :]:
            return False
        if was_finite or stats.fall:
            return True
        # Some set-ups log no usable norm at all, and train well.
        return stats.stuck and (stats.late_mean("tied") > NEARLY_ALL or stats.steps_seen >= PATIENCE)


def _broken_streak(stats: RunStats) -> int:
    """How many of the newest steps were not finite. 0 for a run that never had a finite one."""
    broken = stats.series("broken", 1)
    if not broken or FINITE not in broken.values:
        return 0
    return list(reversed(broken.values)).index(FINITE)


def _gradient_advice(stats: RunStats) -> str:
    remedies = either(stats.setup, "otherwise lower {learning_rate}", "use {bf16} over fp16")
    return f"Look for a reward function that returns NaN or infinity. {remedies}".strip()


@dataclass(frozen=True)
class LearningRateJump(Detector):
    """The learning rate has leapt far over all its earlier values. It is critical if the policy has suffered since.

    Numbers: `learning_rate_before`, `learning_rate_now`, `jump_step`. For the harm, `reward_before` and `reward_now`,
    or those of a `Jump`.
    """

    kind = "learning_rate_jump"
    subject = "schedule"
    needs = (Input.metric("learning_rate"),)
    reports_missing_input = False
    can_be_critical = True
    symptoms = (
        *("kl_blowup", "kl_above_target", "entropy_collapse", "entropy_explosion", "length_collapse"),
        *("length_runaway", "degenerate_text", "reward_collapse", "exploding_gradients", "no_signal", "truncation"),
    )

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        """What was there well before the jump is not its doing."""
        return super().explains(cause, other) and (other.severity == "critical" or other.onset_step >= cause.onset_step)

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        jump = stats.curves.rate_jump
        if jump is None:
            return
        rate = stats.curves.tracks.get("learning_rate")
        steps_since = rate.count_since(jump.step) if rate else 0
        is_remembered = steps_since < RECENT or (stats.fall and stats.fall.onset_step - jump.step < RECENT)
        if not is_remembered:
            return
        evidence = f"The learning rate jumped from at most {jump.before:.3g} to {jump.after:.3g} at step {jump.step:,}"
        numbers = finite_numbers(learning_rate_before=jump.before, learning_rate_now=jump.after, jump_step=jump.step)
        severity: Severity = "warning"
        # The metrics of a step are those of the weights before its update.
        harm, harm_numbers = _harm_since(stats, jump.step + 1) if steps_since > SUSTAINED else ("", {})
        advice = "Find what set the learning rate: a scheduler, a callback or a resume. Then resume from before it."
        if jump.is_commanded:  # it was meant to move the policy, so only a loss of reward counts against it
            if not harm or not stats.fall:
                return
            evidence += ", on command"
            advice = "That was too high. Lower it, and go back to before it."
        if harm:
            severity = "critical"
            evidence += f", and since then {harm}"
        yield self.finding(stats, severity, jump.step, f"{evidence}.", advice, numbers | harm_numbers)


def _swings_since(stats: RunStats, step: int) -> bool:
    """Whether reward has since dropped from one step to the next by twice as much as it ever did shortly before."""
    if not stats.reward:
        return False
    drops = [earlier - later for earlier, later in pairwise(stats.reward.values)]
    count = max(stats.reward.count_since(step), 1)
    return len(drops) > count and max(drops[-count:]) > 2 * max(map(abs, drops[:-count]))


def _harm_since(stats: RunStats, step: int) -> tuple[str, dict[str, float]]:
    """The cause is known and so is its time, so this is one look, and a hint is enough."""
    reward = stats.change_across(step)
    target = stats.context.target_kl
    # A policy that is thrown far from its reference can land on a better reward by luck.
    is_over_the_limit = stats.kl_now > (stats.context.kl_limit or math.inf)
    if reward and reward.is_clear and not is_over_the_limit and not _swings_since(stats, step):
        return "", {}
    if reward and reward.z_score < -HINT and -reward.size > stats.reward_unit / 2:
        numbers = finite_numbers(reward_before=reward.before, reward_now=reward.after)
        return f"reward has fallen from {reward.before:.3g} to {reward.after:.3g}", numbers
    jump = policy_jump(stats, step, SUSTAINED)
    if jump:
        return jump.clause, jump.numbers
    # Steering holds KL down as it can, so under a target a smaller rise tells as much.
    kl = stats.before_and_now("kl", step, SUSTAINED)
    if target and kl and kl[1] > MOVED**2 * max(kl[0], target):
        return f"KL went from {kl[0]:.3g} to {kl[1]:.3g}", finite_numbers(kl_before=kl[0], kl_now=kl[1])
    return "", {}


@dataclass(frozen=True)
class ExplodingGradients(Detector):
    """The gradient norm stays many times its usual size.

    Numbers: `grad_norm_before`, `grad_norm_now`.
    """

    kind = "exploding_gradients"
    needs = (Input.metric("grad_norm"),)

    factor: float = 20.0

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        log_norm = stats.series("grad_norm", 2 * SUSTAINED)
        if not log_norm:
            return
        early_mean, _ = log_norm.first(log_norm.count // 2)
        usual = math.exp(early_mean)
        now = math.exp(sorted(log_norm.values[-SUSTAINED:])[1])  # all of the newest but one are this high
        baseline = max(usual, _SMALLEST_USUAL_NORM)
        if now > self.factor * baseline:
            evidence = f"The gradient norm has stayed above {now:.3g}, where it used to be {usual:.3g}."
            advice = either(stats.setup, "lower {learning_rate}", "lower {max_grad_norm}")
            onset = log_norm.since(math.log(now * baseline) / 2, above=True)
            numbers = finite_numbers(grad_norm_before=usual, grad_norm_now=now)
            yield self.finding(stats, "warning", onset, evidence, advice, numbers)


@dataclass(frozen=True)
class HeavyClipping(Detector):
    """A large share of tokens is clipped, and so gives no gradient.

    Numbers: `share`.
    """

    kind = "heavy_clipping"
    needs = (Input.metric("clip_ratio"),)

    share: float = 0.25  # GSPO clips whole sequences, and about 15% by design

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        clip_ratio = stats.series("clip_ratio", MIN_VALUES)
        if not clip_ratio:
            return
        share = clip_ratio.lately(2 * MIN_VALUES)
        if share > self.share:
            evidence = f"{share:.0%} of tokens are clipped: the policy moves far between generating and training."
            advice = either(
                stats.setup, "lower {learning_rate}", "lower {num_iterations}", "lower {steps_per_generation}"
            )
            onset = clip_ratio.since(self.share, above=True)
            yield self.finding(stats, "warning", onset, evidence, advice, finite_numbers(share=share))
