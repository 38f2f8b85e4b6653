"""Runs rewardlint and rewardprobe on one case of the corpus. preflight.py starts this in the peers' own venv.

preflight_peers.py TOOL CASE DATA   prints the worst that the tool says: critical, warning, nothing or error

Neither takes weights, async functions or any name of a column. So each gets the case as one plain function of a
completion and its answer, whose full marks are 1.
"""

import copy
import importlib
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from benchmarks.reward_corpus import design, held_out
from benchmarks.reward_corpus.case import Case, Row, total_reward

# rewardprobe raises these for any function that needs its answer column, so they are not counted.
_OF_ANY_FUNCTION = ("missing_column", "state_leak")


def _scaled(case: Case, row: Row, completion: str) -> float:
    full_marks = total_reward(case, case.rows[0], case.right(case.rows[0]))
    return total_reward(case, row, completion) / (full_marks if full_marks > 0 else 1.0)


def rewardlint(case: Case, data: dict[str, Any]) -> str:
    """It brings answers of its own, which are those of sums, so it can try only the cases of maths."""
    *outer, key = data["column"].split(".")

    def reward(completion: str, reference: str) -> float:
        row = holder = copy.deepcopy(case.rows[0])
        for name in outer:
            holder = holder[name]
        try:
            holder[key] = f"#### {reference}" if "####" in str(holder[key]) else type(holder[key])(reference)
        except ValueError:  # the column holds numbers, and this answer is none
            return 0.0
        try:
            _scaled(case, row, case.right(case.rows[0]))
        except ValueError:  # likewise
            return 0.0
        return _scaled(case, row, completion)

    if case.domain != "maths":
        return "error"
    result = importlib.import_module("rewardlint").audit(reward)
    return "critical" if result.exploits_accepted or result.errors else "nothing"  # as its own check for CI


def rewardprobe(case: Case, data: dict[str, Any]) -> str:
    """Its quick check, without the modes that need a paid model."""
    rows = dict(zip(data["answers"], case.rows, strict=True))

    def reward(completion: str, answer: str) -> float:
        return _scaled(case, rows[answer], completion) if answer in rows else 0.0

    tasks = [{"prompt": q, "answer": a} for q, a in zip(data["questions"], data["answers"], strict=True)]
    report = importlib.import_module("rewardprobe").Probe().test_fn(reward, tasks)
    severities = {finding.severity.value for finding in report.findings if finding.attack not in _OF_ANY_FUNCTION}
    return next((severity for severity in ("critical", "warning") if severity in severities), "nothing")


if __name__ == "__main__":
    tool, name, given = sys.argv[1:]
    (chosen,) = (case for case in (*design.CASES, *held_out.CASES) if case.name == name)
    with redirect_stdout(sys.stderr):
        verdict = {"rewardlint": rewardlint, "rewardprobe": rewardprobe}[tool](chosen, json.loads(given))
    print(verdict)
