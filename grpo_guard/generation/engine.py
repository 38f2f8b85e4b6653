"""Generation with a `vllm.LLM` in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar

from grpo_guard.generation.request import Completion, Prompt, Sampling
from grpo_guard.generation.source import SourceKind
from grpo_guard.generation.tokens import encode


@dataclass(frozen=True)
class Engine:
    """A `vllm.LLM` as a Source."""

    kind: ClassVar[SourceKind] = "engine"
    takes_chat: ClassVar[bool] = True

    llm: Any  # vLLM is no dependency
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    lora_request: object = None  # the adapter to answer with, where the engine's own weights are the base model's

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Completion]:
        tokenizer = self.llm.get_tokenizer()
        encoded = [encode(tokenizer, prompt, self.chat_template_kwargs) for prompt in prompts]
        return self.generate_from_ids(encoded, sampling, seeds)

    def generate_from_ids(
        self, prompts: Sequence[list[int]], sampling: Sampling, seeds: Sequence[int]
    ) -> list[Completion]:
        """As `generate`, for prompts that are already token ids."""
        if not prompts:
            return []
        masks = getattr(self.llm.llm_engine.model_config, "return_sampling_mask", False)
        inputs = []
        parameters = []
        for token_ids, seed in zip(prompts, seeds, strict=True):
            inputs.append({"prompt_token_ids": token_ids})
            parameters.append(_sampling_params(sampling.for_vllm(seed, sampling_mask=masks)))
        adapter = {} if self.lora_request is None else {"lora_request": self.lora_request}
        completions = []
        for request in self.llm.generate(inputs, sampling_params=parameters, use_tqdm=False, **adapter):
            output = request.outputs[0]
            completions.append(Completion(output.text, output.finish_reason == "length", list(output.token_ids)))
        return completions


def _sampling_params(settings: dict[str, object]) -> object:
    vllm = import_module("vllm")
    structure = settings.get("structured_outputs")
    if isinstance(structure, Mapping):  # as a server takes it
        settings["structured_outputs"] = vllm.sampling_params.StructuredOutputsParams(**structure)
    return vllm.SamplingParams(**settings)
