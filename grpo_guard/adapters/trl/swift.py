"""Reads the samples of ms-swift's GRPOTrainer, which holds each rollout as one chat with its row's columns.

A check gets what ms-swift gives a reward function, all by keyword. A completion is text, or with several turns the list
of messages after the prompt. A NaN from a reward function looks like None. With `dynamic_sample`, every attempt is a
round. ms-swift logs entropy only with `--log_entropy true`, and cuts each token's KL off at 10.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from grpo_guard.adapters.trl.capture import RewardBatch

# What ms-swift gives a reward function beside the dataset's columns.
SAMPLE_KEYWORDS = (
    "messages", "prompt_id", "request_id", "finish_reason", "is_truncated", "rollout_infos", "response_token_ids",
)  # fmt: skip


class Sample(Protocol):
    """A `swift.rl_core.data.GRPOSample`."""

    messages: list[dict[str, Any]]  # the prompt, and then what was generated
    response_token_ids: list[int] | list[list[int]]  # with several turns, a list for each of the policy's
    response_loss_mask: list[list[int]]
    is_truncated: bool
    advantages: torch.Tensor | None  # once the round is over, if the sample is trained on

    def to_reward_row(self) -> Mapping[str, object]: ...


def reward_batch(trainer: object, samples: Sequence[Sample], scores: torch.Tensor) -> RewardBatch:
    """The rollouts of one call of the reward step. Call it at once, since the trainer goes on to edit the chats."""
    if getattr(trainer, "dynamic_num_samples", False):
        raise ValueError("The trainer splits rollouts into several samples, so the guard has only its means.")
    keywords, rows, prompts, completions, ids, masks = [], [], [], [], [], []
    for sample in samples:
        messages = [dict(message) for message in sample.messages]
        turns = _turns(sample.response_token_ids)
        first = _first_generated(messages, len(turns))
        prompts.append(messages[:first])
        # One turn is plain text, as ms-swift's reward functions get it.
        completions.append(messages[first:] if len(turns) > 1 else messages[-1]["content"])
        ids.append([token for turn in turns for token in turn])
        masks.append([flag for turn in _turns(sample.response_loss_mask) for flag in turn] or [1] * len(ids[-1]))
        keywords.append({**sample.to_reward_row(), "messages": messages})
        rows.append({name: value for name, value in keywords[-1].items() if name not in SAMPLE_KEYWORDS})
    truncated = [sample.is_truncated for sample in samples]
    return RewardBatch(keywords, prompts, completions, ids, scores, policy_masks=masks, truncated=truncated, rows=rows)


def advantages(samples: Sequence[Sample]) -> torch.Tensor | None:
    """Those of a finished round's samples. None if dynamic sampling has put others in their place."""
    known = [sample.advantages for sample in samples if sample.advantages is not None]
    if len(known) < len(samples):
        return None
    return torch.stack(known)


def _turns(per_token: list[Any]) -> list[list[int]]:
    """ms-swift gives a single turn as a flat list."""
    if per_token and isinstance(per_token[0], list):
        return per_token
    return [per_token]


def _first_generated(messages: Sequence[Mapping[str, object]], turns: int) -> int:
    """The position of the policy's first message. The prompt may hold earlier answers."""
    answers = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return answers[-turns:][0]
