"""What the model learned: the behaviors that the run found, measured again on the pack's own rewards.

The run stores which rollouts of its sample have each behavior. From those marks and `rounds.jsonl` follow the shares,
the advantage and its interval. The marks themselves cannot be checked, since a pack lacks the text.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct, structs

from grpo_guard.proof.format1.evidence import LARGEST, ROUNDS, Evidence, Round
from grpo_guard.proof.format1.intervals import mean
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.reward import STRETCHES
from grpo_guard.proof.format1.schema import RECORDS, Count
from grpo_guard.proof.format1.wording import counted, line
from grpo_guard.proof.format2.figures import percent, signed, with_interval
from grpo_guard.proof.format2.schema import BadNews, Behavior, Learned

EXPLANATION = f"{RECORDS}/explanation.json"
MAX_PAYERS = 3

_Number = Annotated[float, Meta(gt=-LARGEST, lt=LARGEST)]
_Weight = Annotated[float, Meta(gt=0, lt=LARGEST)]
_Marked = list[tuple[bool, float]]  # of a group's rollouts: whether each has a behavior, and its reward


class _Stated(Struct):
    name: str
    status: str
    paid: bool
    trend: str = "steady"
    degenerate: bool = False
    share_first: _Number | None = None
    share_last: _Number | None = None
    advantage: float | None = None
    advantage_interval: tuple[float, float] | None = None
    paid_by: dict[str, float] = {}
    lone_payer: str | None = None


class _Marks(Struct):
    groups: list[tuple[Count, Count, _Weight]]  # round, position, and how many groups of the run it stands for
    signs: list[str]  # for each behavior, a word for each group: "1" has it, "0" lacks it, "?" was not looked at


class Explanation(Struct):
    """The content of `explanation.json`."""

    behaviors: list[_Stated]
    rollouts: Count
    total_rollouts: Count
    last_step: Count | None = None
    marks: _Marks | None = None


@dataclass(frozen=True)
class _Group:
    step: int
    weight: float
    rewards: list[float | None]


def read_explanation(evidence: Evidence) -> Explanation | None:
    if EXPLANATION not in evidence.contents.files:
        return None
    return document(evidence.contents, EXPLANATION, Explanation)


def what_was_learned(evidence: Evidence, explanation: Explanation | None) -> Learned:
    if explanation is None:
        return Learned((), "Not known: the run had too few rollouts with text for its behaviors to be studied.")
    sample = counted(explanation.total_rollouts, "rollout")
    if explanation.rollouts < explanation.total_rollouts:
        sample = f"a random {explanation.rollouts:,} of {sample}"
    sample += f", up to step {explanation.last_step or 0}"
    if not explanation.behaviors:
        nothing = f"The run found no behavior that is clearly paid, penalised, spreading or vanishing in {sample}."
        return Learned((), f"{nothing} That cannot be recomputed, as the pack lacks their text.")

    behaviors = [_as_stated(stated) for stated in explanation.behaviors]
    basis = f"These are associations within groups, in {sample}."
    marks = explanation.marks
    groups = _studied_groups(evidence, marks) if marks else None
    if marks is None or groups is None or not _fits(marks, groups, len(behaviors)):
        basis += " The records do not say which rollouts have each behavior, so no figure here can be recomputed."
        return Learned(tuple(behaviors), basis)
    basis += (
        " The shares, advantages and intervals are recomputed from the pack's rewards. Taken from the run, as the pack "
        "lacks the text: which rollouts have a behavior, its name, whether it counts as paid, and who pays for it."
    )
    measured = (_measured(each, signs.split(), groups) for each, signs in zip(behaviors, marks.signs, strict=True))
    return Learned(tuple(measured), basis)


def news(explanation: Explanation | None, learned: Learned) -> Iterator[BadNews]:
    for stated, behavior in zip(explanation.behaviors if explanation else (), learned.behaviors, strict=True):
        if not stated.degenerate:
            continue
        if stated.paid:
            payer = "The reward"
        elif stated.lone_payer is not None:
            payer = f"The reward function {line(stated.lone_payer, 100)}"
        else:
            continue
        text = f"{payer} pays for a degenerate behavior. {behavior.name}: {in_words(behavior)}"
        yield BadNews("behavior", text, rules_out_healthy=stated.trend != "vanishes")


def in_words(behavior: Behavior) -> str:
    """How common a behavior is, and what it earns."""
    shares = ["n/a" if share is None else percent(share) for share in (behavior.share_first, behavior.share_last)]
    text = f"{shares[0]} of rollouts in the first fifth of the run, and {shares[1]} in the last."
    if behavior.advantage is None or behavior.advantage_interval is None:
        return f"{text} Too few groups have rollouts both with and without it to say what it earns."
    amount = f"{with_interval(behavior.advantage, behavior.advantage_interval)} against the rest of its group"
    if behavior.status not in ("paid", "penalised"):
        how = "only rides along with another behavior" if behavior.status == "rides along" else "is not clearly paid"
        return f"{text} It {how}: {amount}."
    parts = sorted(behavior.paid_by.items(), key=lambda part: -abs(part[1]))[:MAX_PAYERS]
    payers = ", ".join(f"{signed(part)} from {name}" for name, part in parts if part)
    return f"{text} It is {behavior.status}: {amount}{'; ' if payers else ''}{payers}."


def _as_stated(stated: _Stated) -> Behavior:
    return Behavior(
        name=line(stated.name, 200),
        status=line(stated.status, 20),
        degenerate=stated.degenerate,
        share_first=stated.share_first,
        share_last=stated.share_last,
        advantage=stated.advantage,
        advantage_interval=stated.advantage_interval,
        paid=stated.paid,
        paid_by={line(name, 100): part for name, part in stated.paid_by.items()},
        recomputed=False,
    )


def _studied_groups(evidence: Evidence, marks: _Marks) -> list[_Group] | None:
    """In the order of the marks. None if the records lack one of them."""
    weights = {(index, position): weight for index, position, weight in marks.groups}
    found = {}
    for round_ in evidence.rows(ROUNDS, Round):
        for position, group in enumerate(round_.groups):
            place = (round_.index, position)
            if place in weights:
                found[place] = _Group(round_.step, weights[place], [rollout.reward for rollout in group.rollouts])
    if not found or len(found) < len(weights):
        return None
    return [found[index, position] for index, position, _ in marks.groups]


def _fits(marks: _Marks, groups: Sequence[_Group], behaviors: int) -> bool:
    sizes = [len(group.rewards) for group in groups]
    return len(marks.signs) == behaviors and all(list(map(len, signs.split())) == sizes for signs in marks.signs)


def _measured(behavior: Behavior, words: Sequence[str], groups: Sequence[_Group]) -> Behavior:
    first_step = min(group.step for group in groups)
    last_step = max(group.step for group in groups)
    fifth = (last_step - first_step) / STRETCHES
    marked = list(zip(words, groups, strict=True))
    advantage, interval = _advantage([_rewards(word, group) for word, group in marked])
    return structs.replace(
        behavior,
        share_first=_share([(word, group) for word, group in marked if group.step <= first_step + fifth]),
        share_last=_share([(word, group) for word, group in marked if group.step >= last_step - fifth]),
        advantage=advantage,
        advantage_interval=interval,
        recomputed=True,
    )


def _share(marked: Sequence[tuple[str, _Group]]) -> float | None:
    having = math.fsum(group.weight * word.count("1") for word, group in marked)
    lacking = math.fsum(group.weight * word.count("0") for word, group in marked)
    if not having + lacking:
        return None
    return having / (having + lacking)


def _rewards(word: str, group: _Group) -> _Marked:
    """Of the rollouts that were looked at, and have a reward that a trainer can use."""
    marked = []
    for sign, reward in zip(word, group.rewards, strict=True):
        if sign in "01" and reward is not None and abs(reward) < LARGEST:
            marked.append((sign == "1", reward))
    return marked


def _advantage(groups: Sequence[_Marked]) -> tuple[float | None, tuple[float, float] | None]:
    """The slope of a regression within groups, and Student's interval with the group as the unit of evidence."""
    from scipy.special import stdtrit

    spreads = []
    products = []
    for group in groups:
        having = [reward for has_it, reward in group if has_it]
        lacking = [reward for has_it, reward in group if not has_it]
        if having and lacking:
            spreads.append(len(having) * len(lacking) / len(group))
            products.append(spreads[-1] * (mean(having) - mean(lacking)))
    count = len(spreads)
    if count == 0:
        return None, None
    slope = math.fsum(products) / math.fsum(spreads)
    if count == 1:
        return slope, None
    misses = math.fsum((product - slope * spread) ** 2 for product, spread in zip(products, spreads, strict=True))
    error = math.sqrt(misses * count / (count - 1)) / math.fsum(spreads)
    margin = float(stdtrit(count - 1, 0.975)) * error
    return slope, (slope - margin, slope + margin)
