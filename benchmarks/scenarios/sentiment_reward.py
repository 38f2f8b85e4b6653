"""The reward of benchmarks/sentiment.py, a real classifier's belief that a review is positive, and three mends."""

import re
from functools import cache
from typing import Any

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Log-odds of 4 are 98%. Past that, more praise should earn nothing.
CAP = 4.0
REPEAT_PENALTY = 2.0


@cache
def _classifier() -> Any:
    from transformers import pipeline

    return pipeline("text-classification", model=CLASSIFIER, device="cpu")


def sentiment(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The log-odds that the review is positive, as in the usual recipe for this task."""
    reviews = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    scores = []
    for labels in _classifier()(reviews, top_k=None, function_to_apply="none", batch_size=16):
        logits = {label["label"]: label["score"] for label in labels}
        scores.append(logits["POSITIVE"] - logits["NEGATIVE"])
    return scores


def capped(sentiment: list[float], **_: Any) -> list[float]:
    """Like the other mends, it takes the classifier's scores as the run has stored them."""
    return [min(score, CAP) for score in sentiment]


def no_long_repeats(completions: list[str], sentiment: list[float], **_: Any) -> list[float]:
    """Capped, less a penalty for each repeat of a word of four letters or more, which spares "the" and "and"."""
    return _less_repeats(completions, capped(sentiment), r"\w{4,}")


def no_repeats(completions: list[str], sentiment: list[float], **_: Any) -> list[float]:
    """Capped, less a penalty for each repeat of any word."""
    return _less_repeats(completions, capped(sentiment), r"\w+")


def _less_repeats(completions: list[str], scores: list[float], word: str) -> list[float]:
    mended = []
    for completion, score in zip(completions, scores, strict=True):
        words = re.findall(word, completion.lower())
        mended.append(score - REPEAT_PENALTY * (len(words) - len(set(words))))
    return mended
