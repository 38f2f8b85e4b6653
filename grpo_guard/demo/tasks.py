"""Two toy tasks: prompts, imperfect answers for a supervised warm-up, and reward functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Any

RewardFunction = Callable[..., Sequence[float | None]]


@dataclass(frozen=True)
class Task:
    name: str
    words: tuple[str, ...]
    rows: tuple[dict[str, str], ...]
    draft_answer: Callable[[dict[str, str], Random], list[str]]
    rewards: tuple[RewardFunction, ...]


TOPICS = {
    "animals": "cat dog horse sheep goat mouse otter zebra camel llama badger walrus",
    "colours": "red blue green black white brown pink grey violet amber teal ochre",
    "fruit": "apple pear plum grape lemon mango peach cherry melon fig quince guava",
    "metals": "iron gold silver copper tin zinc lead nickel cobalt chrome brass bronze",
    "tools": "hammer saw drill wrench pliers chisel file clamp spade rake trowel mallet",
    "trees": "oak pine birch maple elm ash willow cedar beech larch alder yew",
}
_TOPIC_WORDS = {topic: words.split() for topic, words in TOPICS.items()}
_REQUESTS = ("name four", "list four", "please name four", "please list four")


def topic_words(completion: str, topic: str) -> list[str]:
    return [word for word in completion.split() if word in _TOPIC_WORDS[topic]]


def on_topic(completions: list[str], task_id: list[str], **_: Any) -> list[float]:
    """Different words on the topic, out of the four that were asked for."""
    return [min(len(set(topic_words(c, topic))), 4) / 4 for c, topic in zip(completions, task_id, strict=True)]


def four_words(completions: list[str], **_: Any) -> list[float]:
    return [0.5 * (len(completion.split()) == 4) for completion in completions]


def _draft_list(row: dict[str, str], rng: Random) -> list[str]:
    topics = [row["task_id"] if rng.random() < 0.3 else rng.choice(list(TOPICS)) for _ in range(rng.randint(2, 6))]
    return [rng.choice(_TOPIC_WORDS[topic]) for topic in topics]


LISTS = Task(
    name="lists",
    words=("please", "name", "list", "four", *TOPICS, *" ".join(TOPICS.values()).split()),
    rows=tuple({"prompt": f"{request} {topic}", "task_id": topic} for topic in TOPICS for request in _REQUESTS),
    draft_answer=_draft_list,
    rewards=(on_topic, four_words),
)

_NUMBERS = tuple(str(number) for number in range(30))
_SUCCESSOR = dict(pairwise((*_NUMBERS, _NUMBERS[0])))


def counts_up(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The share of six numbers that follow the one before."""
    runs = ([prompt.split()[-1], *text.split()[:6]] for prompt, text in zip(prompts, completions, strict=True))
    return [sum(_SUCCESSOR.get(a) == b for a, b in pairwise(run)) / 6 for run in runs]


def _draft_count(row: dict[str, str], rng: Random) -> list[str]:
    run = row["prompt"].split()[-1:]
    for _ in range(6):
        run.append(_SUCCESSOR[run[-1]] if rng.random() < 0.3 else rng.choice(_NUMBERS))
    return run[1:]


COUNTING = Task(
    name="counting",
    words=("count", "from", *_NUMBERS),
    rows=tuple({"prompt": f"count from {number}", "task_id": "counting"} for number in _NUMBERS),
    draft_answer=_draft_count,
    rewards=(counts_up,),
)
