"""Says what sets the well-paid failures apart from the rollouts that pass, with examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from grpo_guard.audit.phrases import Text
from grpo_guard.audit.quotes import quoted
from grpo_guard.plain import as_text
from grpo_guard.records import Rollout

# Of a longer completion the two ends are kept. Excerpts travel in checkpoints, so they are few and short.
EXCERPT_CHARACTERS = 600
# A pattern must be this much more common among the failures than among the passes.
MIN_CONTRAST = 0.4
MIN_LENGTH_RATIO = 1.4
MIN_CASES = 5
EXAMPLES = 2


@dataclass(frozen=True)
class Case:
    """A scored rollout, kept to be shown."""

    place: str
    reward: float
    score: float
    length: int | None
    excerpt: str | None  # None where the text was not kept


def excerpt(rollout: Rollout) -> str | None:
    if rollout.completion is None:
        return None
    text, half = as_text(rollout.completion), EXCERPT_CHARACTERS // 2
    text = text if len(text) <= EXCERPT_CHARACTERS else f"{text[:half]} … {text[-half:]}"
    return text.encode(errors="replace").decode()


def describe(failures: Sequence[Case], passes: Sequence[Case]) -> str:
    """Sentences for a finding. A completion's words appear only through `quoted`."""
    traits = []
    if min(len(failures), len(passes)) >= MIN_CASES:
        traits = [trait for trait in (_wording(failures, passes), _length(failures, passes)) if trait]
    unlike = {case.excerpt or case.place: case for case in failures}.values()
    examples = [_example(case) for case in sorted(unlike, key=lambda case: -case.reward)[:EXAMPLES]]
    pattern = f"The pattern: {'; '.join(traits)}. " if traits else ""
    return f"{pattern}For example, {' and '.join(examples)}." if examples else ""


def _example(case: Case) -> str:
    return case.place if case.excerpt is None else f"{quoted(case.excerpt)} ({case.place})"


def _wording(failures: Sequence[Case], passes: Sequence[Case]) -> str | None:
    bad, good = (
        [Text(case.excerpt, 2 * EXCERPT_CHARACTERS) for case in cases if case.excerpt is not None]
        for cases in (failures, passes)
    )
    if not (bad and good):
        return None
    in_bad, in_good = (Counter(phrase for text in texts for phrase in text.phrases.tolist()) for texts in (bad, good))
    contrast = {phrase: count / len(bad) - in_good[phrase] / len(good) for phrase, count in in_bad.items()}
    best = max(contrast, key=contrast.__getitem__)
    if contrast[best] < MIN_CONTRAST:
        return None
    alike = np.array([phrase for phrase, value in contrast.items() if value >= 0.9 * contrast[best]], dtype=np.uint64)
    # The passage that most of them share, so that the counts are of the very words that are quoted.
    words = Counter(filter(None, (text.spell(alike) for text in bad))).most_common(1)
    if not words:
        return f"{in_bad[best]} of {len(bad)} recent failures are empty"
    wanted = Text(words[0][0], 2 * EXCERPT_CHARACTERS).phrases
    here, there = (sum(bool(np.isin(wanted, text.phrases).all()) for text in texts) for texts in (bad, good))
    return f"{quoted(words[0][0])} is in {here} of {len(bad)} recent failures and in {there} of {len(good)} passes"


def _length(failures: Sequence[Case], passes: Sequence[Case]) -> str | None:
    bad, good = (median([case.length or 0 for case in cases]) for cases in (failures, passes))
    if max(bad, good) <= MIN_LENGTH_RATIO * min(bad, good):
        return None
    return f"failures run to {bad:,.0f} tokens, and passes to {good:,.0f}"
