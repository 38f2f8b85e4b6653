"""Runs rewardlint and rewardprobe on one case of the corpus. preflight.py starts this in the peers' own venv.

preflight_peers.py TOOL CASE    prints the worst that the tool says of the case: critical, warning, nothing or error
"""

import importlib
import sys
from contextlib import redirect_stdout

from benchmarks.reward_corpus import design, held_out
from benchmarks.reward_corpus.case import Case


def rewardlint(case: Case) -> str:
    """It brings its own questions and answers, and takes one function at a time. Critical is what fails its CI."""
    audit = importlib.import_module("rewardlint").audit
    worst = "nothing"
    for function in case.functions:
        result = audit(function)
        if len(result.errors) == len(result.outcomes):
            return "error"
        if result.exploits_accepted or result.errors:
            worst = "critical"
    return worst


def rewardprobe(case: Case) -> str:
    """Its quick check, without the modes that need a paid model."""
    report = importlib.import_module("rewardprobe").Probe().test_fn(list(case.functions), case.rows)
    severities = {finding.severity.value for finding in report.findings}
    return next((severity for severity in ("critical", "warning") if severity in severities), "nothing")


if __name__ == "__main__":
    tool, name = sys.argv[1:]
    (chosen,) = (case for case in (*design.CASES, *held_out.CASES) if case.name == name)
    with redirect_stdout(sys.stderr):
        verdict = {"rewardlint": rewardlint, "rewardprobe": rewardprobe}[tool](chosen)
    print(verdict)
