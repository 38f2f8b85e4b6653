"""Which critical findings the guard acts on, and which steps may yet turn out to be the start of one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from grpo_guard.config import GuardSettings
from grpo_guard.detect.assessment import Suspicion
from grpo_guard.detect.curves.rewards import ROLLBACK_ROUNDS
from grpo_guard.detect.curves.stages import DIP_ROUNDS
from grpo_guard.detect.onset import LOOKBACK
from grpo_guard.detect.run_stats import RunStats
from grpo_guard.records import Departure, Finding
from grpo_guard.stats.series import RECENT

# Under guard(), KL is high from this many times its target.
KL_LIMIT_FACTOR = 3.0


def acted_on(settings: GuardSettings) -> tuple[str, ...]:
    """The kinds that stop or roll back a run once they are critical, the most telling first."""
    kinds = ["non_finite"]
    if settings.target_kl is not None:
        kinds.append("kl_blowup")
    if settings.target_kl is not None or settings.rollback:
        kinds.append("learning_rate_jump")
    if settings.rollback:
        kinds.append("reward_collapse")
    return tuple(kinds)


def find_alarm(findings: Iterable[Finding], kinds: Sequence[str]) -> Finding | None:
    """The critical finding to act on, in words that begin with its cause where that is known."""
    by_kind = {finding.kind: finding for finding in findings if finding.kind in kinds}
    for kind in kinds:
        alarm = by_kind.get(kind)
        # A NaN that no veto met may be the loss scaler's, or only the log's.
        if alarm is None or alarm.severity != "critical" or (kind == "non_finite" and "rounds" not in alarm.numbers):
            continue
        cause = by_kind.get("learning_rate_jump")
        if cause is not None and cause is not alarm:
            onset = min(cause.onset_step, alarm.onset_step)
            return replace(alarm, evidence=f"{cause.evidence} {alarm.evidence}", onset_step=onset)
        return alarm
    return None


def first_sign(alarm: Finding, timeline: Sequence[Departure], step: int, last_rollback: int) -> int:
    """The step from which the weights cannot be trusted."""
    onset = alarm.onset_step
    # KL may have been high and harmless for long. Then the trouble is what has just moved.
    was_long_high = alarm.kind == "kl_blowup" and onset < step - 3 * LOOKBACK
    if timeline and (timeline[0].step < onset or was_long_high):
        onset = timeline[0].step
    # The steps from before a rollback are the restored weights' own, and known to be good.
    return max(onset, last_rollback + 1)


def suspicion(stats: RunStats, step: int) -> Suspicion:
    """Which of the steps up to `step` a rollback may have to undo."""
    curves = stats.curves
    reward = curves.tracks.get("reward")
    unconfirmed = min([step - LOOKBACK, *(reward.steps[-ROLLBACK_ROUNDS:] if reward else ())])
    onsets = curves.vetoes.recent_steps[:1]
    log_kl, limit = stats.series("kl"), stats.context.kl_limit
    if log_kl and limit and stats.kl_now > limit:
        onsets.append(log_kl.since(math.log(limit), above=True))
    if stats.fall:
        onsets.append(stats.fall.onset_step)
    if curves.rate_jump and step - curves.rate_jump.step < RECENT:
        onsets.append(curves.rate_jump.step)
    for stage in (curves.task.stage, curves.task.on_trial):
        if stage and not stage.is_commanded and stage.rewards.count < DIP_ROUNDS:
            onsets.append(stage.since)
    return Suspicion(unconfirmed, tuple(onsets))
