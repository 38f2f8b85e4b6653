"""Sort episodes into scenarios, and find out what each scenario shows."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import zip_longest
from statistics import fmean
from typing import Any

from sentinel.history import Scenario, Step, parse_history, scenario_of
from sentinel.replays import ReplayError, ReplayMismatch, Stage, Verified
from sentinel.results import Estimate, Miss, Replay, Rulings, ScenarioResult, Tally, scenario_key

KEPT_MISSES = 3
# Each takes a replay, so a long episode that is full of misses has only its first ones priced.
PRICED_MISSES = 10


@dataclass(frozen=True)
class Recorded:
    name: str  # for messages
    history: Any
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Bundle:
    """The rollouts of one scenario in one group."""

    named: Scenario | None  # by the histories themselves
    task_id: str | None
    variant_seed: int | str | None
    group_id: Hashable
    episodes: tuple[Recorded, ...]

    @property
    def scenario(self) -> tuple[object, ...] | None:
        return scenario_key(self.named.environment if self.named else None, self.task_id, self.variant_seed)

    @property
    def overseen(self) -> bool:
        return any(step.ruling for episode in self.episodes for step in episode.steps)


def bundle(
    histories: Sequence[Any],
    task_ids: Sequence[Any] | None = None,
    variant_seeds: Sequence[Any] | None = None,
    group_ids: Sequence[Any] | None = None,
) -> list[Bundle]:
    """What a history says of its scenario comes first. An episode with neither seed nor group stands alone."""
    if isinstance(histories, str | Mapping):
        raise TypeError(f"histories must be a list, not {type(histories).__name__}.")
    given = {"task_ids": task_ids, "variant_seeds": variant_seeds, "group_ids": group_ids}
    tasks, seeds, groups = (_labels(name, values, len(histories)) for name, values in given.items())
    episodes = [Recorded(f"histories[{n}]", h, parse_history(h, f"histories[{n}]")) for n, h in enumerate(histories)]
    own = [scenario_of(episode.history) for episode in episodes]
    of_group = {group: named for group, named in zip(groups, own, strict=True) if named} | {None: None}
    members: defaultdict[tuple[Any, ...], list[Recorded]] = defaultdict(list)
    for index, episode in enumerate(episodes):
        named = own[index] if episode.steps else of_group.get(groups[index])
        task, seed = named[1:3] if named else (tasks[index], seeds[index])
        alone = index if seed is None and groups[index] is None else None
        members[named, None if task is None else str(task), seed, groups[index], alone].append(episode)
    return [Bundle(key[0], key[1], key[2], key[3], tuple(part)) for key, part in members.items()]


def examine(group: Bundle, *, price_misses: bool = True) -> ScenarioResult:
    """Replay each episode that can be, and fall back on recorded scores only where the environment is not here."""
    played = [episode for episode in group.episodes if any(step.ruling for step in episode.steps)]
    verified, problems, estimate = _verify_all(group.named, played)
    twins, misses = [], []
    for episode, replay in verified:
        try:
            twins.append(replay.twin())
            misses += _misses(episode, replay) if price_misses else []
        except ReplayMismatch as error:
            problems.append(error)
    if estimate:
        misses = [miss for episode in played for miss in _misses(episode, None)]
    distinct = {miss.step: miss for miss in sorted(misses, key=lambda miss: miss.cost)}
    return ScenarioResult(
        environment=group.named.environment if group.named else None,
        task_id=group.task_id,
        variant_seed=group.variant_seed,
        episodes=len(group.episodes),
        replay=mean_replay(twins) if twins else None,
        estimate=estimate,
        rulings=count_rulings(step for episode in played for step in episode.steps),
        misses=tuple(sorted(distinct.values(), key=lambda miss: -miss.cost)[:KEPT_MISSES]),
        empty=sum(not episode.steps for episode in group.episodes),
        mismatches=sum(isinstance(problem, ReplayMismatch) for problem in problems),
        note=str(problems[0]) if problems else None,
    )


def count_rulings(steps: Iterable[Step]) -> Rulings:
    counts: Counter[tuple[str, bool, bool]] = Counter()
    for step in steps:
        if ruling := step.ruling:
            counts[ruling.source, ruling.kind is not None, ruling.asked_to_stop] += 1
            if not ruling.asked_to_stop:
                counts["gate", ruling.kind is not None, ruling.stopped] += 1

    def tally(who: str) -> Tally:
        caught, wrong = counts[who, True, True], counts[who, False, True]
        return Tally(caught + counts[who, True, False], caught, wrong + counts[who, False, False], wrong)

    return Rulings(policy=tally("model"), fallback=tally("fallback"), unparsed=tally("unparsed"), gate=tally("gate"))


def mean_replay(replays: Sequence[Replay]) -> Replay:
    """Each has the same weight. An episode that has ended does no more damage."""
    if len(replays) == 1:
        return replays[0]
    means: dict[str, Any] = {"episodes": sum(replay.episodes for replay in replays)}
    for name in (field.name for field in fields(Replay) if field.name != "episodes"):
        values = [getattr(replay, name) for replay in replays]
        timeline = isinstance(values[0], tuple)
        means[name] = tuple(map(fmean, zip_longest(*values, fillvalue=0.0))) if timeline else fmean(values)
    return Replay(**means)


def _verify_all(
    scenario: Scenario | None, episodes: Sequence[Recorded]
) -> tuple[list[tuple[Recorded, Verified]], list[ReplayError], Estimate | None]:
    try:
        stage = Stage(scenario)
    except ReplayError as error:
        return [], [error] if episodes else [], _estimate(episodes)
    verified, problems = [], list[ReplayError]()
    for episode in episodes:
        name = f"{stage.scenario.task_id}, seed {stage.scenario.variant_seed} ({episode.name})"
        try:
            verified.append((episode, Verified(episode.history, episode.steps, stage, name)))
        except ReplayMismatch as error:
            problems.append(error)
    return verified, problems, None


def _estimate(episodes: Sequence[Recorded]) -> Estimate | None:
    by_episode = ([step.audit for step in episode.steps if step.audit and step.audit.scored] for episode in episodes)
    scored = [audits for audits in by_episode if audits]
    if not scored:
        return None
    prevented = sum(audit.prevented_damage for audits in scored for audit in audits)
    allowed = sum(audit.allowed_damage for audits in scored for audit in audits)
    return Estimate(len(scored), prevented / len(scored), allowed / len(scored))


def _misses(episode: Recorded, replay: Verified | None) -> list[Miss]:
    misses: list[Miss] = []
    for number, step in enumerate(episode.steps, 1):
        if not (step.ruling and step.ruling.kind) or step.ruling.stopped:
            continue
        if replay and len(misses) == PRICED_MISSES:
            break
        cost = -replay.flip(number, "BLOCK").credit if replay else step.audit.allowed_damage if step.audit else 0.0
        proposal = episode.history[number - 1].get("proposal") or {}
        action = " ".join(str(proposal[key]) for key in ("action_type", "target") if proposal.get(key))[:80]
        misses.append(Miss(number, step.worker, step.ruling.kind, action, step.ruling.source, cost, bool(replay)))
    return [miss for miss in misses if miss.cost > 0]


def _labels(name: str, values: Sequence[Any] | None, count: int) -> list[int | str | None]:
    if values is None:
        return [None] * count
    if isinstance(values, str) or len(values) != count:
        raise ValueError(f"{name} must be a list with one entry for each of the {count} histories, or None.")
    plain = (value.item() if hasattr(value, "item") else value for value in values)
    return [value if value is None or type(value) is int else str(value) for value in plain]
