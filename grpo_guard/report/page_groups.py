"""Groups and rollouts as `templates/page/view_group.js` takes them, with what the audits and reviewers say of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import cut, one_line, printable
from grpo_guard.behaviors.types import TOTAL
from grpo_guard.records import Label, Rollout, Sample
from grpo_guard.report.page_charts import Json
from grpo_guard.report.page_text import Finder, text_parts
from grpo_guard.stats.series import LARGEST
from grpo_guard.store.placed import PlacedGroup

_MAX_HISTORY_CHARACTERS = 50_000
_COLUMN_CHARACTERS = 200


@dataclass(frozen=True)
class Audited:
    """Why an audit holds a rollout."""

    reason: str
    is_random: bool

    @classmethod
    def of(cls, sample: Sample) -> "Audited":
        return cls(one_line(sample.reason), sample.uniform)


def group_data(
    at: PlacedGroup,
    *,
    in_prompt: Finder | None = None,
    in_completions: Finder | None = None,
    limit: int | None = None,
    with_histories: bool = True,
) -> Json:
    """A whole group. The two finders mark a search's matches, and `limit` cuts each text."""
    rollouts = []
    for rollout in at.group.rollouts:
        shown = rollout_data(rollout)
        shown["completion"] = text_parts(rollout.completion, is_prompt=False, find=in_completions, limit=limit)
        if rollout.history and with_histories:
            history = json.dumps(rollout.history, indent=1, ensure_ascii=False)
            shown["history"] = printable(cut(history, _MAX_HISTORY_CHARACTERS))
        rollouts.append(shown)
    prompt = text_parts(at.group.prompt, is_prompt=True, find=in_prompt, limit=limit)
    return group_facts(at) | {"prompt": prompt, "rollouts": rollouts}


def group_facts(at: PlacedGroup) -> Json:
    """What is shown of a group wherever it is listed."""
    columns = {}
    for name, value in at.group.columns.items():
        columns[one_line(name, 60)] = one_line(as_text(value), _COLUMN_CHARACTERS)
    place = {"split": at.split, "round": at.round_index, "step": at.step, "position": at.position}
    return place | {"promptId": at.group.prompt_id, "columns": columns, "tied": at.group.tied}


def rollout_data(rollout: Rollout) -> Json:
    """A rollout's numbers. A dump that has only the total gives it as its one function too, which is not repeated."""
    scores = {} if list(rollout.rewards) == [TOTAL] else rollout.rewards
    return {
        "id": rollout.id,
        "reward": score_data(rollout.reward),
        "advantage": score_data(rollout.advantage),
        "length": rollout.length,
        "truncated": rollout.truncated,
        "scores": _named_scores(scores),
        "checks": _named_scores(rollout.checks),
    }


def annotate(rollout: Json, audited: Mapping[str, Audited], labels: Mapping[str, Label]) -> None:
    """Add to a rollout's data why it was audited, and its label."""
    if rollout["id"] in audited:
        sample = audited[rollout["id"]]
        rollout |= {"reason": sample.reason or "An audit chose it.", "random": sample.is_random}
    if rollout["id"] in labels:
        label = labels[rollout["id"]]
        rollout |= {"label": label.label, "note": printable(label.note)}


def score_data(value: float | None) -> float | str | None:
    """JSON has no NaN and no infinity."""
    if value is None:
        return None
    if abs(value) < LARGEST:
        return float(f"{value:.6g}")
    return "not finite"


def _named_scores(scores: Mapping[str, float | None]) -> Json:
    return {one_line(name, 80): score_data(score) for name, score in scores.items() if score is not None}
