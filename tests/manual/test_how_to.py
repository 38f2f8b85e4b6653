"""Runs each example of the how-tos and the reference as it is printed, in a folder with the files that it names."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
from datasets import Dataset
from transformers import TrainerCallback

from grpo_guard import guard
from grpo_guard.demo.tasks import LISTS, TOPICS
from grpo_guard.demo.tiny import build_trainer
from tests.behaviors.judges import serving
from tests.manual.support import blocks, commands, grpo_guard
from tests.release.loop import SimulatedLoop
from tests.sinks.support import endpoint
from tests.support import document, latest, python, rows
from tests.web.support import viewer

ROWS = [{**row, "answer": TOPICS[row["task_id"]].split()[0]} for row in LISTS.rows]
REWARDS = """
def accuracy(completions, answer, **_):
    return [float(right in text.split()) for text, right in zip(completions, answer)]

def format_reward(completions, **_):
    return [0.5 * (len(text.split()) == 4) for text in completions]

def exact_match(completions, answer, **_):
    return [float(text.strip() == right) for text, right in zip(completions, answer)]
"""
CHECKS = """
def strict_grader(completions, answer, **_):
    return [text.strip() == right for text, right in zip(completions, answer)]

def held_out_score(step):
    return {"solved": step / 100}
"""


def defined(source, **names):
    exec(source, names)
    return SimpleNamespace(**names)


def new_trainer(model, callbacks=(), **settings):
    rewards = defined(REWARDS)
    arguments = {"train_dataset": Dataset.from_list(ROWS), "callbacks": list(callbacks)}
    settings = {"max_steps": 3, "logging_steps": 1, **settings}
    functions = [rewards.accuracy, rewards.format_reward]
    return build_trainer(model, Path("out"), rewards=functions, trainer_arguments=arguments, **settings)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    """A user's folder after one run: their code, their data, the trainer's outputs and the guard's."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        trainer = new_trainer(tiny_model, max_steps=16, log_completions=True, num_completions_to_print=1)
        guard(trainer, checks=[defined(CHECKS).strict_grader])
        trainer.train()
    history = trainer.state.log_history
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "checks.py").write_text(CHECKS)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (folder / "train.log").write_text("".join(f"{row}\n" for row in history))
    trainer.state.save_to_json(folder / "out/trainer_state.json")
    own_names = [{"step": row["step"], "payoff": row["reward"]} for row in history if "reward" in row]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own_names))
    return folder


@pytest.fixture(autouse=True)
def project(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("rewards", "checks"):
        sys.modules.pop(name, None)


def outputs(page, typed=None):
    """What each command of a page prints. None of them may be refused as bad input."""
    results = [grpo_guard(words, typed) for words in commands(page)]
    assert [result.output for result in results if result.exit_code not in (0, 1)] == []
    return [result.output for result in results]


def test_the_readme_s_line_guards_a_trainer(tiny_model):
    (example,) = blocks("../README.md", "python")
    shutil.rmtree("reports")
    defined(example, trainer=new_trainer(tiny_model))
    assert latest().startswith("# Verdict: ")


def test_checking_a_reward(tiny_model):
    page = "how-to/check-a-reward.md"
    (review,) = outputs(page)
    assert "brittle_reward in accuracy" in review
    (example,) = blocks(page, "python")
    trainer = new_trainer(tiny_model)
    result = defined(example, trainer=trainer).result
    assert (result.passed, trainer.state.global_step) == (True, 3)


def test_guarding_a_run_and_following_it(tiny_model):
    page = "how-to/guard-a-run.md"
    (example,) = blocks(page, "python")
    assert defined(example, trainer=new_trainer(tiny_model)).run.status == "finished"
    watch, view, _ = commands(page)
    assert grpo_guard(watch).exit_code == 0
    with viewer(*view[2:], "--port", "0") as page_server:  # the page's own port may be taken
        assert len(page_server.ask("runs")["runs"]) == 2


def test_guarding_an_unedited_script(tiny_model, tmp_path, monkeypatch):
    page = "how-to/guard-a-run.md"
    (settings,) = blocks(page, "toml")
    Path("guard.toml").write_text(settings)
    Path("train.py").write_text(
        "from datasets import Dataset\n"
        "from grpo_guard.demo.tiny import build_trainer\n"
        "data = {'train_dataset': Dataset.from_json('train.jsonl', cache_dir='cache')}\n"
        "saving = {'save_strategy': 'steps', 'save_steps': 1}\n"
        f"build_trainer({str(tiny_model)!r}, 'out', trainer_arguments=data, max_steps=2, **saving).train()"
    )
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    *_, launch = commands(page)
    with endpoint() as (address, _):
        monkeypatch.setenv("SLACK_URL", f"json://{address}")
        result = python("-m", "grpo_guard", *launch[1:], cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    run_dir = Path("reports", Path("reports/.latest_run").read_text().strip())
    assert document(run_dir / "run.json")["settings"]["guard"]["target_kl"] == 0.05
    assert [row["step"] for row in rows(run_dir / "evals.jsonl")] == [2]


def test_changing_a_run_from_the_shell(tiny_model):
    page = "how-to/change-a-run.md"
    change, save, stop, list_prompts, drop_prompts = commands(page)
    assert grpo_guard(list_prompts).exit_code == 0
    listed = rows(Path("tied.jsonl"))
    listed[0]["status"] = "too_easy"  # this short run need not have one
    Path("tied.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))

    class Person(TrainerCallback):
        sent = None

        def on_step_end(self, *_, **__):
            self.sent = self.sent or pool.submit(lambda: list(map(grpo_guard, (change, save, drop_prompts, stop))))
            time.sleep(0.05)

    person = Person()
    trainer = new_trainer(tiny_model, [person], max_steps=500)
    run = guard(trainer)
    with ThreadPoolExecutor(1) as pool:
        trainer.train()
    assert [result.exit_code for result in person.sent.result()] == [0] * 4
    assert run.status == "stopped"
    assert trainer.reward_weights.tolist() == [1, 0.5]

    from_python, filtering = blocks(page, "python")
    run = defined(from_python.replace("500", "2"), trainer=new_trainer(tiny_model)).run
    assert [(reply.step, reply.applied) for reply in run.commands] == [(3, True)]
    assert len(defined(filtering, dataset=Dataset.from_list(ROWS)).dataset) < len(ROWS)


def test_stopping_a_blow_up(tiny_model):
    (example,) = blocks("how-to/stop-a-blow-up.md", "python")
    run = defined(example, trainer=new_trainer(tiny_model, save_strategy="steps", save_steps=2)).run
    assert document(run.run_dir / "run.json")["settings"]["guard"]["target_kl"] == 0.05


def test_catching_a_hack(tiny_model, capsys):
    page = "how-to/catch-a-hack.md"
    explained, _ = outputs(page, typed="h\nq\n")
    assert "512 rollouts" in explained
    (labels,) = Path("reports").glob("*/labels.jsonl")
    assert [row["label"] for row in rows(labels)] == ["hack"]

    checking, own_behaviors = blocks(page, "python")
    with serving(lambda _: "no") as judge:
        defined(own_behaviors, judge_url=judge.url)
    assert "claims tests 0.0" in capsys.readouterr().out
    run = defined(checking, trainer=new_trainer(tiny_model)).run
    assert set(rows(run.run_dir / "steps.jsonl")[0]["checks"]) == {"strict_grader"}


def test_mending_a_reward():
    page = "how-to/mend-a-reward.md"
    same, replaced, checked = outputs(page)
    assert ("accuracy (rescored)" in same, "exact_match" in replaced, "strict_grader" in checked) == (True,) * 3
    (example,) = blocks(page, "python")
    Path("mended.py").write_text(example.replace("judge", "accuracy"))
    result = grpo_guard(["grpo-guard", "rescore", "reports", "mended.py:capped", "--replace", "accuracy", "--json"])
    assert json.loads(result.stdout)["reward"]["winners"]["changed"] == 0


def test_searching_rollouts():
    page = "how-to/read-rollouts.md"
    *_, truncated = outputs(page)
    assert 0 <= int(truncated) < 512
    (example,) = blocks(page, "python")
    assert 0 < len(defined(example).frame) < 512


def test_diagnosing_a_log():
    printed = outputs("how-to/diagnose-a-log.md")
    assert all(name in printed[-1] for name in ("train.log", "run-"))
    assert Path("report.html").exists()
    assert latest("imported").splitlines()[0] == latest("watched").splitlines()[0]


def test_keeping_the_best_checkpoint_and_pruning(tiny_model):
    keeping, pruning = blocks("how-to/keep-the-best.md", "python")
    defined(keeping, trainer=new_trainer(tiny_model), run_my_tests=lambda: 0.5)
    assert document(Path("kept/best/metadata.json"))["metrics"]["eval_solved"] == 0.5
    study = optuna.create_study()
    study.optimize(defined(pruning, build_trainer=lambda **rate: new_trainer(tiny_model, **rate)).objective, 1)
    assert len(study.best_trial.intermediate_values) == 3


def test_guarding_a_loop():
    (example,) = blocks("how-to/own-loop.md", "python")
    loop, updates = SimulatedLoop(), []
    names = {
        "loop": loop,
        "steps": 60,
        "generate": lambda: (["2 + 2 ="], [["4", "5"]], [[1.0, 0.0]]),
        "backward": lambda: (0.01, float("nan") if loop.step == 2 else 1.0),
        "optimizer": SimpleNamespace(step=lambda: updates.append(loop.step)),
    }
    assert defined(example, **names).run.status == "finished"
    assert updates == [0, 1, *range(3, 60)]


def test_the_python_reference(tiny_model):
    detectors, generating = blocks("reference/python.md", "python")
    defined(detectors, trainer=new_trainer(tiny_model))
    assert "truncation" in latest().split("Not checked")[1]
    assert "Faults" not in latest()
    assert list(map(type, defined(generating, trainer=new_trainer(tiny_model)).texts)) == [str]


def test_the_classes_alone(tiny_model):
    (example,) = blocks("reference/callbacks.md", "python")
    defined(example, trainer=new_trainer(tiny_model))
    assert len(rows(Path("outputs/monitoring/training_stability.jsonl"))) == 3
    assert Path("outputs/audit/batch_0001.json").exists()
