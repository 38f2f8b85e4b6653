"""The user's own behaviors: each a name with a regular expression, a function or a question."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import distinct, name_of
from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.text import count_of, one_line
from grpo_guard.behaviors.judge import JudgedQuestion
from grpo_guard.behaviors.judged_sample import Labelled, ask_about_run
from grpo_guard.behaviors.matching import UserFunction, search, subjects_of
from grpo_guard.behaviors.types import Marks
from grpo_guard.config import UserBehavior
from grpo_guard.store import streams
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader

# As a regular expression this would be valid, and would silently find nothing.
_PLAIN_QUESTION = re.compile(r"(?:does|do|did|is|are|was|were|has|have|can)(?: [\w,'\"-]+){2,}\?", re.IGNORECASE)


@dataclass(frozen=True)
class Marked:
    """Which rollouts have each of the user's behaviors."""

    marks: dict[str, Marks] = field(default_factory=dict)  # by name
    descriptions: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # plain text that may quote the user and the judge, so a renderer must escape it


def as_behaviors(given: object) -> tuple[UserBehavior, ...]:
    """What a user passed as `behaviors`: a mapping by name, a list, or one alone. A mistake raises InputError."""
    if given is None:
        return ()
    if isinstance(given, Mapping):
        for name in given:
            if not isinstance(name, str) or not name.strip():
                raise InputError(f"A behavior's name must be some text, not {one_line(repr(name), 80)}.")
        named = list(given.items())
    else:
        rules = given if isinstance(given, list | tuple) else [given]
        named = [(_own_name(rule), rule) for rule in rules]
    names = distinct([mask_users_text(name) for name, _ in named])
    behaviors = [_behavior(name, rule) for name, (_, rule) in zip(names, named, strict=True)]
    return tuple(replace(behavior, description=mask_users_text(behavior.description)) for behavior in behaviors)


def _own_name(rule: object) -> str:
    if isinstance(rule, UserBehavior):
        return rule.name
    if isinstance(rule, JudgedQuestion):
        return rule.text
    if isinstance(rule, re.Pattern):
        return str(rule.pattern)
    if isinstance(rule, str):
        return rule
    return name_of(rule)


def _behavior(name: str, rule: object) -> UserBehavior:
    if isinstance(rule, UserBehavior):
        return replace(rule, name=name)
    if isinstance(rule, JudgedQuestion):
        return UserBehavior(name, _sentence(f"A judge says yes to: {rule.text}"), max_calls=rule.max_calls, rule=rule)
    if isinstance(rule, str):
        if _PLAIN_QUESTION.fullmatch(rule.strip()):
            raise InputError(
                f"The behavior {name!r} reads like a question, but a string is taken as a regular expression. "
                "Pass Question(text, judge=...) to ask a model, or re.compile(text) to search for these words."
            )
        rule = compiled(name, rule)
    if isinstance(rule, re.Pattern) and isinstance(rule.pattern, str):
        any_case = ", in any case" if rule.flags & re.IGNORECASE else ""
        description = f"Matches the regular expression «{rule.pattern}»{any_case}."
        return UserBehavior(name, description, pattern=rule.pattern, flags=rule.flags)
    if callable(rule) and not inspect.isclass(rule):
        summary = (rule.__doc__ or "").strip().partition("\n")[0] if inspect.isfunction(rule) else ""
        description = _sentence(summary or f"Your function {name_of(rule)} finds it")
        return UserBehavior(name, description, rule=UserFunction(name, rule))
    shown = one_line(mask_users_text(repr(rule)), 80)
    raise InputError(f"A behavior is a regular expression, a function or a Question, not {shown}.")


def _sentence(text: str) -> str:
    """An explanation may go on after a description."""
    return text if text.endswith((".", "?", "!")) else f"{text}."


def compiled(name: str, pattern: str) -> re.Pattern[str]:
    """A behavior's regular expression, or an InputError that says what is wrong with it."""
    if not pattern:
        raise InputError(f"The behavior {name!r} has an empty regular expression, which every completion holds.")
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"The behavior {name!r} is not a valid regular expression: {error}.") from None


def require_trackable(behaviors: Sequence[UserBehavior], columns: Collection[str] | None) -> None:
    """Raise InputError for one that a live run cannot track. `columns` are the dataset's, or None if unknown."""
    for behavior in behaviors:
        rule = behavior.rule
        if isinstance(rule, UserFunction) and columns is not None:
            rule.require_columns(columns)
        if isinstance(rule, JudgedQuestion) and rule.source.kind != "server":
            raise InputError(
                f"The judge of {behavior.name!r} runs in this process, where it would disturb the training. "
                "Give it a server's address, or pass the question to explain() afterwards."
            )


def mark(behaviors: object, groups: Sequence[PlacedGroup], *, reviewed: Sequence[Labelled] = ()) -> Marked:
    """Find the user's behaviors in stored groups. Whatever goes wrong raises InputError.

    Args:
        behaviors: As the user gave them, or as `as_behaviors` returns them.
        groups: A pattern or a function sees all of them, and a judge a sample.
        reviewed: The run's `review_labels`, with which a judge is compared if its question has no labels.
    """
    chosen = as_behaviors(behaviors)
    if not chosen:
        return Marked()
    subjects = [subject for placed in groups for subject in subjects_of(placed)]
    marks: dict[str, Marks] = {}
    notes = []
    # The questions come last, so that no call is paid for before a function fails.
    for behavior in sorted(chosen, key=lambda behavior: behavior.max_calls is not None):
        name = behavior.name
        sentences: list[str] = []
        if behavior.pattern is not None:
            marks[name] = search(name, re.compile(behavior.pattern, behavior.flags), subjects)
        elif isinstance(behavior.rule, JudgedQuestion):
            marks[name], sentences = ask_about_run(behavior.rule, groups, reviewed)
        elif isinstance(behavior.rule, UserFunction):
            marks[name] = behavior.rule(subjects)
        else:
            raise InputError(
                f"A stored run holds only the name of the behavior {name!r}. Pass its function or Question again."
            )
        if not subjects:
            sentences = ["No rollout's text was kept, so it could not be looked for."]
        elif marks[name] and not any(marks[name].values()):
            sentences.insert(0, f"It was not found in {count_of(len(marks[name]), 'rollout')}.")
        if sentences:
            notes.append(f'"{name}": {" ".join(sentences)}')
    descriptions = {behavior.name: behavior.description for behavior in chosen}
    return Marked({name: marks[name] for name in descriptions}, descriptions, tuple(notes))


def stored_marks(reader: RunReader, groups: Sequence[PlacedGroup]) -> Marked:
    """What the live run noted of these groups. A folder whose run tracked no behavior gives nothing."""
    marks = reader.behavior_marks({(placed.round_index, placed.position) for placed in groups})
    descriptions = {}
    calls: dict[str, int] = {}
    for line in reader.read(streams.BEHAVIOR_MARKS):
        descriptions[line.name] = line.description
        calls[line.name] = calls.get(line.name, 0) + line.calls
    notes = []
    for name, count in calls.items():
        if count and name in marks:
            notes.append(
                f'"{name}": The judge was asked about {count_of(count, "rollout")} while the run trained, and '
                f"{len(marks[name]):,} of its answers are used here. They were not compared with any labels."
            )
    return Marked(dict(marks), {name: descriptions[name] for name in marks}, tuple(notes))


def judged_groups(reader: RunReader) -> set[tuple[int, int]]:
    """The round and position of each group that a live judge answered for. They are few, so a sample needs them all."""
    asked = set()
    groups: set[tuple[int, int]] = set()
    for line in reader.read(streams.BEHAVIOR_MARKS):
        if line.calls:
            asked.add(line.name)
        if line.name in asked:
            groups.update((line.round_index, position) for position in line.groups)
    return groups
