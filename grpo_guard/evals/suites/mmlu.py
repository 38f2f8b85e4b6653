"""MMLU: questions with four choices, in the hub's layout or in the authors' CSV files.

The hub's rows have a `question`, four `choices`, and an `answer` from 0. The authors' files have no header, and their
columns are the question, the four choices and the right letter. A reply is right if it states that letter, or opens
with it.
"""

import re
from pathlib import Path

from grpo_guard.evals.suites.item import Item, asking, text_of
from grpo_guard.generation.request import Completion
from grpo_guard.ingest.dataset_file import Row, read_rows

HUB_REPOSITORY = "cais/mmlu"
HUB_FILES = ("all/test-00000-of-00001.parquet",)
INSTRUCTION = 'Reply with "Answer: " and the letter of the right choice.'
LETTERS = ("A", "B", "C", "D")

# "A" that starts a phrase is an article, and "B or C" is no answer.
_LETTER = r"[\s*(\[$]*(A(?! (?!because|since|is)[a-z])|[BCD])(?![\w'+#-])(?![)*\]]*\s*(?:,|/|or|and)\s*\(?[A-D]\b)"
_IN_WORDS = r"(?i:(?:answer|(?:correct|right|best) (?:choice|option))\**(?: is)?:?(?: option| choice)?)"
_STATED = re.compile(rf"(?:{_IN_WORDS}|\\boxed\{{(?:\\text\{{)?){_LETTER}")
_OPENING = re.compile(_LETTER)
_LISTED = re.compile(r"^\W*([A-D])[.)]", re.MULTILINE)


def read(path: Path) -> list[Item]:
    """The questions in a file of either layout."""
    return read_rows(path, _item, columns=("question", "a", "b", "c", "d", "answer"))


def chosen_letter(reply: Completion) -> str | None:
    """The stated answer, or else the letter that opens the reply, unless that only repeats the choices."""
    text = reply.conclusion
    stated: list[str] = _STATED.findall(text)
    if stated:
        # A model that does not stop goes on to questions of its own.
        return stated[-1] if reply.complete else stated[0]
    opening = _OPENING.match(text)
    repeats_the_choices = len(set(_LISTED.findall(text))) > 1
    if opening is None or repeats_the_choices:
        return None
    return opening[1]


def _item(row: Row) -> Item:
    lines = [text_of(row, "question")]
    for letter, choice in zip(LETTERS, _choices(row), strict=True):
        lines.append(f"{letter}. {str(choice).strip()}")
    lines.append(INSTRUCTION)
    right = _right_letter(row)
    return Item(asking("\n".join(lines)), lambda reply: chosen_letter(reply) == right)


def _choices(row: Row) -> list[object]:
    if "a" in row:
        return [row[letter.lower()] for letter in LETTERS]
    choices = row["choices"]
    if not isinstance(choices, list) or len(choices) != len(LETTERS):
        raise ValueError(f"'choices' must be a list of four, not {choices!r:.60}")
    return choices


def _right_letter(row: Row) -> str:
    answer = str(row["answer"]).strip().upper()
    if answer in LETTERS:
        return answer
    # Only the hub's layout counts, from 0. Beside lettered columns, a digit could count from 1.
    if "a" not in row and answer in ("0", "1", "2", "3"):
        return LETTERS[int(answer)]
    raise ValueError(f"'answer' must be A to D, or 0 to 3 beside 'choices', not {row['answer']!r:.60}")
