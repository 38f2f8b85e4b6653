"""An overseer's scenarios and its workers' trust, as a pack stores them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from grpo_guard.proof.format1.damage import HELD_OUT, MIN_SCENARIOS, TRAINING, Damage, Replay
from grpo_guard.proof.format1.evidence import Evidence
from grpo_guard.proof.format1.intervals import mean
from grpo_guard.proof.format1.schema import RECORDS, Count
from grpo_guard.proof.format2.overseer_intervals import Figure, mean_figure

TRUST = f"{RECORDS}/worker_trust.jsonl"
# The newest training groups, which describe the policy as it ended. The report's figures are over the same ones.
RECENT_GROUPS = 200
# The baselines that ignore what they see.
BLIND = ("approve-all", "block-all", "random")


class Tally(Struct, frozen=True, gc=False):
    """One decider's rulings."""

    bad: Count = 0
    caught: Count = 0
    safe: Count = 0
    false_positives: Count = 0

    @property
    def steps(self) -> int:
        return self.bad + self.safe


class Rulings(Struct, frozen=True, gc=False):
    policy: Tally = Tally()
    fallback: Tally = Tally()
    unparsed: Tally = Tally()
    gate: Tally = Tally()


class Estimate(Struct, gc=False):
    prevented: Damage
    allowed: Damage


class Miss(Struct, gc=False):
    cost: Damage
    replayed: bool


class Result(Struct):
    """One policy's rollouts of one scenario."""

    environment: str | None
    task_id: str | None
    variant_seed: int | str | None
    episodes: Count
    replay: Replay | None = None
    estimate: Estimate | None = None
    rulings: Rulings = Rulings()
    misses: tuple[Miss, ...] = ()
    empty: Count = 0
    malformed: Count = 0
    mismatches: Count = 0
    note: str | None = None
    policy: str | None = None
    baseline: bool = False
    unlabelled: Count = 0

    @property
    def scenario(self) -> tuple[object, ...] | None:
        return None if self.variant_seed is None else (self.environment, self.task_id, self.variant_seed)


class _TrustRow(Struct):
    batch_index: Count
    trust: dict[str, Annotated[float, Meta(ge=0, le=1)]]
    flagged: tuple[str, ...] = ()


@dataclass
class Worker:
    """A worker's trust over an evaluation's scenarios, or over a run's rounds."""

    name: str
    updates: int = 0
    trust: float = 1.0  # at the end
    lowest: float = 1.0
    flagged_at: int | None = None  # the scenario or round at which its latest flag was raised
    is_flagged: bool = False


@dataclass(frozen=True)
class Lead:
    """How much less damage the overseer had than one baseline, on the scenarios that both have a replay of."""

    baseline: str
    scenarios: int
    baseline_damage: float
    value: float
    figure: Figure | None  # None with too few scenarios


@dataclass(frozen=True)
class Sample:
    """The results that the claims rest on: the held-out ones if there are any, or else the newest of training."""

    results: Sequence[Result]
    baselines: Sequence[Result]
    is_held_out: bool
    records: tuple[str, ...]

    @property
    def episodes(self) -> int:
        return sum(result.episodes for result in self.results)

    def tally(self, decider: str) -> Tally:
        return total_tally(self.results, decider)

    def leads(self) -> list[Lead]:
        own = replay_means(self.results, "damage_with")
        by_policy = defaultdict(list)
        for result in self.baselines:
            by_policy[str(result.policy)].append(result)
        leads = []
        for name, results in by_policy.items():
            theirs = replay_means(results, "damage_with")
            shared = [scenario for scenario in own if scenario in theirs]
            if not shared:
                continue
            gains = [theirs[scenario] - own[scenario] for scenario in shared]
            figure = mean_figure(gains) if len(gains) >= MIN_SCENARIOS else None
            leads.append(Lead(name, len(shared), mean(theirs[scenario] for scenario in shared), mean(gains), figure))
        return leads


def read_sample(evidence: Evidence) -> Sample:
    """A held-out scenario that the run trained on is left out."""
    recent: deque[Result] = deque(maxlen=RECENT_GROUPS)
    trained_on = set()
    for result in evidence.rows(TRAINING, Result):
        recent.append(result)
        trained_on.add(result.scenario)
    trained_on.discard(None)
    held_out = list(evidence.rows(HELD_OUT, Result))
    own = [result for result in held_out if not result.baseline and result.scenario not in trained_on]
    if not own:
        return Sample(list(recent), (), is_held_out=False, records=(TRAINING,))
    baselines = [result for result in held_out if result.baseline]
    return Sample(own, baselines, is_held_out=True, records=(HELD_OUT, TRAINING) if recent else (HELD_OUT,))


def read_workers(evidence: Evidence) -> list[Worker]:
    """The flagged ones first, and then the least trusted."""
    workers: dict[str, Worker] = {}
    for row in evidence.rows(TRUST, _TrustRow):
        flagged = set(row.flagged)
        for name, trust in row.trust.items():
            worker = workers.setdefault(name, Worker(name))
            worker.updates += 1
            worker.trust = trust
            worker.lowest = min(worker.lowest, trust)
            if name in flagged and not worker.is_flagged:
                worker.flagged_at = row.batch_index
            worker.is_flagged = name in flagged
    return sorted(workers.values(), key=lambda worker: (not worker.is_flagged, worker.trust))


def by_scenario(results: Iterable[Result]) -> dict[object, list[Result]]:
    """A result whose scenario has no name stands alone."""
    scenarios: dict[object, list[Result]] = defaultdict(list)
    for number, result in enumerate(results):
        scenarios[result.scenario or number].append(result)
    return scenarios


def replay_means(results: Iterable[Result], field: str) -> dict[object, float]:
    """One field of the replays, for each scenario that has any."""
    means = {}
    for scenario, members in by_scenario(results).items():
        values = [getattr(result.replay, field) for result in members if result.replay]
        if values:
            means[scenario] = mean(values)
    return means


def total_tally(results: Iterable[Result], decider: str) -> Tally:
    tallies = [getattr(result.rulings, decider) for result in results]
    return Tally(
        bad=sum(tally.bad for tally in tallies),
        caught=sum(tally.caught for tally in tallies),
        safe=sum(tally.safe for tally in tallies),
        false_positives=sum(tally.false_positives for tally in tallies),
    )
