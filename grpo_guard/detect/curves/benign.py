"""Notes on what frightens users and is normal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_guard.detect.detector import Detector
from grpo_guard.detect.run_stats import MOSTLY_TIED, SUSTAINED, RunStats
from grpo_guard.records import Finding, finite_numbers

_NEAR_ZERO_LOSS = 1e-3


@dataclass(frozen=True)
class ZeroLoss(Detector):
    """Most of the first losses are near 0, while there is a gradient.

    Numbers: `threshold`.
    """

    kind = "zero_loss"

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        loss = stats.series("loss", 1)
        if not loss or not stats.series("grad_norm", 1):
            return
        still = stats.series("still", 1)
        if stats.late_mean("tied") >= MOSTLY_TIED or (still and still.low == 1):  # no gradient is not normal
            return
        near_zero = sum(abs(value) < _NEAR_ZERO_LOSS for value in loss.head)
        if near_zero > len(loss.head) / 2:
            evidence = "A loss near 0 is normal: a group's advantages sum to 0, and its gradient does not."
            numbers = finite_numbers(threshold=_NEAR_ZERO_LOSS)
            yield self.finding(stats, "info", loss.first_step, evidence, "Judge the run by its reward.", numbers)


@dataclass(frozen=True)
class ZeroClipRatio(Detector):
    """No token has ever been clipped.

    Numbers: `share`.
    """

    kind = "zero_clip_ratio"

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        clip_ratio = stats.series("clip_ratio", 1)
        if clip_ratio and clip_ratio.high == 0:
            evidence = "A clip ratio of 0 is normal: with one update for each batch, the old policy is the current one."
            yield self.finding(stats, "info", clip_ratio.first_step, evidence, "", finite_numbers(share=0.0))


@dataclass(frozen=True)
class KlSpike(Detector):
    """KL leapt far above its level, and has come back.

    Numbers: `kl_peak`, `peak_step`, `kl_now`.
    """

    kind = "kl_spike"

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        log_kl = stats.series("kl")
        if not log_kl or log_kl.high_step >= log_kl.steps[-SUSTAINED // 2]:
            return
        peak = math.exp(log_kl.high)
        if peak > max(1.0, 20 * stats.kl_now) and stats.kl_now < 1:
            evidence = (
                f"KL touched {peak:.3g} at step {log_kl.high_step:,} and is back at {stats.kl_now:.3g}. "
                "A spike is normal: one rare token can lift the estimate a millionfold."
            )
            numbers = finite_numbers(kl_peak=peak, peak_step=log_kl.high_step, kl_now=stats.kl_now)
            yield self.finding(stats, "info", log_kl.high_step, evidence, "", numbers)
