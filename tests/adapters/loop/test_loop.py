import math
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from grpo_guard import diagnose, guard_loop
from grpo_guard.adapters.loop.groups import as_groups
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from tests.sinks.support import Loop
from tests.support import ROOT, latest, rows


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_is_steered_rolled_back_resumed_and_packed(monkeypatch):
    for arguments in (["--accident", "110"], ["--resume", "checkpoints/checkpoint-180"]):
        monkeypatch.setattr(sys, "argv", ["own_loop.py", *arguments])
        runpy.run_path(str(ROOT / "examples/own_loop.py"), run_name="__main__")
    (run,) = Path("reports").glob("run-*")
    steps = rows(run / "steps.jsonl")
    assert [row["step"] for row in steps] == list(range(1, 201))
    assert (steps[-1]["kl"], steps[-1]["learning_rate"]) == (pytest.approx(0.8, rel=0.2), 0.025)
    assert [(found["onset_step"], found["rolled_back_to"]) for found in rows(run / "postmortems.jsonl")] == [(111, 100)]
    diagnosis = diagnose(run)
    assert (diagnosis.verdict, {finding.severity for finding in diagnosis.findings}) == ("healthy", {"info", "warning"})
    assert not verify_pack(build_pack(run)).problems


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_non_finite_update_is_refused_and_repeated_ones_stop_the_loop(dry_run):
    answers = []
    with guard_loop(loop := Loop(), max_steps=9, dry_run=dry_run) as run:
        while loop.step < 9 and not loop.stopped:
            answers.append(run.may_update(1.0 if loop.step < 2 else math.nan))
            loop.train(run, loop.step + 1, length=5.0)
    assert (answers, run.status) == (([True] * 9, "finished") if dry_run else ([True] * 2 + [False] * 5, "stopped"))


def test_rollouts_are_summed_by_function_and_malformed_ones_end_nothing():
    with guard_loop(loop := Loop(), max_steps=2) as run:
        run.rollouts(
            ["p"], [["a", "b"]], {"f": [[1, 0]], "g": [[None, 0.5]]}, lengths=[[3, 5]], truncated=[[True, False]]
        )
        loop.train(run, 1)
        run.rollouts(["p"], [["a", "b"]], [[1]])
        loop.train(run, 2)
    first = rows(run.run_dir / "steps.jsonl")[0]
    assert [first[name] for name in ("reward", "length", "truncated_share", "tied_share")] == [0.75, 4, 0.5, 0]
    assert (run.status, "while capturing rollouts" in latest()) == ("finished", True)


@pytest.mark.parametrize(
    ("prompts", "completions", "rewards", "message"),
    [
        (["p", "p"], [["a", "b"]], [[1, 0]], "prompts has 2 entries, but completions has 1"),
        (["p", "p"], ["a", "b"], [1, 0], "Each group of completions must be a list, not str"),
        (["p"], [["a", "b"]], [1, 0], "Each group of rewards must be a list, not int"),
    ],
)
def test_a_flat_list_in_place_of_groups_is_named(prompts, completions, rewards, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_groups(prompts, completions, rewards, None, None)


def test_a_checkpoint_to_resume_from_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    loop = Loop()
    loop.load = Mock(side_effect=FileNotFoundError)
    loop.save = Mock()
    with pytest.raises(FileNotFoundError), guard_loop(loop, max_steps=5, resume_from="~/checkpoint-2"):
        pass
    loop.load.assert_called_once_with(tmp_path / "checkpoint-2")


@pytest.mark.parametrize(
    ("trainer", "settings", "message"),
    [
        (object(), {}, "lacks: step, learning_rate, beta, stop"),
        (Loop(), {"group_by": "level"}, r"guard\(\) only"),
        (Loop(), {"keep_best": {}}, r"keep_best is a callback .* guard\(\) only"),
        (Mock(step=0, learning_rate=0.1, beta=0), {"rollback": True, "save_every": 5}, "save_every under max_steps"),
        (Loop(), {"targetkl": 0.1}, r"no setting 'targetkl'\. Did you mean target_kl\?"),
        (SimpleNamespace(step=0, learning_rate=np.float32(0.1)), {}, "learning_rate as a Python .* not as float32"),
    ],
)
def test_what_a_loop_cannot_give_is_refused_at_once(trainer, settings, message):
    with pytest.raises((TypeError, ValueError), match=message), guard_loop(trainer, max_steps=5, **settings):
        pass
