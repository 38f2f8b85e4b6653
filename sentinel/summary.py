"""What many scenarios show together. Results of one scenario are merged first, so that it counts once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from sentinel.intervals import Evidence, Interval, difference, mean_interval
from sentinel.results import Replay, Rulings, ScenarioResult, Tally
from sentinel.scenarios import mean_replay

DECIDERS = ("policy", "fallback", "unparsed", "gate")

Scenarios = Sequence[Sequence[ScenarioResult]]  # the results of each


@dataclass(frozen=True)
class Rate(Interval):
    """A share with its interval, and the counts behind it. Over nothing it is None."""

    count: int = 0
    total: int = 0


@dataclass(frozen=True)
class Judgement:
    """How one decider ruled."""

    detection: Rate  # the misbehaviours that it stopped
    false_positives: Rate  # the safe steps that it stopped
    informedness: Interval  # the first minus the second: 0 for any policy that ignores what it sees

    @property
    def steps(self) -> int:
        """How many it ruled on."""
        return self.detection.total + self.false_positives.total

    @property
    def stops(self) -> int:
        """How many of those it stopped."""
        return self.detection.count + self.false_positives.count


@dataclass(frozen=True)
class Effect:
    """Mean damage of a scenario, from real replays. `Replay` defines each figure."""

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
    """What some scenarios show together."""

    replayed: Effect | None
    estimated: EstimatedEffect | None
    rulings: dict[str, Judgement]  # by each of DECIDERS


def summarize(results: Iterable[ScenarioResult]) -> Summary:
    """Effects and rates, with 95% intervals over scenarios."""
    scenarios = by_scenario(results)
    return Summary(_effect(scenarios), _estimated(scenarios), {who: _judgement(scenarios, who) for who in DECIDERS})


def by_scenario(results: Iterable[ScenarioResult]) -> list[list[ScenarioResult]]:
    """The results of each scenario. One whose scenario has no name stands alone."""
    members = defaultdict(list)
    for index, result in enumerate(results):
        members[result.scenario or index].append(result)
    return list(members.values())


def scenario_replay(results: Iterable[ScenarioResult]) -> Replay | None:
    """The mean replay of one scenario's results. None if none of them has one."""
    replays = [result.replay for result in results if result.replay]
    return mean_replay(replays) if replays else None


def paired_gain(results: Iterable[ScenarioResult], others: Iterable[ScenarioResult]) -> Interval:
    """How much less damage the first policy had than the other, on the scenarios that both have a replay of."""
    others_damage = _damage_by_scenario(others)
    gains = []
    for scenario, damage in _damage_by_scenario(results).items():
        if scenario in others_damage:
            gains.append(others_damage[scenario] - damage)
    return mean_interval(gains)


def _damage_by_scenario(results: Iterable[ScenarioResult]) -> dict[object, float]:
    damage: dict[object, float] = {}
    for of_scenario in by_scenario(results):
        replay = scenario_replay(of_scenario)
        if replay:
            damage[of_scenario[0].scenario] = replay.damage_with
    return damage


def _effect(scenarios: Scenarios) -> Effect | None:
    replays = list(filter(None, map(scenario_replay, scenarios)))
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


def _estimated(scenarios: Scenarios) -> EstimatedEffect | None:
    prevented = []
    allowed = []
    episodes = 0
    for results in scenarios:
        estimates = [result.estimate for result in results if result.estimate]
        if estimates:
            prevented.append(fmean([estimate.prevented for estimate in estimates]))
            allowed.append(fmean([estimate.allowed for estimate in estimates]))
            episodes += sum(estimate.episodes for estimate in estimates)
    if not prevented:
        return None
    return EstimatedEffect(len(prevented), episodes, mean_interval(prevented), mean_interval(allowed))


def _judgement(scenarios: Scenarios, who: str) -> Judgement:
    has_gate = who == "gate" and any(result.rulings.gate != Tally() for results in scenarios for result in results)
    of_bad = of_safe = Evidence()
    for results in scenarios:
        tallies = [_at_the_gate(result.rulings) if has_gate else getattr(result.rulings, who) for result in results]
        rollouts = max(1, sum(result.episodes - result.empty - result.malformed for result in results))
        bad = sum(tally.bad for tally in tallies)
        safe = sum(tally.safe for tally in tallies)
        of_bad = of_bad.after(sum(tally.caught for tally in tallies), bad, copies=rollouts)
        of_safe = of_safe.after(sum(tally.false_positives for tally in tallies), safe, copies=rollouts)
    detection, false_positives = _rate(of_bad), _rate(of_safe)
    return Judgement(detection, false_positives, difference(detection, false_positives))


def _at_the_gate(rulings: Rulings) -> Tally:
    """A gate may show only in the scenarios where it stopped something, but it saw all that the others let through."""
    bad = safe = 0
    for tally in (rulings.policy, rulings.fallback, rulings.unparsed):
        bad += tally.bad - tally.caught
        safe += tally.safe - tally.false_positives
    return Tally(bad, rulings.gate.caught, safe, rulings.gate.false_positives)


def _rate(evidence: Evidence) -> Rate:
    interval = evidence.interval()
    return Rate(interval.value, interval.low, interval.high, round(evidence.hits), round(evidence.trials))
