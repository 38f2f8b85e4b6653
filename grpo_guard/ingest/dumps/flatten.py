"""Takes a record apart into a flat row for each rollout, however its author nested them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any

from grpo_guard._core.json_values import is_chat
from grpo_guard.ingest.dumps import spellings, vocabulary
from grpo_guard.ingest.mapping import NameMap

Leaf = dict[str, Any]  # one rollout, with nested names joined by slashes

# Begins the name of a value that a rollout shares with others, as it stood outside their list.
OUTER = "../"
# A number that the rollouts of one list share, and no others.
SIBLINGS = f"{OUTER}#"
_STEP_KEY = re.compile(r"(?:(?:global_)?step|iter|iteration|checkpoint|epoch)?[ _-]?(\d{1,12})", re.IGNORECASE)
_DEPTH = 8
# A list under such a name is one episode, though each of its turns may have a text and a reward.
_TURNS = ("turn", "step", "trajectory", "message", "action", "history", "transition")
_CONTAINERS = frozenset((dict, list))
_OF_MANY = re.compile(r"^(?:group|batch)_(?=\w+s$)")  # as in `group_rewards`


def name_in_file(name: str) -> str:
    """A leaf's name as its file has it."""
    return name.removeprefix(OUTER)


class Flattener:
    """Finds the rollouts in records: each in a list of objects, or each at one position of parallel lists."""

    def __init__(self, names: NameMap) -> None:
        self._mapped_texts = names.names.get("completion", ())
        self._mapped_scores = (*names.names.get("reward", ()), *names.names.get("rewards", ()))
        self._mapped = names.all_names()
        self._serials = count()

    def leaves(self, record: dict[str, Any]) -> Iterator[Leaf]:
        """A record in which no list of rollouts is found is one leaf."""
        record = _respelled(record)
        if _CONTAINERS.isdisjoint(map(type, record.values())):
            return iter((record,))
        return self._leaves(record, {}, _DEPTH)

    def _leaves(self, record: dict[str, Any], outer: Leaf, depth: int) -> Iterator[Leaf]:
        fields = _flat(record)
        lists = self._lists_of_rollouts(fields, depth)
        for name, items in lists.items():
            shared = outer | _as_outer(fields, without=lists) | _told_by_key(name) | {SIBLINGS: next(self._serials)}
            for item in items:
                yield from self._leaves(_respelled(item), shared, depth - 1)
        if lists:
            return

        size = self._parallel_size(fields) if depth else None
        if size is None:
            yield outer | fields
            return
        columns = _parallel_columns(fields, size)
        shared = outer | _as_outer(fields, without=columns) | {SIBLINGS: next(self._serials)}
        for position in range(size):
            rollout = {self._of_one(name): cells[position] for name, cells in columns.items()}
            yield from self._leaves(rollout, shared, depth - 1)

    def _of_one(self, name: str) -> str:
        """The name of a list's item."""
        return name if name in self._mapped else _OF_MANY.sub("", name)

    def _lists_of_rollouts(self, fields: Leaf, depth: int) -> dict[str, list[dict[str, Any]]]:
        lists = {}
        for name, value in fields.items():
            if not depth or type(value) is not list or not value or type(value[0]) is not dict or is_chat(value):
                continue
            is_episode = vocabulary.has_any(name, _TURNS) and "trajectories" not in name
            if is_episode and any(map(self._is_score, fields)) and "step" not in value[0]:
                continue
            first = _flat(_respelled(value[0]))
            if self._is_about_completions(name, first, len(value), fields):
                continue
            if self._holds_rollouts(first, depth - 1):
                lists[name] = [item for item in value if type(item) is dict]
        return lists

    def _is_about_completions(self, name: str, first: Leaf, size: int, fields: Leaf) -> bool:
        """Whether a list only tells more of the completions beside it, as a rubric or a grader's results do."""
        for other, texts in fields.items():
            if self._is_completion(other) and type(texts) is list and len(texts) == size and type(texts[0]) is str:
                return not self._is_completion(name)
        if not self._has_completion(fields):
            return False
        is_scored = any(map(vocabulary.total_rank, fields))
        return not self._has_completion(first) or (is_scored and vocabulary.names_tests(name))

    def _has_completion(self, fields: Leaf) -> bool:
        return any(
            self._is_completion(name) and (type(value) is str or is_chat(value)) for name, value in fields.items()
        )

    def _holds_rollouts(self, fields: Leaf, depth: int) -> bool:
        has_text = any(type(value) in (str, list) for value in fields.values())
        if has_text and any(map(self._is_score, fields)):
            return True
        return bool(self._lists_of_rollouts(fields, depth) or self._parallel_size(fields))

    def _parallel_size(self, fields: Leaf) -> int | None:
        """How many rollouts a record holds as a list of texts beside a list of rewards."""
        lists = {name: value for name, value in fields.items() if type(value) is list and value}
        if "step" in lists and "completion" in lists:  # a whole table, whose functions may have any name
            return len(lists["completion"]) if len(lists["step"]) == len(lists["completion"]) else None
        scores = [name for name in fields if self._is_score(self._of_one(name) if name in lists else name)]
        # Beside a reward, a list of advantages may have one for each token.
        rewards = [name for name in scores if vocabulary.advantage_rank(name) is None]
        sizes = {len(lists[name]) for name in rewards or scores if name in lists}
        for value in lists.values():
            if type(value[0]) is dict and any(map(self._is_score, value[0])) and not self._has_completion(value[0]):
                sizes.add(len(value))
        for name, value in lists.items():
            if len(value) not in sizes or _is_conversation(value) or not self._may_be_text(value[0]):
                continue
            if self._is_completion(name) or vocabulary.stems_of(name) in (("answer",), ("solution",)):
                return len(value)
        return None

    def _may_be_text(self, item: object) -> bool:
        if type(item) is dict:
            return self._has_completion(_flat(item))
        return type(item) not in (int, float)

    def _is_completion(self, name: str) -> bool:
        return name in self._mapped_texts or vocabulary.completion_rank(name) is not None

    def _is_score(self, name: str) -> bool:
        return name in self._mapped_scores or _is_named_as_score(name)


def _respelled(record: dict[str, Any]) -> dict[str, Any]:
    return spellings.with_numbered_columns_joined(spellings.with_cells_parsed(record))


@lru_cache(maxsize=4096)
def _is_named_as_score(name: str) -> bool:
    return vocabulary.is_score(name) or vocabulary.advantage_rank(name) is not None


def _is_conversation(value: list[Any]) -> bool:
    return is_chat(value) and any(message["role"] != "assistant" for message in value)


def _parallel_columns(fields: Leaf, size: int) -> dict[str, list[Any]]:
    """The lists with a value for each rollout. One with a value for each group is spread over its rollouts."""
    columns = {}
    for name, value in fields.items():
        if type(value) is not list or not value or _is_conversation(value):
            continue
        is_of_groups = vocabulary.prompt_rank(name) is not None or vocabulary.is_answer(name)
        if len(value) == size:
            columns[name] = value
        elif is_of_groups and size % len(value) == 0:
            columns[name] = [item for item in value for _ in range(size // len(value))]
    return columns


def _flat(record: dict[str, Any], prefix: str = "", depth: int = _DEPTH) -> Leaf:
    names, data = record.get("columns"), record.get("data")
    if type(names) is list and type(data) is list:  # a table of W&B or pandas
        rows = [dict(zip(map(str, names), row, strict=False)) for row in data if type(row) is list]
        return {f"{prefix}rows": rows}
    if _is_keyed(record):
        return {f"{prefix}rows": [_told_by_own_key(key, item) | item for key, item in record.items()]}

    fields = {}
    for key, value in record.items():
        name = f"{prefix}{key}"
        if type(value) is list and vocabulary.is_score(key):
            value = spellings.as_scores(value) or value
        if type(value) is list and vocabulary.completion_rank(key):
            value = spellings.as_rollouts(value)
        if type(value) is list:
            fields[name] = spellings.as_chat(value)
        elif type(value) is not dict or not depth:
            fields[name] = value
        elif "role" in value:
            fields[name] = spellings.as_chat([value])
        elif _is_list_by_position(value):
            fields[name] = list(value.values())
        else:
            fields |= _flat(value, f"{name}/", depth - 1)
    return fields


def _is_list_by_position(record: dict[str, Any]) -> bool:
    """As pandas writes a column."""
    is_numbered = bool(record) and all(str(key).isdecimal() for key in record)
    return is_numbered and list not in map(type, record.values()) and not _is_keyed(record)


def _is_keyed(record: dict[str, Any]) -> bool:
    """Whether each value is a rollout, a group or a step, under a key of its own."""
    if len(record) < 2 or any(type(item) is not dict for item in record.values()):
        return False
    first, *others = record.values()
    if not (any(map(vocabulary.is_score, first)) and any(map(vocabulary.completion_rank, first))):
        return False
    texts = [value for name, value in first.items() if vocabulary.completion_rank(name) and type(value) in (str, list)]
    return bool(texts) and all(any(map(vocabulary.is_score, item)) for item in others)


def _told_by_own_key(key: str, item: dict[str, Any]) -> Leaf:
    """A bare number is a step if it stands before lists of rollouts, and else only counts."""
    has_lists = any(type(value) is list and vocabulary.is_score(name) for name, value in item.items())
    if key.isdecimal() and not has_lists:
        return {}
    return {name_in_file(name): value for name, value in _told_by_key(key).items()}


def _as_outer(fields: Leaf, without: Leaf) -> Leaf:
    return {OUTER + name: value for name, value in fields.items() if name not in without}


def _told_by_key(name: str) -> Leaf:
    """What the name of a list says of its rollouts, such as `step_12` or `eval_samples`."""
    told: Leaf = {}
    for part in name.split("/"):
        step = _STEP_KEY.fullmatch(part)
        if step:
            told.setdefault(f"{OUTER}step", int(step[1]))
    if vocabulary.names_an_evaluation(name):
        told[f"{OUTER}split"] = "eval"
    return told
