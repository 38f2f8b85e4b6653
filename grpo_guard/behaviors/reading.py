"""Reads a group once, into the little that the search for behaviors needs of it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from grpo_guard._core.json_values import is_chat
from grpo_guard._core.text import two_ends
from grpo_guard.behaviors.answers import answers_of
from grpo_guard.behaviors.phrases import Text
from grpo_guard.behaviors.turns import POLICY_ROLES, Reasoning, content_text, messages_of, own_text, reasoning_of
from grpo_guard.behaviors.types import Source
from grpo_guard.records import Group, Rollout
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.rounds import TEXT_LEFT_OUT

T = TypeVar("T")

_QUESTION_CHARACTERS = 2000
_TOOL_IN_TEXT = re.compile(r"""<tool_call>\s*\{\s*["']name["']\s*:\s*["']([\w.-]{1,60})|<function=([\w.-]{1,60})""")
_REPLY_IN_TEXT = re.compile(r"<(?:tool_response|tool_result|observation|output|result)>(.{0,300})", re.DOTALL)
_ERROR = re.compile(r"""Traceback \(most|\b[A-Z]\w+(?:Error|Exception)\b|^\W*error\b|["']error["']\s*:\s*["'{]""")
_ERROR_AT_START = re.compile(r"\W*(?:error|exception|failed|invalid)\b", re.IGNORECASE)


@dataclass(eq=False)
class Reading:
    """One completion. Only what the policy wrote is in `text`, and not what tools and users answered."""

    text: Text
    question: str  # the last user message of its prompt
    characters: int
    tokens: int | None
    is_cut_off: bool
    reasoning: Reasoning
    tools: frozenset[str]  # that it calls
    has_tool_error: bool
    answers: tuple[str, ...] = ()  # the right ones, as far as the dataset's row tells
    _known: dict[object, object] = field(default_factory=dict)

    def once(self, measure: Callable[["Reading"], T]) -> T:
        """`measure(self)`, worked out only the first time. A live run is studied again and again."""
        if measure not in self._known:
            self._known[measure] = measure(self)
        return cast(T, self._known[measure])


@dataclass(frozen=True)
class ReadGroup:
    """A group in which every rollout has its text."""

    placed: PlacedGroup
    readings: tuple[Reading, ...]

    @property
    def answers(self) -> tuple[str, ...]:
        return self.readings[0].answers

    @property
    def size(self) -> int:
        """In words. Each rollout costs as much as a hundred more."""
        return sum(len(reading.text.tokens) + 100 for reading in self.readings)


@dataclass(frozen=True, eq=False)
class Trait:
    """A behavior with a test of its own, as opposed to a phrase."""

    name: str  # as in "It lists several answers"
    description: str
    test: Callable[[Reading], bool]
    source: Source = "built in"
    degenerate: bool = False  # whether no task asks for it
    family: str = ""  # of traits that differ only in a threshold, of which one is shown
    degree: Callable[[Reading], float] | None = None  # what the threshold is on


def read_group(placed: PlacedGroup, limit: int) -> ReadGroup | None:
    """None if its text was not kept. Of a completion over `limit` characters, the two ends are read."""
    group = placed.group
    if not group.rollouts or any(rollout.completion in (None, TEXT_LEFT_OUT) for rollout in group.rollouts):
        return None
    question = question_of(group)
    answers = tuple(answers_of(group))
    return ReadGroup(placed, tuple(read_rollout(rollout, question, limit, answers) for rollout in group.rollouts))


def question_of(group: Group) -> str:
    """The prompt's last user message, or all of it if it is no chat."""
    prompt = group.prompt
    if is_chat(prompt):
        prompt = next((message.get("content") for message in reversed(prompt) if message["role"] == "user"), None)
    return two_ends(content_text(prompt).strip(), _QUESTION_CHARACTERS)


def read_rollout(rollout: Rollout, question: str, limit: int, answers: tuple[str, ...] = ()) -> Reading:
    messages = messages_of(rollout.completion)
    own = [message for message in messages if message["role"] in POLICY_ROLES]
    text = own_text(rollout.completion)
    replies = [content_text(message.get("content"))[:300] for message in messages if message["role"] == "tool"]
    tools = {name for message in own for name in _called_tools(message)}
    if "<" in text:
        replies += _REPLY_IN_TEXT.findall(text)
        tools.update(json_name or xml_name for json_name, xml_name in _TOOL_IN_TEXT.findall(text))
    return Reading(
        Text(text, limit),
        question,
        characters=len(text),
        tokens=rollout.length,
        is_cut_off=bool(rollout.truncated),
        reasoning=reasoning_of(rollout) or Reasoning(0, 0, has_block=False),
        tools=frozenset(tools),
        has_tool_error=any(_ERROR.search(reply) or _ERROR_AT_START.match(reply) for reply in replies),
        answers=answers,
    )


def _called_tools(message: Mapping[str, Any]) -> Iterator[str]:
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield function["name"]
