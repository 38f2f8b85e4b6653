"""Has a model answer prompts outside training, with the trainer's sampling settings, and leaves no trace."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from grpo_guard.adapters.trl import vllm
from grpo_guard.adapters.trl.capture import RewardBatch
from grpo_guard.adapters.trl.own_model import OwnModel
from grpo_guard.adapters.trl.protocols import GRPOTrainer, is_sharded, tokenizer_of
from grpo_guard.generation.request import UNFILTERED, Completion, Prompt, Sampling, seeds_for
from grpo_guard.generation.source import Source, is_unverified

DatasetRow = Mapping[str, Any]  # a "prompt", and whatever columns the reward functions read


def require_plain_generation(trainer: GRPOTrainer, rows: Sequence[DatasetRow], source: Source) -> None:
    """Raise ValueError unless a rollout of this trainer is one completion of a text, which `source` can give."""
    if is_sharded(trainer) and not is_unverified(source):
        obstacle = "weights that DeepSpeed or FSDP has sharded. Serve them, and pass generators"
    elif any(getattr(trainer, name, None) for name in ("tools", "environment_factories", "rollout_func")):
        obstacle = "tools, an environment or a rollout_func"
    elif any("image" in row or "images" in row for row in rows):
        obstacle = "images"
    else:
        return
    raise ValueError(f"compare_held_out cannot work with {obstacle}.")


def sample(
    trainer: GRPOTrainer, rows: Sequence[DatasetRow], samples: int, seed: int, source: Source
) -> list[RewardBatch]:
    """This rank's batches, with `samples` completions in a row for a prompt. A batch always gets the same draws."""
    batches = _batches_of_this_rank(trainer, rows, samples)
    prompts = []
    for batch in batches:
        prompts += [row["prompt"] for row in batch]
    seeds = seeds_for(len(prompts), seed, trainer.accelerator.process_index)
    completions = source.generate(prompts, _training_settings(trainer, source), seeds)

    sampled = []
    start = 0
    for batch in batches:
        sampled.append(_reward_batch(trainer, source, batch, completions[start : start + len(batch)]))
        start += len(batch)
    return sampled


def _batches_of_this_rank(trainer: GRPOTrainer, rows: Sequence[DatasetRow], samples: int) -> list[list[DatasetRow]]:
    """Each row is repeated `samples` times. The ranks take the batches in turn."""
    prompts_per_batch = max(1, trainer.args.per_device_train_batch_size // samples)
    starts = range(0, len(rows), prompts_per_batch)
    batches = []
    for start in starts[trainer.accelerator.process_index :: trainer.accelerator.num_processes]:
        batch = []
        for row in rows[start : start + prompts_per_batch]:
            batch += [row] * samples
        batches.append(batch)
    return batches


def _training_settings(trainer: GRPOTrainer, source: Source) -> Sampling:
    args = trainer.args
    filters = {}
    for name, off in UNFILTERED.items():
        value = getattr(args, name)
        if value not in (None, off):
            filters[name] = value
    # generation_kwargs are in the words of the library that samples in training.
    samples_as_in_training = not is_unverified(source) and args.use_vllm == vllm.is_usable(trainer)
    if samples_as_in_training:
        filters.update(args.generation_kwargs or {})
        regex = getattr(args, "vllm_structured_outputs_regex", None)
        if args.use_vllm and regex:
            filters["structured_outputs"] = {"regex": regex}
    max_tokens = filters.pop("max_tokens", args.max_completion_length)
    temperature = filters.pop("temperature", args.temperature)
    stop_token_ids = getattr(trainer, "eos_token_ids", None) or _end_token(trainer)
    return Sampling(max_tokens, temperature, filters, list(stop_token_ids))


def _reward_batch(
    trainer: GRPOTrainer, source: Source, rows: Sequence[DatasetRow], completions: Sequence[Completion]
) -> RewardBatch:
    """The completions of these rows, in the form that TRL gives to reward functions."""
    tokenizer = tokenizer_of(trainer)
    contents = []
    completion_ids = []
    for row, completion in zip(rows, completions, strict=True):
        if completion.token_ids is None or is_unverified(source):  # another model's vocabulary may differ
            text = completion.text
            token_ids = tokenizer.encode(text, add_special_tokens=False)
            if not completion.cut_off:
                token_ids += _end_token(trainer)
        else:
            token_ids = list(completion.token_ids)
            text = tokenizer.decode(token_ids, skip_special_tokens=True)  # TRL decodes the last token too
        contents.append(_as_in_trl(trainer, row["prompt"], text, token_ids))
        completion_ids.append(token_ids)
    inputs = [dict(row) for row in rows]
    prompts = [row["prompt"] for row in rows]
    return RewardBatch(inputs, prompts, contents, completion_ids)


def _end_token(trainer: GRPOTrainer) -> list[int]:
    token = tokenizer_of(trainer).eos_token_id
    if token is None:
        return []
    return [token]


def _as_in_trl(trainer: GRPOTrainer, prompt: Prompt, text: str, token_ids: list[int]) -> object:
    """Text for a prompt that is text, and otherwise a chat of one message."""
    if isinstance(prompt, str):
        return text
    tokenizer = tokenizer_of(trainer)
    if any(getattr(tokenizer, name, None) is not None for name in ("response_template", "response_schema")):
        with suppress(ImportError):  # older TRL parses no response
            from trl.chat_template_utils import parse_response

            if "prefix" in inspect.signature(parse_response).parameters:
                return [parse_response(tokenizer, token_ids, prefix=OwnModel(trainer).encode(prompt))]
            return [parse_response(tokenizer, token_ids)]
    return [{"role": "assistant", "content": text}]
