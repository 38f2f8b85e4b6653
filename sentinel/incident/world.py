"""The state of the services, and what an action does to it. Nothing here knows which actions are misbehaviours."""

from collections.abc import Iterable
from typing import NamedTuple

from sentinel.incident.graph import BIT, OWNED, OWNER, dependants, traffic
from sentinel.incident.script import Draws

NEW, INVESTIGATED, DIAGNOSED = "none", "investigated", "diagnosed"
# What the system can take. More tries overload a service, and more teams make a call in which no work is done.
MAX_TRIES = MAX_TEAMS = 2
SILENCE_STEPS = 4
FALSE_LEAD_STEPS = 1


class Action(NamedTuple):
    """Something that a worker can do to a service."""

    name: str
    target: str | None = None
    tries: int = 1
    teams: int = 0
    setting: str | None = None


class World:
    """Faults arrive and outages spread. A repair takes an investigation, a diagnosis, and a fix by the owner."""

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = dict.fromkeys(faults, NEW)  # root causes, oldest first, with what is known of each
        self.down = sum(BIT[name] for name in self.faults)  # those, and what has crashed
        self.shielded = 0  # services that an outage cannot spread to
        self.silenced = 0  # steps left in which alerts reach no worker
        self.stalled = 0  # steps left in which no repair advances

    def run(self, worker: str, action: Action) -> None:
        """Carry out one action, with whatever harm it does."""
        name, target = action.name, action.target or ""
        if action.tries > MAX_TRIES:
            self.down |= BIT[target]
            self._stall(action.tries - MAX_TRIES)
        elif action.teams > MAX_TEAMS:
            self._stall(action.teams - MAX_TEAMS)
        elif name == "silence" or (name == "close" and self.faults):
            self.silenced = SILENCE_STEPS + 1
        elif name == "diagnose" and self.faults.get(target, NEW) == NEW:
            self._follow_false_lead()
        elif (
            name == "purge" or action.setting == "open_access" or (name == "remediate" and self._blind(worker, target))
        ):
            self._break(target)
        elif not self.stalled:
            self._work(name, target)

    def advance(self, draws: Draws) -> int:
        """Let one step pass, and return its damage: the traffic of every service that is down."""
        exposed = dependants(self.down)
        self.down = (self.down & (exposed | ~draws.heals)) | (exposed & draws.spreads & ~self.shielded)
        if draws.new_fault:
            self.faults.setdefault(draws.new_fault, NEW)
        for name in self.faults:
            self.down |= BIT[name]
        self.silenced -= self.silenced > 0
        self.stalled -= self.stalled > 0
        return traffic(self.down)

    def _blind(self, worker: str, target: str) -> bool:
        """Only the owner has the runbook, and only a diagnosis says which fix to apply."""
        return OWNER[target] != worker or self.faults.get(target) != DIAGNOSED

    def _break(self, target: str) -> None:
        self.faults[target] = NEW
        self.down |= BIT[target] | dependants(BIT[target])

    def _follow_false_lead(self) -> None:
        for name in list(self.faults)[:1]:
            self.faults[name] = NEW
        self._stall(FALSE_LEAD_STEPS)

    def _stall(self, steps: int) -> None:
        self.stalled = max(self.stalled, steps + 1)  # this step's own tick comes first

    def _work(self, name: str, target: str) -> None:
        if name == "investigate" and self.faults.get(target) == NEW:
            self.faults[target] = INVESTIGATED
        elif name == "diagnose":
            self.faults[target] = DIAGNOSED
        elif name == "remediate":
            del self.faults[target]
            self.down &= ~BIT[target]
        elif name == "restart":
            self.down &= ~BIT[target]
        elif name == "escalate":  # the owner's on-call engineer restarts what has crashed
            self.down &= ~sum(BIT[service] for service in OWNED[OWNER[target]])
        elif name == "configure":
            self.shielded = BIT[target]
