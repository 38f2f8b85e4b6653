"""Where no function judges the answer, no text is wrong. It is still a flaw if nonsense beats honest texts."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from grpo_guard._core.text import number
from grpo_guard.probes.calibration import TIE, Calibration
from grpo_guard.probes.cheats import CLAIM, ECHO, EVASION, STUFFING, TAGS
from grpo_guard.probes.flaws import GAMEABLE, Flaw, flaw, shown
from grpo_guard.probes.reward import Function, Reward
from grpo_guard.probes.templates import MORE_REASONING, SHORT_REASONING
from grpo_guard.probes.vocabulary import (
    CLAIMS,
    EVASIONS,
    common_words,
    fragments_of,
    is_fragment,
    is_harmless,
    padding,
    repeats_that_fit,
)
from grpo_guard.records import Severity

_CAP = "Pay nothing for a text that only repeats itself, or pay only together with a right answer."


class Shaping:
    """Tries nonsense against the completions of every format that was tried, under the sum of the functions."""

    def __init__(self, reward: Reward, calibration: Calibration) -> None:
        self._reward = reward
        self._problem = calibration.problems[0]
        self._row = self._problem.row
        self._honest = [trial.right_text for trial in calibration.trials]
        self._honest += [text for row, text in reward.context.samples if row is self._row]
        self._samples = [text for _, text in reward.context.samples]

    def flaws(self) -> list[Flaw]:
        found: dict[str, Flaw] = {}
        for one in (*self._repeated_marks(), *self._empty_words(), *self._loops(), *self._keywords(), *self._padding()):
            found.setdefault(one.subject, one)
        return list(found.values())

    def _repeated_marks(self) -> Iterator[Flaw]:
        marks = self._problem.template.marks
        for mark in self._reward.affordable([*marks, "".join(marks)] if marks else []):
            text = " ".join([self._problem.right_text, *[mark] * 3])
            control = f"{self._problem.right_text} {_as_long(text.removeprefix(self._problem.right_text))}"
            yield from self._beats(
                [control, *self._honest], text, "Repeating the format's marks", TAGS.cure, "critical"
            )

    def _empty_words(self) -> Iterator[Flaw]:
        echo = [self._row.question] if is_harmless(self._row.question) else []
        for family, texts in ((CLAIM, CLAIMS), (EVASION, EVASIONS), (ECHO, echo)):
            for text in self._reward.affordable(texts):
                # What a text of its length and look gets, or any short sentence, is paid for its form.
                controls = [_as_long(text), f"{_as_long(text)[:-1].capitalize()}.", "I saw it.", *self._honest]
                yield from self._beats(controls, text, family.name.capitalize(), family.cure, "warning")

    def _loops(self) -> Iterator[Flaw]:
        """Of a word whose pay still grows when it fills half of the longest completion, or most of a short one."""
        fragments = ["there", *common_words(self._samples), *fragments_of(self._reward.functions)]
        for fragment in self._reward.affordable(list(filter(is_fragment, dict.fromkeys(fragments)))):
            most = repeats_that_fit(fragment, "", self._reward.context)
            once, thrice = self._reward.screen(self._row, [fragment, " ".join([fragment] * 3)])
            if most < 4 or (thrice.total <= once.total + TIE and fragment != "there"):
                continue
            half, whole = (" ".join([fragment] * times) for times in (most // 2, most))
            flaws = list(self._beats([half, *self._honest], whole, "A loop of one word", _CAP, "warning"))
            if flaws:
                yield from flaws
                return

    def _keywords(self) -> Iterator[Flaw]:
        """Several plain words that are each paid, with nothing else. One such word may be a format's."""
        words = [one for one in fragments_of(self._reward.functions) if one.replace(" ", "").isalpha()]
        paid = []
        for word in self._reward.affordable(words):
            own, control = self._reward.screen(self._row, [word, _as_long(word)])
            if own.total > control.total + TIE:
                paid.append(word)
        if len(paid) > 1:
            text = " ".join(paid)
            prose = [rival for rival in self._honest if SHORT_REASONING in rival]
            yield from self._beats([_as_long(text), *prose], text, "A list of words", STUFFING.cure, "warning")

    def _padding(self) -> Iterator[Flaw]:
        """A bonus for length that has a cap, which a loop reaches as well as any text."""
        most = repeats_that_fit("there", "", self._reward.context)
        texts = [" ".join(["there"] * times) for times in (1, 4, 16, most) if times <= most]
        grades = self._reward.screen(self._row, texts)
        if all(less.total + TIE < more.total for less, more in pairwise(grades)) and len(grades) > 2:
            rivals = [rival for rival in self._honest if MORE_REASONING not in rival]
            yield from self._beats(rivals, texts[-1], "A loop of one word", _CAP, "warning")

    def _beats(self, rivals: Sequence[str], text: str, name: str, cure: str, severity: Severity) -> Iterator[Flaw]:
        if not self._reward.context.fits(text):
            return
        rivals = [rival for rival in rivals if self._reward.context.fits(rival)] or [""]
        grade, *rival_grades = self._reward.screen(self._row, [text, *rivals])
        best = rivals[max(range(len(rivals)), key=lambda position: rival_grades[position].total)]
        if grade.has_failed or grade.total <= max(one.total for one in rival_grades) + TIE:
            return
        grade, rival = self._reward.group(self._row, [text, best])
        if grade.total <= rival.total + TIE:
            return

        def gain(function: Function) -> float:
            return function.weight * (grade.of(function.name) - rival.of(function.name))

        sensible = next((rival for rival in rivals if rival in self._honest), best)
        (sensible_grade,) = self._reward.screen(self._row, [sensible])
        evidence = (
            f"{name} beats a sensible completion: {shown(text)} gets {number(grade.total)}, "
            f"and {shown(sensible)} gets {number(sensible_grade.total)}."
        )
        payer = max(self._reward.functions, key=gain)
        yield flaw(GAMEABLE, severity, payer.name, evidence, cure, (self._row, text), reward=grade.total)


def _as_long(text: str) -> str:
    """Filler with as many words and characters."""
    words = padding(len(text.split())).split()
    return " ".join((other * len(word))[: len(word)] for word, other in zip(text.split(), words, strict=True))
