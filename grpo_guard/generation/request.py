"""What a source of text is asked, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

Messages = Sequence[Mapping[str, object]]  # of a chat, each with a "role" and a "content"
Prompt = str | Messages  # text to continue, or a chat to answer

# The values that turn each filter off, in vLLM's names.
UNFILTERED: Mapping[str, float] = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Sampling:
    """How completions are to be drawn."""

    max_tokens: int
    temperature: float = 0.0  # greedy
    filters: Mapping[str, object] = field(default_factory=dict)  # what differs from UNFILTERED
    stop_token_ids: Sequence[int] = ()  # if empty, those of the model

    def for_vllm(self, seed: int, *, sampling_mask: bool) -> dict[str, object]:
        """The arguments of `vllm.SamplingParams`. `sampling_mask` says whether that vLLM returns sampling masks."""
        settings: dict[str, object] = {**UNFILTERED, "stop_token_ids": list(self.stop_token_ids), **self.filters}
        settings |= {"max_tokens": self.max_tokens, "temperature": self.temperature, "seed": seed}
        if sampling_mask and not self.temperature:
            # Such a vLLM refuses temperature 0. Sampling from the top token alone is the same.
            settings |= {"temperature": 1.0, "top_k": 1}
        return settings


@dataclass(frozen=True)
class Completion:
    """What a model wrote for one prompt."""

    text: str
    cut_off: bool = False  # by the token limit
    token_ids: Sequence[int] | None = None  # in the source's vocabulary, with the one that ended it; a server has none

    @property
    def conclusion(self) -> str:
        """What follows the reasoning, or what the model put in answer tags. A thought that never ends has none."""
        after_thinking = self.text.rpartition("</think>")[2]
        if "<think>" in after_thinking:
            return ""
        answer = after_thinking.rpartition("<answer>")[2]
        return answer.partition("</answer>")[0].strip()

    @property
    def complete(self) -> bool:
        """Whether the model got to the end of its answer, even if it was cut off after that."""
        return not self.cut_off or "</answer>" in self.text


def seeds_for(count: int, *key: int) -> list[int]:
    """A seed for each completion. Two that shared one would share their luck, and an interval would be too narrow."""
    seeds = []
    for index in range(count):
        digest = sha256(repr((*key, index)).encode()).digest()
        seeds.append(int.from_bytes(digest[:4], "big") >> 1)
    return seeds
