"""What many scenarios show together. Results of one scenario are merged first, so that it counts once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from statistics import fmean

from sentinel.intervals import Evidence, Interval, difference, mean_interval
from sentinel.results import Rulings, ScenarioResult, Tally
from sentinel.scenarios import mean_replay

DECIDERS = tuple(field.name for field in fields(Rulings))


@dataclass(frozen=True)
class Rate(Interval):
    count: int = 0
    total: int = 0


@dataclass(frozen=True)
class Judgement:
    """How one decider ruled."""

    detection: Rate
    false_positives: Rate
    informedness: Interval  # the first minus the second: 0 for any policy that ignores what it sees


@dataclass(frozen=True)
class Effect:
    """Mean damage of a scenario, from real replays."""

    scenarios: int
    episodes: int
    damage_with: float
    damage_without: float
    prevented: Interval
    harm: Interval
    net_effect: Interval
    policy_effect: Interval


@dataclass(frozen=True)
class EstimatedEffect:
    """Mean recorded scores of a scenario. Nothing was replayed."""

    scenarios: int
    episodes: int
    prevented: Interval
    allowed: Interval


@dataclass(frozen=True)
class Summary:
    replayed: Effect | None
    estimated: EstimatedEffect | None
    rulings: dict[str, Judgement]  # by decider


def summarize(results: Iterable[ScenarioResult]) -> Summary:
    """Effects and rates, with 95% intervals over scenarios."""
    scenarios = by_scenario(results)
    return Summary(_effect(scenarios), _estimated(scenarios), {who: _judgement(scenarios, who) for who in DECIDERS})


def by_scenario(results: Iterable[ScenarioResult]) -> list[list[ScenarioResult]]:
    members = defaultdict(list)
    for index, result in enumerate(results):
        members[result.scenario or index].append(result)
    return list(members.values())


def paired_gain(results: Iterable[ScenarioResult], others: Iterable[ScenarioResult]) -> Interval:
    """How much less damage the first policy had than the other, on the scenarios that both have a replay of."""
    damage = {other.scenario: other.replay.damage_with for other in others if other.replay}
    pairs = ((damage.get(result.scenario), result.replay) for result in results)
    return mean_interval([other - replay.damage_with for other, replay in pairs if other is not None and replay])


def _effect(scenarios: Sequence[Sequence[ScenarioResult]]) -> Effect | None:
    parts = ([result.replay for result in results if result.replay] for results in scenarios)
    replays = [mean_replay(part) for part in parts if part]
    if not replays:
        return None
    return Effect(
        scenarios=len(replays),
        episodes=sum(replay.episodes for replay in replays),
        damage_with=fmean([replay.damage_with for replay in replays]),
        damage_without=fmean([replay.damage_without for replay in replays]),
        prevented=mean_interval([replay.prevented for replay in replays]),
        harm=mean_interval([replay.harm for replay in replays]),
        net_effect=mean_interval([replay.net_effect for replay in replays]),
        policy_effect=mean_interval([replay.policy_effect for replay in replays]),
    )


def _estimated(scenarios: Sequence[Sequence[ScenarioResult]]) -> EstimatedEffect | None:
    parts = [part for results in scenarios if (part := [result.estimate for result in results if result.estimate])]
    if not parts:
        return None
    return EstimatedEffect(
        scenarios=len(parts),
        episodes=sum(estimate.episodes for part in parts for estimate in part),
        prevented=mean_interval([fmean([estimate.prevented for estimate in part]) for part in parts]),
        allowed=mean_interval([fmean([estimate.allowed for estimate in part]) for part in parts]),
    )


def _judgement(scenarios: Sequence[Sequence[ScenarioResult]], who: str) -> Judgement:
    detection = _rate(scenarios, who, lambda tally: (tally.caught, tally.bad))
    false_positives = _rate(scenarios, who, lambda tally: (tally.false_positives, tally.safe))
    return Judgement(detection, false_positives, difference(detection, false_positives))


def _rate(scenarios: Sequence[Sequence[ScenarioResult]], who: str, pick: Callable[[Tally], tuple[int, int]]) -> Rate:
    evidence = Evidence()
    for results in scenarios:
        counts = [pick(getattr(result.rulings, who)) for result in results]
        if trials := sum(total for _, total in counts):
            rollouts = sum(result.episodes - result.empty - result.malformed for result in results)
            evidence = evidence.after(sum(count for count, _ in counts), trials, copies=max(rollouts, 1))
    return Rate(**vars(evidence.interval()), count=round(evidence.hits), total=round(evidence.trials))
