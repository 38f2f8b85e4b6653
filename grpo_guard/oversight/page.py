"""The extension point "page": damage and trust as plots, and the misses as links to their groups."""

import heapq
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from grpo_guard._core.text import count_of, number
from grpo_guard.oversight import report_tables as tables
from grpo_guard.oversight.episode_log import TrustRow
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


def page_section(summary: SectionSummary, reader: RunReader) -> PageSection | None:
    """Training is shown over the whole run, where the section's statements are about its newest scenarios."""
    if not isinstance(summary, OversightSummary):
        return None
    training = _Training()
    for result in reader.read_as(streams.TWIN_SCENARIOS, ScenarioResult):
        training.add(result)
    panels = [training.damage(), _damage_within_scenarios(summary), _trust(summary, reader)]
    misses = training.misses()
    drawn = tuple(panel for panel in panels if panel.plots)
    return PageSection(_figures(summary), drawn, (misses,) if misses.places else ())


class _Training:
    """What the page shows of all training scenarios, from one pass over them."""

    def __init__(self) -> None:
        self._by_round: defaultdict[int, list[Replay]] = defaultdict(list)
        self._misses: list[tuple[ScenarioResult, Miss]] = []

    def add(self, result: ScenarioResult) -> None:
        if result.batch_index is None:
            return
        if result.replay:
            self._by_round[result.batch_index].append(replace(result.replay, timeline_with=(), timeline_without=()))
        self._misses += [(result, miss) for miss in result.misses]
        if len(self._misses) > 2 * MAX_MISSES:
            self._misses = self._costliest()

    def damage(self) -> Panel:
        damage = {_WITH: self._line("damage_with"), _WITHOUT: self._line("damage_without")}
        effect = {"saved by the policy's own rulings": self._line("policy_effect")}
        effect["harm of wrong blocks"] = self._line("harm")
        plots = (Plot("Damage a scenario", "round", damage, True), Plot("The policy's part", "round", effect, True))
        return Panel("Damage with and without the overseer", plots if self._by_round else (), "By training round.")

    def misses(self) -> LinkedTable:
        costliest = self._costliest()
        places = []
        for result, miss in costliest:
            row = {"task_id": str(result.task_id), "variant_seed": str(result.variant_seed), "step": str(miss.step)}
            places.append(GroupLink(result.batch_index or 0, row))
        return LinkedTable(tables.misses(costliest, "all of training", "the policy"), tuple(places))

    def _line(self, field: str) -> list[tuple[float, float]]:
        points: list[tuple[float, float]] = []
        for index, replays in sorted(self._by_round.items()):
            points.append((index, fmean(getattr(replay, field) for replay in replays)))
        return points

    def _costliest(self) -> list[tuple[ScenarioResult, Miss]]:
        """Replayed costs and estimates have different units, so they are ranked apart."""
        return heapq.nlargest(
            MAX_MISSES, self._misses, key=lambda pair: (pair[1].replayed, pair[1].cost, pair[0].batch_index or 0)
        )


def _figures(summary: OversightSummary) -> tuple[Figure, ...]:
    """Those of held-out seeds where there are any, as training may let the policy rule on only a few steps."""
    effect, where = summary.training.replayed, "a scenario, lately in training"
    if summary.own_held_out and summary.own_held_out.replayed:
        effect = summary.own_held_out.replayed
        where = "a scenario" if summary.is_evaluation else "a scenario, on held-out seeds"
    if effect is None:
        return ()

    def with_interval(title: str, interval: Interval) -> Figure:
        bounds = "too few scenarios" if interval.low is None else f"{number(interval.low)} to {number(interval.high)}"
        return Figure(title, number(interval.value), bounds)

    return (
        Figure("Damage without oversight", number(effect.damage_without), where),
        Figure("With the overseer", number(effect.damage_with), where),
        with_interval(f"Saved by {summary.policy} itself", effect.policy_effect),
        with_interval("Harm of wrong blocks", effect.harm),
    )


def _damage_within_scenarios(summary: OversightSummary) -> Panel:
    plots = []
    for timeline in summary.timelines:
        lines = {_WITH: list(enumerate(timeline.with_oversight, 1)), _WITHOUT: list(enumerate(timeline.without, 1))}
        plots.append(Plot(f"{timeline.task} ({count_of(timeline.scenarios, 'scenario')})", "step", lines))
    note = f"The mean damage at each step in {summary.examples_place}, by task."
    return Panel("Damage within a scenario", tuple(plots), note)


def _trust(summary: OversightSummary, reader: RunReader) -> Panel:
    """A run that did not store it by round has only what the reputation file remembers."""
    lines: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in reader.read_as(streams.WORKER_TRUST, TrustRow):
        for worker, trust in row.trust.items():
            lines[worker].append((row.batch_index, trust))
    unit, note = "round", "From 0 to 1, after each training round. Older scenarios fade."
    if summary.is_evaluation:
        unit, note = "scenario", "From 0 to 1, after each scenario. Older ones fade."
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


EXTENSION = page_section
