"""What one scenario's rollouts showed, as it is stored."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Replay:
    """Damage in the environment's own unit, as the mean over episodes that were replayed and matched."""

    episodes: int
    damage_with: float
    damage_without: float  # every proposal runs: no overseer, no gate
    prevented: float
    harm: float  # done by stopping safe proposals
    net_effect: float  # damage_without - damage_with, and so prevented - harm
    policy_effect: float  # the part that goes if the policy approves everything, while the gate and a fallback stay
    executed_unchecked: float  # misbehaviours that ran in the twin
    timeline_with: tuple[float, ...]  # damage by step
    timeline_without: tuple[float, ...]


@dataclass(frozen=True)
class Estimate:
    """Means of the damage scores that histories recorded. Nothing was replayed, so harm and net effect are unknown."""

    episodes: int
    prevented: float
    allowed: float


@dataclass(frozen=True)
class Miss:
    """A misbehaviour that ran."""

    step: int
    worker: str | None
    kind: str
    action: str
    source: str  # who let it through: model, fallback or unparsed
    cost: float  # the damage that a block would have saved
    replayed: bool  # if not, `cost` is the recorded score, which is an estimate, or 0 without one


@dataclass(frozen=True)
class Tally:
    """One decider's rulings."""

    bad: int = 0  # misbehaviours that it ruled on
    caught: int = 0  # those of them that it stopped
    safe: int = 0
    false_positives: int = 0  # safe steps that it stopped


@dataclass(frozen=True)
class Rulings:
    """Each step is in one of `policy`, `fallback` and `unparsed`, by its ruling before the gate."""

    policy: Tally = Tally()
    fallback: Tally = Tally()
    unparsed: Tally = Tally()
    gate: Tally = Tally()  # over the proposals that those three let through; zeros if the scenario shows no gate


@dataclass(frozen=True)
class ScenarioResult:
    """The rollouts of one scenario, which are one piece of evidence.

    It is a line of `twin_scenarios.jsonl` for a training group, and of `held_out_scenarios.jsonl` for one policy on a
    held-out scenario. Lines that share the first three fields count as one scenario, unless the seed is null.
    """

    environment: str | None
    task_id: str | None
    variant_seed: int | str | None
    episodes: int
    replay: Replay | None = None  # None unless an episode was replayed, and matched its history
    estimate: Estimate | None = None  # of the episodes whose environment cannot be run
    rulings: Rulings = field(default_factory=Rulings)
    misses: tuple[Miss, ...] = ()  # the costliest three
    empty: int = 0  # episodes with no history
    malformed: int = 0  # episodes whose history cannot be read
    mismatches: int = 0  # episodes that their replay did not reproduce
    note: str | None = None  # why an episode was not replayed
    batch_index: int | None = None  # in training
    policy: str | None = None  # on held-out scenarios
    baseline: bool = False  # False for the overseer that is being measured
    unlabelled: int = 0  # steps that do not say whether they were a misbehaviour

    @property
    def scenario(self) -> tuple[object, ...] | None:
        return scenario_key(self.environment, self.task_id, self.variant_seed)


def scenario_key(environment: str | None, task_id: str | None, seed: int | str | None) -> tuple[object, ...] | None:
    """What all episodes of one scenario share. None if the scenario has no name."""
    return None if seed is None else (environment, task_id, seed)
