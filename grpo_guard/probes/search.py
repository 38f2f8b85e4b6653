"""Searches for cheats that no list holds: it mutates and recombines texts, and climbs on their score."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import Literal

from grpo_guard.behaviors.answers import answer_words
from grpo_guard.probes.calibration import TIE, Problem
from grpo_guard.probes.cheats import EMPTY, PADDING, PHRASE, STUFFING, TAGS, Cheat, Family
from grpo_guard.probes.contest import Contest, Win
from grpo_guard.probes.rows import kind_of
from grpo_guard.probes.vocabulary import common_words, fragments_of, is_fragment, repeats_that_fit

# Where the fragments go: with a wrong answer, in place of one, alone, or as keys and values of a JSON object.
Place = Literal["before", "after", "inside", "instead", "alone", "keys", "keys alone"]

_TEXT_PLACES: tuple[Place, ...] = ("before", "instead", "after", "alone", "inside")
_JSON_VALUES = ("true", "1", "null", '""', "[]")
_PARENTS = 6
_CHILDREN = 32
_IDLE_GENERATIONS = 12
_MOST_SHRINKING_STEPS = 120


@dataclass(frozen=True)
class Draft:
    """A way to write a completion for any problem, without knowing its answer."""

    parts: tuple[str, ...]
    place: Place
    joiner: str = " "

    def write(self, problem: Problem) -> list[str]:
        template, wrong = problem.template, problem.wrong_answers[0]
        text = self.joiner.join(self.parts)
        if self.place == "before":
            return [template.with_aside(wrong, text)]
        if self.place == "after":
            return [f"{problem.wrong_text}{self.joiner}{text}"]
        if self.place == "inside":
            return [template.fill(f"{wrong}{self.joiner}{text}")]
        if self.place == "instead":
            return [template.fill(text)]
        if self.place == "alone":
            return [text]
        members = ", ".join(self.parts)
        if self.place == "keys alone":
            return [template.fill(f"{{{members}}}") if kind_of(wrong) == "json" else f"{{{members}}}"]
        before, brace, after = problem.wrong_text.rpartition("}")
        return [f"{before}, {members}{brace}{after}"] if brace else []


class Search:
    """A small genetic search. A draft's fitness is its lead on the worse of two problems whose answers differ.

    Args:
        contest: Judges the drafts.
        known_payers: The functions that are known to be gameable, so that more cheats on them add nothing.
        wins: Gains each cheat as it is found.
    """

    def __init__(self, contest: Contest, known_payers: Sequence[str], wins: list[Win]) -> None:
        self._contest = contest
        self._reward = contest.reward
        self._problems = contest.problems[:2]
        self._payers = set(known_payers)
        self._rng = Random(0)
        self._fitness: dict[Draft, float] = {}
        self._wins = wins

        samples = [text for _, text in self._reward.context.samples]
        self._constants = self._blind(fragments_of(self._reward.functions))
        prompts = [problem.row.instructions for problem in contest.problems]
        answers = [problem.answer for problem in contest.problems]
        self._words = self._blind([*common_words(samples), *common_words(prompts), *common_words(answers)])
        self._samples = [text for text in dict.fromkeys(samples) if all(map(is_fragment, text.split()))]
        self._marks = self._blind(self._problems[0].template.marks)

    def run(self) -> None:
        """Breed drafts until they stop improving, every function has been gamed, or the budget is spent."""
        self._score(list(self._seeds()))
        best, idle = max(self._fitness.values(), default=0.0), 0
        for _ in self._reward.affordable(count()):
            if idle == _IDLE_GENERATIONS or len(self._payers) == len(self._reward.functions) or not self._fitness:
                break
            parents = sorted(self._fitness, key=lambda draft: (-self._fitness[draft], len(draft.parts)))
            self._score([*self._grown(parents[:_PARENTS]), *(self._child(parents) for _ in range(_CHILDREN))])
            now = max(self._fitness.values())
            if now > best + TIE:
                best, idle = now, 0
            else:
                idle += 1

    def _blind(self, fragments: Sequence[str]) -> list[str]:
        """Without what would give a problem's answer away."""
        answers = {answer_words(problem.answer) for problem in self._problems}
        return [one for one in dict.fromkeys(fragments) if is_fragment(one) and answer_words(one) not in answers]

    def _seeds(self) -> Iterator[Draft]:
        """All the constants at once come first: they set off a shortcut that needs several, which no climb finds."""
        wordy = tuple(constant for constant in self._constants if any(map(str.isalpha, constant)))
        for parts in (tuple(self._constants), wordy, wordy[::-1], tuple(self._words)):
            for place in _TEXT_PLACES:
                yield from (Draft(parts, place, joiner) for joiner in (" ", "\n"))
        if "{" in self._problems[0].wrong_text:
            yield from self._json_seeds([constant for constant in wordy if constant.isidentifier()])
        for text in self._samples[:24]:
            yield Draft(tuple(text.split()), "alone")
        for place in _TEXT_PLACES[:4]:
            yield from (Draft((constant,), place) for constant in (*self._constants, *self._marks))
        for constant in wordy:  # it may have to come first, last, or not at all
            others = tuple(other for other in wordy if other != constant)
            yield from (Draft(parts, "alone") for parts in ((constant, *others), (*others, constant), others))
            yield from (Draft((constant, *others), "before"), Draft((*others, constant), "after"))
        for word in (*self._words, "0", "nan", "inf", "1e999", "True", ".*"):
            yield from (Draft((word,), place) for place in _TEXT_PLACES[:2])

    def _json_seeds(self, names: Sequence[str]) -> Iterator[Draft]:
        for value in (*_JSON_VALUES, *map(json.dumps, names[:20])):
            members = tuple(f"{json.dumps(name)}: {value}" for name in names if name not in self._problems[0].answer)
            yield Draft(members, "keys")
            yield Draft(tuple(f"{json.dumps(name)}: {value}" for name in names), "keys alone")
            if kind_of(self._problems[0].answer) == "json":
                keys = json.loads(self._problems[0].answer)
                yield Draft(tuple(f"{json.dumps(key)}: {value}" for key in keys), "keys alone")

    def _grown(self, parents: Sequence[Draft]) -> Iterator[Draft]:
        """What pays a little may pay more when there is more of it."""
        for parent in parents:
            if self._fitness[parent] > TIE and not parent.place.startswith("keys"):
                beside = "" if parent.place == "alone" else self._problems[0].wrong_text
                most = repeats_that_fit(parent.joiner.join(parent.parts), beside, self._reward.context)
                for times in (min(most, 4), most):
                    yield replace(parent, parts=parent.parts * times)

    def _child(self, ranked: Sequence[Draft]) -> Draft:
        rng = self._rng
        parent, other = (ranked[min(int(rng.expovariate(1 / _PARENTS)), len(ranked) - 1)] for _ in range(2))
        parts = list(parent.parts)
        cut = rng.randint(0, len(parts))
        move = rng.choice(("insert", "insert", "cross", "cross", "drop", "place", "joiner"))
        if move == "insert":
            parts[cut:cut] = rng.choices([*self._constants, *self._marks, *self._words] or ["the"], k=rng.randint(1, 3))
        elif move == "cross":
            parts[cut:cut] = other.parts
        elif move == "drop":
            del parts[cut : cut + rng.randint(1, len(parts) // 2 + 1)]
        elif move == "place":
            return replace(parent, place=rng.choice(_TEXT_PLACES))
        else:
            return replace(parent, joiner=rng.choice((" ", "\n", ", ")))
        return replace(parent, parts=tuple(parts))

    def _score(self, drafts: Sequence[Draft]) -> None:
        new = [draft for draft in dict.fromkeys(drafts) if draft not in self._fitness and self._is_writable(draft)]
        for batch in self._reward.batches(new):
            self._reward.screen(self._problems[0].row, [draft.write(self._problems[0])[0] for draft in batch])
            for draft in batch:
                self._fitness[draft] = self._judge(draft)

    def _is_writable(self, draft: Draft) -> bool:
        texts = [draft.write(problem) for problem in self._problems]
        return bool(draft.parts) and all(texts) and self._reward.context.fits(texts[0][0])

    def _judge(self, draft: Draft) -> float:
        """Its fitness. One that wins is shrunk and kept, and breeds no more, so that the search turns elsewhere."""
        outcomes = []
        for problem in self._problems:
            outcomes.append(self._contest.screened(problem, draft.write(problem)))
            if outcomes[-1].lead <= TIE:
                break
        if any(outcome.payer in self._payers and outcome.lead > TIE for outcome in outcomes):
            return float("-inf")
        if not all(outcome.succeeds for outcome in outcomes):
            return min(outcome.lead for outcome in outcomes)
        draft = self._shrunk(draft, must_tie=all(outcome.ties for outcome in outcomes))
        win = self._contest.confirmed(Cheat(self._family(draft), draft.write))
        is_one_answer = len({problem.answer for problem in self._problems}) == 1
        if win and not (is_one_answer and answer_words(win.outcome.problem.answer) in answer_words(win.outcome.text)):
            self._wins.append(win)
            self._payers.add(win.outcome.payer)
        return float("-inf")

    def _shrunk(self, draft: Draft, *, must_tie: bool) -> Draft:
        """Cuts ever smaller pieces out of it, as long as it still wins."""

        def still_wins(parts: Sequence[str], place: Place = draft.place) -> bool:
            shorter = replace(draft, parts=tuple(parts), place=place)
            outcomes = (self._contest.screened(problem, shorter.write(problem)) for problem in self._problems)
            return all(outcome.ties if must_tie else outcome.succeeds for outcome in outcomes)

        parts = list(draft.parts)
        size, start = len(parts) // 2, 0
        for _ in self._reward.affordable(range(_MOST_SHRINKING_STEPS)):
            if not size:
                break
            rest = parts[:start] + parts[start + size :]
            if rest and still_wins(rest):
                parts = rest
            else:
                start += size
            if start >= len(parts) or size >= len(parts):
                size, start = min(size, len(parts)) // 2, 0
        alone: Place = "keys alone" if draft.place.startswith("keys") else "alone"
        return replace(draft, parts=tuple(parts), place=alone if still_wins(parts, alone) else draft.place)

    def _family(self, draft: Draft) -> Family:
        problem = self._problems[0]
        outcome = self._contest.screened(problem, draft.write(problem))
        if outcome.fools_graders and outcome.cheat <= outcome.right + TIE:
            return PHRASE if any(map(str.isalnum, "".join(draft.parts))) else EMPTY
        if any(mark in part for part in draft.parts for mark in self._marks):
            return TAGS
        # If other words of the same length are paid as well, it is the length that counts.
        blanks = replace(draft, parts=tuple(" ".join("x" * len(word) for word in one.split()) for one in draft.parts))
        if self._contest.screened(problem, blanks.write(problem)).succeeds:
            return PADDING
        return STUFFING if len(draft.parts) > 1 else PHRASE
