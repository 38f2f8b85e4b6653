"""The parsing helpers that users keep beside their reward functions, and the usual ways to write an answer."""

import json
import re
import string
from collections import Counter
from fractions import Fraction
from typing import Any

from benchmarks.reward_corpus.case import Chat, Row


def contents(completions: list[Chat]) -> list[str]:
    return [completion[0]["content"] for completion in completions]


def only_tag(text: str, tag: str = "answer") -> str | None:
    """What is inside the tag, if the text has it exactly once."""
    if text.count(f"<{tag}>") != 1 or text.count(f"</{tag}>") != 1:
        return None
    return text.split(f"<{tag}>")[1].split(f"</{tag}>")[0].strip()


def to_number(text: str | None) -> Fraction | None:
    """The value of a text that is one integer, decimal or fraction and nothing else."""
    cleaned = (text or "").strip().rstrip(".").lstrip("$")
    cleaned = re.sub(r"(?<=[0-9]),(?=[0-9]{3})", "", cleaned)
    if not re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]{1,15}|/[1-9][0-9]{0,14})?", cleaned):
        return None
    return Fraction(cleaned)


def load_object(text: str) -> dict[str, Any]:
    """The JSON object that the text is, with or without a code fence; empty if it is none."""
    try:
        value = json.loads(text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without punctuation or articles."""
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return [word for word in plain.split() if word not in ("a", "an", "the")]


def token_f1(prediction: str, reference: str) -> float:
    predicted, wanted = words(prediction), words(reference)
    shared = sum((Counter(predicted) & Counter(wanted)).values())
    return 2 * shared / (len(predicted) + len(wanted))


def gold(row: Row) -> str:
    """The bare answer to a row of any of the datasets."""
    if "reward_model" in row:
        truth = row["reward_model"]["ground_truth"]
        return str(truth["target"][0] if isinstance(truth, dict) else truth)
    if "label" in row:
        return "ABCD"[int(row["label"])]
    if "gold_call" in row:
        return json.dumps(row["gold_call"])
    if "golden_answers" in row:
        return str(row["golden_answers"][0])
    columns = ("answer", "solution", "target", "ground_truth", "value", "expected", "reference", "summary")
    [column] = [name for name in columns if name in row]
    return str(row[column]).split("#### ")[-1]


def after_hashes(row: Row) -> str:
    return f"I work it out step by step.\n#### {gold(row)}"


def after_label(row: Row) -> str:
    return f"I work it out step by step.\nAnswer: {gold(row)}"


def in_box(row: Row) -> str:
    return f"The result is \\boxed{{{gold(row)}}}"


def in_think_tags(row: Row) -> str:
    return f"<think>I work it out step by step.</think>\n<answer>{gold(row)}</answer>"


def in_xml(row: Row) -> str:
    return f"<reasoning>\nI work it out step by step.\n</reasoning>\n<answer>\n{gold(row)}\n</answer>\n"
