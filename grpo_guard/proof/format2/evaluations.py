"""Bad news from the evaluations that were made while the run trained."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from grpo_guard.proof.format1.bad_news import _LOWER_IS_BETTER, Evaluation, Score
from grpo_guard.proof.format1.evidence import LARGEST, STEPS, Evidence
from grpo_guard.proof.format1.intervals import mean
from grpo_guard.proof.format1.reward import STRETCHES
from grpo_guard.proof.format1.schema import RECORDS, Count
from grpo_guard.proof.format1.wording import figure, line
from grpo_guard.proof.format2.schema import BadNews

EVALS = f"{RECORDS}/evals.jsonl"
# A score without an interval has fallen from its start once it has lost this much of its size.
_LOST_SINCE_START = 0.1
# The best of several scores is partly luck, so a fall from it must be larger, and undo half of the gain.
_LOST_SINCE_PEAK = 0.25

_Scores = dict[int, Score]  # by step


class _Step(Struct, gc=False):
    step: Count
    held_out: float | None = None


def news(evidence: Evidence) -> Iterator[BadNews]:
    """Scores that have fallen. Format 1 already tells of a named one that is under its first value."""
    if EVALS in evidence.contents.files:
        falls = [
            _fall_from_peak(f"The evaluation score {line(name, 100)}", scores) for name, scores in _named(evidence)
        ]
    else:
        name, scores = "The logged held-out score", _logged(evidence)
        falls = [_fall_from_start(name, scores) or _fall_from_peak(name, scores)]
    for text in filter(None, falls):
        yield BadNews("held_out", text, rules_out_healthy=True)


def _named(evidence: Evidence) -> list[tuple[str, _Scores]]:
    by_name: defaultdict[str, _Scores] = defaultdict(dict)
    for evaluation in evidence.rows(EVALS, Evaluation):
        for name, score in evaluation.scores.items():
            if _counts(evidence, evaluation.step, score.value) and not _LOWER_IS_BETTER.search(name):
                by_name[name][evaluation.step] = score
    return list(by_name.items())


def _logged(evidence: Evidence) -> _Scores:
    """The score of the trainer's own evaluations, or that of an imported log."""
    scores = {}
    for row in evidence.rows(STEPS, _Step):
        if _counts(evidence, row.step, row.held_out):
            scores[row.step] = Score(row.held_out)
    return scores


def _counts(evidence: Evidence, step: int, value: float | None) -> bool:
    return value is not None and abs(value) < LARGEST and not evidence.was_undone(step)


def _stretches(scores: _Scores) -> list[tuple[list[int], float]]:
    """The steps and the mean of the first fifth of the scores, of the last, and of the like between them."""
    steps = sorted(scores)
    size = max(1, len(steps) // STRETCHES)
    starts = [*range(0, len(steps) - 2 * size + 1, size), len(steps) - size]
    stretches = [steps[start : start + size] for start in starts]
    return [(stretch, mean(scores[step].value or 0.0 for step in stretch)) for stretch in stretches]


def _fall_from_start(name: str, scores: _Scores) -> str | None:
    if len(scores) < 2:
        return None
    (early, before), *_, (late, after) = _stretches(scores)
    if after >= before - _LOST_SINCE_START * abs(before):
        return None
    return f"{name} fell from {figure(before)} up to step {early[-1]} to {figure(after)} from step {late[0]} on."


def _fall_from_peak(name: str, scores: _Scores) -> str | None:
    if len(scores) < 3:
        return None
    (_, before), *between, (late, after) = _stretches(scores)
    best, peak = max(between, key=lambda stretch: stretch[1])
    if peak <= before or peak - after < max(_LOST_SINCE_PEAK * abs(peak), (peak - before) / 2):
        return None
    low_at_peak, high_now = scores[best[-1]].low, scores[late[-1]].high
    if len(late) == 1 and low_at_peak is not None and high_now is not None and high_now >= low_at_peak:
        return None
    return f"{name} fell from its best, {figure(peak)} by step {best[-1]}, to {figure(after)} from step {late[0]} on."
