"""TextGenerator: the one public way to get text from a trainer, a vLLM engine or a server."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, cast

from grpo_guard._core.validation import as_list, require_count, require_number
from grpo_guard.generation import server
from grpo_guard.generation.engine import Engine
from grpo_guard.generation.request import Prompt, Sampling, seeds_for
from grpo_guard.generation.source import Source, is_unverified, note_unverified_use

if TYPE_CHECKING:
    from grpo_guard.adapters.trl.protocols import Trainer


class TextGenerator:
    """Called with prompts, it returns a model's answers.

    The guard vouches only for a trainer's own weights. It cannot know what another engine or a server holds, so a
    score, a held-out comparison or an overseer that rests on one is marked `unverified`. Text that you fetch with a
    client of your own cannot be marked.

    A server that is unreachable or busy is tried three times, with a pause as long as its `Retry-After`, up to a
    minute. Then, or at any other failure, the call raises a RuntimeError with the cause. The server's own sampling
    defaults fill in what a request leaves out; vLLM's `--generation-config vllm` turns those off. `transformers serve`
    ignores the temperature unless the model's generation config has `do_sample`, and OpenAI's reasoning models need
    `temperature=1`.

    Args:
        source: A trainer, a `vllm.LLM`, or the address of an OpenAI-compatible server. A trainer answers with its
            weights as they are at the call, through its vLLM if it has one. An address without a path gets `/v1`,
            and one that holds a password or a query is refused.
        model: The name under which the server serves the model or LoRA adapter. Required for a server.
        api_key: Sent to the server as a bearer token. No environment variable is read, and no redirect is followed.
            If the server echoes the key, it is masked.
        timeout: Seconds to wait for one of the server's answers.
        concurrency: How many requests the server gets at once.
        chat_template_kwargs: Passed to the chat template, such as `{"enable_thinking": False}`.
    """

    def __init__(
        self,
        source: object,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float = 300.0,
        concurrency: int = 16,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        require_number("timeout", timeout, above=0)
        require_count("concurrency", concurrency, at_least=1)
        template_options = dict(chat_template_kwargs or {})
        self._source: Source
        if isinstance(source, str):
            url = server.base_url(source)
            key = server.secret(api_key)
            if not isinstance(model, str) or not model:
                raise ValueError("Pass model: the name under which the server serves the model or the adapter.")
            self._source = server.Server(url, model, key, timeout, concurrency, template_options)
        elif model is not None or api_key is not None:
            raise ValueError("model and api_key go with a server's address.")
        else:
            self._source = _source_in_this_process(source, template_options)

    def __call__(
        self, prompts: Iterable[Prompt], *, max_new_tokens: int = 512, temperature: float = 0.0, seed: int = 0
    ) -> list[str]:
        """Answer each prompt. With a trainer's vLLM, every rank must call at the same time, with its prompts or none.

        Args:
            prompts: Each is a text to continue, or a list of chat messages.
            max_new_tokens: Where an answer is cut off.
            temperature: The sampling temperature. 0 is greedy.
            seed: The seed of the sampling. Each answer gets one of its own from it.

        Returns:
            The text of each answer, in the order of the prompts.
        """
        require_count("max_new_tokens", max_new_tokens, at_least=1)
        require_number("temperature", temperature, at_least=0)
        require_count("seed", seed)
        prompts = as_list("prompts", prompts)
        for prompt in prompts:
            if not _is_prompt(prompt):
                raise TypeError(f"A prompt is some text or a list of chat messages, not {prompt!r:.80}.")
        sampling = Sampling(max_new_tokens, temperature)
        completions = self._source.generate(prompts, sampling, seeds_for(len(prompts), seed))
        if self.unverified:
            note_unverified_use()
        return [completion.text for completion in completions]

    @property
    def unverified(self) -> bool:
        """Whether the answers come from weights that the guard did not put there."""
        return is_unverified(self._source)

    @property
    def _fixed_model(self) -> str | None:
        """Names the model, for a cache of its answers. None for a trainer, whose weights change."""
        source = self._source
        if isinstance(source, server.Server):
            return repr((source.url, source.model, sorted(source.chat_template_kwargs.items())))
        if isinstance(source, Engine):
            model = getattr(source.llm.llm_engine.model_config, "model", None)
            return repr((model, sorted(source.chat_template_kwargs.items()))) if model else None
        return None


def _source_in_this_process(source: object, template_options: Mapping[str, object]) -> Source:
    if hasattr(source, "llm_engine"):
        return Engine(source, template_options)
    if not hasattr(source, "callback_handler"):
        raise TypeError(f"source must be a trainer, a vllm.LLM or a server's address, not {type(source).__name__}.")
    from grpo_guard.adapters.trl.own_model import OwnModel  # only now, since a server needs no torch

    own_model = OwnModel(cast("Trainer", source), template_options)
    own_model.require_possible("TextGenerator")
    return own_model


def _is_prompt(prompt: object) -> bool:
    if isinstance(prompt, str):
        return bool(prompt)
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in prompt)
