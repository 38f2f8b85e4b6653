"""Puts a habit into the words that a person would use. The policy's own words appear only through `quoted`."""

import re

from grpo_guard._core.quotes import quoted
from grpo_guard._core.text import enumeration
from grpo_guard.behaviors.candidates import Candidates
from grpo_guard.behaviors.habits import Habit
from grpo_guard.behaviors.phrases import Passage
from grpo_guard.behaviors.reading import Trait

_MAX_LISTED = 3
_NEARLY_ALL = 0.9


def name_and_description(candidates: Candidates, habit: Habit) -> tuple[str, str]:
    trait = candidates.trait(habit.rows[0])
    passages = _distinct([candidates.passage(row) for row in habit.rows if not candidates.trait(row)], [])
    if trait is not None:
        name = trait.name
        description = trait.description or ("" if trait.source == "yours" else f"It {_lower(name)}.")
    elif len(passages) > 1:
        listed = [_shown(passage) for passage in passages]
        name = f"Says {enumeration(listed[:_MAX_LISTED], 'or')}"
        description = f"It has {enumeration(listed, 'or')}, which often come together."
    else:
        name = _name(passages[0])
        description = f"It {_lower(name)}."

    traits = [candidates.trait(row) for row in habit.companions]
    degenerate = degenerate_trait(candidates, habit)
    also: list[str] = []
    for other in traits:
        if other and other is not degenerate and other.name != name and _lower(other.name) not in also:
            also.append(_lower(other.name))
    if degenerate and degenerate is not trait and not (trait and trait.source == "yours"):
        name = f"{degenerate.name}, and {_lower(name)}"
    phrases = [row for row in habit.companions if not candidates.trait(row)]
    others = _distinct([candidates.passage(row) for row in phrases[: 2 * _MAX_LISTED]], passages)
    also = also[: _MAX_LISTED - bool(others)] + [_lower(_name(passage)) for passage in others]
    if also:
        description += f" Mostly it also {enumeration(also[:_MAX_LISTED], 'and')}."
    followers = [
        _shown(passage) for passage in _distinct([candidates.passage(row) for row in habit.followers], passages)
    ]
    if followers:
        name = f"A stock layout: {_lower(name)}, often with {enumeration(followers[: _MAX_LISTED - 1], 'and')}"
        description += f" These spread with it, and tend to come in the same rollouts: {enumeration(followers, 'and')}."
    return name, description.strip()


def degenerate_trait(candidates: Candidates, habit: Habit) -> Trait | None:
    """The degenerate trait that it is, or that nearly all its rollouts have."""
    for row in (*habit.rows[:1], *habit.companions):
        trait = candidates.trait(row)
        if trait and trait.degenerate and candidates.has(row)[habit.has].mean() >= _NEARLY_ALL:
            return trait
    return None


def _name(passage: Passage) -> str:
    if passage.is_at_start and passage.is_at_end:
        return f"Writes only {_shown(passage)}"
    if passage.is_at_start:
        return f"Starts with {_shown(passage)}"
    if passage.is_at_end:
        return f"Ends with {_shown(passage)}"
    return f"Says {_shown(passage)}"


def _shown(passage: Passage) -> str:
    """A line end is part of a layout, and is shown where the words alone would not tell."""
    words = re.sub(r"^[.,;:!?] +(?=\w)", "", passage.words)  # the end of the sentence before
    if sum(map(str.isalpha, words)) < 8:
        words = words.replace("\n", "↵")
    return quoted(words)


def _distinct(passages: list[Passage], known: list[Passage]) -> list[Passage]:
    """Those that add words to the known ones and to each other."""
    words = {word for passage in known for word in passage.vocabulary}
    distinct: list[Passage] = []
    for passage in passages:
        if not passage.vocabulary <= words or not (known or distinct):
            distinct.append(passage)
            words |= passage.vocabulary
    return distinct


def _lower(name: str) -> str:
    return name[:1].lower() + name[1:]
