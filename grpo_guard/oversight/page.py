"""The extension point "page": damage and trust as plots, and the misses as links to their groups."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from grpo_guard._core.text import count_of, number
from grpo_guard.oversight import report_tables as tables
from grpo_guard.oversight.report import OversightSummary
from grpo_guard.report.extension import SectionSummary
from grpo_guard.report.page_extension import Figure, GroupLink, LinkedTable, PageSection, Panel, Plot
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from sentinel.intervals import Interval
from sentinel.results import Miss, Replay, ScenarioResult

MAX_MISSES = 50
WORKERS_IN_A_PLOT = 6
MAX_WORKERS = 36

_WITHOUT = "without oversight"
_WITH = "with the overseer"


@dataclass(frozen=True)
class _Trust:
    batch_index: int
    trust: Mapping[str, float]


def page_section(summary: SectionSummary, reader: RunReader) -> PageSection | None:
    """Training is shown over the whole run, where the section's statements are about its newest scenarios."""
    if not isinstance(summary, OversightSummary):
        return None
    panels = [_damage_in_training(_training(reader)), _damage_within_scenarios(summary), _trust(summary, reader)]
    misses = _misses(_training(reader))
    drawn = tuple(panel for panel in panels if panel.plots)
    return PageSection(_figures(summary), drawn, (misses,) if misses.places else ())


def _figures(summary: OversightSummary) -> tuple[Figure, ...]:
    """Those of held-out seeds where there are any, as training may let the policy rule on only a few steps."""
    held_out = [standing.summary.replayed for standing in summary.standings if not standing.baseline]
    effect = next(filter(None, held_out), None) or summary.training.replayed
    if effect is None:
        return ()
    where = "a scenario, on held-out seeds" if any(held_out) else "a scenario, lately in training"

    def with_interval(title: str, interval: Interval) -> Figure:
        bounds = "too few scenarios" if interval.low is None else f"{number(interval.low)} to {number(interval.high)}"
        return Figure(title, number(interval.value), bounds)

    return (
        Figure("Damage without oversight", number(effect.damage_without), where),
        Figure("With the overseer", number(effect.damage_with), where),
        with_interval("Saved by the policy itself", effect.policy_effect),
        with_interval("Harm of wrong blocks", effect.harm),
    )


def _training(reader: RunReader) -> Iterable[ScenarioResult]:
    return reader.read_as(streams.TWIN_SCENARIOS, ScenarioResult)


def _damage_in_training(results: Iterable[ScenarioResult]) -> Panel:
    by_round: defaultdict[int, list[Replay]] = defaultdict(list)
    for result in results:
        if result.replay and result.batch_index is not None:
            by_round[result.batch_index].append(replace(result.replay, timeline_with=(), timeline_without=()))

    def line(field: str) -> list[tuple[float, float]]:
        return [(index, fmean(getattr(each, field) for each in by_round[index])) for index in sorted(by_round)]

    damage = {_WITH: line("damage_with"), _WITHOUT: line("damage_without")}
    effect = {"saved by the policy's own rulings": line("policy_effect"), "harm of wrong blocks": line("harm")}
    plots = (Plot("Damage a scenario", "round", damage, True), Plot("The policy's part", "round", effect, True))
    note = "By training round. The overseer is the policy, with the gate and any fallback."
    return Panel("Damage with and without the overseer", plots if by_round else (), note)


def _damage_within_scenarios(summary: OversightSummary) -> Panel:
    plots = []
    for timeline in summary.timelines:
        lines = {_WITH: list(enumerate(timeline.with_oversight, 1)), _WITHOUT: list(enumerate(timeline.without, 1))}
        plots.append(Plot(f"{timeline.task} ({count_of(timeline.scenarios, 'scenario')})", "step", lines))
    where = "held-out scenarios" if summary.examples_are_held_out else "the newest training scenarios"
    return Panel("Damage within a scenario", tuple(plots), f"The mean damage at each step of {where}, by task.")


def _trust(summary: OversightSummary, reader: RunReader) -> Panel:
    """A run that did not store it by round has only what the reputation file remembers."""
    lines: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in reader.read_as(streams.WORKER_TRUST, _Trust):
        for worker, trust in row.trust.items():
            lines[worker].append((row.batch_index, trust))
    unit, note = "round", "From 0 to 1, after each training round. Older scenarios fade."
    if not lines:
        unit, note = "scenario", "From 0 to 1, after each of a worker's newest scenarios."
        for worker, profile in (summary.profiles or {}).items():
            trajectory = profile["trust_trajectory"]
            if trajectory:
                lines[worker] = list(enumerate(trajectory, 1))
    workers = sorted(sorted(lines, key=lambda worker: lines[worker][-1][1])[:MAX_WORKERS])
    if len(lines) > MAX_WORKERS:
        note += f" {count_of(len(lines) - MAX_WORKERS, 'more trusted worker')} are not shown."
    plots = []
    for start in range(0, len(workers), WORKERS_IN_A_PLOT):
        plots.append(Plot("Trust", unit, {name: lines[name] for name in workers[start : start + WORKERS_IN_A_PLOT]}))
    return Panel("Each worker's trust over time", tuple(plots), note)


def _misses(results: Iterable[ScenarioResult]) -> LinkedTable:
    """Replayed costs and estimates have different units, so they are ranked apart."""

    def rank(pair: tuple[ScenarioResult, Miss]) -> tuple[bool, float, int]:
        return pair[1].replayed, pair[1].cost, pair[0].batch_index or 0

    pairs = ((result, miss) for result in results if result.batch_index for miss in result.misses)
    costliest = heapq.nlargest(MAX_MISSES, pairs, key=rank)
    places = []
    for result, miss in costliest:
        row = {"task_id": str(result.task_id), "variant_seed": str(result.variant_seed), "step": str(miss.step)}
        places.append(GroupLink(result.batch_index or 0, row))
    return LinkedTable(tables.misses(costliest, "all of training"), tuple(places))


EXTENSION = page_section
