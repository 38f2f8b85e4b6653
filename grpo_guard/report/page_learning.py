"""Behaviors as `templates/page/view_learning.js` takes them."""

from grpo_guard._core.text import one_line, printable
from grpo_guard.behaviors.types import TOTAL, Behavior, Example, Explanation
from grpo_guard.behaviors.wording import findings_on, nothing_found, scope
from grpo_guard.report.page_charts import Json
from grpo_guard.report.page_groups import score_data

MAX_PAYERS = 8


def learning_data(explanation: Explanation) -> Json:
    """All the behaviors of an explanation, and what they rest on."""
    note = scope(explanation) if explanation.behaviors else nothing_found(explanation)
    return {"behaviors": list(map(behavior_data, explanation.behaviors)), "note": note}


def behavior_data(behavior: Behavior) -> Json:
    """Its curve has a point in the middle of each stretch of steps, within a band of the 95% interval."""
    shares = {
        "label": "share",
        "dots": True,
        "steps": [(point.first_step + point.last_step) // 2 for point in behavior.shares],
        "values": [point.share for point in behavior.shares],
        "lows": [point.low for point in behavior.shares],
        "highs": [point.high for point in behavior.shares],
    }
    onsets = [] if behavior.onset_step is None else [{"step": behavior.onset_step, "kind": "info", "label": "onset"}]
    return {
        "name": one_line(behavior.name),
        "description": printable(behavior.description),
        "findings": printable(findings_on(behavior)).replace(" -> ", " → "),
        "status": behavior.status,
        "trend": behavior.trend,
        "degenerate": behavior.degenerate,
        "advantage": score_data(behavior.advantage),
        "interval": behavior.advantage_interval and list(map(score_data, behavior.advantage_interval)),
        "payers": _payers(behavior),
        "shares": shares,
        "marks": onsets,
        "examples": list(map(_example, behavior.examples)),
    }


def _payers(behavior: Behavior) -> list[Json]:
    """The largest parts first. Those past the limit are summed, so that all still add up."""
    if list(behavior.paid_by) == [TOTAL]:
        return []
    parts = sorted((item for item in behavior.paid_by.items() if item[1]), key=lambda item: -abs(item[1]))
    if len(parts) > MAX_PAYERS:
        rest = parts[MAX_PAYERS - 1 :]
        parts = [*parts[: MAX_PAYERS - 1], (f"{len(rest)} others", sum(part for _, part in rest))]
    return [{"name": one_line(name, 60), "part": score_data(part)} for name, part in parts]


def _example(example: Example) -> Json:
    return {
        "id": example.id,
        "step": example.step,
        "reward": score_data(example.reward),
        "excerpt": printable(example.excerpt),
        "contrast": example.contrast and {"reward": score_data(example.contrast.reward)},
    }
