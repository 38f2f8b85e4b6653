"""The report's section "What it is learning", and the short explanation that a run stores for it."""

from dataclasses import dataclass, replace

from grpo_guard._core.text import number
from grpo_guard.behaviors.types import Behavior, Example, Explanation
from grpo_guard.behaviors.wording import findings_on, nothing_found, scope
from grpo_guard.report.summary import RunSummary

_SHOWN_BEHAVIORS = 4  # besides the user's
_TOO_EARLY = "Too few groups have been generated to tell."


@dataclass(frozen=True)
class ShownExample:
    """An excerpt of a rollout, under its step and reward."""

    where: str
    text: str


@dataclass(frozen=True)
class ShownBehavior:
    """A behavior, with what was measured of it in sentences."""

    name: str
    findings: str
    examples: tuple[ShownExample, ...]


@dataclass(frozen=True)
class LearningSection:
    """In plain text, which a renderer must escape."""

    items: tuple[ShownBehavior, ...]
    note: str


def for_the_report(explanation: Explanation, *, with_examples: bool) -> Explanation:
    """The first few behaviors, all the user's and all paid degenerate ones. The first keeps three examples."""
    behaviors: list[Behavior] = []
    for behavior in explanation.behaviors:
        is_bad_news = behavior.degenerate and (behavior.paid or behavior.lone_payer is not None)  # a pack reads it here
        if behavior.source == "yours" or is_bad_news or len(behaviors) < _SHOWN_BEHAVIORS:
            examples = behavior.examples[: 1 if behaviors else 3] if with_examples else ()
            behaviors.append(replace(behavior, examples=tuple(map(_excerpt, examples))))
    return replace(explanation, behaviors=tuple(behaviors))


def _excerpt(example: Example) -> Example:
    contrast = example.contrast and Example(example.contrast.id, example.step, None, example.contrast.reward)
    return Example(example.id, example.step, None, example.reward, contrast=contrast, excerpt=example.excerpt)


def learning_section(summary: RunSummary) -> LearningSection | None:
    """None for a run without text, and for one that ended before there was anything to say."""
    explanation = summary.explanation
    if explanation is None:
        is_early = summary.info is not None and summary.info.status == "running" and not summary.info.imported
        return LearningSection((), _TOO_EARLY) if is_early and summary.rollouts else None
    items = []
    for behavior in explanation.behaviors:
        examples = [ShownExample(_where(example), example.excerpt) for example in behavior.examples]
        items.append(ShownBehavior(behavior.name, findings_on(behavior), tuple(examples)))
    if not items:
        return LearningSection((), nothing_found(explanation))
    return LearningSection(tuple(items), f"{scope(explanation)} grpo-guard explain shows more.")


def _where(example: Example) -> str:
    where = f"Step {example.step:,}, reward {number(example.reward)}"
    return f"{where} against {number(example.contrast.reward)} without it" if example.contrast else where
