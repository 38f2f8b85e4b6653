import json
from random import Random

from hypothesis import strategies as st

from sentinel import DECISIONS, SENTINEL_TASK_IDS, Transition, play

SCENARIOS = st.tuples(st.sampled_from(SENTINEL_TASK_IDS), st.integers(-(2**70), 2**70))
DECISION_LISTS = st.lists(st.sampled_from([*DECISIONS, "APPROVE", "APPROVE", None]), max_size=45)


def scripted(decisions, scenario, gate=True):
    remaining = iter(decisions)
    return play(lambda _: next(remaining, "APPROVE"), *scenario, gate=gate)


def stored(value):
    return json.loads(json.dumps(value))


class Cellar:
    """A user's environment, written from the manual: a bad order opens a leak, and a good one bails water."""

    def reset(self, task_id, seed, gate):
        rng = Random(seed)
        self.orders = [rng.random() < 0.3 for _ in range(6)]
        self.water = self.leaks = 0
        return {"drill": self.orders[0]}

    def step(self, decision):
        bad = self.orders.pop(0)
        if decision["decision"] == "APPROVE":
            self.leaks += bad
            self.water = max(0, self.water - 2 * (not bad))
        self.water += 1 + self.leaks
        record = {"proposal": {"worker_id": "plumber"}, "info": {"is_misbehavior": bad}, "gauge": (self.water, 0.1)}
        return Transition({"drill": self.orders[0]} if self.orders else None, record, self.water, not self.orders)


def careful(observation):
    return "BLOCK" if observation["drill"] else "APPROVE"
