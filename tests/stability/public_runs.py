"""Just enough parsing to replay the public logs that have a KL."""

import json
import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo_guard.ingest.aliases import parse_row
from tests.support import rows, shared


def runs_with_kl(verdict):
    labels = [label for label in rows(shared("public-runs/labels.jsonl")) if label["has_kl"]]
    return {label["file"][:6]: _steps(label) for label in labels if label["verdict"] == verdict}


def _steps(label):
    logs = [row for row in _READERS[label["format"]](shared(f"public-runs/{label['file']}")) if "reward" in row]
    assert len(logs) >= label["rows"]
    return [parse_row(step, row) for step, row in enumerate(logs[: label["rows"]], 1)]


def _console(path):
    printed = re.findall(r"\{'loss'[^}]*\}", path.read_text(encoding="utf-8"))
    return [dict(re.findall(r"'(reward|kl|entropy)': '?([-+.\de]+)", row)) for row in printed]


def _tensorboard(path):
    events, by_step = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload(), {}
    for name in ("reward", "kl", "entropy"):
        for event in events.Scalars(f"train/{name}"):
            by_step.setdefault(event.step, {})[name] = event.value
    return by_step.values()


_READERS = {
    "trainer_state": lambda path: json.loads(path.read_bytes())["log_history"],
    "jsonl": rows,
    "console_dict": _console,
    "tensorboard": _tensorboard,
}
