"""Rounds as they are stored: numbers for every rollout, text only on request."""

import hashlib
import json
from dataclasses import replace
from typing import Any

from grpo_guard.records import Group, Round

# Enough for an id or a label. A longer value is a solution or a document, and counts as text.
MAX_COLUMN_CHARACTERS = 200


def stored_round(round_: Round, *, keep_text: bool) -> Round:
    return replace(round_, groups=tuple(_stored_group(group, keep_text) for group in round_.groups))


def _stored_group(group: Group, keep_text: bool) -> Group:
    prompt_id = hashlib.sha256(json.dumps(group.prompt, sort_keys=True).encode()).hexdigest()[:16]
    if keep_text:
        return replace(group, prompt_id=prompt_id)
    rollouts = tuple(replace(rollout, completion=None, history=None) for rollout in group.rollouts)
    return Group(rollouts, None, prompt_id, {name: short_value(value) for name, value in group.columns.items()})


def short_value(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value)
    return value if len(text) <= MAX_COLUMN_CHARACTERS else text[: MAX_COLUMN_CHARACTERS - 1] + "…"
