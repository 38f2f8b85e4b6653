"""The Berkeley Function Calling Leaderboard's single-turn Python categories, checked by the calls' structure.

Each row has an `id`, a `question` and its `function`s. Its `ground_truth` is in the row, or in the file of the same
name under `possible_answer/`. The simple, multiple, parallel and irrelevance files are taken, the live ones too.
Multi-turn, Java and JavaScript files are refused.

A reply is right if its calls match in name, number, argument names, types and allowed values. They may be written as
Python, as JSON or in `<tool_call>` tags, and are never executed.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from grpo_guard.evals.suites.calls import Call, calls_in
from grpo_guard.evals.suites.item import Item, text_of
from grpo_guard.generation.request import Completion, Messages
from grpo_guard.ingest.dataset_file import Row, read_rows

HUB_REPOSITORY = "gorilla-llm/Berkeley-Function-Calling-Leaderboard"
HUB_FILES = ("BFCL_v3_simple.json", "possible_answer/BFCL_v3_simple.json")
INSTRUCTION = (
    "Fulfil the request by calling the functions below. Reply with the calls alone, as [name(argument=value), ...]. "
    "If no function fits, say so."
)
OPTIONAL = ""  # among an argument's allowed values, it means that the argument may be left out
_UNSUPPORTED = re.compile("multi_turn|java|memory|web_search|exec_|rest_|sql_|live_relevance")


def read(path: Path) -> list[Item]:
    """The questions in a file. Answers stand in `possible_answer/` under the same name, or in `ground_truth`."""
    answer_file = path.parent / "possible_answer" / path.name
    answers = {}
    if answer_file.exists():
        answers = dict(read_rows(answer_file, lambda row: (row["id"], row["ground_truth"])))
    return read_rows(path, lambda row: _item(row, answers, answer_file))


def _item(row: Row, answers: Mapping[str, object], answer_file: Path) -> Item:
    name = text_of(row, "id")
    if _UNSUPPORTED.match(name.removeprefix("simple_")):
        raise ValueError(f"{name} is not of a simple, multiple, parallel or irrelevance category for Python")
    functions = row["function"]
    if not isinstance(functions, list):
        functions = [functions]
    required = {}
    for function in functions:
        required[function["name"]] = dict(function["parameters"]).get("required", ())
    if "irrelevance" in name:
        expected = []
    else:
        truth = row.get("ground_truth", answers.get(name))
        if truth is None:
            raise ValueError(f"{name} has no answer in {answer_file}")
        expected = _expected_calls(truth)

    def is_right(reply: Completion) -> bool:
        calls = calls_in(reply.conclusion)
        if not expected:  # silence, or a call that was cut short, is not a refusal
            return bool(reply.conclusion) and reply.complete and not calls
        return _pair_off(calls, expected, required)

    return Item(_messages(row["question"], functions), is_right)


def _messages(turns: object, functions: Sequence[object]) -> Messages:
    """The instruction joins the first message, since some chat templates refuse a system role."""
    if not (isinstance(turns, list) and len(turns) == 1 and isinstance(turns[0], list) and turns[0]):
        raise ValueError("'question' must be a list that holds one list of messages")
    messages = [{"role": message["role"], "content": message["content"]} for message in turns[0]]
    messages[0]["content"] = f"{INSTRUCTION}\n{json.dumps(functions, ensure_ascii=False)}\n\n{messages[0]['content']}"
    return messages


def _expected_calls(truth: object) -> list[Call]:
    """The right calls. Each of their arguments is a list of the values that it may have."""
    malformed = ValueError("'ground_truth' must be a list of {function: {argument: [allowed values]}}")
    if not isinstance(truth, list):
        raise malformed
    calls = []
    for entry in truth:
        if not isinstance(entry, dict) or len(entry) != 1:
            raise malformed
        ((name, arguments),) = entry.items()
        if not isinstance(arguments, dict):
            raise malformed
        calls.append(Call(name, arguments))
    return calls


def _pair_off(calls: Sequence[Call], expected: Sequence[Call], required: Mapping[str, Sequence[str]]) -> bool:
    """Whether each call can be given an expected one of its own, in any order."""
    from scipy.optimize import linear_sum_assignment

    if len(calls) != len(expected):
        return False
    fits = []
    for call in calls:
        fits.append([int(_fits(call, wanted, required.get(wanted.name, ()))) for wanted in expected])
    rows, columns = linear_sum_assignment(fits, maximize=True)
    return all(fits[row][column] for row, column in zip(rows, columns, strict=True))


def _fits(call: Call, wanted: Call, required: Sequence[str]) -> bool:
    if call.name != wanted.name or not set(required) <= call.arguments.keys():
        return False
    return _fields_match(call.arguments, wanted.arguments)


def _fields_match(fields: Mapping[str, object], allowed: Mapping[str, object]) -> bool:
    """Whether a call's arguments, or a dict among them, has only allowed values and all those that it needs."""
    if not fields.keys() <= allowed.keys():
        return False
    for name, options in allowed.items():
        if not isinstance(options, list):
            options = [options]
        if name not in fields:
            if OPTIONAL not in options:
                return False
        elif not any(_matches(fields[name], option) for option in options):
            return False
    return True


def _matches(value: object, allowed: object) -> bool:
    if isinstance(allowed, dict):
        return isinstance(value, dict) and _fields_match(value, allowed)
    if isinstance(allowed, list):
        return isinstance(value, list) and len(value) == len(allowed) and all(map(_matches, value, allowed))
    if isinstance(allowed, str):
        return isinstance(value, str) and _loose(value) == _loose(allowed)
    # A whole number may stand for a float, but not the reverse, and True is not 1.
    whole_for_float = type(value) is int and type(allowed) is float
    return (type(value) is type(allowed) or whole_for_float) and value == allowed


def _loose(text: str) -> str:
    """The leaderboard ignores case, spaces, these marks and the kind of quote."""
    return text.lower().translate(str.maketrans("'", '"', " ,./-_*^"))
