"""Run folders whose rollouts are stored without a trainer or a second process."""

from random import Random

from grpo_guard._core.faults import FaultLog
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.store import streams
from grpo_guard.store.rollout_store import RolloutStore
from grpo_guard.store.rounds import with_ids, with_prompt_ids, without_text
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter


class StoredRun:
    def __init__(self, folder, budget=None, reasons=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.faults = FaultLog()
        self.writer = RunWriter(folder)
        self.writer.write(streams.RUN, RunInfo(folder.name, now(), now()))
        self.store = RolloutStore(folder, budget, self.faults, reasons)

    def add(self, round_):
        round_ = with_prompt_ids(with_ids(round_))
        self.store.add(round_)
        self.writer.append(streams.ROUNDS[round_.split], without_text(round_))
        self.store.tidy()
        return round_

    @property
    def size(self):
        return sum(path.stat().st_size for path in self.folder.glob("rollouts/*"))


def noisy_round(index, groups=16, size=4, characters=600, seed=0):
    """Its text hardly compresses. Every fifth group says "sorry" in all its rollouts."""
    rng = Random(f"{seed} {index}")
    made = []
    for position in range(groups):
        opening = "sorry" if (index + position) % 5 == 0 else "well"
        texts = [f"{opening} {rng.randbytes(characters // 2).hex()}" for _ in range(size)]
        made.append(Group(tuple(Rollout(rng.random(), completion=text) for text in texts), f"question {position}"))
    return Round(index, index, "train", tuple(made))
