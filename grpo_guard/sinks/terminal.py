"""One line of `name=value` for each logged step, above any progress bar."""

import json
import re

from grpo_guard.ingest.aliases import known_columns
from grpo_guard.records import Event

_SHOWN = ("reward", "loss", "kl", "entropy", "length", "tied_share", "truncated_share", "grad_norm", "learning_rate")
_BARE = re.compile(r"[\w./@+-]+", re.ASCII)


class TerminalSink:
    """Prints steps, evaluations, findings of warning or worse, and the run's start and end."""

    name = "the terminal"

    def send(self, event: Event) -> None:
        from tqdm import tqdm

        values = _values(event)
        if not values:
            return
        words = []
        for name, value in {"kind": event["kind"], "step": event["step"], **values}.items():
            if value is not None:
                words.append(f"{_word(name)}={_word(value)}")
        tqdm.write(" ".join(words))


def _values(event: Event) -> dict[str, object]:
    """The values on an event's line. Empty for an event that gets none."""
    if event["kind"] == "step":
        return _step_values(event)
    if event["kind"] == "eval":
        return dict(event["metrics"])
    if event["kind"] == "status":
        return {"status": event["status"], "reason": event["reason"]}
    if event["severity"] == "info":
        return {}
    # Not its `numbers`, which the evidence says in words.
    return {name: event.get(name) for name in ("finding", "severity", "explained_by", "cleared_step", "evidence")}


def _step_values(event: Event) -> dict[str, object]:
    metrics = event["metrics"]
    columns = known_columns(metrics)
    values: dict[str, object] = {}
    for field in _SHOWN:
        name = columns.get((field, ""))
        if name:
            values[field] = metrics[name]
    if values:
        values["beta"] = metrics.get("guard/beta")
        values["verdict"] = event.get("verdict")
    return values


def _word(value: object) -> str:
    """A value as one word: bare if that is safe, and otherwise a JSON string."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    if _BARE.fullmatch(text):
        return text
    return json.dumps(text).replace("\x7f", "\\u007f")
