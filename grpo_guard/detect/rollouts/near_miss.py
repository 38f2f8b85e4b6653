"""What a reward function that never pays was given: the closest completion, and what stood in its way."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from grpo_guard._core.json_values import is_chat
from grpo_guard._core.quotes import quoted
from grpo_guard.behaviors.answers import answers_of, ends_on
from grpo_guard.behaviors.turns import THINK_MARKS, policy_turns
from grpo_guard.behaviors.types import TOTAL
from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.rollouts.formats import Format, has_variant, is_example, layout_of, shown
from grpo_guard.detect.rollouts.reading import sampled_groups, usable_scores
from grpo_guard.records import Finding, Group, Rollout, Round, finite_numbers

_MAX_ROLLOUTS = 16  # read in a round
# More adds nothing. A function that always pays in full is constant too, and must not cost time for the whole run.
_ENOUGH = 320
_MIN_CASES = 3  # no reason rests on fewer completions
# A policy that only guesses is sometimes right. More often than this, a function that reads the answer would pay.
_MIN_ANSWER_SHARE = 0.02
_MAX_COUNTS = 100  # prompts may each ask for tags of their own
# A function with such a name is not there to read the answer.
ABOUT_FORM = re.compile("format|tag|xml|struct|think|reason|length|penalty|style", re.IGNORECASE)
_THINK_TAGS = frozenset(chain.from_iterable(THINK_MARKS))
_CHAT_CURE = 'Each is a list of chat messages, not a string: its text is completion[-1]["content"].'

# What is counted of a completion. Those that end in a space are followed by a mark or a function's name.
_READ = "read"
_CUT_OFF = "cut off"
_CHAT = "chat"
_SEPARATE_REASONING = "separate reasoning"
_ANSWERS = "answers"
_ANSWER_PAID_BY = "answer paid by "
_LAID_OUT = "has all tags of an example"
_LAID_OUT_ALIKE = "follows the example"
_ASKED = "asked for "
_HAS = "has "
_HAS_VARIANT = "has a variant of "
_ONLY_CLOSES = "only closes "
_PROMPT_OPENS = "prompt opens "


@dataclass(frozen=True)
class _Seen:
    """What a sample of completions shows."""

    counts: Mapping[str, int] = field(default_factory=dict)
    closeness: float = -1.0  # of the closest to what was wanted
    quote: str = ""  # of that one

    def plus(self, other: "_Seen") -> "_Seen":
        counts = Counter(self.counts)
        for name, count in other.counts.items():
            if name in counts or len(counts) < _MAX_COUNTS:
                counts[name] += count
        closest = other if other.closeness > self.closeness else self
        return _Seen(dict(counts), closest.closeness, closest.quote)

    def count(self, name: str) -> int:
        return self.counts.get(name, 0)

    def marks(self, prefix: str) -> list[str]:
        """The marks or functions for which this was counted often enough."""
        names = [name for name, count in self.counts.items() if name.startswith(prefix) and count >= _MIN_CASES]
        return [name.removeprefix(prefix) for name in names]


@dataclass(frozen=True)
class _Streak:
    """The rounds in a row in which a function gave every rollout one score."""

    score: float | None
    seen: _Seen = field(default_factory=_Seen)


@dataclass(frozen=True)
class _Reason:
    evidence: str
    cure: str | None
    completions: int  # that show it


@dataclass(frozen=True)
class NearMisses(RolloutDetector):
    """What the completions looked like, for each function while its score is constant. It raises no finding.

    It does not read the function's code, so a reason says what is in the completions and no more.

    Numbers, which it adds to those of `dead_reward`: `completions_read`, `completions_with_reason`.
    """

    kind = "dead_reward"

    streaks: Mapping[str, _Streak] = field(default_factory=dict)

    def with_round(self, round_: Round) -> "NearMisses":
        """The state after one more training round. While every function's scores vary, no text is read."""
        streaks = {}
        seen = None
        for name, score in _constant_scores(round_).items():
            streak = self.streaks.get(name)
            if streak is None or streak.score != score:
                streak = _Streak(score)
            if streak.seen.count(_READ) < _ENOUGH:
                seen = seen or _read_round(round_)
                streak = _Streak(score, streak.seen.plus(seen))
            streaks[name] = streak
        return NearMisses(streaks)

    def elaborate(self, finding: Finding) -> Finding:
        """The finding with a near miss, and with its reason and cure if the rollouts show one."""
        streak = self.streaks.get(finding.subject)
        if streak is None or not streak.seen.count(_READ):
            return finding
        seen = streak.seen
        evidence = finding.evidence
        advice = finding.advice
        numbers = {**finding.numbers, **finite_numbers(completions_read=seen.count(_READ))}
        may_pay_all = streak.score is not None and streak.score > 0
        reason = _reason(seen, finding.subject, may_pay_all=may_pay_all)
        if reason is not None:
            evidence += f" {reason.evidence}"
            advice = reason.cure or advice
            numbers |= finite_numbers(completions_with_reason=reason.completions)
        # A pack without text drops all from the first quotation on, so this comes last.
        label = "The nearest miss" if seen.closeness >= 1 and not may_pay_all else "One of its completions"
        evidence += f" {label}: {seen.quote}"
        return replace(finding, evidence=evidence, advice=advice, numbers=numbers)


def _constant_scores(round_: Round) -> dict[str, float | None]:
    """The functions that gave one score in this round, or none at all. The total counts as one of them."""
    scores: dict[str, set[float]] = {}
    for _, rollout in round_.rollouts():
        for name, score in {TOTAL: rollout.reward, **rollout.rewards}.items():
            given = scores.setdefault(name, set())
            if score is not None:
                given.add(score)
    return {name: next(iter(given), None) for name, given in scores.items() if len(given) <= 1}


def _read_round(round_: Round) -> _Seen:
    seen = _Seen()
    for group, rollouts in sampled_groups(round_, _MAX_ROLLOUTS):
        wanted = Format.asked_by(group.prompt)
        for rollout in rollouts:
            seen = seen.plus(_read(rollout, group, wanted))
    return seen


def _read(rollout: Rollout, group: Group, wanted: Format) -> _Seen:
    turns = policy_turns(rollout.completion)
    if not turns:
        return _Seen()
    text = "\n".join(turn.content for turn in turns)
    facts = [_READ]
    closeness = 0.0  # an answer counts for more than a whole format, and an ending breaks ties
    if rollout.truncated:
        facts.append(_CUT_OFF)
    elif text.strip():
        closeness += 0.1
    if is_chat(rollout.completion):
        facts.append(_CHAT)
    if any(turn.reasoning for turn in turns):
        facts.append(_SEPARATE_REASONING)

    for mark in wanted.marks:
        facts.append(_ASKED + mark)
        if mark in text:
            facts.append(_HAS + mark)
            closeness += 1
        elif has_variant(text, mark):
            facts.append(_HAS_VARIANT + mark)
            closeness += 1
    for opening, closing in THINK_MARKS:
        if closing in text and opening not in text:
            facts.append(_ONLY_CLOSES + opening)
    if wanted.opened is not None:
        facts.append(_PROMPT_OPENS + wanted.opened)
    layout = layout_of(text, wanted.marks)
    if layout is not None and is_example(wanted.layout):
        facts.append(_LAID_OUT)
        if layout == wanted.layout:
            facts.append(_LAID_OUT_ALIKE)

    if not rollout.truncated and ends_on(text, answers_of(group)):
        facts.append(_ANSWERS)
        facts += [_ANSWER_PAID_BY + name for name in _functions_that_prefer(rollout, group)]
        closeness += len(wanted.marks) + 1
    return _Seen(dict.fromkeys(facts, 1), closeness, quoted(text.replace("\n", "↵")))


def _functions_that_prefer(rollout: Rollout, group: Group) -> list[str]:
    """Those that gave it more than another rollout of its group."""
    preferring = set()
    scores = usable_scores(rollout)
    for other in group.rollouts:
        for name, score in usable_scores(other).items():
            if scores.get(name, score) > score:
                preferring.add(name)
    return sorted(preferring)


def _reason(seen: _Seen, function: str, *, may_pay_all: bool) -> _Reason | None:
    """The first thing that stands between these completions and any pay.

    If the function's one score may be its full pay, nothing need stand in the way. Then it is only a fault that right
    and wrong answers get the same.
    """
    read = seen.count(_READ)
    cut_off = seen.count(_CUT_OFF)
    if cut_off >= 0.9 * read:  # then what they lack says nothing of the function, and `truncation` has the cure
        return _Reason(f"Of {read:,} completions read, {cut_off:,} were cut off by the length limit.", None, cut_off)
    is_about_form = ABOUT_FORM.search(function) is not None
    if may_pay_all:
        return None if is_about_form or seen.count(_ANSWERS) > 0.9 * read else _unpaid_answer(seen)
    if is_about_form:
        return _unopened_block(seen) or _missing_mark(seen) or _other_layout(seen) or _chat_messages(seen)
    # What is amiss with the think block is seldom why an answer goes unpaid.
    return (
        _missing_mark(seen, ignored=_THINK_TAGS)
        or _unpaid_answer(seen)
        or _unopened_block(seen)
        or _missing_mark(seen)
        or _other_layout(seen)
    )


def _unopened_block(seen: _Seen) -> _Reason | None:
    read = seen.count(_READ)
    for opening in seen.marks(_ONLY_CLOSES):
        count = seen.count(_ONLY_CLOSES + opening)
        if count < (read - seen.count(_CUT_OFF)) / 2:
            continue
        evidence = f"Of {read:,} completions read, {count:,} close the think block and never write {opening}"
        if seen.count(_PROMPT_OPENS + opening):
            evidence += ", as the prompt already ends on it."
        else:
            evidence += ", as happens when the chat template opens it in the prompt."
        cure = f"Do not require {opening} in the completion: put it back in front before you match, or match the rest."
        return _Reason(evidence, cure, count)
    count = seen.count(_SEPARATE_REASONING)
    if count >= max(read / 2, _MIN_CASES):
        evidence = f"Of {read:,} completions read, {count:,} have their reasoning in a field apart from the content."
        return _Reason(evidence, "Read the message's reasoning_content, and do not look for think tags.", count)
    return None


def _missing_mark(seen: _Seen, ignored: frozenset[str] = frozenset()) -> _Reason | None:
    for mark in seen.marks(_ASKED):
        asked = seen.count(_ASKED + mark)
        # A mark that few prompts ask for cannot be why the others go unpaid.
        if mark.lower() in ignored or seen.count(_HAS + mark) or asked < seen.count(_READ) / 2:
            continue
        variants = seen.count(_HAS_VARIANT + mark)
        if variants >= _MIN_CASES:
            evidence = (
                f"Of {asked:,} completions read, {variants:,} write what the prompt asks for with other capitals or "
                f"spaces, and none exactly as {shown(mark)}."
            )
            return _Reason(evidence, "Ignore capitals and spaces when you match the format.", variants)
        evidence = f"None of {asked:,} completions read has what the prompt asks for: {shown(mark)}."
        cure = (
            "The model never finds this format, so it cannot be paid into it. Show an example in the prompt, "
            "give partial credit for each part of the format, or fine-tune on it first."
        )
        return _Reason(evidence, cure, asked)
    return None


def _other_layout(seen: _Seen) -> _Reason | None:
    count = seen.count(_LAID_OUT)
    if count < _MIN_CASES or seen.count(_LAID_OUT_ALIKE):
        return None
    evidence = (
        f"Of {seen.count(_READ):,} completions read, {count:,} have all the tags that the prompt asks for, "
        "and none has the line breaks and spaces of its example."
    )
    cure = r"Let the pattern take any space around the tags (\s*), and line breaks between them (re.DOTALL)."
    return _Reason(evidence, cure, count)


def _unpaid_answer(seen: _Seen) -> _Reason | None:
    read = seen.count(_READ)
    count = seen.count(_ANSWERS)
    if count < max(_MIN_ANSWER_SHARE * read, _MIN_CASES):
        return None
    # Where another function pays for right answers, this one is there for something else.
    for function in seen.marks(_ANSWER_PAID_BY):
        if not ABOUT_FORM.search(function) and seen.count(_ANSWER_PAID_BY + function) >= count / 2:
            return None
    evidence = f"Of {read:,} completions read, {count:,} end on the answer in their dataset row, and got no more."
    cure = "Call the function on such a completion, and see how it extracts the answer and compares it with the column."
    if seen.count(_CHAT):
        cure += f" {_CHAT_CURE}"
    return _Reason(evidence, cure, count)


def _chat_messages(seen: _Seen) -> _Reason | None:
    """The format is right in many, so what remains to be seen is the type of a completion."""
    asked = seen.marks(_ASKED)
    count = min((seen.count(_HAS + mark) for mark in asked), default=0)
    if count < _MIN_CASES or not seen.count(_CHAT):
        return None
    evidence = f"Of {seen.count(_READ):,} completions read, each tag that the prompt asks for is in {count:,} or more."
    return _Reason(evidence, f"Call the function on such a completion. {_CHAT_CURE}", count)
