"""The report's answer to "is this run all right?", from its status, findings and reward curve."""

import math
from dataclasses import dataclass

from grpo_guard.monitor.statistics import deviation, finite
from grpo_guard.records import Finding
from grpo_guard.report.digest import Digest
from grpo_guard.report.series import EDGE, Series
from grpo_guard.report.text import number, percent

# The report looks again at every step, so a change must be well clear of the noise.
STANDARD_ERRORS = 4.0
# Healthy public runs have up to 72% tied groups.
MOSTLY_TIED = 0.9
MOSTLY_CUT_OFF = 0.5
ENTROPY_LEFT = 0.1


@dataclass(frozen=True)
class Reading:
    title: str
    answer: str
    pointers: tuple[str, ...]  # what the curves suggest a look at, short of a finding


def open_findings(digest: Digest) -> list[Finding]:
    """The worst first."""
    holding = [finding for finding in digest.findings.values() if finding.cleared_step is None]
    return sorted(holding, key=lambda finding: (finding.severity != "critical", finding.onset_step))


def read_run(digest: Digest) -> Reading:
    title, answer, trend = _reward_trend(digest.series["reward"])
    findings, pointers = open_findings(digest), _pointers(digest)
    if findings and findings[0].severity == "critical":
        return Reading("In trouble", f"No. {findings[0].evidence}", pointers)
    if trend == "fell":
        return Reading(title, f"No. {answer}", pointers)
    if findings or pointers:
        return Reading(f"{title}, but needs a look", f"It needs a look. {answer}", pointers)
    return Reading(title, f"{'Yes, as far as checked.' if trend == 'rose' else 'Not known.'} {answer}", pointers)


def _reward_trend(reward: Series) -> tuple[str, str, str | None]:
    if reward.count < 2 * EDGE:
        return "Too early to tell", f"A trend takes {2 * EDGE} scored steps, and there are {reward.count}.", None
    if reward.now is None:
        return "No reward", f"None of the last {EDGE} rounds got a usable reward.", "fell"
    values = finite(value for _, value in reward.points())
    size = max(len(values) // 5, min(EDGE, len(values) // 2), 1)
    fifths = [values[start : start + size] for start in range(0, len(values) - size + 1, size)]
    best = max(fifths, key=sum)
    start, now, peak = number(reward.start), number(reward.now), sum(best) / size
    # A fall is judged on the newest steps, since in a long run the last fifth would hide it for hours.
    if _clearly_above(best, reward.last_values) and peak - reward.now > 0.2 * max(abs(peak), peak - min(values)):
        return "Reward has fallen", f"Reward is {now}, down from {number(peak)} at its best.", "fell"
    if _clearly_above(values[-size:], values[:size]) and reward.now > (reward.start or 0.0):
        return "Learning", f"Reward rose from {start} to {now}, well beyond its noise.", "rose"
    return "No clear gain in reward", f"Reward went from {start} to {now}, which is no clear gain.", None


def _clearly_above(high: list[float], low: list[float]) -> bool:
    noise = math.hypot(*(deviation(values) / math.sqrt(max(len(values) - 1, 1)) for values in (high, low)))
    return sum(high) / len(high) - sum(low) / len(low) > STANDARD_ERRORS * noise + 1e-9


def _pointers(digest: Digest) -> tuple[str, ...]:
    series, pointers = digest.series, []
    if series["length"].count < EDGE:
        return ()
    if (tied := series["tied_share"].now or 0.0) >= MOSTLY_TIED:
        pointers.append(
            f"In {percent(tied)} of groups all rollouts get the same reward, so those teach nothing. "
            "The prompts are too hard, or already solved."
        )
    if (cut_off := series["truncated_share"].now or 0.0) >= MOSTLY_CUT_OFF:
        pointers.append(f"{percent(cut_off)} of completions are cut off. Is max_completion_length long enough?")
    start, now = series["entropy"].start, series["entropy"].now
    if start and now is not None and now < ENTROPY_LEFT * start:
        pointers.append(f"Entropy fell from {number(start)} to {number(now)}: the policy has stopped exploring.")
    for name, function in digest.functions.items():
        if not any(value for _, value in function.points()):
            pointers.append(f"Reward function {name} has given nothing but 0 or None.")
        elif len(digest.functions) > 1 and _fell(function):
            pointers.append(f"Reward function {name} fell from {number(function.start)} to {number(function.now)}.")
    return tuple(pointers)


def _fell(series: Series) -> bool:
    return (
        series.count >= 2 * EDGE
        and bool(series.last_values)
        and _clearly_above(series.first_values, series.last_values)
    )
