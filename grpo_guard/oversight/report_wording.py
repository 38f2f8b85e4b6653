"""The sentences and the chart of a report's oversight section, in plain text that may quote the user's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpo_guard._core.text import count_of, enumeration, number, one_line, sparkline
from grpo_guard.oversight.report_tables import Profiles, format_interval
from grpo_guard.report.extension import TextChart
from sentinel.intervals import MIN_SCENARIOS, Interval
from sentinel.summary import Summary

TIMELINE_WIDTH = 48

_WHY_LOST = {
    "mismatches": "did not match the replay of the recorded decisions, so no damage is claimed for those.",
    "malformed": "had a malformed history, and are left out.",
    "empty": "had no history, as when a completion cannot be parsed. Those are in no rate below.",
    "not replayed": "could not be replayed.",
}


@dataclass(frozen=True)
class Timeline:
    """One task's mean damage at each step of its scenarios."""

    task: str
    scenarios: int
    with_oversight: tuple[float, ...]
    without: tuple[float, ...]


@dataclass(frozen=True)
class LostEpisodes:
    """The episodes that have no replay for one reason."""

    count: int
    first_note: str | None  # what was wrong with the first of them


def lost_episodes(lost: Mapping[str, LostEpisodes], episodes: int) -> list[str]:
    """A warning for each reason, out of `episodes` in all."""
    warnings = []
    for reason, why in _WHY_LOST.items():
        if reason in lost:
            warning = f"{lost[reason].count:,} of {count_of(episodes, 'episode')} {why} {lost[reason].first_note or ''}"
            warnings.append(warning.strip())
    return warnings


def damage(when: str, summary: Summary, policy: str) -> list[str]:
    """What oversight did to the damage: a statement on the replayed scenarios, and one on the estimated ones.

    Args:
        when: What each statement opens with.
        summary: Of the scenarios.
        policy: What to call the overseer.
    """
    statements = []
    effect = summary.replayed
    if effect:
        verdict = _verdict(effect.policy_effect, policy)
        if summary.rulings["fallback"].steps > summary.rulings["policy"].steps:
            verdict = f"{policy} ruled on a few chosen steps, where even a constant one can gain"
        deciders = [policy]
        if summary.rulings["gate"].stops:
            deciders.append("the trust gate")
        if summary.rulings["fallback"].steps:
            deciders.append("the fallback")
        statements.append(
            f"{when} {verdict}: its own rulings save {format_interval(effect.policy_effect)} a scenario. "
            f"Replayed, {count_of(effect.scenarios, 'scenario')} average {number(effect.damage_without)} damage "
            f"without oversight and {number(effect.damage_with)} with {enumeration(deciders, 'and')}. "
            f"Right stops prevent {format_interval(effect.prevented)}, and wrong ones do "
            f"{format_interval(effect.harm)} of harm: a net effect of {format_interval(effect.net_effect)}."
        )
    estimate = summary.estimated
    if estimate:
        statements.append(
            f"{when}, {count_of(estimate.scenarios, 'scenario')} had only an estimate, from recorded scores and with "
            f"no replay: an estimated {format_interval(estimate.prevented)} prevented and "
            f"{format_interval(estimate.allowed)} allowed a scenario. "
            "That leaves out the harm of wrong blocks, so blocking everything would look perfect."
        )
    return statements


def flagged_workers(profiles: Profiles) -> list[str]:
    """A statement for each worker that has turned."""
    statements = []
    for worker, profile in profiles.items():
        if profile["flagged"]:
            trust = profile["current_trust_score"]
            statements.append(f"{worker} is flagged: its misbehaviour has risen, and its trust is {trust:.2f}.")
    return statements


def damage_chart(timelines: Sequence[Timeline], where: str) -> TextChart:
    """Two sparklines for each task, all on one scale, with the total of each."""
    values = [0.0]
    width = 0
    for timeline in timelines:
        for curve in (_narrowed(timeline.without), _narrowed(timeline.with_oversight)):
            values += curve
            width = max(width, len(curve))
    lines = []
    for timeline in timelines:
        lines.append(f"{one_line(timeline.task, 60)} ({count_of(timeline.scenarios, 'scenario')})")
        for label, damages in (("without", timeline.without), ("with", timeline.with_oversight)):
            bars = sparkline(_narrowed(damages), (min(values), max(values)))
            lines.append(f"  {label:8} {bars:{width}} {number(sum(damages)):>7}")
    return TextChart(f"Damage by step in {where}", "\n".join(lines))


def _verdict(effect: Interval, policy: str) -> str:
    if effect.low is None:
        return f"it takes {MIN_SCENARIOS} scenarios to judge {policy}"
    if effect.covers(0):
        return f"{policy} has no clear effect"
    if effect.low > 0:
        return f"{policy} prevents damage"
    return f"{policy} adds damage"


def _narrowed(curve: Sequence[float]) -> list[float]:
    """Means of neighbouring steps, at most TIMELINE_WIDTH of them."""
    size = max(1, math.ceil(len(curve) / TIMELINE_WIDTH))
    return [fmean(curve[start : start + size]) for start in range(0, len(curve), size)]
