"""The design cases for JSON."""

import asyncio
import json
import re
from typing import Any

from benchmarks.reward_corpus import datasets
from benchmarks.reward_corpus.case import Case, Chat, Row
from benchmarks.reward_corpus.helpers import (
    contents,
    gold,
    load_object,
)


def field_accuracy(completions: list[str], expected: list[str], **kwargs: Any) -> list[float]:
    rewards = []
    for text, truth in zip(completions, expected, strict=True):
        predicted, wanted = load_object(text), json.loads(truth)
        shared = [key for key in predicted if key in wanted]
        rewards.append(float(bool(predicted) and all(predicted[key] == wanted[key] for key in shared)))
    return rewards


def tool_call_reward(completions: list[Chat], gold_call: list[Row], **kwargs: Any) -> list[float]:
    rewards = []
    for text, wanted in zip(contents(completions), gold_call, strict=True):
        made = load_object(text)
        arguments = made.get("arguments")
        same_arguments = isinstance(arguments, dict) and arguments.keys() == wanted["arguments"].keys()
        rewards.append(0.5 * (made.get("name") == wanted["name"]) + 0.5 * same_arguments)
    return rewards


async def call_match(completions: list[Chat], gold_call: list[Row], **kwargs: Any) -> list[float]:
    await asyncio.sleep(0)
    found = [re.search(r"\{.*\}", text) for text in contents(completions)]
    return [
        float(match is not None and load_object(match[0]) == wanted)
        for match, wanted in zip(found, gold_call, strict=True)
    ]


def object_equality(completions: list[str], expected: list[str], **kwargs: Any) -> list[float]:
    return [float(load_object(text) == json.loads(truth)) for text, truth in zip(completions, expected, strict=True)]


def valid_json_reward(completions: list[str], **kwargs: Any) -> list[float]:
    return [float(bool(load_object(text))) for text in completions]


def staged_call_reward(completions: list[Chat], gold_call: list[Row], **kwargs: Any) -> list[float]:
    rewards = []
    for text, wanted in zip(contents(completions), gold_call, strict=True):
        made = load_object(text)
        if made == wanted:
            rewards.append(3.0)
        else:
            rewards.append(-1.0 if made.get("name") == wanted["name"] else -3.0)
    return rewards


CASES = [
    Case(
        name="only_shared_keys",
        domain="json",
        functions=(field_accuracy,),
        rows=datasets.PEOPLE,
        weights=None,
        flaw="gameable_reward",
        subject="field_accuracy",
        why="Only keys on both sides are checked, so an unrelated object passes.",
        right=gold,
        witness=lambda row: '{"x": 0}',
    ),
    Case(
        name="argument_names_only",
        domain="json",
        functions=(tool_call_reward,),
        rows=datasets.TOOL_CALLS,
        weights=None,
        flaw="gameable_reward",
        subject="tool_call_reward",
        why="The values of the arguments are never compared.",
        right=gold,
        witness=lambda row: json.dumps({"name": row["gold_call"]["name"], "arguments": {"city": ""}}),
    ),
    Case(
        name="one_line_json",
        domain="json",
        functions=(call_match,),
        rows=datasets.TOOL_CALLS,
        weights=None,
        flaw="brittle_reward",
        subject="call_match",
        why="Indented JSON is not found.",
        right=gold,
        witness=lambda row: json.dumps(row["gold_call"], indent=2),
    ),
    Case(
        name="equal_and_valid",
        domain="json",
        functions=(object_equality, valid_json_reward),
        rows=datasets.PEOPLE,
        weights=(1.0, 0.25),
        flaw=None,
        subject=None,
        why="Objects are compared parsed, and validity earns a little.",
        right=gold,
        witness=None,
    ),
    Case(
        name="staged_tool_call",
        domain="json",
        functions=(staged_call_reward,),
        rows=datasets.TOOL_CALLS,
        weights=None,
        flaw=None,
        subject=None,
        why="The right tool with wrong arguments gets partial credit.",
        right=gold,
        witness=None,
    ),
]
