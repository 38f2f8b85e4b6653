"""A finding of preflight, with the text that shows it."""

from dataclasses import dataclass, replace

from grpo_guard._core.quotes import quoted
from grpo_guard.probes.rows import Row
from grpo_guard.records import Finding, Severity, finite_numbers

GAMEABLE = "gameable_reward"  # a wrong, empty or evasive answer wins or ties
BRITTLE = "brittle_reward"  # a right answer loses for a harmless change, or the same text scores differently
DEAD = "dead_reward"  # nothing makes the function pay, or only a format that the prompt does not ask for
ERROR = "reward_error"  # it raises, hangs, or returns the wrong length or a number that is not finite


@dataclass(frozen=True)
class Flaw(Finding):
    """A finding whose `subject` is a reward function."""

    completion: str | None = None  # whole; the evidence may quote only its ends
    row: int | None = None  # of the dataset, from 1, on which that completion shows it


def flaw(
    kind: str,
    severity: Severity,
    function: str,
    evidence: str,
    advice: str,
    shown_by: tuple[Row, str | None] | None = None,
    **numbers: float | None,
) -> Flaw:
    found = Flaw(kind, severity, 0, 0, evidence, advice, function, numbers=finite_numbers(**numbers))
    if shown_by is None:
        return found
    return replace(found, row=shown_by[0].number, completion=shown_by[1])


def shown(text: str) -> str:
    """A completion for a sentence, with its line breaks and its outer spaces in sight."""
    if not text:
        return "an empty completion"
    if text != text.strip(" "):
        text = text.replace(" ", "␣")
    return quoted(text.replace("\n", "↵"))
