"""Real trainers under `run`. benchmarks/launchers.py has `trl grpo` and `accelerate launch` too."""

import socket
import sys
from pathlib import Path

import pytest
import torch

from grpo_guard.demo.tiny import build_trainer
from tests.adapters.trl.support import faults, same, weights
from tests.launch.support import run
from tests.support import document, rows

SCRIPT = Path(__file__).with_name("script.py")
CHECKS = """
import random, torch
torch.manual_seed(1)

def noisy(completions, **_):
    return torch.rand(len(completions)).tolist()
"""
SETTINGS = f"""
target_kl = 0.05
dry_run = true
checks = ["checks.py:noisy", '{SCRIPT}:in_the_script']
"""


@pytest.fixture(scope="module")
def launched(tiny_model, tmp_path_factory):
    """One process that trains many trainers, as starting one costs more than they all do."""
    folder = tmp_path_factory.mktemp("launched")
    (folder / "checks.py").write_text(CHECKS)
    (folder / "guard.toml").write_text(SETTINGS)
    parts = ("plain", "subclass", "wrapped_copy", "own_guard", "others", "no_reference")
    return folder, run("--config", "guard.toml", "--", sys.executable, SCRIPT, tiny_model, *parts, cwd=folder)


def runs(reports, output):
    """The run folders of the trainers with this output folder."""
    found = [path.parent for path in reports.glob("run-*/run.json")]
    return [
        path for path in found if Path(document(path / "run.json")["settings"]["config"]["output_dir"]).name == output
    ]


def test_an_unedited_script_is_guarded_where_run_began_and_ends_with_the_same_weights(launched, tiny_model, tmp_path):
    folder, result = launched
    (run_dir,) = runs(folder / "reports", "plain")
    steps = rows(run_dir / "steps.jsonl")
    assert (len(steps), set(steps[0]["checks"]), faults(run_dir)) == (4, {"noisy", "in_the_script"}, [])
    assert str(run_dir / "report.md") in result.stderr and "nothing was guarded" not in result.stderr

    unguarded = build_trainer(tiny_model, tmp_path, max_steps=4)
    before = weights(unguarded.model)
    unguarded.train()
    guarded = torch.load(folder / "elsewhere/weights-0.pt")
    assert same(guarded, weights(unguarded.model)) and not same(guarded, before)


@pytest.mark.parametrize(("output", "printed"), [("subclass", "own train"), ("copy", "wrapper")])
def test_each_call_of_a_train_of_its_own_is_one_guarded_run_and_runs_that_method_once(launched, output, printed):
    folder, result = launched
    assert [len(rows(run_dir / "steps.jsonl")) for run_dir in runs(folder / "reports", output)] == [2, 2]
    assert result.stdout.splitlines().count(printed) == 2


def test_once_a_script_calls_guard_its_own_settings_hold_alone(launched):
    folder, result = launched
    (before_its_call,) = runs(folder / "reports", "own")
    (own,) = runs(folder / "elsewhere/own_reports", "own")
    assert [len(rows(run_dir / "steps.jsonl")) for run_dir in (before_its_call, own)] == [2, 2]
    assert document(own / "run.json")["settings"]["guard"]["target_kl"] is None
    assert result.stderr.count("its own settings hold, and not the target_kl, dry_run and checks") == 1


def test_a_supervised_trainer_is_left_alone_and_an_rl_trainer_that_is_not_seen_says_so_and_trains(launched):
    _, result = launched
    assert {"supervised", "ppo"} <= set(result.stdout.splitlines())
    assert "PPOTrainer trains unguarded" in result.stderr and "grpo-guard watch ppo" in result.stderr
    assert "Supervised" not in result.stderr


def test_a_setting_that_the_trainer_cannot_honour_ends_the_command_before_its_first_step(launched):
    _, result = launched
    assert result.returncode == 2 and "without a reference" not in result.stdout
    assert "target_kl needs a reference model" in result.stderr and "Traceback" not in result.stderr


def test_two_processes_share_one_run(tiny_model, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    command = [sys.executable, *torchrun, SCRIPT, tiny_model, "plain"]
    result = run("--", *command, cwd=tmp_path, GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    assert result.returncode == 0, result.stderr[-3000:]
    (run_dir,) = runs(tmp_path / "reports", "plain")
    assert [len(round_["groups"]) for round_ in rows(run_dir / "rounds.jsonl")] == [8] * 4
    assert (result.stderr.count("Guarding GRPOTrainer"), faults(run_dir)) == (1, [])
    assert "nothing was guarded" not in result.stderr
