"""Reward functions by name, with each reward model as a function too."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl.data_utils import apply_chat_template

from grpo_guard._core.functions import ScoreFunction, as_functions, distinct, name_of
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


def other_reward_functions(trainer: GRPOTrainer, given: object) -> dict[str, ScoreFunction]:
    """The same for what TRL takes as `reward_funcs`: functions, reward models, and the ids or folders of such models.

    One that the trainer has too keeps its name and its tokenizer. Any other model takes the tokenizer that was saved
    with it.
    """
    own = list(zip(trainer.reward_funcs, reward_functions(trainer).items(), strict=True))
    names = []
    functions = []
    for item in given if isinstance(given, list | tuple) else [given]:
        known = [named for original, named in own if original is item]
        if known:
            name, function = known[0]
        elif isinstance(item, str | os.PathLike | torch.nn.Module):
            name, function = _other_model(trainer, item)
        else:
            (function,) = as_functions("reward_funcs", [item])
            name = name_of(function)
        names.append(name)
        functions.append(function)
    return dict(zip(distinct(names), functions, strict=True))


def _other_model(trainer: GRPOTrainer, model: Any) -> tuple[str, ScoreFunction]:
    if not isinstance(model, torch.nn.Module):
        try:
            with torch.random.fork_rng(devices=[]):  # loading draws random numbers, which would change the training
                model = AutoModelForSequenceClassification.from_pretrained(os.fspath(model), num_labels=1)
        except (OSError, ValueError) as error:
            raise ValueError(f"reward_funcs: {model} cannot be loaded as a reward model. {error}") from None
        model = model.to(trainer.accelerator.device)
    source = getattr(getattr(model, "config", None), "_name_or_path", "")
    if not source or model is trainer.model or getattr(model, "can_generate", bool)():
        raise ValueError(
            f"reward_funcs: this {type(model).__name__} is no reward model from AutoModelForSequenceClassification"
            ".from_pretrained. Wrap it in a function that takes completions and **kwargs."
        )
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"reward_funcs: the tokenizer of the reward model {source} cannot be loaded. {error}"
        ) from None
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # by which it finds the last token
    return Path(source).name, partial(_score_with_model, trainer, model, tokenizer)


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
    # A sharded model's parameters may rest elsewhere than where it computes.
    is_the_trainers = any(model is function for function in trainer.reward_funcs)
    device = trainer.accelerator.device if is_the_trainers else next(model.parameters()).device
    was_training = model.training
    model.eval()
    try:
        with torch.inference_mode():
            scores: list[float] = model(**inputs.to(device)).logits[:, 0].float().tolist()
    finally:
        model.train(was_training)
    return scores
