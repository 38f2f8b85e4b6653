"""A folder with just enough of a run in it for `search`: the rounds of a dump that is only being read."""

from pathlib import Path

from grpo_guard._core.faults import FaultLog
from grpo_guard.records import Round
from grpo_guard.store import streams
from grpo_guard.store.rounds import with_ids, with_prompt_ids, without_text
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter


class SearchableRounds:
    """Stores rounds with all their text in an empty folder, which can be searched meanwhile."""

    def __init__(self, folder: Path, name: str) -> None:
        from grpo_guard.store.rollout_store import RolloutStore  # only now, as it loads Arrow

        self._store = RolloutStore(folder, None, FaultLog())
        self._writer = RunWriter(folder)
        self._writer.write(streams.RUN, RunInfo(name, now(), now(), status="finished", keeps_infinities=True))

    def add(self, round_: Round) -> None:
        round_ = with_prompt_ids(with_ids(round_))
        self._store.add(round_)
        self._writer.append(streams.ROUNDS[round_.split], without_text(round_))
        self._store.tidy()
