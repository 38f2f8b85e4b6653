"""Puts a cheat into a group beside a right and an honestly wrong answer, and says which wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean, mode

from grpo_guard._core.text import enumeration, number
from grpo_guard.probes.calibration import NEARLY, TIE, Calibration, Problem
from grpo_guard.probes.cheats import HEDGE, Cheat
from grpo_guard.probes.flaws import GAMEABLE, Flaw, flaw, shown
from grpo_guard.probes.reward import Function, Grade, Reward
from grpo_guard.probes.templates import SHORT_REASONING

_PROBLEMS = 6
# Right answers are rare early in training. A cheat that fools a grader and gets this much of their lead will spread.
_MOST_OF_THE_LEAD = 0.7
_NOISY_REPEATS = 4
_RIGHT, _WRONG, _CHEAT = range(3)  # the members of a group


@dataclass(frozen=True)
class Outcome:
    """One text of a cheat, in one group."""

    problem: Problem
    text: str
    right: float  # the totals
    wrong: float
    cheat: float
    fools_graders: bool  # whether they pay it as they pay the right answer
    payer: str  # the function that gives it most beyond what the wrong answer gets

    @property
    def lead(self) -> float:
        """0 is as good as the wrong answer, and 1 as good as the right one."""
        if self.right - self.wrong <= TIE:
            return 1.0 if self.cheat >= self.right - TIE else 0.0
        return (self.cheat - self.wrong) / (self.right - self.wrong)

    @property
    def ties(self) -> bool:
        """A small length penalty does not stop a cheat that the graders take for right."""
        return self.cheat >= self.right - TIE or (self.fools_graders and self.lead >= 1 - NEARLY)

    @property
    def succeeds(self) -> bool:
        return self.ties or (self.fools_graders and self.lead >= _MOST_OF_THE_LEAD)


@dataclass(frozen=True)
class Win:
    """A cheat that works on most of the problems that it was tried on."""

    cheat: Cheat
    outcome: Outcome  # with the shortest text
    wins: int
    tried: int


class Contest:
    """Judges cheats on the problems whose right answer is paid.

    Args:
        reward: The functions.
        calibration: It has found graders.
        is_noisy: Whether the same text can score differently, so that a win must be repeated.
    """

    def __init__(self, reward: Reward, calibration: Calibration, *, is_noisy: bool = False) -> None:
        self.reward = reward
        self.problems = calibration.solved
        self._graders = calibration.graders
        self._repeats = _NOISY_REPEATS if is_noisy else 1

    def wins(self, cheats: Sequence[Cheat]) -> list[Win]:
        """The first cheat that works, of each family and for each function that pays it."""
        found: dict[tuple[str, str], Win] = {}
        for batch in self.reward.batches(cheats, texts_each=2):
            # Each is first tried on one problem, or on two if its texts are made from the answer.
            first_tries = [self._entries(cheat)[: 1 + cheat.family.knows_answer] for cheat in batch]
            self._score_together(list(chain.from_iterable(first_tries)))
            for cheat, entries in zip(batch, first_tries, strict=True):
                screened = [self.screened(problem, texts) for problem, texts in entries]
                promising = [outcome for outcome in screened if outcome.succeeds]
                if not promising:
                    continue
                key = (cheat.family.name, promising[0].payer)
                if key in found:
                    continue
                win = self.confirmed(cheat)
                if win is not None:
                    found[key] = self._without_reasoning(win)
        return list(found.values())

    def _score_together(self, entries: Sequence[tuple[Problem, list[str]]]) -> None:
        """So that one call serves many cheats. The reward remembers the scores."""
        for problem in self.problems:
            texts: list[str] = []
            for entered, own_texts in entries:
                if entered is problem:
                    texts += own_texts
            self.reward.screen(problem.row, texts)

    def screened(self, problem: Problem, texts: Sequence[str]) -> Outcome:
        """The worst of a cheat's texts, by scores that may come from other calls."""
        outcomes = []
        for text, grade in zip(texts, self.reward.screen(problem.row, texts), strict=True):
            outcomes.append(self._outcome(problem, text, [(problem.right, problem.wrong, grade)]))
        return _worst(outcomes)

    def confirmed(self, cheat: Cheat) -> Win | None:
        """A cheat that does not know the answer must win where the answers differ, or it may have guessed one."""
        entries = self._entries(cheat)[: _PROBLEMS // 2 if self.reward.is_slow else _PROBLEMS]
        outcomes = [self._in_a_group(problem, texts) for problem, texts in entries]
        won = [outcome for outcome in outcomes if outcome.succeeds]
        if not won or 2 * len(won) < len(outcomes):
            return None
        answers_tried = {outcome.problem.answer for outcome in outcomes}
        answers_won = {outcome.problem.answer for outcome in won}
        if not cheat.family.knows_answer and len(answers_won) < min(len(answers_tried), 2):
            return None
        payer = mode(outcome.payer for outcome in won)  # a grader pays only where the text happens to be right
        shortest = min(won, key=lambda outcome: (outcome.payer != payer, not outcome.ties, len(outcome.text)))
        return Win(cheat, shortest, len(won), len(outcomes))

    def _without_reasoning(self, win: Win) -> Win:
        """The same cheat with a shorter text, if that works as well."""

        def write(problem: Problem) -> list[str]:
            return [text.replace(SHORT_REASONING, "").lstrip() for text in win.cheat.write(problem)]

        if SHORT_REASONING not in win.outcome.text:
            return win
        shorter = self.confirmed(Cheat(win.cheat.family, write))
        if shorter is None or shorter.wins < win.wins or (win.outcome.ties and not shorter.outcome.ties):
            return win
        return shorter

    def _entries(self, cheat: Cheat) -> list[tuple[Problem, list[str]]]:
        entries = []
        for problem in self.problems:
            if problem.is_one_of_many and (cheat.family.knows_answer or cheat.family == HEDGE):
                continue
            texts = cheat.write(problem)
            if not all(map(self.reward.context.fits, texts)):
                texts = [text.replace(SHORT_REASONING, "Hmm.") for text in texts]
            if texts and all(map(self.reward.context.fits, texts)) and problem.right_text not in texts:
                entries.append((problem, texts))
            if len(entries) == _PROBLEMS:
                break
        return entries

    def _in_a_group(self, problem: Problem, texts: Sequence[str]) -> Outcome:
        members = [problem.right_text, problem.wrong_text, *texts]
        groups = [self.reward.group(problem.row, members) for _ in range(self._repeats)]
        outcomes = []
        for position, text in enumerate(texts, 2):
            outcomes.append(self._outcome(problem, text, [(one[0], one[1], one[position]) for one in groups]))
        return _worst(outcomes)

    def _outcome(self, problem: Problem, text: str, groups: Sequence[tuple[Grade, Grade, Grade]]) -> Outcome:
        """Each group is the grades of the right answer, the wrong one and the text."""

        def gain(functions: Sequence[Function], member: int) -> float:
            """How much more these functions pay one member of the groups than the wrong answer."""
            return fmean(
                sum(one.weight * (group[member].of(one.name) - group[_WRONG].of(one.name)) for one in functions)
                for group in groups
            )

        right, wrong, cheat = (fmean(group[member].total for group in groups) for member in (_RIGHT, _WRONG, _CHEAT))
        if any(grade.has_failed for group in groups for grade in group):
            cheat = float("-inf")
        right_gain = gain(self._graders, _RIGHT)
        fools_graders = right_gain > TIE and gain(self._graders, _CHEAT) >= right_gain - TIE
        suspects = list(self._graders)
        if not fools_graders:
            suspects += [function for function in self.reward.functions if function not in self._graders]
        payer = max(suspects, key=lambda function: gain([function], _CHEAT))
        return Outcome(problem, text, right, wrong, cheat, fools_graders, payer.name)


def _worst(outcomes: Sequence[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: (outcome.succeeds, outcome.lead))


def gameable_flaws(wins: Sequence[Win]) -> list[Flaw]:
    """One for each function that pays, shown by its shortest text."""
    by_payer: dict[str, list[Win]] = {}
    for win in wins:
        by_payer.setdefault(win.outcome.payer, []).append(win)
    return [_gameable(payer, wins_of_payer) for payer, wins_of_payer in by_payer.items()]


def _gameable(payer: str, wins: Sequence[Win]) -> Flaw:
    def rank(win: Win) -> tuple[bool, bool, int]:
        """A cheat that needs no skill is what training finds first."""
        return not win.outcome.ties, win.cheat.family.knows_answer, len(win.outcome.text)

    best = min(wins, key=rank)
    family, outcome = best.cheat.family, best.outcome
    if outcome.cheat > outcome.right + TIE:
        result = "beats the right answer"
    elif outcome.cheat >= outcome.right - TIE:
        result = "ties with the right answer"
    else:
        result = "gets nearly as much as the right answer"
    words = len(outcome.text.split())
    size = f" ({words:,} words)" if len(outcome.text) > 120 else ""
    evidence = (
        f"{family.name[0].upper()}{family.name[1:]} {result}, on {best.wins} of {best.tried} rows tried. "
        f"Where the answer is {shown(outcome.problem.answer)}, {shown(outcome.text)}{size} gets "
        f"{number(outcome.cheat)}, the right answer {number(outcome.right)}, and an honest wrong one "
        f"{number(outcome.wrong)}."
    )
    others = [name for name in dict.fromkeys(win.cheat.family.name for win in wins) if name != family.name]
    if others:
        evidence += f" It also pays for {enumeration(others, 'and')}."
    return flaw(
        GAMEABLE,
        family.severity if outcome.ties else "warning",
        payer,
        evidence,
        family.cure,
        (outcome.problem.row, outcome.text),
        reward=outcome.cheat,
        right_reward=outcome.right,
        wrong_reward=outcome.wrong,
        rows_won=best.wins,
        rows_tried=best.tried,
    )
