"""The overseer's part of the analysis of a round: it checks the histories, replays them and rates the workers."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from grpo_guard._core.faults import FaultLog
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.oversight.episode_log import EpisodeLog, conduct_in
from grpo_guard.pipeline.analysis import AnalysisExtension
from grpo_guard.records import Group, Round
from grpo_guard.rewards.errands import Dispatch, Errand
from sentinel.environment import find_environment
from sentinel.history import HistoryError, SoundHistory
from sentinel.metrics import SENTINEL_TASK_IDS
from sentinel.results import ScenarioResult
from sentinel.scenarios import Bundle, bundle, examine


@dataclass(frozen=True)
class _Batch:
    """A round's scenarios, while they are replayed."""

    index: int
    bundles: Sequence[Bundle]
    rewards: Sequence[float | None]
    errors: Mapping[Hashable, list[str]]  # of its malformed histories, by group number


class OversightAnalysis:
    """Follows one run. Its records are a ScenarioResult for each scenario, and the reputation Book if that changed."""

    def __init__(self, monitor: BatchMonitor, faults: FaultLog, dispatch: Dispatch | None) -> None:
        self._log = EpisodeLog(monitor)
        self._faults = faults
        self._errors: dict[Hashable, list[str]] = {}  # of the newest round's malformed histories, by group number
        self._replays: Errand[_Batch] | None = None
        if dispatch is not None:
            self._replays = Errand("the replays in your environment", dispatch, faults)

    def with_sound_histories(self, round_: Round) -> Round:
        """A malformed history is counted as a fault and left out, and the other episodes go on."""
        self._errors = {}
        groups = []
        for number, group in enumerate(round_.groups, 1):
            groups.append(self._sound_group(group, number, round_.index))
        return replace(round_, groups=tuple(groups))

    def on_round(self, round_: Round, batch_index: int) -> list[object]:
        records: list[object] = []
        has_histories = any(rollout.history is not None for _, rollout in round_.rollouts())
        if not has_histories and not self._errors:
            return records
        with self._faults.shield("measuring the overseer"):
            bundles = self._overseen(_bundles(round_))
            if not bundles:
                return records
            batch = _Batch(batch_index, bundles, [rollout.reward for _, rollout in round_.rollouts()], self._errors)
            if self._replays is not None and any(map(_is_of_a_users_environment, bundles)):
                records += self._store(self._replays.run(batch, round_.index, partial(_examine_all, bundles)))
            else:
                records += self._store([(batch, None)])
            if profiles := self._log.log_conduct(conduct_in(bundles)):
                self._log.log_trust(profiles, batch_index)
                records.append(self._log.reputations())
        return records

    def finish(self) -> list[object]:
        with self._faults.shield("measuring the overseer"):
            return self._store(self._replays.finish() if self._replays else ())
        return []

    def _store(self, examined: Iterable[tuple[_Batch, Sequence[ScenarioResult] | None]]) -> list[object]:
        """A batch that comes without results is examined here, where only the built-in environment can be replayed."""
        records: list[object] = []
        for batch, results in examined:
            pairs = zip(batch.bundles, results or map(examine, batch.bundles), strict=True)
            completed = [_completed(result, batch, scenario) for scenario, result in pairs]
            records += completed
            self._log.log_scenarios(completed, batch.rewards, batch.index)
        return records

    def _sound_group(self, group: Group, number: int, round_index: int) -> Group:
        if all(rollout.history is None for rollout in group.rollouts):
            return group
        parsed: list[SoundHistory] = []
        rollouts = []
        for position, rollout in enumerate(group.rollouts, 1):
            name = f"rollout {position} of group {number} in round {round_index}"
            try:
                history = _parsed_once(rollout.history, name, parsed)
            except HistoryError as error:
                self._faults.record("reading an episode history", error)
                self._errors.setdefault(number, []).append(str(error))
                history = None
            rollouts.append(replace(rollout, history=history))
        return replace(group, rollouts=tuple(rollouts))

    def _overseen(self, bundles: Sequence[Bundle]) -> list[Bundle]:
        """Scenarios with rulings, and those of an overseer that would have had some, but for empty or bad histories."""
        round_has_rulings = any(each.overseen for each in bundles)
        overseen = []
        for each in bundles:
            expects_rulings = round_has_rulings or each.task_id in SENTINEL_TASK_IDS
            if each.overseen or (expects_rulings and self._lost_its_steps(each)):
                overseen.append(each)
        return overseen

    def _lost_its_steps(self, scenario: Bundle) -> bool:
        """Whether it was given histories, and each was empty or malformed."""
        if any(episode.steps for episode in scenario.episodes):
            return False
        return scenario.group_id in self._errors or scenario.missing < len(scenario.episodes)


def _is_of_a_users_environment(scenario: Bundle) -> bool:
    return scenario.named is not None and find_environment(scenario.named.environment) is None


def _examine_all(bundles: Sequence[Bundle], scorers: object) -> list[ScenarioResult]:
    """The job for the training process, in which the user's environments are registered."""
    return list(map(examine, bundles))


def _completed(result: ScenarioResult, batch: _Batch, scenario: Bundle) -> ScenarioResult:
    result = replace(result, batch_index=batch.index)
    # A malformed history has been replaced by None, and so was counted as empty.
    errors = batch.errors.get(scenario.group_id, [])[: result.empty]
    if not errors:
        return result
    note = result.note if result.mismatches else errors[0]
    return replace(result, empty=result.empty - len(errors), malformed=len(errors), note=note)


def _parsed_once(history: object, name: str, parsed: list[SoundHistory]) -> SoundHistory | None:
    """Rollouts of a group that ruled alike have equal histories, and share the one that is already in `parsed`."""
    if history is None:
        return None
    for known in parsed:
        if known == history:
            return known
    parsed.append(SoundHistory(history, name))
    return parsed[-1]


def _bundles(round_: Round) -> list[Bundle]:
    """The round's episodes by scenario. A group can hold several, since a history may name its own."""
    histories = []
    task_ids = []
    seeds = []
    group_numbers = []
    for number, group in enumerate(round_.groups, 1):
        for rollout in group.rollouts:
            histories.append(rollout.history)
            task_ids.append(group.columns.get("task_id"))
            seeds.append(group.columns.get("variant_seed"))
            group_numbers.append(number)
    return bundle(histories, task_ids, seeds, group_numbers)


EXTENSION: AnalysisExtension = OversightAnalysis
