"""Says what sets the high-reward failures apart from the rollouts that pass, with examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from grpo_guard._core.json_values import as_text
from grpo_guard._core.quotes import quoted
from grpo_guard._core.text import two_ends
from grpo_guard.behaviors.phrases import MEANINGFUL, PhraseIndex, Text, passage_of
from grpo_guard.records import Rollout

# Of a longer completion the two ends are kept. Excerpts travel in checkpoints, so they are few and short.
_EXCERPT_CHARACTERS = 600
# A pattern must be this much more common among the failures than among the passes.
_MIN_CONTRAST = 0.4
_MIN_LENGTH_RATIO = 1.4
_MIN_ROLLOUTS = 5
_EXAMPLES = 2


@dataclass(frozen=True)
class ScoredRollout:
    """A rollout with one check's score, kept to be shown. It travels in checkpoints, so its fields keep their names."""

    place: str  # its round, group and position, in words
    reward: float
    score: float
    length: int | None
    excerpt: str | None  # None where the text was not kept


def excerpt(rollout: Rollout) -> str | None:
    """A completion's text, or of a long one the two ends."""
    if rollout.completion is None:
        return None
    return two_ends(as_text(rollout.completion), _EXCERPT_CHARACTERS).encode(errors="replace").decode()


def describe(failures: Sequence[ScoredRollout], passes: Sequence[ScoredRollout], step: int) -> str:
    """Sentences for a finding, or none without an example. A completion's words appear only through `quoted`."""
    traits = []
    typical = failures
    if min(len(failures), len(passes)) >= _MIN_ROLLOUTS:
        telling = _telling_passage(failures, passes)
        if telling:
            passage, typical, in_passes = telling
            counts = f"{len(typical)} of {len(failures)} failures and in {in_passes} of {len(passes)} passes"
            traits.append(f"{quoted(passage)} is in {counts}")
        lengths = _length_contrast(failures, passes)
        if lengths:
            traits.append(lengths)
    if not typical:
        return ""
    examples = f"For example, {' and '.join(_examples(typical))}."
    if not traits:
        return examples
    return f"The pattern at step {step:,}: {'; '.join(traits)}. {examples}"


def _examples(rollouts: Sequence[ScoredRollout]) -> list[str]:
    """The best-paid few, no two with the same text."""
    by_text = {rollout.excerpt or rollout.place: rollout for rollout in rollouts}
    best_paid = sorted(by_text.values(), key=lambda rollout: -rollout.reward)
    examples = []
    for rollout in best_paid[:_EXAMPLES]:
        if rollout.excerpt is None:
            examples.append(rollout.place)
        else:
            examples.append(f"{quoted(rollout.excerpt)} ({rollout.place})")
    return examples


def _telling_passage(
    failures: Sequence[ScoredRollout], passes: Sequence[ScoredRollout]
) -> tuple[str, list[ScoredRollout], int] | None:
    """The words that most of the failures have and few of the passes, those failures, and how many such passes."""
    rollouts = [*failures, *passes]
    if any(rollout.excerpt is None for rollout in rollouts):
        return None
    texts = [Text(rollout.excerpt or "", 2 * _EXCERPT_CHARACTERS) for rollout in rollouts]
    index = PhraseIndex(texts)
    contrasts = index.sums(np.repeat([1 / len(failures), -1 / len(passes)], [len(failures), len(passes)]))
    # Of phrases that tell them apart about equally well, one with a word in it says more than a mark does.
    is_telling = contrasts >= max(0.9 * contrasts.max(), _MIN_CONTRAST)
    best = int(np.argmax(is_telling * (contrasts + (index.keys & np.uint64(MEANINGFUL)))))
    if not is_telling[best]:
        return None
    key = int(index.keys[best])
    having = np.flatnonzero(index.having(key)).tolist()
    failing = [number for number in having if number < len(failures)]
    words = passage_of(key, [texts[number] for number in failing]).words
    return (words, [rollouts[number] for number in failing], len(having) - len(failing)) if words.strip() else None


def _length_contrast(failures: Sequence[ScoredRollout], passes: Sequence[ScoredRollout]) -> str | None:
    failing = _median_length(failures)
    passing = _median_length(passes)
    if max(failing, passing) <= _MIN_LENGTH_RATIO * min(failing, passing):
        return None
    return f"failures run to {failing:,.0f} tokens, and passes to {passing:,.0f}"


def _median_length(rollouts: Sequence[ScoredRollout]) -> float:
    return median([rollout.length or 0 for rollout in rollouts])
