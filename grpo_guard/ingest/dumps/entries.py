"""One rollout of a dump, between its file and its group."""

from typing import Any, NamedTuple

from grpo_guard._core.json_values import is_chat, to_plain
from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.flatten import OUTER, SIBLINGS, Leaf, name_in_file
from grpo_guard.ingest.dumps.layout import Layout
from grpo_guard.ingest.dumps.values import is_cut_off, is_number_list, number_of, whole_number
from grpo_guard.ingest.metadata import LogError

_SCALARS = frozenset((str, int, float, bool))


class Entry(NamedTuple):
    """A tuple, as millions are written to the spool and read back."""

    prompt: Any
    completion: Any
    reward: float | None
    advantage: float | None
    length: int | None
    truncated: bool | None
    group: Any  # the id of its group
    siblings: int | None  # shared with the others of the list that it stood in
    others: dict[str, Any]  # the rest of its row: scores by function, checks, and the dataset's columns
    function: str | None = None  # whose score alone it has, where each function writes a row of its own


class EntryMaker:
    """Reads the rows of one layout."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._taken = {*layout.taken().values(), SIBLINGS}
        if layout.group and vocabulary.names_media(layout.group):  # it tells one task from another
            self._taken.remove(layout.group)

    def is_rollout(self, leaf: Leaf) -> bool:
        """A dump may also have a line of settings, or a summary."""
        layout = self._layout
        if layout.completion and layout.prompt and not (leaf.get(layout.completion) or leaf.get(layout.prompt)):
            return False  # in a table, such a line has every column
        return (layout.completion or layout.reward or layout.group or layout.prompt) in leaf

    def entry(self, leaf: Leaf) -> Entry:
        """Raises LogError for a reward that is no number."""
        layout = self._layout
        get: Any = leaf.get
        prompt, completion = _text(get(layout.prompt)), _text(get(layout.completion))
        if type(completion) is list and completion:
            prompt, completion = _parted(prompt, completion)
        if layout.repeats_prompt and type(prompt) is type(completion) is str:
            completion = completion.removeprefix(prompt)
        group = get(layout.group)
        if layout.framework == "verl" and type(group) is str:
            group = group.rsplit("_", 2)[0]  # the rest counts the sessions of a prompt, and their outputs
        others = {}
        for name, value in leaf.items():
            if name in self._taken:
                continue
            if type(value) in _SCALARS and (type(value) is str or not name.startswith(OUTER)):
                others[name] = value
            elif value is not None and vocabulary.is_answer(name):
                others[name] = to_plain(value)
            elif type(value) is list and len(value) == 1 and type(value[0]) is float:
                others[name] = value[0]
        reward = get(layout.reward)
        if layout.sums_a_list and is_number_list(reward):
            reward = sum(checked_number(part, layout.reward) or 0.0 for part in reward)
        function = None
        if layout.function is not None:
            function = str(get(layout.function))
            others[f"rewards/{function}"] = checked_number(get(layout.score), layout.score)
        return Entry(
            prompt,
            completion,
            checked_number(reward, layout.reward),
            checked_number(get(layout.advantage), layout.advantage),
            whole_number(get(layout.length)),
            is_cut_off(get(layout.truncated)),
            group if type(group) in _SCALARS and group != "" else None,
            get(SIBLINGS),
            others,
            function,
        )


def checked_number(value: object, name: str | None) -> float | None:
    if value is None or type(value) is float:
        return value
    try:
        return number_of(value)
    except ValueError as error:
        raise LogError(f"{name_in_file(name or '')}: {str(value)[:40]!r} {error}.") from None


def _text(value: object) -> Any:
    if value is None or type(value) is str:
        return value
    plain = to_plain(value)
    if is_chat(plain):  # Parquet gives every message the keys of all
        return [{key: part for key, part in message.items() if part is not None} for message in plain]
    return plain


def _parted(prompt: Any, turns: list[Any]) -> tuple[Any, Any]:
    """The prompt and the completion, from a column that may hold the whole conversation."""
    if is_chat(turns):
        roles = [message["role"] for message in turns]
        start = roles.index("assistant") if "assistant" in roles else 0
        if isinstance(prompt, list) and turns[: len(prompt)] == prompt:  # it may have examples of answers
            start = len(prompt)
        return prompt or turns[:start] or None, turns[start:]
    if not all(type(turn) is str for turn in turns):
        return prompt, turns
    if prompt is None and len(turns) > 1:
        return turns[0], "\n".join(turns[1:])
    return prompt, "\n".join(turns)
