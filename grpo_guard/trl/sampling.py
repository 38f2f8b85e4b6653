"""Has a trainer's model answer prompts outside training, with the trainer's sampling settings, and leaves no trace."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import trl.chat_template_utils
from transformers import GenerationConfig

from grpo_guard.care.undisturbed import evaluating
from grpo_guard.trl.capture import Scoring

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def require_plain_generation(trainer: Any, rows: Sequence[Mapping[str, Any]]) -> None:
    obstacles = {
        "weights that DeepSpeed or FSDP has sharded": trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled,
        "tools, an environment or a rollout_func": any(
            getattr(trainer, name, None) for name in ("tools", "environment_factories", "rollout_func")
        ),
        "images": any("image" in row or "images" in row for row in rows),
    }
    for obstacle in (name for name, present in obstacles.items() if present):
        raise ValueError(f"compare_held_out samples with model.generate, so it cannot work with {obstacle}.")


def sample(trainer: Any, rows: Sequence[Mapping[str, Any]], samples: int, seed: int) -> list[Scoring]:
    """This rank's batches, each with `samples` answers in a row for a prompt. A batch always gets the same draws."""
    size = max(1, trainer.args.per_device_train_batch_size // samples)
    starts = range(0, len(rows), size)[trainer.accelerator.process_index :: trainer.accelerator.num_processes]
    batches = []
    for start in starts:
        with _sampling(trainer, seed * len(rows) + start):
            batches.append(_answer(trainer, [dict(row) for row in rows[start : start + size] for _ in range(samples)]))
    return batches


def _answer(trainer: Any, inputs: list[dict[str, Any]]) -> Scoring:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    prompts = [row["prompt"] for row in inputs]
    prompt_ids = [_tokens(trainer, tokenizer, prompt) for prompt in prompts]
    batch = tokenizer.pad({"input_ids": prompt_ids}, padding_side="left", return_tensors="pt")
    endings = list(getattr(trainer, "eos_token_ids", None) or [tokenizer.eos_token_id])
    settings = {name: getattr(trainer.args, name) for name in _SAMPLING}
    settings |= {"do_sample": True, "max_new_tokens": trainer.args.max_completion_length, "use_cache": True}
    settings |= {"eos_token_id": endings, "pad_token_id": tokenizer.pad_token_id}
    if not trainer.args.use_vllm:  # where they are vLLM's own settings
        settings |= trainer.args.generation_kwargs or {}
    output = trainer.model.generate(**batch.to(trainer.model.device), generation_config=GenerationConfig(**settings))
    ids = [_to_the_end(row, endings) for row in output[:, batch["input_ids"].shape[1] :].tolist()]
    completions = [_completion(tokenizer, *parts) for parts in zip(prompts, prompt_ids, ids, strict=True)]
    return Scoring(inputs, prompts, completions, ids)


def _tokens(trainer: Any, tokenizer: Any, prompt: Any) -> Any:
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    options = {"chat_template": getattr(trainer, "chat_template", None), **(trainer.args.chat_template_kwargs or {})}
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True, **options)["input_ids"]


def _to_the_end(ids: list[int], endings: Sequence[int]) -> list[int]:
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in endings), len(ids))]


def _completion(tokenizer: Any, prompt: Any, prompt_ids: list[int], ids: list[int]) -> Any:
    """In the form that TRL gives to reward functions."""
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if isinstance(prompt, str):
        return text
    if any(getattr(tokenizer, name, None) is not None for name in ("response_template", "response_schema")):
        return [trl.chat_template_utils.parse_response(tokenizer, ids, prefix=prompt_ids)]
    return [{"role": "assistant", "content": text}]


@contextmanager
def _sampling(trainer: Any, seed: int) -> Iterator[None]:
    """Autocast is asked for outright, since the trainer adds it to the model only when training starts."""
    device = trainer.accelerator.device
    with evaluating(trainer), trainer.accelerator.autocast():
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
