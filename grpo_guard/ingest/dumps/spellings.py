"""Undoes the ways of writing lists and chats down: as a text in a cell, in numbered columns, or with other keys."""

import ast
import json
import re
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from grpo_guard._core.json_values import is_chat
from grpo_guard.ingest.dumps import vocabulary

Record = dict[str, Any]

# Python's parser needs some hundred bytes for each character.
_LONGEST_LITERAL = 2**20
_BRACKETS = ("[", "{")
_ROLE = re.compile(r"""["'](?:role|from)["']: ?["'](?:system|user|assistant|human|gpt)["']""")
_SCORE_KEY = re.compile(r"""(?:reward|score)s?["']: ?[-\d{\[]""", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*[^\W\d_])[_ -]?(\d{1,4})")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "ai": "assistant", "bot": "assistant"}


def parsed_json(text: str) -> object:
    """None for a text that is no JSON."""
    with suppress(ValueError):
        return from_json(text, allow_inf_nan=True, cache_strings="keys")
    # Python's parser is slower. It takes a raw control character, and the half of a surrogate pair that a cut-off
    # token leaves.
    with suppress(ValueError):
        return json.loads(text, strict=False)
    return None


def with_cells_parsed(record: Record) -> Record:
    """Chats, scores and lists of rollouts that stand in a text, as JSON or as Python prints them.

    A completion or an answer that merely looks like JSON stays a text.
    """
    cells = {name: value for name, value in record.items() if type(value) is str and value.startswith(_BRACKETS)}
    if not cells:
        return record
    record = dict(record)
    has_reward = any(map(vocabulary.is_score, record))
    for name, cell in cells.items():
        has_numbers = vocabulary.is_score(name) or vocabulary.advantage_rank(name) or vocabulary.is_metadata(name)
        if has_numbers or _ROLE.search(cell) or (not has_reward and _SCORE_KEY.search(cell)):
            record[name] = _parsed(cell)

    sizes = set()
    for name in cells:
        value = record[name]
        if vocabulary.is_score(name) or not has_reward:
            lists = value.values() if type(value) is dict else [value]
            sizes |= {len(items) for items in lists if type(items) is list}
    for name, cell in cells.items():
        if sizes and record[name] is cell and name.endswith("s"):
            items = _parsed(cell)
            if type(items) is list and len(items) in sizes:
                record[name] = items
    return record


def _parsed(cell: str) -> object:
    """The cell itself if it holds no list or object. A literal is only parsed, and nothing in it is run."""
    value = parsed_json(cell)
    if value is None and len(cell) <= _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = json.loads(json.dumps(ast.literal_eval(cell)))
    return value if type(value) in (list, dict) else cell


def with_numbered_columns_joined(record: Record) -> Record:
    """`completion_0`, `reward_0`, `completion_1` and so on become lists."""
    lists = _numbered_columns(tuple(record))
    if not any(vocabulary.is_score(name) or type(record[columns[0]]) is dict for name, columns in lists.items()):
        return record
    joined = dict(record)
    for name, columns in lists.items():
        joined[name] = [joined.pop(column) for column in columns]
    return joined


@lru_cache(maxsize=64)
def _numbered_columns(names: tuple[str, ...]) -> dict[str, list[str]]:
    """The columns of each list, that is numbered as the completions are."""
    by_stem: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        numbered = _NUMBERED.fullmatch(name)
        if numbered:
            by_stem[numbered[1]][int(numbered[2])] = name
    numbers = next((columns.keys() for stem, columns in by_stem.items() if vocabulary.completion_rank(stem)), ())
    lists = {}
    for stem, columns in by_stem.items():
        if len(columns) > 1 and columns.keys() == numbers:
            lists[stem] = [columns[number] for number in sorted(columns)]
    return lists


def as_chat(items: list[Any]) -> list[Any]:
    """ShareGPT's turns and OpenAI's choices as chat messages. Any other list stays as it is."""
    if not items or type(items[0]) is not dict:
        return items
    messages = list(map(_as_message, items))
    return messages if is_chat(messages) else items


def _as_message(item: Any) -> object:
    if type(item) is not dict:
        return item
    if type(item.get("message")) is dict and not any(map(vocabulary.is_score, item)):
        item = item["message"]
    if "from" in item and "value" in item:
        item = {"role": item["from"], "content": item["value"]}
    role = item.get("role")
    if type(role) is str and role in _ROLES:
        return item | {"role": _ROLES[role]}
    return item


def as_rollouts(items: list[Any]) -> list[Any]:
    """Pairs of a text and its reward as objects. Any other list stays as it is."""
    if all(type(item) is list and list(map(type, item)) in ([str, float], [str, int]) for item in items):
        return [{"text": text, "reward": reward} for text, reward in items]
    return items


def as_scores(items: list[Any]) -> Record | None:
    """A list such as [{"name": "format", "score": 1}] by its names. None for any other list."""
    scores = {}
    for item in items:
        if type(item) is not dict or type(item.get("name")) is not str:
            return None
        scores[item["name"]] = next((item[key] for key in ("score", "reward", "value") if key in item), None)
    return scores or None
