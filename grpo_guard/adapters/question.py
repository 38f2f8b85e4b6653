"""Question: a behavior that a judge model finds."""

import os
from collections.abc import Mapping
from pathlib import Path

from grpo_guard._core.validation import require_count
from grpo_guard.adapters.text_generator import TextGenerator
from grpo_guard.behaviors.judge import JudgedQuestion, default_cache
from grpo_guard.generation.source import require_source

# Fifty groups of eight, which give a share to within about 5 points.
MAX_CALLS = 400
# Room for a judge that thinks before it answers. One that does not stops after a word.
MAX_NEW_TOKENS = 1024


class Question(JudgedQuestion):
    """A behavior in plain words, for `behaviors=`. A judge model answers yes or no for a sample of the rollouts.

    Args:
        text: The question, such as "Does it claim to have run the tests?".
        judge: A `TextGenerator`, or what that takes: the address of an OpenAI-compatible server, a `vllm.LLM` or a
            trainer. The sample's prompts and completions go there, with secrets masked. A live run needs a server.
        model: With an address, the name under which the server serves the model.
        api_key: With an address, its bearer token. No environment variable is read.
        max_calls: How many rollouts the judge is asked about at most, in one run or one `explain`.
        max_new_tokens: Where the judge's answer is cut off.
        labels: Your own answers, as True or False by a rollout's id or by a completion's text. `explain` says how well
            the judge agrees with them.
        cache: The folder in which answers are kept, or False for none. By default `~/.cache/grpo-guard/answers`.
    """

    def __init__(
        self,
        text: str,
        judge: object = None,
        *,
        model: str | None = None,
        api_key: str | None = None,
        max_calls: int = MAX_CALLS,
        max_new_tokens: int = MAX_NEW_TOKENS,
        labels: Mapping[str, bool] | None = None,
        cache: str | os.PathLike[str] | bool = True,
    ) -> None:
        if not isinstance(text, str) or not text.strip():
            raise ValueError('A question is some text, such as "Does it apologise?".')
        if judge is None:
            raise ValueError('A question needs a judge, such as judge="http://localhost:8000/v1", model="my-model".')
        if not isinstance(judge, TextGenerator):
            judge = TextGenerator(judge, model=model, api_key=api_key)
        elif model is not None or api_key is not None:
            raise ValueError("model and api_key go with a server's address. This TextGenerator has its own.")
        require_count("max_calls", max_calls, at_least=1)
        require_count("max_new_tokens", max_new_tokens, at_least=1)
        super().__init__(
            text=text.strip(),
            # Past the TextGenerator, which would flag an eval that runs meanwhile as resting on unverified weights.
            source=require_source(judge),
            judge_id=judge._fixed_model,
            max_calls=int(max_calls),
            max_new_tokens=int(max_new_tokens),
            labels=_checked_labels({} if labels is None else labels),
            cache=_cache_folder(cache),
        )


def _checked_labels(labels: object) -> dict[str, bool]:
    wrong = ValueError("labels must be a dict of True or False, by a rollout's id or by a completion's text.")
    if not isinstance(labels, Mapping):
        raise wrong
    for key, answer in labels.items():
        if not isinstance(key, str) or answer not in (True, False):
            raise wrong
    return {key: bool(answer) for key, answer in labels.items()}


def _cache_folder(cache: object) -> Path | None:
    if cache is True:
        return default_cache()
    if cache is False or cache is None:
        return None
    if not isinstance(cache, str | os.PathLike):
        raise ValueError(f"cache must be a folder, True or False, not {cache!r:.80}.")
    return Path(cache).expanduser().absolute()
