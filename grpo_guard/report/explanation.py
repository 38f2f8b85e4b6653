"""Renders an explanation as plain text for a terminal."""

from grpo_guard._core.text import number, one_line, sparkline
from grpo_guard.behaviors.types import Behavior, Example, Explanation, SharePoint
from grpo_guard.behaviors.wording import findings_on, nothing_found, scope, share_text
from grpo_guard.report.terminal import bullets, wrapped

# These get their examples, as do the user's. The rest get one sentence each.
_IN_FULL = 5
_INDENT = "     "


def explanation_text(explanation: Explanation, examples: int) -> str:
    """What `grpo-guard explain` prints, with so many examples of each of the first behaviors."""
    paragraphs: list[list[str]] = []
    others = []
    for rank, behavior in enumerate(explanation.behaviors, 1):
        if rank <= _IN_FULL or behavior.source == "yours":
            paragraphs.append(_in_full(len(paragraphs) + 1, behavior, examples))
        else:
            others.append(f"{behavior.name}: {findings_on(behavior, with_checks=False)}")
    paragraphs.append(bullets("Also", others))
    paragraphs.append(wrapped(scope(explanation) if explanation.behaviors else nothing_found(explanation)))
    paragraphs.append(bullets("Notes", explanation.notes))
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _in_full(rank: int, behavior: Behavior, examples: int) -> list[str]:
    lines = wrapped(behavior.name, f"{rank}. ")
    description = behavior.description.removeprefix(f"It {behavior.name[:1].lower()}{behavior.name[1:]}.").strip()
    for sentences in (description, findings_on(behavior)):
        lines += wrapped(sentences, "   ")
    if len(behavior.shares) > 2:
        shares = [point.share for point in behavior.shares]
        curve = sparkline(shares, (0, max(shares) or 1))
        lines.append(f"   {_point(behavior.shares[0])}  {curve}  {_point(behavior.shares[-1])}")
    for example in behavior.examples[:examples]:
        lines += _example(f"Step {example.step:,}", example)
        if example.contrast:
            lines += _example("Without it, in the same group", example.contrast)
    return lines


def _point(point: SharePoint) -> str:
    steps = f"steps {point.first_step:,} to {point.last_step:,}"
    if point.first_step == point.last_step:
        steps = f"step {point.first_step:,}"
    return f"{share_text(point.share)} ({share_text(point.low)} to {share_text(point.high)}) at {steps}"


def _example(label: str, example: Example) -> list[str]:
    heading = f"   {label}: reward {number(example.reward)}, id {one_line(str(example.id))}"
    return [heading, *wrapped(example.excerpt or "(nothing)", _INDENT)]
