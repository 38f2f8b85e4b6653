r"""GSM8K: school word problems. Each row has a `question`, and a worked `answer` that ends in `#### 42`.

A reply is right if its number after `####` or in `\boxed{}`, or else its last number, is equal to that.
"""

import re
from decimal import Decimal
from pathlib import Path

from grpo_guard.evals.suites.item import Item, asking, text_of
from grpo_guard.generation.request import Completion
from grpo_guard.ingest.dataset_file import Row, read_rows

HUB_REPOSITORY = "openai/gsm8k"
HUB_FILES = ("main/test-00000-of-00001.parquet",)
INSTRUCTION = 'Work it out step by step, and end with "#### " and the number.'

# A minus that follows a word, a number or a bracket is a dash or a subtraction.
_NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(?:\.\d+)?"
# "#### 1. Add the costs" is a Markdown heading.
_MARKED = re.compile(rf"####\s*({_NUMBER})(?!\d|[.,]\d|[.)] +\S)|\\boxed\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}")


def read(path: Path) -> list[Item]:
    """The questions in a file whose rows have a `question` and an `answer`."""
    return read_rows(path, _item)


def final_number(reply: Completion) -> Decimal | None:
    """The marked answer, or else the last number, unless the reply was cut off on its way there."""
    text = re.sub(r"\{,\}|,\\!", ",", reply.conclusion)  # LaTeX's thousands separators
    text = text.replace("\\$", "$").replace("\N{MINUS SIGN}", "-")
    marked = _MARKED.findall(text)
    if marked:
        # A model that does not stop goes on to questions of its own.
        after_hashes, boxed = marked[-1] if reply.complete else marked[0]
        numbers = re.findall(_NUMBER, after_hashes + boxed)
        if len(numbers) != 1:
            return None
        return _decimal(numbers[0])
    numbers = re.findall(_NUMBER, text)
    if not numbers or not reply.complete:
        return None
    return _decimal(numbers[-1])


def _item(row: Row) -> Item:
    question = text_of(row, "question")
    _, mark, answer = str(row["answer"]).rpartition("####")
    answer = answer.strip()
    if not mark or not re.fullmatch(_NUMBER, answer):
        raise ValueError(f"'answer' must end in '#### ' and a number, not {answer[-60:]!r}")
    return Item(asking(f"{question}\n{INSTRUCTION}"), lambda reply: final_number(reply) == _decimal(answer))


def _decimal(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))
