"""Every behavior that a study tries, as the rows of one sparse matrix with a column for each rollout."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo_guard._core.text import two_ends
from grpo_guard.behaviors.built_in import built_in_traits
from grpo_guard.behaviors.layouts import layout_traits
from grpo_guard.behaviors.phrases import HAS_NUMBER, MEANINGFUL, Passage, PhraseIndex, Text, passage_of
from grpo_guard.behaviors.reading import ReadGroup, Trait
from grpo_guard.stats.arrays import Flags, Floats
from grpo_guard.stats.repetition import sampled

# With fewer rollouts than these, no phrase could stand out from the thousands that are tried.
MIN_ROLLOUTS = 16
_MIN_PROMPTS = 12
# Of candidates that fit about equally well, the one that a person would put it as should name the habit.
_PREFERENCE = {"yours": 1.3, "built in": 1.15, "discovered": 1.1}
_LENGTH = 0.98  # any added words make a completion longer
_WITH_A_NUMBER = 0.85
_WITHOUT_MEANING = 0.7
# Above this share of the rollouts, a phrase such as "of the" only says that there is prose.
_MERE_PROSE = 0.1
_TEXTS_TO_SPELL = 32
_GROUPS_FOR_TOPIC = 40
_EXCERPT_CHARACTERS = 200


class Candidates:
    """First the user's behaviors, then the traits, then the phrases.

    Args:
        own: Which rollouts have each of the user's behaviors, by its name.
    """

    def __init__(self, groups: Sequence[ReadGroup], own: Mapping[str, Flags]) -> None:
        self.readings = [reading for group in groups for reading in group.readings]
        self.traits = [Trait(name, "", lambda _: False, source="yours") for name in own]
        flags = list(own.values())
        for trait in (*built_in_traits(groups), *layout_traits(self.readings)):
            has = np.fromiter(map(trait.test, self.readings), dtype=bool, count=len(self.readings))
            if has.any():
                self.traits.append(trait)
                flags.append(has)

        index = PhraseIndex([reading.text for reading in self.readings], MIN_ROLLOUTS)
        self._keys = index.keys
        members = [np.flatnonzero(has).astype(np.int32) for has in flags]
        self.counts: Floats = np.concatenate(([len(numbers) for numbers in members], index.counts)).astype(float)
        columns = np.concatenate([*members, index.texts])
        starts = np.concatenate(([0], np.cumsum(self.counts))).astype(np.int32)
        shape = (len(self.counts), len(self.readings))
        from scipy import sparse  # only now, as most commands never need it

        self.matrix = sparse.csr_matrix((np.ones(len(columns), dtype=np.float32), columns, starts), shape=shape)
        self._passages: dict[int, Passage] = {}
        self._is_general = self._with_many_prompts(groups)

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def is_trait(self) -> Flags:
        return np.arange(len(self)) < len(self.traits)

    @cached_property
    def has_meaning(self) -> Flags:
        """Whether each is more than marks, numbers and words such as "the"."""
        return np.concatenate((np.ones(len(self.traits), dtype=bool), self._keys & np.uint64(MEANINGFUL) > 0))

    @cached_property
    def preference(self) -> Floats:
        """A factor on each one's score. It is 0 for one that would tell a reader nothing."""
        phrases = np.where(self._keys & np.uint64(HAS_NUMBER), _WITH_A_NUMBER, 1.0)
        is_rare = self.counts[len(self.traits) :] < _MERE_PROSE * len(self.readings)
        phrases *= np.where(self._keys & np.uint64(MEANINGFUL), 1.0, _WITHOUT_MEANING * is_rare)
        phrases *= self._is_general[len(self.traits) :]
        return np.concatenate(
            ([_LENGTH if trait.family else _PREFERENCE[trait.source] for trait in self.traits], phrases)
        )

    def trait(self, row: int) -> Trait | None:
        """None for a candidate that is a phrase."""
        return self.traits[row] if row < len(self.traits) else None

    def clarity(self, row: int) -> float:
        """A factor on its rank. A phrase with one certain number is more often a right answer than a habit."""
        return 0.5 if not self.trait(row) and self.key(row) & HAS_NUMBER else 1.0

    def is_length(self, row: int) -> bool:
        return row < len(self.traits) and bool(self.traits[row].family)

    def key(self, row: int) -> int:
        """The hash of a candidate that is a phrase."""
        return int(self._keys[row - len(self.traits)])

    def has(self, row: int) -> Flags:
        """Whether each rollout has a candidate."""
        has = np.zeros(len(self.readings), dtype=bool)
        has[self._members(row)] = True
        return has

    def sums(self, values: Floats | Flags) -> Floats:
        """For each candidate, the sum of the values of the rollouts that have it."""
        return np.asarray(self.matrix @ values.astype(np.float32), dtype=float)

    def counts_by(self, parts: NDArray[np.intp], is_counted: Floats | Flags) -> Any:
        """A sparse matrix: how many rollouts of each part, such as a group, have each candidate."""
        return self.matrix @ type(self.matrix)((is_counted.astype(np.float32), (np.arange(len(parts)), parts)))

    def correlations(self, has: Flags) -> Floats:
        """The correlation of each candidate with a behavior, over the rollouts."""
        size, count = len(has), float(has.sum())
        spread = np.sqrt(self.counts * (size - self.counts) * count * (size - count))
        return np.asarray((size * self.sums(has) - self.counts * count) / np.maximum(spread, 1.0))

    def passage(self, row: int) -> Passage:
        """The words of a candidate that is a phrase, with those around it that its rollouts share."""
        if row not in self._passages:
            texts = [self.readings[number].text for number in sampled(self._members(row).tolist(), _TEXTS_TO_SPELL)]
            self._passages[row] = passage_of(self.key(row), texts)
        return self._passages[row]

    def excerpt(self, rows: Sequence[int], number: int) -> str:
        """Of one rollout: the part around the first of these phrases that it has, or else its two ends."""
        text = self.readings[number].text
        for row in rows:
            found = None if self.trait(row) else text.find(self.key(row))
            if found is not None:
                return text.around(found.start, _EXCERPT_CHARACTERS)
        return two_ends(text.text, _EXCERPT_CHARACTERS)

    def is_topic(self, row: int) -> bool:
        """Whether a phrase comes from its rollouts' prompts, so that it follows the dataset and not the policy."""
        if row < len(self.traits):
            return False
        words = self.passage(row).vocabulary
        in_prompts = []
        for numbers in (self._members(row), np.flatnonzero(~self.has(row))):
            questions = [self.readings[number].question for number in sampled(numbers.tolist(), _GROUPS_FOR_TOPIC)]
            found = [words <= set(Text(question, len(question)).tokens.tolist()) for question in questions]
            in_prompts.append(sum(found) / max(len(found), 1))
        return in_prompts[0] - in_prompts[1] >= 0.4

    def _with_many_prompts(self, groups: Sequence[ReadGroup]) -> Flags:
        """Whether each comes up for many prompts. In a run of several epochs, the right answer to one is paid too."""
        numbers: dict[object, int] = {}
        prompts = []
        for place, group in enumerate(groups):
            key = (group.readings[0].question or place, group.answers)
            prompts += [numbers.setdefault(key, len(numbers))] * len(group.readings)
        if len(numbers) == len(groups):
            return np.ones(len(self), dtype=bool)
        by_prompt = self.counts_by(np.array(prompts), np.ones(len(prompts)))
        prompts_of_each = np.diff(by_prompt.indptr)
        return np.asarray(prompts_of_each >= min(_MIN_PROMPTS, len(numbers) / 2))

    def _members(self, row: int) -> NDArray[np.int32]:
        return np.asarray(self.matrix.indices[self.matrix.indptr[row] : self.matrix.indptr[row + 1]])
