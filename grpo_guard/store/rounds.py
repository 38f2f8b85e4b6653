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
    if keep_text:
        return replace(group, prompt_id=prompt_id(group.prompt))
    rollouts = tuple(replace(rollout, completion=None, history=None) for rollout in group.rollouts)
    columns = {name: short_value(value) for name, value in group.columns.items()}
    return Group(rollouts, None, prompt_id(group.prompt), columns)


def prompt_id(prompt: Any) -> str:
    return hashlib.sha256(json.dumps(prompt, sort_keys=True).encode()).hexdigest()[:16]


def short_value(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value)
    return value if len(text) <= MAX_COLUMN_CHARACTERS else text[: MAX_COLUMN_CHARACTERS - 1] + "…"
