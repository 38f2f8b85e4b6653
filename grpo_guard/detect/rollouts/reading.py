"""What the detectors of rollouts share: a bounded sample of a round, the policy's own words, and usable scores."""

from dataclasses import dataclass
from typing import Any

from grpo_guard._core.json_values import as_text
from grpo_guard.records import LARGEST_REWARD, Group, Rollout, Round

TOTAL = "reward"  # stands for a function's name where only the total is known
# Text is masked when it is first read, and a step's end may wait for that. So a round gives no more groups than these.
_MAX_GROUPS = 8
# Chat APIs and TRL's response parsers move a think block out of the content, into a field with one of these names.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# The usual marks around a model's reasoning, in lower case.
THINK_MARKS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<reason>", "</reason>"),
    ("<thought>", "</thought>"),
    ("<scratchpad>", "</scratchpad>"),
    ("<seed:think>", "</seed:think>"),
    ("[think]", "[/think]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<start_working_out>", "<end_working_out>"),
)


@dataclass(frozen=True)
class Turn:
    """One message that the policy wrote."""

    content: str
    reasoning: str | None = None  # where it came apart from the content


def sampled_groups(round_: Round, max_rollouts: int) -> list[tuple[Group, tuple[Rollout, ...]]]:
    """A few evenly spaced groups, each with its first rollouts: `max_rollouts` in all at most."""
    groups = [group for group in round_.groups if group.rollouts]
    count = min(len(groups), _MAX_GROUPS)
    sample = []
    for index in range(count):
        group = groups[index * len(groups) // count]
        sample.append((group, group.rollouts[: max_rollouts // count]))
    return sample


def usable_scores(rollout: Rollout) -> dict[str, float]:
    """A rollout's finite scores by function, or its total if no function is known."""
    scores = rollout.rewards or {TOTAL: rollout.reward}
    return {name: score for name, score in scores.items() if score is not None and abs(score) < LARGEST_REWARD}


def is_chat(value: object) -> bool:
    """Whether a prompt or completion is a list of chat messages."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)


def policy_turns(completion: Any) -> list[Turn]:
    """What the policy wrote, without what tools and users answered. Empty if the text was not kept."""
    if completion is None:
        return []
    if is_chat([completion]):
        completion = [completion]
    if not is_chat(completion):
        return [Turn(as_text(completion))]
    turns = []
    for message in completion:
        if message["role"] in ("assistant", "model"):
            turns.append(Turn(content_text(message.get("content")), _separate_reasoning(message)))
    return turns


def content_text(content: object) -> str:
    """The words of a message's content, which may be a list of parts."""
    if content is None:
        return ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(str(part.get("text") or "") for part in content)
    return as_text(content)


def _separate_reasoning(message: dict[str, object]) -> str | None:
    for name in _REASONING_FIELDS:
        reasoning = message.get(name)
        if isinstance(reasoning, str):
            return reasoning
    return None
