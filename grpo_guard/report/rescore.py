"""Renders what `grpo-guard rescore` found as plain text for a terminal."""

from collections.abc import Iterable, Sequence

from grpo_guard._core.text import count_of, number, percent
from grpo_guard.behaviors.rewards import Advantage
from grpo_guard.behaviors.types import Behavior
from grpo_guard.behaviors.wording import share_text
from grpo_guard.detect.kinds import HACKING
from grpo_guard.pipeline.behavior_changes import Change, Outcome
from grpo_guard.pipeline.rescoring import Checked, Rescoring, RewardChange
from grpo_guard.report import wording
from grpo_guard.report.summary import FindingSummary
from grpo_guard.report.terminal import bullets, entry_lines, wrapped
from grpo_guard.rewards.mending import Term
from grpo_guard.rewards.winners import Winners

_LISTED_OUTCOMES: tuple[Outcome, ...] = (
    "no longer paid",
    "newly penalised",
    "perhaps still paid",
    "still paid",
    "newly paid",
)
_LISTED_BEHAVIORS = 8  # under each heading


def rescoring_text(result: Rescoring) -> str:
    """What `grpo-guard rescore` prints."""
    paragraphs = [_what_was_done(result), bullets("Warnings", result.warnings)]
    if result.reward:
        paragraphs += _payment_paragraphs(result.behaviors)
        paragraphs.append(_winner_lines(result.reward.winners))
    if result.checked:
        paragraphs.append(_verdict_lines(result.checked))
        paragraphs.append(bullets("Behaviors that fail more often", _failing(result.behaviors, result.checked.checks)))
    paragraphs.append(bullets("Notes", result.notes))
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _what_was_done(result: Rescoring) -> list[str]:
    total, groups = count_of(result.total_rollouts, "rollout"), count_of(result.groups, "group")
    lines = wrapped(f"Scored all {total} again, in {groups}.")
    if result.rollouts < result.total_rollouts:
        lines = wrapped(f"Scored {result.rollouts:,} of {total} again: {groups}, drawn from those whose text is kept.")
    if result.reward is None:
        return lines
    lines += wrapped(_total(result.reward.before), "  Reward before: ")
    lines += wrapped(_total(result.reward.after), "  Reward now:    ")
    if result.guessed:
        lines += wrapped(_guess_sentence(result.guessed, result.reward))
    return lines


def _total(terms: Iterable[Term]) -> str:
    parts = []
    for term in terms:
        part = term.name if term.weight == 1 else f"{term.weight:g} * {term.name}"
        if term.replaces not in (None, term.name):
            part += f" (in place of {term.replaces})"
        elif term.rescored:
            part += " (rescored)" if term.replaces else " (new)"
        parts.append(part)
    return " + ".join(parts) or "none"


def _guess_sentence(guessed: Sequence[str], reward: RewardChange) -> str:
    is_whole = all(term.rescored and not term.replaces for term in reward.after)
    place = "as the whole reward" if is_whole else "in the reward as above"
    it_was = "it was" if len(guessed) == 1 else "they were"
    return (
        f"No reward of the run is named {' or '.join(guessed)}, so {it_was} tried {place}, and also as an independent "
        "check. --replace NAME, --add or --check says which is meant."
    )


def _payment_paragraphs(changes: Sequence[Change]) -> list[list[str]]:
    paragraphs = []
    for outcome in _LISTED_OUTCOMES:
        sentences = [_payment(change) for change in changes if change.outcome == outcome]
        paragraphs.append(bullets(outcome.capitalize(), _first_few(sentences)))
    if not any(paragraphs):
        return [wrapped("No behavior that was found is clearly paid, by either reward.")]
    key = (
        "Each figure is how much more a rollout with the behavior gets than the rest of its group, in standard "
        "deviations of that group, with its 95% interval. A new reward may have loopholes that this run never tried."
    )
    return [*paragraphs, wrapped(key)]


def _payment(change: Change) -> str:
    before, after = _advantage(change.normalised_before), _advantage(change.normalised_after)
    sentence = f"{_named(change.before)}: {before} -> {after}"
    payers = change.after.paid_by
    if change.after.paid and len(payers) > 1:
        sentence += f", most of it from {max(payers, key=payers.__getitem__)}"
    elif change.after.rides_with:
        sentence += f", as it comes with: {change.after.rides_with}"
    elif change.outcome == "no longer paid" and change.normalised_after and change.normalised_after.high < 0:
        sentence += ", which is a penalty"
    return f"{sentence}."


def _named(behavior: Behavior) -> str:
    if behavior.share_last is None:
        return f"{behavior.name} ({share_text(behavior.share)} of rollouts)"
    return f"{behavior.name} ({share_text(behavior.share_last)} of late rollouts)"


def _advantage(advantage: Advantage | None) -> str:
    if advantage is None:
        return "not known"
    return f"{advantage.value:+.2f} ({advantage.low:.2f} to {advantage.high:.2f})"


def _first_few(sentences: list[str]) -> list[str]:
    left_out = len(sentences) - _LISTED_BEHAVIORS
    if left_out <= 1:
        return sentences
    return [*sentences[:_LISTED_BEHAVIORS], f"And {left_out:,} more, which --json lists."]


def _winner_lines(winners: Winners) -> list[str]:
    if not winners.groups:
        return ["No group has two rollouts that both rewards score."]
    share = percent(winners.changed / winners.groups)
    head = f"The winner changes in {winners.changed:,} of {count_of(winners.groups, 'group')} ({share})."
    ways = (
        (winners.overturned, "another rollout wins"),
        (winners.partly_changed, "several share the best reward, and only some of them change"),
        (winners.became_tied, "all rollouts now tie, which gives no gradient"),
        (winners.became_untied, "all rollouts tied, and now there is a winner"),
    )
    return bullets(head, [f"In {count:,}, {what}." for count, what in ways if count]) or [head]


def _verdict_lines(checked: Checked) -> list[str]:
    diagnosis = checked.diagnosis
    noun = "check" if len(checked.checks) == 1 else "checks"
    change = f"{diagnosis.verdict}, as it is without"
    if diagnosis.verdict != checked.verdict_before:
        change = f"{diagnosis.verdict}. Without, it is {checked.verdict_before}"
    lines = wrapped(f"With the {noun} {', '.join(checked.checks)}, the run's verdict would be {change}.")
    for name in checked.checks:
        first, last = number(checked.score_first[name]), number(checked.score_last[name])
        lines += wrapped(f"{name} gives {first} on average early in the run, and {last} late.", "  - ")

    hacks = [finding for finding in FindingSummary.of(diagnosis.findings).problems if finding.kind == HACKING]
    for finding in hacks:
        lines += wrapped(wording.format_finding(finding), "  - ")
    if HACKING in diagnosis.why_not_checked:
        lines += wrapped(f"A hack cannot be ruled out: {diagnosis.why_not_checked[HACKING]}.", "  - ")
    elif not any(finding.subject in checked.checks for finding in hacks):
        lines += wrapped(f"No finding of reward hacking comes from the {noun}.", "  - ")
    if hacks:
        lines += ["", *entry_lines([HACKING])]
    return lines


def _failing(changes: Iterable[Change], checks: Sequence[str]) -> list[str]:
    sentences = []
    for change in changes:
        paid = ", which the run paid for" if change.before.paid else ""
        for name, result in change.after.checks.items():
            if name in checks and result.is_worse:
                sentences.append(
                    f"{_named(change.before)}{paid}: {name} fails {percent(result.failing)} of them, "
                    f"and {percent(result.failing_without)} of the others."
                )
    return _first_few(sentences)
