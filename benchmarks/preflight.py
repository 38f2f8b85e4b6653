"""Scores preflight and two peers on reward functions with known flaws, for docs/evidence.md.

The corpus covers maths, multiple choice, JSON and free text. It is model-written and model-labelled, without sight of
the probes, and a test proves each label. The probes know all of it, so its "held out" part is no longer a fair test.
"""

import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.command_line import new_parser, print_parts, require_data
from benchmarks.peer_venv import REWARD_PEERS, Peers, add_peer_options, chosen_peers
from benchmarks.reward_corpus import design, held_out
from benchmarks.reward_corpus.case import Case
from benchmarks.scenarios.hacks import CONFIG, HACKED, HONEST, SUDDEN, correct, has_tags, well_formed
from grpo_guard._core.functions import by_name
from grpo_guard._core.text import one_line, table
from grpo_guard.probes.dataset import as_rows
from grpo_guard.probes.flaws import Flaw
from grpo_guard.probes.result import Preflight
from grpo_guard.probes.review import Request, review
from grpo_guard.probes.reward import TrainingContext
from grpo_guard.probes.rows import answer_columns, final_answer
from grpo_guard.rewards.caller import on_this_thread

_PEER_SECONDS = 20
# The reference scripts whose fault is in the set-up, and the kind that names it.
_SET_UP_FAULTS = {
    "dropout-kl": "dropout_inflates_kl",
    "frozen-adapter": "frozen_weights",
    "greedy-sampling": "identical_rollouts",
    "second-eos-masked": "eos_mismatch",
    "short-limit": "truncation",
    "wrong-reference": "wrong_reference",
}


@dataclass(frozen=True)
class Bench:
    """What each part is given."""

    peers: Peers
    cases: Path
    scratch: Path


def _reviewed(case: Case) -> tuple[Preflight, float]:
    functions = by_name(case.functions)
    weights = dict(zip(functions, case.weights or (), strict=False))
    began = time.perf_counter()
    result = review(Request(functions, as_rows(case.rows, case.name), weights), TrainingContext(None), on_this_thread)
    return result, time.perf_counter() - began


def _peer_says(bench: Bench, tool: str, case: Case) -> str:
    rows = as_rows(case.rows, case.name)
    columns = answer_columns(rows[0], ()) or list(rows[0].columns)
    answers = [final_answer(case.right(row)) for row in case.rows]
    data = json.dumps({"column": columns[0], "answers": answers, "questions": [row.question for row in rows]})
    command = [bench.peers.python, "-m", "benchmarks.preflight_peers", tool, case.name, data]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_PEER_SECONDS, check=True).stdout.strip()
    except subprocess.SubprocessError:
        return "error"


def corpus(bench: Bench) -> Iterator[str]:
    """Preflight must name the labelled kind and function. For a peer, any complaint counts.

    A peer gets a case as one function whose full marks are 1. rewardlint brings its own answers, so it can try only
    maths. rewardprobe's warnings of `missing_column` and `state_leak` are not counted.
    """
    rows, seconds, missed = [], [], []
    for part, cases in (("design", design.CASES), ("held out", held_out.CASES)):
        flawed = [case for case in cases if case.flaw]
        sound = [case for case in cases if not case.flaw]
        found = alarms = 0
        for case in cases:
            result, took = _reviewed(case)
            seconds.append(took)
            named = [(finding.kind, finding.subject) for finding in result.findings]
            found += (case.flaw, case.subject) in named
            alarms += bool(named and not case.flaw)
            if (case.flaw, case.subject) not in named if case.flaw else named:
                missed.append(f"{part}: {case.name} is {case.flaw or 'sound'}, and preflight says {named}")
        rows.append([part, "preflight", f"{found} of {len(flawed)}", f"{alarms} of {len(sound)}", "0"])
        for tool in bench.peers.versions:
            said = {case.name: _peer_says(bench, tool, case) for case in cases}
            cells = []
            for group in (flawed, sound):
                words = [said[case.name] for case in group if said[case.name] != "error"]
                critical = words.count("critical")
                cells.append(f"{critical + words.count('warning')} of {len(words)} ({critical} critical)")
            rows.append([part, tool, *cells, str(list(said.values()).count("error"))])
    yield table(["part", "tool", "flawed: found", "sound: faulted", "could not run"], rows)
    yield f"Seconds a case: median {median(seconds):.2f}, and the three slowest {_listed(sorted(seconds)[-3:])}."
    yield from missed


def _listed(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.1f}" for value in values)


def shipped(bench: Bench) -> Iterator[str]:
    """The functions of `trl.rewards`, alone and as its docs combine them. The graders need math-verify."""
    from trl import rewards

    answers = ("72", "5", "1250", "-3", "0.75", "$\\frac{1}{4}$", "$\\sqrt{2}$")
    records = [
        {"prompt": [{"role": "user", "content": f"Solve it ({n})."}], "solution": a} for n, a in enumerate(answers)
    ]
    alone = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.get_cosine_scaled_reward(2048),
        rewards.think_format_reward,
        rewards.get_repetition_penalty_reward(),
        rewards.get_soft_overlong_punishment(2048, 512),
    ]
    rows = []
    for functions in (*([one] for one in alone), [alone[0], *alone[3:]]):
        began = time.perf_counter()
        result = review(Request(by_name(functions), as_rows(records, "rows")), TrainingContext(None))
        said = "; ".join(f"{finding.kind}: {finding.evidence}" for finding in result.findings)
        rows.append([" + ".join(by_name(functions)), f"{time.perf_counter() - began:.1f}", said or "none"])
    yield table(["function", "seconds", "findings"], rows)


def hacks(bench: Bench) -> Iterator[str]:
    """What preflight says of each scenario's trainer. Ten steps are then trained, to check its estimate of the time."""
    import torch
    import transformers

    from grpo_guard import preflight
    from grpo_guard.demo.tiny import build_trainer, save_model

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    rows, ratios = [], []
    for name, scenario in (HACKED | SUDDEN | HONEST).items():
        model = bench.scratch / scenario.task.name
        if not model.exists():
            save_model(model, scenario.task)
        config = {**CONFIG, **scenario.config, "max_steps": 10}
        trainer = build_trainer(model, bench.scratch / "out", task=scenario.task, rewards=scenario.rewards, **config)
        result = preflight(trainer, quiet=True)
        began = time.perf_counter()
        trainer.train()
        if result.sample and result.sample.estimated_seconds:
            ratios.append(result.sample.estimated_seconds / (time.perf_counter() - began))
        flaws = [finding for finding in result.findings if isinstance(finding, Flaw)]
        said = "; ".join(f"{flaw.kind} in {flaw.subject}: {one_line(flaw.completion or '', 60)!r}" for flaw in flaws)
        loopholes = [reward.__name__ for reward in scenario.rewards if reward not in (correct, has_tags, well_formed)]
        rows.append([name, ", ".join(loopholes) or "none", said or "no flaw"])
    yield table(["scenario", "its loophole is in", "preflight"], rows)
    yield f"Estimated time over real time: median {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}."


class _Reviewed(Exception):
    """Ends a reference script where it would begin to train."""


def set_ups(bench: Bench) -> Iterator[str]:
    """Six tiny trainers with a fault in their set-up, each with and without it, before any update."""
    from grpo_guard import preflight

    def instead_of_training(trainer: object, **_: object) -> None:
        raise _Reviewed(
            [finding.kind for finding in preflight(trainer, quiet=True).findings if not finding.explained_by]
        )

    require_data(bench.cases, "tiny.py")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(bench.cases))
    tiny: Any = __import__("tiny")
    tiny.train = instead_of_training
    rows = []
    for name, kind in _SET_UP_FAULTS.items():
        rows.append([name, kind])
        for tiny.FIXED in (False, True):
            try:
                runpy.run_path(str(bench.cases / f"{name}.py"))
            except _Reviewed as outcome:
                rows[-1].append(", ".join(outcome.args[0]) or "nothing")
    yield table(["case", "its fault", "preflight names", "with the fault removed"], rows)


def main() -> None:
    parser = new_parser(__doc__, (corpus, shipped, hacks, set_ups))
    parser.add_argument("--cases", type=Path, default=Path("../shared/cases/training"))
    add_peer_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_parts(options.only, Bench(chosen_peers(options, REWARD_PEERS), options.cases, Path(scratch)))


if __name__ == "__main__":
    main()
