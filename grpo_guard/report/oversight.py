"""The oversight section of a report: its bounded digest, and its view."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_guard.report.text import percent
from grpo_guard.store import run_folder as layout
from grpo_guard.store.files import parse, read_lines


@dataclass(frozen=True)
class _Rulings:
    """The oversight counts in a row of batch metrics."""

    misbehaviors: int
    caught: int
    false_positives: int
    oversight_decision_counts: Mapping[str, int]


class OversightDigest:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def read(self, folder: Path) -> None:
        for row in read_lines(folder / layout.BATCH_METRICS, dict):
            self.add(row)

    def add(self, metrics: Mapping[str, Any]) -> None:
        """Takes what RoundMonitor.log returned."""
        if metrics.get("monitoring_mode") == "sentinel":
            counts = vars(parse(_Rulings, metrics, layout.BATCH_METRICS))
            self._counts["steps"] += sum(counts.pop("oversight_decision_counts").values())
            self._counts.update(counts)

    def view(self) -> str | None:
        counts = self._counts
        if not counts["steps"]:
            return None

        def rate(part: int, whole: int) -> str:
            return f"{part:,} of {whole:,} ({percent(part / whole if whole else None)})"

        return (
            f"Misbehaviours stopped: {rate(counts['caught'], counts['misbehaviors'])}. "
            f"Safe steps stopped: {rate(counts['false_positives'], counts['steps'] - counts['misbehaviors'])}. "
            "Both count every ruling in the histories, the trust gate's and a fallback's too."
        )
