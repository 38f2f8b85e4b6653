"""A trainer's reward functions by name, with each reward model as a function too."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from trl.data_utils import apply_chat_template

from grpo_guard._core.functions import ScoreFunction, distinct
from grpo_guard._core.json_values import is_chat
from grpo_guard.adapters.trl.protocols import GRPOTrainer


def reward_functions(trainer: GRPOTrainer) -> dict[str, ScoreFunction]:
    """Each has TRL's signature. Unlike the trainer's own reward step, calling one involves no other rank."""
    functions = {}
    tokenizers = getattr(trainer, "reward_processing_classes", [None] * len(trainer.reward_funcs))
    for name, function, tokenizer in zip(
        distinct(trainer.reward_func_names), trainer.reward_funcs, tokenizers, strict=True
    ):
        if isinstance(function, torch.nn.Module):
            function = partial(_score_with_model, trainer, function, tokenizer)
        functions[name] = function
    return functions


def _score_with_model(
    trainer: GRPOTrainer,
    model: torch.nn.Module,
    tokenizer: Any,
    /,
    prompts: Sequence[Any],
    completions: Sequence[Any],
    **_: object,
) -> list[float]:
    options = getattr(trainer, "chat_template_kwargs", None) or {}
    texts = []
    for prompt, completion in zip(prompts, completions, strict=True):
        whole = prompt + completion
        texts.append(
            apply_chat_template({"messages": whole}, tokenizer, **options)["text"] if is_chat(whole) else whole
        )
    inputs = tokenizer(text=texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False)
    with torch.inference_mode():
        scores: list[float] = model(**inputs.to(trainer.accelerator.device)).logits[:, 0].float().tolist()
    return scores
