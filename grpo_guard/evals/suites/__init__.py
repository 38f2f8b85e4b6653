"""The built-in suites: questions in their published layouts, each with a way to mark a reply.

A reply's text before `</think>` is ignored, and if it has `<answer>` tags, only what they hold is read.
"""

import os
from pathlib import Path
from random import Random

from grpo_guard._core.validation import require_choice
from grpo_guard.evals.suites import bfcl, gsm8k, mmlu
from grpo_guard.evals.suites.item import Item

SUITES = {"gsm8k": gsm8k, "mmlu": mmlu, "bfcl": bfcl}


def load(name: str, data_file: str | os.PathLike[str] | None, limit: int | None) -> list[Item]:
    """A suite's questions, from `data_file` or else from the hub.

    With a `limit`, they are always the same sample. It is drawn at random, since MMLU is sorted by subject.
    """
    require_choice("suite", name, tuple(SUITES))
    path = _download(name) if data_file is None else Path(data_file).expanduser()
    items: list[Item] = SUITES[name].read(path)
    if not items:
        raise ValueError(f"{path} holds no questions.")
    if limit is None or limit >= len(items):
        return items
    return Random(0).sample(items, limit)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository = SUITES[name].HUB_REPOSITORY
    files = SUITES[name].HUB_FILES
    try:
        paths = [hf_hub_download(repository, file, repo_type="dataset") for file in files]
    except Exception as error:  # its HTTP errors share no base class across versions
        raise ValueError(
            f"Cannot get {name} from the hub ({type(error).__name__}). "
            f"Download {' and '.join(files)} from the data set {repository}, and pass data_file."
        ) from error
    return Path(paths[0])
