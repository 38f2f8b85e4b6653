import pytest
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from grpo_guard import SinkCallback, StreamCallback, guard
from tests.adapters.trl.support import At, poison_gradient, training_logs
from tests.sinks.support import endpoint
from tests.support import python, rows


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def plain_trainer(model, folder, callbacks):
    data = Dataset.from_list([{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 8)
    every_two = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "logging_steps": 2}
    args = TrainingArguments(str(folder), max_steps=4, use_cpu=True, disable_tqdm=True, report_to="none", **every_two)
    model = AutoModelForCausalLM.from_pretrained(model)
    return Trainer(model, args, train_dataset=data, eval_dataset=data, callbacks=callbacks)


def test_the_callbacks_work_on_a_plain_trainer_and_over_a_resume(tiny_model, tmp_path):
    with endpoint() as (host, received):
        callbacks = [StreamCallback("a b/c", f"http://{host}/{{run_id}}"), SinkCallback(metrics_dir=tmp_path, csv=True)]
        plain_trainer(tiny_model, tmp_path, callbacks).train()
    assert {(path, event["run_id"]) for path, event in received} == {("/a%20b%2Fc", "a b/c")}
    kinds = [event.get("status", event["kind"]) for _, event in received]
    assert kinds == ["running", "step", "eval", "step", "eval", "step", "succeeded"]
    plain_trainer(tiny_model, tmp_path, callbacks[1:]).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [row["step"] for row in rows(tmp_path / "metrics_rank0000.jsonl")] == [2, 2, 4, 4, 4]
    assert len((tmp_path / "metrics_rank0000.csv").read_text().splitlines()) == 6


def test_alone_the_stream_tells_of_a_crash_when_the_process_ends(tiny_model, tmp_path):
    script = """
import sys
from grpo_guard import StreamCallback
from tests.callbacks.test_sinks import At, plain_trainer
plain_trainer(*sys.argv[1:3], [StreamCallback("run", sys.argv[3]), At("on_step_end", [3], lambda _: 1 / 0)]).train()
"""
    with endpoint() as (host, received):
        assert "ZeroDivisionError" in python("-c", script, tiny_model, tmp_path, f"http://{host}").stderr
    assert [(event["status"], event["step"]) for _, event in received if "status" in event] == [
        ("running", 0),
        ("failed", 3),
    ]


def test_under_the_guard_a_stream_callback_gets_findings_and_the_true_ending(make_trainer):
    with endpoint() as (host, received):
        callbacks = [
            StreamCallback("mine", f"http://{host}"),
            At("on_pre_optimizer_step", range(2, 7), poison_gradient),
        ]
        guard(trainer := make_trainer(callbacks=callbacks))
        trainer.train()
    events = [event for _, event in received]
    assert (trainer.state.global_step, trainer.state.max_steps) == (6, 6)
    assert [event["status"] for event in events if "status" in event] == ["running", "stopped"]
    assert [event["severity"] for event in events if event.get("finding") == "non_finite"] == ["warning", "critical"]


def test_the_guards_metrics_reach_tensorboard_and_wandb_and_every_row_reaches_the_file(
    make_trainer, tmp_path, monkeypatch
):
    import wandb

    for name, value in {"MODE": "offline", "DIR": tmp_path, "CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")  # or it goes on hearing what later tests print
    accident = At("on_pre_optimizer_step", [2], poison_gradient)
    trainer = make_trainer(max_steps=3, report_to=["tensorboard", "wandb"], callbacks=[accident])
    handle = guard(trainer, target_kl=0.1)
    try:
        trainer.train()
        summary = dict(wandb.run.summary)
    finally:
        wandb.teardown()
    (events,) = (tmp_path / "out").rglob("*tfevents*")
    scalars = EventAccumulator(str(events)).Reload()
    assert [event.value for event in scalars.Scalars("train/guard/vetoes")] == [0, 1, 1]
    assert [summary[f"train/guard/{name}"] for name in ("vetoes", "verdict", "beta")] == [1, 0, trainer.beta]
    assert b"train/guard/beta" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()
    stored = rows(handle.run_dir / "metrics_rank0000.jsonl")
    assert [row.keys() - {"non_finite"} for row in stored] == [row.keys() for row in trainer.state.log_history]
    losses = [row["loss"] for row in rows(handle.run_dir / "steps.jsonl")]
    assert losses == pytest.approx([row["loss"] for row in training_logs(trainer)], abs=1e-4)
