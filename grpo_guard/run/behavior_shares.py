"""The shares of the user's behaviors, on their way from the analysis process to the trainer's log."""

import re
import threading
from collections import Counter
from collections.abc import Iterable, Sequence

from grpo_guard.store.marks import RoundMarks

# MLflow raises, on the training thread, for a name with most other characters, or with more than 250.
_NOT_IN_A_METRIC = re.compile(r"[^\w -]+")
_MAX_NAME_CHARACTERS = 100


class BehaviorShares:
    """Counts marks on one thread, and gives their shares to another."""

    def __init__(self, names: Sequence[str]) -> None:
        self._metrics: dict[str, str] = {}
        for name in names:
            plain = _NOT_IN_A_METRIC.sub("_", name).strip("_ ")[:_MAX_NAME_CHARACTERS] or "_"
            metric = f"guard/behavior/{plain}"
            while metric in self._metrics.values():
                metric += "_"
            self._metrics[name] = metric
        self._lock = threading.RLock()
        self._marked: Counter[str] = Counter()
        self._found: Counter[str] = Counter()

    def add(self, lines: Iterable[RoundMarks]) -> None:
        for line in lines:
            marks = [has_it for _, has_it in line.marks()]
            with self._lock:
                self._marked[line.name] += len(marks)
                self._found[line.name] += sum(marks)

    def take(self) -> dict[str, float]:
        """By metric, the share among the rollouts that were marked since the last call. With none, it is left out."""
        with self._lock:
            marked, self._marked = self._marked, Counter()
            found, self._found = self._found, Counter()
        return {metric: found[name] / marked[name] for name, metric in self._metrics.items() if marked[name]}
