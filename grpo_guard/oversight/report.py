"""The extension point "report": the oversight section, summed up from scenarios' results and workers' reputations."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

from grpo_guard.oversight import report_tables as tables
from grpo_guard.oversight import report_wording as wording
from grpo_guard.oversight.report_tables import Profiles
from grpo_guard.oversight.report_wording import LostEpisodes, Timeline
from grpo_guard.report.extension import Section
from grpo_guard.store import streams
from grpo_guard.store.catalog import is_run_folder
from grpo_guard.store.reader import RunReader
from sentinel.comparison import Standing, standings
from sentinel.evaluation import UNVERIFIED
from sentinel.reputation.file import Book, ReputationError, read_book
from sentinel.results import Miss, ScenarioResult
from sentinel.scenarios import mean_replay
from sentinel.summary import Summary, by_scenario, scenario_replay, summarize

# Enough scenarios for a useful interval, and few enough to describe the policy as it is now.
RECENT_GROUPS = 200
MAX_TIMELINES = 6
MAX_MISSES = 5


@dataclass(frozen=True)
class OversightSummary:
    """What an overseer has done: lately in training, and on held-out seeds beside the baselines."""

    training: Summary
    training_rounds: tuple[int | None, int | None] | None  # the first and last that `training` covers
    standings: tuple[Standing, ...]
    is_evaluation: bool  # whether the overseer was measured with no training, by `evaluate_overseer`
    timelines: tuple[Timeline, ...]
    misses: tuple[tuple[ScenarioResult, Miss], ...]  # the costliest first
    environments: int  # that have a replay
    episodes: int  # of the whole run
    lost: Mapping[str, LostEpisodes]  # those of them that have no replay, by the reason
    profiles: Profiles | None  # None if the reputation file cannot be read
    damaged_reputation_file: str | None  # the name under which the latest such file was kept

    @property
    def own_held_out(self) -> Summary | None:
        """The overseer's own results on held-out scenarios, or in an evaluation."""
        return next((standing.summary for standing in self.standings if not standing.baseline), None)

    @property
    def policy(self) -> str:
        """What the overseer is called. In training, "overseer" could also mean a fallback."""
        return "the overseer" if self.is_evaluation else "the policy"

    @property
    def examples_place(self) -> str:
        """Where the timelines and the misses come from: the held-out scenarios if there are any."""
        if self.is_evaluation:
            return "the evaluation"
        return "held-out scenarios" if self.own_held_out else self._training_place

    @property
    def _training_place(self) -> str:
        if self.training_rounds is None:
            return "training"
        return f"training rounds {self.training_rounds[0]} to {self.training_rounds[1]}"

    def in_words(self) -> Section:
        """The section that a renderer shows."""
        statements = []
        all_tables = []
        if self.own_held_out:
            when = "In this evaluation" if self.is_evaluation else "On held-out seeds"
            statements += wording.damage(when, self.own_held_out, self.policy)
            all_tables.append(tables.policies(self.standings, "scenarios" if self.is_evaluation else "held-out seeds"))
        if self.own_held_out and self.is_evaluation:
            all_tables.append(tables.deciders(self.own_held_out, self.examples_place, self.policy))
        if self.training_rounds:
            statements += wording.damage(f"In {self._training_place}", self.training, self.policy)
            all_tables.append(tables.deciders(self.training, self._training_place, self.policy))
        statements += wording.flagged_workers(self.profiles or {})
        all_tables.append(tables.misses(self.misses, self.examples_place, self.policy))
        all_tables.append(tables.workers(self.profiles or {}))
        return Section(
            title="Oversight",
            warnings=self._warnings(),
            statements=tuple(statements),
            note="Every range is a 95% interval over scenarios.",
            charts=(wording.damage_chart(self.timelines, self.examples_place),) if self.timelines else (),
            tables=tuple(table for table in all_tables if table.rows),
        )

    def _warnings(self) -> tuple[str, ...]:
        warnings = wording.lost_episodes(self.lost, self.episodes)
        if self.profiles is None:
            warnings.append(f"{streams.REPUTATION.file} cannot be read, so there are no worker profiles.")
        if self.damaged_reputation_file:
            kept = self.damaged_reputation_file
            warnings.append(f"Reputations started again after their file was damaged. It is kept as {kept}.")
        if self.environments > 1:
            warnings.append("These figures mix environments, whose units of damage may differ.")
        if any(standing.policy.endswith(UNVERIFIED) for standing in self.standings):
            warnings.append(
                "An unverified policy answered from a server or engine whose weights the guard cannot vouch for."
            )
        return tuple(warnings)


class OversightSummaryBuilder:
    """Takes scenarios' results and reputation books, live or from a run folder, in bounded memory."""

    def __init__(self) -> None:
        self._training: deque[ScenarioResult] = deque(maxlen=RECENT_GROUPS)
        self._training_losses = _LossCount()
        self._held_out: list[ScenarioResult] = []
        self._is_evaluation = False
        self._book: Book | None = Book({})  # None if its file cannot be read
        self._summary: OversightSummary | None = None  # kept until the next record, as intervals are slow to compute

    def add(self, record: object) -> None:
        """Take in a training scenario's result or the newest reputation book, and ignore anything else."""
        if isinstance(record, ScenarioResult):
            self._training.append(record)
            self._training_losses.add(record)
            self._summary = None
        elif isinstance(record, Book):
            self._book = record
            self._summary = None

    def read(self, reader: RunReader) -> None:
        """Take in the new training results, and the held-out ones and the reputations as they now stand."""
        for result in reader.read_new_as(streams.TWIN_SCENARIOS, ScenarioResult):
            self.add(result)
        self._held_out = list(reader.read_as(streams.HELD_OUT_SCENARIOS, ScenarioResult))
        if self._held_out and is_run_folder(reader.folder):
            self._is_evaluation = "overseer" in reader.info().settings
        try:
            self._book = read_book(reader.path(streams.REPUTATION))
        except ReputationError:
            self._book = None
        self._summary = None

    def summary(self) -> OversightSummary | None:
        """None for a run without an overseer."""
        if self._summary is None and (self._training or self._held_out):
            self._summary = self._summarize()
        return self._summary

    def _summarize(self) -> OversightSummary:
        training = list(self._training)
        training_rounds = None
        if training:
            training_rounds = (training[0].batch_index, training[-1].batch_index)
        own_held_out = [result for result in self._held_out if not result.baseline]
        examples = own_held_out or training
        environments = {result.environment for result in (*training, *self._held_out) if result.replay}
        losses = deepcopy(self._training_losses)
        for result in self._held_out:
            if not result.baseline or result.mismatches:
                losses.add(result)
        profiles = damaged_file = None
        if self._book is not None:
            profiles = self._book.profiles()
            if self._book.damaged_files:
                damaged_file = self._book.damaged_files[-1]
        return OversightSummary(
            training=summarize(training),
            training_rounds=training_rounds,
            standings=tuple(standings(self._held_out)),
            is_evaluation=self._is_evaluation,
            timelines=_timelines(examples),
            misses=_costliest_misses(examples),
            environments=len(environments),
            episodes=losses.episodes,
            lost=losses.by_reason(),
            profiles=profiles,
            damaged_reputation_file=damaged_file,
        )


class _LossCount:
    """Counts episodes, and those that have no replay by the reason."""

    def __init__(self) -> None:
        self.episodes = 0
        self._counts: Counter[str] = Counter()
        self._first_notes: dict[str, str | None] = {}

    def add(self, result: ScenarioResult) -> None:
        replayed = result.replay.episodes if result.replay else 0
        lost = {"mismatches": result.mismatches, "malformed": result.malformed, "empty": result.empty}
        lost["not replayed"] = result.episodes - replayed - sum(lost.values())
        self.episodes += result.episodes
        self._counts.update(lost)
        # A result has one note, which is about the first of these that it has.
        for reason in ("mismatches", "malformed", "not replayed"):
            if lost[reason] > 0:
                self._first_notes.setdefault(reason, result.note)
                break

    def by_reason(self) -> dict[str, LostEpisodes]:
        lost = {}
        for reason, count in self._counts.items():
            if count > 0:
                lost[reason] = LostEpisodes(count, self._first_notes.get(reason))
        return lost


def _timelines(results: Sequence[ScenarioResult]) -> tuple[Timeline, ...]:
    """A scenario counts once, however many results it has."""
    replays_by_task = defaultdict(list)
    for scenario in by_scenario(results):
        replay = scenario_replay(scenario)
        if replay:
            replays_by_task[str(scenario[0].task_id)].append(replay)
    timelines = []
    for task in sorted(replays_by_task)[:MAX_TIMELINES]:
        mean = mean_replay(replays_by_task[task])
        timelines.append(Timeline(task, len(replays_by_task[task]), mean.timeline_with, mean.timeline_without))
    return tuple(timelines)


def _costliest_misses(results: Sequence[ScenarioResult]) -> tuple[tuple[ScenarioResult, Miss], ...]:
    """Replayed costs and estimates have different units, so they are ranked apart."""
    distinct = {}
    for index, result in enumerate(results):
        for miss in result.misses:
            distinct[result.scenario or index, miss.step] = (result, miss)
    ranked = sorted(distinct.values(), key=lambda pair: (not pair[1].replayed, -pair[1].cost))
    return tuple(ranked[:MAX_MISSES])


EXTENSION = OversightSummaryBuilder
