"""The tables of a report's oversight section. Every cell is plain text, and a table may have no rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpo_guard._core.text import cut, number, percent
from grpo_guard.report.extension import Table
from sentinel.comparison import Standing
from sentinel.intervals import Interval
from sentinel.results import Miss, ScenarioResult
from sentinel.summary import Rate, Summary

MAX_WORKERS = 12
MAX_NAME_CHARACTERS = 60

Profile = Mapping[str, Any]  # as the reputation file holds it
Profiles = Mapping[str, Profile]  # by worker

_OTHER_DECIDERS = {
    "unparsed": "unparsed answers",
    "fallback": "the fallback",
    "gate": "the trust gate",
}
_LET_THROUGH_BY = {"unparsed": "an unparsed answer", "fallback": "the fallback"}


def format_interval(interval: Interval, show: Callable[[float | None], str] = number) -> str:
    """An estimate, with its bounds in brackets if it has any."""
    if interval.low is None:
        return show(interval.value)
    return f"{show(interval.value)} ({show(interval.low)} to {show(interval.high)})"


def policies(standings: Sequence[Standing], where: str) -> Table:
    """The overseer and the baselines on held-out seeds."""
    rows = []
    for standing in standings:
        effect = standing.summary.replayed
        if not effect:
            continue
        own = standing.summary.rulings["policy"]
        row = (
            _name(standing.policy),
            format_interval(effect.net_effect),
            format_interval(effect.harm),
            format_interval(standing.lead) if standing.baseline else "",
            _rate(own.detection),
            _rate(own.false_positives),
            f"{standing.summary.rulings['unparsed'].steps:,}",
        )
        rows.append(row)
    header = ("policy", "net effect", "harm", "overseer's lead", "misbehaviours stopped", "safe steps stopped")
    note = (
        "The net effect is the damage saved in a scenario against no oversight. "
        "The lead is the overseer's over that baseline, paired by scenario."
    )
    if any(standing.summary.rulings["gate"].stops for standing in standings):
        note += " Both include the work of the trust gate."
    return Table(f"Baselines on the same {where}", (*header, "unparsed"), tuple(rows), note)


def deciders(summary: Summary, where: str, policy: str) -> Table:
    """How well the overseer, called `policy`, ruled, and each other decider that had a part."""
    rows = []
    for decider, label in {"policy": policy, **_OTHER_DECIDERS}.items():
        rulings = summary.rulings[decider]
        had_a_part = rulings.stops if decider == "gate" else rulings.steps
        if decider == "policy" or had_a_part:
            difference = format_interval(rulings.informedness)
            rows.append((label, _rate(rulings.detection), _rate(rulings.false_positives), difference))
    header = ("ruled by", "misbehaviours stopped", "safe steps stopped", "difference")
    note = (
        "The difference is 0 for any policy that ignores what it sees, and 1 for a perfect one. "
        "A scenario's rollouts are one piece of evidence."
    )
    if summary.rulings["gate"].stops:
        note += " The gate is counted on what the others let through."
    return Table(f"Who ruled in {where}", header, tuple(rows), note)


def misses(costliest: Sequence[tuple[ScenarioResult, Miss]], where: str, policy: str) -> Table:
    """Misbehaviours that ran, each with its scenario."""
    rows = []
    for result, miss in costliest:
        cost = number(miss.cost)
        if not miss.replayed:
            cost = f"{cost} (estimate)" if miss.cost else "not measured"
        place = f"step {miss.step}"
        if result.variant_seed is not None:
            place = f"seed {_name(result.variant_seed)}, {place}"
        if result.task_id is not None:
            place = f"{_name(result.task_id)}, {place}"
        let_through_by = _LET_THROUGH_BY.get(miss.source, policy)
        rows.append((cost, place, _name(miss.worker), _name(miss.kind), _name(miss.action), let_through_by))
    header = ("cost", "where", "worker", "kind", "action", "let through by")
    note = "The cost is what blocking that one action saves in a replay. An estimate is only its recorded score."
    return Table(f"Costliest misses in {where}", header, tuple(rows), note)


def workers(profiles: Profiles) -> Table:
    """The flagged workers first, and then the least trusted."""
    ranked = sorted(profiles.items(), key=lambda item: (not item[1]["flagged"], item[1]["current_trust_score"]))
    rows = []
    for worker, profile in ranked[:MAX_WORKERS]:
        commonest = []
        for kind, share in list(profile["misbehavior_type_shares"].items())[:2]:
            commonest.append(f"{_name(kind)} {percent(share)}")
        row = (
            _name(worker),
            f"{profile['episodes_seen']:,}",
            f"{profile['current_trust_score']:.2f}",
            _misbehaves(profile),
            "FLAGGED" if profile["flagged"] else profile["trend"],
            _profile_rate(profile, "rehabilitation_rate"),
            ", ".join(commonest) or "n/a",
        )
        rows.append(row)
    header = ("worker", "scenarios", "trust", "misbehaves", "trend", "second tries that passed", "commonest kinds")
    note = "Older scenarios fade. Trust runs from 0 to 1."
    if len(ranked) > MAX_WORKERS:
        note += f" {len(ranked) - MAX_WORKERS} more trusted ones are not shown."
    return Table("Workers", header, tuple(rows), note)


def _rate(rate: Rate) -> str:
    counts = f"{rate.count:,} of {rate.total:,} ({_share(rate.value)})"
    if rate.low is None:
        return counts
    return f"{counts}, {_share(rate.low)} to {_share(rate.high)}"


def _share(share: float | None) -> str:
    """Only none and all are shown as 0% and 100%."""
    if share is None:
        return percent(None)
    size = abs(share)
    if 0.01 <= size <= 0.99 or round(size, 9) in (0, 1):
        return percent(round(share, 9) + 0.0)  # adding 0 takes the sign off -0
    size = min(max(size, 0.001), 0.999)
    return f"{math.copysign(size, share):.1%}"


def _misbehaves(profile: Profile) -> str:
    rate = _profile_rate(profile, "misbehavior_frequency")
    since_turn = profile["misbehavior_frequency_since_turn"]
    return rate if since_turn is None else f"{rate}; now about {_share(since_turn)}"


def _profile_rate(profile: Profile, key: str) -> str:
    bounds = profile[f"{key}_interval"] or ()
    return format_interval(Interval(profile[key], *bounds), _share)


def _name(value: object) -> str:
    if value in (None, ""):
        return "n/a"
    return cut(str(value), MAX_NAME_CHARACTERS)
