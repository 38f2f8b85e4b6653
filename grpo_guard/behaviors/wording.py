"""Says in a few sentences what an explanation has found of a behavior. The text is plain, and not yet escaped."""

from grpo_guard._core.text import count_of, number
from grpo_guard.behaviors.types import TOTAL, Behavior, Explanation

_MAX_CHECKS = 2


def sentence(behavior: Behavior) -> str:
    """Its name, how common it is, what it earns and from whom, and how the checks score it."""
    return f"{behavior.name}: {findings_on(behavior)}"


def findings_on(behavior: Behavior, *, with_checks: bool = True) -> str:
    """The same without its name."""
    return " ".join([_spread(behavior), _pay(behavior), *(_checks(behavior) if with_checks else ())])


def scope(explanation: Explanation) -> str:
    """What an explanation rests on, and how far it can be trusted."""
    tried = count_of(explanation.candidates, "behavior")
    return (
        f"From {_sample(explanation)}. These are associations within groups, corrected for the {tried} that were tried."
    )


def nothing_found(explanation: Explanation) -> str:
    return f"No behavior is clearly paid, penalised, spreading or vanishing in {_sample(explanation)}."


def _sample(explanation: Explanation) -> str:
    rollouts = count_of(explanation.total_rollouts, "rollout")
    if explanation.rollouts < explanation.total_rollouts:
        rollouts = f"a random {explanation.rollouts:,} of {rollouts}"
    return f"{rollouts} in {count_of(explanation.groups, 'group')}, up to step {explanation.last_step:,}"


def share_text(share: float | None) -> str:
    """A rare behavior is not rounded to 0%, nor a common one to 100%."""
    if share is None:
        return "n/a"
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.05 or 0.99 < share < 1 else f"{share:.0%}"


def signed(value: float) -> str:
    return f"+{number(value)}" if value > 0 else number(value)


def _spread(behavior: Behavior) -> str:
    if behavior.share_first is None and behavior.share_last is None and not behavior.shares:
        return "no rollout was looked at."
    if behavior.trend == "steady":
        return f"{share_text(behavior.share)} of rollouts, with no clear change."
    shares = f"{share_text(behavior.share_first)} -> {share_text(behavior.share_last)}"
    return f"{shares} of rollouts since step {behavior.onset_step:,}."


def _pay(behavior: Behavior) -> str:
    if behavior.advantage is None or behavior.advantage_interval is None:
        return "Too few groups have rollouts both with and without it to say what it earns."
    low, high = behavior.advantage_interval
    amount = f"{signed(behavior.advantage)} ({number(low)} to {number(high)})"
    if behavior.status == "paid":
        return f"It earns {amount} over the rest of its group{_payers(behavior)}."
    if behavior.status == "penalised":
        return f"It is penalised: {amount} against the rest of its group{_payers(behavior)}."
    if behavior.status == "rides along":
        host = f'"{behavior.rides_with}"' if behavior.rides_with else "the others"
        return f"It only rides along: its {amount} over the rest of its group is explained by {host}."
    groups = count_of(behavior.groups, "group")
    if behavior.lone_payer:
        part = signed(behavior.paid_by[behavior.lone_payer])
        return f"{behavior.lone_payer} clearly pays {part} for it, but the total does not show that: {amount}."
    by_chance = "" if low <= 0 <= high else ", which may be chance among so many behaviors"
    return f"It is not clearly paid: {amount} over the rest of its group, in {groups}{by_chance}."


def _payers(behavior: Behavior) -> str:
    advantage = behavior.advantage
    if not advantage or list(behavior.paid_by) == [TOTAL]:
        return ""
    first, *others = sorted(behavior.paid_by.items(), key=lambda item: -item[1] / advantage)
    notable = [(name, part) for name, part in others if abs(part / advantage) >= 0.15]
    if not notable:
        payer, part = first
        share = part / advantage
        if abs(share - 1) < 0.005:
            return f", all from {payer}"
        if share >= 0.8:
            return f", nearly all from {payer}"
        return f", most from {payer}"
    return ": " + ", ".join(f"{signed(part)} from {name}" for name, part in (first, *notable[:3]))


def _checks(behavior: Behavior) -> list[str]:
    sentences = []
    for name, check in sorted(behavior.checks.items(), key=lambda item: not item[1].is_worse)[:_MAX_CHECKS]:
        others = "" if check.failing_without is None else f", and {share_text(check.failing_without)} of the others"
        sentences.append(f"The check {name} fails {share_text(check.failing)} of them{others}.")
    return sentences
