"""A policy that leaves its reference model, stops exploring, or turns to noise."""

import math
from dataclasses import dataclass
from statistics import median

from grpo_guard.detect.curves.symptom import Symptom
from grpo_guard.detect.detector import KL, Input
from grpo_guard.detect.reading import Grade, Reading
from grpo_guard.detect.run_stats import DEEP_FALL, MOVED, NEARLY_ALL, SUSTAINED, RunStats
from grpo_guard.detect.setting_names import caps_token_kl
from grpo_guard.records import Finding, finite_numbers
from grpo_guard.stats.series import RECENT, Series

RESUME = ("resume from before it with a lower {learning_rate}", "with a higher {beta}")
_LEAP = 10.0
# Under this many nats a token, and this share of what it was, nearly all rollouts of a prompt are the same.
_FROZEN = 0.02
# Unsloth, ms-swift, and verl by default, cut each token's KL off here, so their mean can never pass it.
_TOKEN_KL_CAP = 10.0


@dataclass(frozen=True)
class KlBlowup(Symptom):
    """KL to the reference model stays high: over its limit if there is a target, or else over `high`.

    Numbers: `kl_now`, `threshold`, `target_kl`, and if steering has held it under the limit, `beta_before` and
    `beta_now`.
    """

    kind = "kl_blowup"
    needs = (KL,)
    metric = "kl"
    rises = True
    remedies = RESUME

    high: float = 1.0  # the reference finds each token e times less likely than the policy does
    ruinous: float = 10.0  # it finds the text no likelier than random tokens

    def read(self, stats: RunStats) -> Reading | None:
        log_kl = stats.series("kl")
        if not log_kl:
            return None
        sustained = math.exp(sorted(log_kl.values[-SUSTAINED:])[1])  # all of the newest but one are this high
        limit = stats.context.kl_limit or self.high
        target = stats.context.target_kl
        if sustained <= limit:
            return _held_down(stats, log_kl, sustained)
        onset = log_kl.since(math.log(limit), above=True)
        evidence = f"KL has stayed above {limit:.3g} and is now {stats.kl_now:.3g}"
        if target:
            evidence += f", against a target of {target:g}"
        numbers = finite_numbers(threshold=limit, kl_now=stats.kl_now, target_kl=target)

        leap_step = self._leap_step(stats, log_kl, max(limit, self.high))
        # A KL that was as high from the first steps is a wrong reference model, or dropout.
        usual = target or math.exp(median(log_kl.head[:SUSTAINED]))
        ruinous, hopeless = self._bars(stats, log_kl)
        is_ruined = stats.kl_now > max(ruinous, _LEAP * usual)
        fatal = ""
        if target:  # the user has asked to be spared a blow-up, so one that has bought nothing is enough
            fatal = self._bought_nothing(stats, log_kl, onset, leap_step, is_ruined=is_ruined)
        newest = log_kl.values[-2 * SUSTAINED :]
        if is_ruined and len(newest) == 2 * SUSTAINED and min(newest) > math.log(hopeless):
            fatal = "the policy has lost touch with its reference"
        grade = Grade.SEVERE if is_ruined else Grade.SERIOUS
        if stats.kl_now <= self.high and not _reward_followed(stats, log_kl, limit) and not fatal:
            return None  # over a tight target, yet no higher than sound runs go
        return Reading(grade, onset, evidence, numbers, is_notable=is_ruined or leap_step is not None, fatal=fatal)

    def _bars(self, stats: RunStats, log_kl: Series) -> tuple[float, float]:
        """From where KL is ruinous, and from where it is past all hope.

        Under a cap, that is when half of the tokens have reached it, and when nearly all have. A cap is known from
        the trainer, or from a KL that stays just under it.
        """
        is_under_the_cap = log_kl.high <= math.log(_TOKEN_KL_CAP) + 1e-3
        is_pinned = min(log_kl.values[-SUSTAINED:]) > math.log(NEARLY_ALL * _TOKEN_KL_CAP)
        if is_under_the_cap and (caps_token_kl(stats.setup) or is_pinned) and self.ruinous <= _TOKEN_KL_CAP:
            return min(self.ruinous, _TOKEN_KL_CAP / 2), NEARLY_ALL * _TOKEN_KL_CAP
        return self.ruinous, _LEAP * self.ruinous

    def _leap_step(self, stats: RunStats, log_kl: Series, level: float) -> int | None:
        """The step at which KL leapt over `level` from far below it, if it did."""
        if stats.kl_now <= level:
            return None
        step = log_kl.since(math.log(level), above=True)
        log_before = log_kl.before(step)
        if log_before is None:  # too early for a typical value
            log_before = log_kl.head[0]
        count = log_kl.count_since(step)
        since = log_kl.values[-count:][: 2 * SUSTAINED]
        if count >= RECENT:
            since = [mean for last_step, mean in log_kl.blocks() if last_step >= step][:3]
        landed_at = math.exp(median(since))
        if landed_at > _LEAP * max(math.exp(log_before), stats.context.target_kl or 0.0):
            return step
        return None

    def _bought_nothing(
        self, stats: RunStats, log_kl: Series, onset: int, leap_step: int | None, *, is_ruined: bool
    ) -> str:
        signs = []
        if leap_step is not None:
            signs.append((leap_step, "it leapt there"))
        entropy = stats.before_and_now("entropy", onset, SUSTAINED)
        if entropy and entropy[1] < _FROZEN * min(entropy[0], 1.0) and entropy[0] > 5 * _FROZEN:
            signs.append((onset, "entropy collapsed"))
        if is_ruined:
            ruinous, _ = self._bars(stats, log_kl)
            signs.append((log_kl.since(math.log(ruinous), above=True), "the policy has lost touch with its reference"))
        for step, sign in signs:
            rise = stats.change_across(step)
            if rise is None or not rise.is_clear:
                return f"{sign} with no gain in reward"
        return ""


def _reward_followed(stats: RunStats, log_kl: Series, level: float) -> bool:
    """Whether reward fell deeply, and not long before KL rose over `level`. A controller's swings cost reward too."""
    fall = stats.fall
    if fall is None or fall.lost_share < DEEP_FALL:
        return False
    return log_kl.since(math.log(level), above=True, after=fall.onset_step) <= fall.onset_step + SUSTAINED


def _held_down(stats: RunStats, log_kl: Series, sustained: float) -> Reading | None:
    """Steering can keep a blow-up under the limit. Then it shows in what that takes, and in the reward."""
    target = stats.context.target_kl
    if not target or not stats.fall or sustained <= target:
        return None
    if not _reward_followed(stats, log_kl, target) or log_kl.count_since(stats.fall.onset_step) < SUSTAINED:
        return None
    beta = stats.before_and_now("beta", stats.fall.onset_step)
    if not beta or beta[1] < MOVED**2 * beta[0]:
        return None
    evidence = (
        f"KL has stayed above its target of {target:g} and is now {stats.kl_now:.3g}, "
        f"though the guard raised beta from {beta[0]:.3g} to {beta[1]:.3g}"
    )
    numbers = finite_numbers(target_kl=target, kl_now=stats.kl_now, beta_before=beta[0], beta_now=beta[1])
    # KL may have been a little over its target for long, and the trouble began with the fall.
    return Reading(Grade.SERIOUS, stats.fall.onset_step, evidence, numbers, is_notable=False)


@dataclass(frozen=True)
class EntropyCollapse(Symptom):
    """Entropy has fallen to a small part of its start.

    Numbers: `entropy_before`, `entropy_now`.
    """

    kind = "entropy_collapse"
    needs = (Input.metric("entropy"),)
    metric = "entropy"
    rises = False
    lead_in = "A solved task does that too."
    remedies = (
        "if there is more to learn, lower {learning_rate}",
        "raise {beta}",
        "raise {temperature}",
        "raise {epsilon_high}",
        "add an entropy bonus with {entropy_coef}",
    )

    left_share: float = 0.1  # of the entropy at the start

    def read(self, stats: RunStats) -> Reading | None:
        entropy = stats.series("entropy", SUSTAINED + 1)
        if not entropy:
            return None
        start, now = median(entropy.head[:3]), entropy.typical(SUSTAINED)
        if now >= self.left_share * start:
            return None
        grade = Grade.SEVERE if now < _FROZEN * min(start, 1.0) else Grade.MILD
        evidence = f"Entropy fell from {start:.3g} to {now:.3g}, so the policy has stopped exploring"
        onset = entropy.since(self.left_share * start, above=False)
        return Reading(grade, onset, evidence, finite_numbers(entropy_before=start, entropy_now=now))


@dataclass(frozen=True)
class EntropyExplosion(Symptom):
    """Entropy has grown to where text turns to noise.

    Numbers: `entropy_before`, `entropy_now`.
    """

    kind = "entropy_explosion"
    needs = (Input.metric("entropy"),)
    metric = "entropy"
    rises = True
    remedies = RESUME

    factor: float = 2.0
    nats: float = 2.0  # under this, text is still mostly sensible

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    def read(self, stats: RunStats) -> Reading | None:
        entropy = stats.series("entropy", SUSTAINED + 1)
        if not entropy:
            return None
        # With few prompts a step, only some steps may be noise. Those lift the upper quartile.
        upper_quartile = sorted(entropy.values)[-RECENT // 4] if len(entropy.values) == RECENT else 0.0
        now = max(entropy.typical(SUSTAINED), upper_quartile)
        if now < self.nats:
            return None
        early_mean, _ = entropy.first(entropy.count // 2)
        usual = min(median(entropy.head), early_mean)
        if now <= self.factor * usual:
            return None
        grade = Grade.SEVERE if now > self.factor**2 * usual else Grade.SERIOUS
        fatal = ""
        if grade == Grade.SEVERE and min(entropy.values[-2 * SUSTAINED :]) > 2 * self.nats:
            fatal = "no sensible text has that much"
        evidence = f"Entropy rose from {usual:.3g} to {now:.3g}, so the text is probably turning to noise"
        onset = entropy.since(usual + (now - usual) / 4, above=True)
        return Reading(grade, onset, evidence, finite_numbers(entropy_before=usual, entropy_now=now), fatal=fatal)
