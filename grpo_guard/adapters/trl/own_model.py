"""Generation with a trainer's current weights: through its vLLM if it has one, and otherwise `model.generate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from transformers import GenerationConfig

from grpo_guard.adapters.trl import vllm
from grpo_guard.adapters.trl.eval_context import evaluating
from grpo_guard.adapters.trl.protocols import Trainer, is_sharded, tokenizer_of
from grpo_guard.generation import tokens
from grpo_guard.generation.request import UNFILTERED, Completion, Prompt, Sampling
from grpo_guard.generation.source import SourceKind


@dataclass(frozen=True)
class OwnModel:
    """A trainer's model as a Source. With vLLM, every rank must call at the same time, with its prompts or none."""

    kind: ClassVar[SourceKind] = "trainer"

    trainer: Trainer
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)  # over those of the trainer

    @property
    def takes_chat(self) -> bool:
        """Whether the trainer or its tokenizer has a chat template."""
        trainers = getattr(self.trainer, "chat_template", None)
        tokenizers = getattr(tokenizer_of(self.trainer), "chat_template", None)
        return bool(trainers or tokenizers)

    def require_possible(self, who: str) -> None:
        """Raise ValueError if this trainer cannot generate. The message begins with `who`."""
        trainer = self.trainer
        if is_sharded(trainer) and not vllm.is_usable(trainer):
            raise ValueError(f"{who} needs use_vllm=True here, since model.generate cannot use sharded weights.")
        if not _can_generate(trainer.model):
            raise ValueError(f"{who} needs a model that generates text, and {type(trainer.model).__name__} does not.")
        if not hasattr(tokenizer_of(trainer), "decode"):
            raise ValueError(f"{who} needs the tokenizer. Give it to the trainer as processing_class.")

    def encode(self, prompt: Prompt) -> list[int]:
        """A prompt's token ids, through the chat template that the trainer uses."""
        options: dict[str, object] = {"chat_template": getattr(self.trainer, "chat_template", None)}
        options.update(getattr(self.trainer.args, "chat_template_kwargs", None) or {})
        options.update(self.chat_template_kwargs)
        return tokens.encode(tokenizer_of(self.trainer), prompt, options)

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Completion]:
        if not sampling.stop_token_ids:
            sampling = replace(sampling, stop_token_ids=self._stop_token_ids())
        encoded = [self.encode(prompt) for prompt in prompts]
        with evaluating(self.trainer):
            if vllm.is_usable(self.trainer):
                generated = vllm.generate(self.trainer, encoded, sampling, seeds)
            else:
                generated = self._generate_in_batches(encoded, sampling, seeds)
        tokenizer = tokenizer_of(self.trainer)
        return [tokens.decode(tokenizer, token_ids, sampling.stop_token_ids) for token_ids in generated]

    def _stop_token_ids(self) -> list[int]:
        """The tokenizer's, and those of the model's generation config."""
        configured = self.trainer.model.generation_config.eos_token_id
        if not isinstance(configured, list):
            configured = [configured]
        candidates = (tokenizer_of(self.trainer).eos_token_id, *configured)
        return [token for token in candidates if token is not None]

    def _generate_in_batches(
        self, prompts: list[list[int]], sampling: Sampling, seeds: Sequence[int]
    ) -> list[list[int]]:
        size = self.trainer.args.per_device_eval_batch_size
        if sampling.temperature:  # sampling is for a comparison, and a training batch is known to fit
            size = self.trainer.args.per_device_train_batch_size
        generated = []
        for start in range(0, len(prompts), size):
            generated += self._generate_batch(prompts[start : start + size], sampling, seeds[start])
        return generated

    def _generate_batch(self, prompts: list[list[int]], sampling: Sampling, seed: int) -> list[list[int]]:
        model = self.trainer.model
        accelerator = self.trainer.accelerator
        pad_token = tokenizer_of(self.trainer).pad_token_id or 0
        width = max(map(len, prompts))
        padded = []
        masks = []
        for prompt in prompts:
            padding = width - len(prompt)
            padded.append([pad_token] * padding + prompt)
            masks.append([0] * padding + [1] * len(prompt))

        torch.default_generator.manual_seed(seed)
        if accelerator.device.type != "cpu":
            torch.get_device_module(accelerator.device).manual_seed(seed)
        # Autocast is asked for outright, since the trainer adds it to the model only when training starts.
        with accelerator.autocast():
            output = model.generate(
                input_ids=torch.tensor(padded, device=model.device),
                attention_mask=torch.tensor(masks, device=model.device),
                generation_config=_generation_config(sampling, pad_token),
            )

        # A decoder repeats the prompt. An encoder-decoder begins with a start token instead.
        first_new = 1 if getattr(model.config, "is_encoder_decoder", False) else width
        return [tokens.without_padding(row, sampling.stop_token_ids) for row in output[:, first_new:].tolist()]


def _can_generate(model: torch.nn.Module) -> bool:
    if hasattr(model, "can_generate"):
        return bool(model.can_generate())
    return hasattr(model, "generate")


def _generation_config(sampling: Sampling, pad_token: int) -> GenerationConfig:
    settings: dict[str, object] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
    if sampling.temperature:
        settings |= {**UNFILTERED, "do_sample": True, "temperature": sampling.temperature}
    settings["max_new_tokens"] = sampling.max_tokens
    settings["pad_token_id"] = pad_token
    settings["eos_token_id"] = list(sampling.stop_token_ids) or None
    settings.update(sampling.filters)
    return GenerationConfig(**settings)
