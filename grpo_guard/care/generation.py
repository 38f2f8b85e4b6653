"""Greedy answers from the model of any trainer, so that an eval gives the same score for the same weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from grpo_guard.care.suites.item import Messages, Reply


def require_possible(trainer: Any, example: Messages) -> None:
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise ValueError("A suite answers with model.generate, which cannot use sharded weights. Pass an eval_fn.")
    if not getattr(trainer.model, "can_generate", lambda: hasattr(trainer.model, "generate"))():
        raise ValueError(f"A suite needs a model that generates text, and {type(trainer.model).__name__} does not.")
    if not hasattr(_tokenizer(trainer), "decode"):
        raise ValueError("A suite needs the tokenizer. Give it to the trainer as processing_class.")
    _tokens(trainer, example)


def answer(trainer: Any, prompts: Sequence[Messages], max_new_tokens: int) -> Iterator[Reply]:
    size = trainer.args.per_device_eval_batch_size
    for start in range(0, len(prompts), size):
        yield from _answer(
            trainer, [_tokens(trainer, prompt) for prompt in prompts[start : start + size]], max_new_tokens
        )


def _answer(trainer: Any, prompts: list[list[int]], max_new_tokens: int) -> Iterator[Reply]:
    model, tokenizer = trainer.model, _tokenizer(trainer)
    own = model.generation_config.eos_token_id
    endings = [
        token for token in (tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])) if token is not None
    ]
    pad, width = tokenizer.pad_token_id or 0, max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    config = GenerationConfig(
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        max_new_tokens=max_new_tokens,
        eos_token_id=endings or None,
        pad_token_id=pad,
    )
    with trainer.accelerator.autocast():
        output = model.generate(input_ids=ids, attention_mask=mask, generation_config=config)
    for row in output[:, 1 if getattr(model.config, "is_encoder_decoder", False) else width :].tolist():
        end = next((place for place, token in enumerate(row) if token in endings), None)
        yield Reply(tokenizer.decode(row[:end], skip_special_tokens=True), cut_off=end is None)


def _tokens(trainer: Any, messages: Messages) -> list[int]:
    tokenizer = _tokenizer(trainer)
    template = getattr(trainer, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    if not template:
        return list(tokenizer("\n\n".join(message["content"] for message in messages) + "\nAnswer:")["input_ids"])
    options = {"chat_template": getattr(trainer, "chat_template", None)}
    options |= getattr(trainer.args, "chat_template_kwargs", None) or {}
    encoded = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, return_dict=True, **options)
    return list(encoded["input_ids"])


def _tokenizer(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
