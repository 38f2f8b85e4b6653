"""The real libraries, offline. What they stored is read back."""

import json
import sys
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo_guard import diagnose, guard
from grpo_guard._core.faults import FaultLog
from grpo_guard.ingest.wandb_records import RecordReader
from grpo_guard.records import Finding
from grpo_guard.sinks.outputs import Outputs
from grpo_guard.sinks.trackers import TensorBoard, TrackerSink
from tests._core.support import TAIL
from tests.adapters.trl.support import At, poison_gradient
from tests.support import HOSTILE, assert_inert

SETTINGS = {"target_kl": 0.1, "behaviors": {"leak": f"hf_{TAIL}"}}


def train_with_a_veto_at_the_last_step(make_trainer, tracker, **settings):
    accident = At("on_pre_optimizer_step", [3], poison_gradient)
    trainer = make_trainer(max_steps=3, report_to=[tracker], callbacks=[accident], **settings)
    handle = guard(trainer, **SETTINGS)
    trainer.train()
    assert handle.dropped == {}
    (finding,) = [finding for finding in handle.findings if finding.kind == "non_finite"]
    return handle, finding


def texts(folder):
    """By tag, the step and the text of each entry."""
    (file,) = folder.rglob("*tfevents*")
    events = EventAccumulator(str(file), size_guidance={"tensors": 0}).Reload()
    return {
        tag.removesuffix("/text_summary"): [
            (event.step, event.tensor_proto.string_val[0].decode()) for event in events.Tensors(tag)
        ]
        for tag in events.Tags()["tensors"]
    }


def test_tensorboard_holds_the_findings_the_ending_and_the_masked_settings(make_trainer, tmp_path):
    handle, finding = train_with_a_veto_at_the_last_step(make_trainer, "tensorboard")
    stored = texts(tmp_path / "out")
    ((step, text),) = stored["guard/finding/non_finite"]
    assert step == 3 and f"{finding.evidence} {finding.advice}".split() == text.split("```")[1].split()[1:]
    assert f"succeeded at step 3, with the verdict {handle.verdict}" in stored["guard/ending"][0][1]
    settings = json.loads(stored["guard/settings"][0][1].strip("`").removeprefix("text"))
    assert (settings["target_kl"], settings["run_id"]) == (0.1, handle.run_dir.name)
    assert settings["behaviors"][0]["pattern"] == "<REDACTED>" and TAIL not in str(stored)
    assert diagnose(tmp_path / "out").rows == 3


def test_tensorboard_is_told_of_a_crash(make_trainer, tmp_path):
    trainer = make_trainer(report_to=["tensorboard"], callbacks=[At("on_step_end", [2], lambda model: 1 / 0)])
    guard(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    ((_, ending),) = texts(tmp_path / "out")["guard/ending"]
    assert "failed" in ending and "ZeroDivisionError" in ending


def test_a_quoted_completion_stays_text_in_tensorboard_and_its_writer_is_closed_in_the_end(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(tmp_path)
    outputs = Outputs("run", (), [TrackerSink(TensorBoard(writer), {"group_by": HOSTILE})], FaultLog())
    outputs.status(0, "running")
    outputs.finding(1, Finding("mine", "warning", 1, 1, HOSTILE, "", subject="a b/c"))
    outputs.finding(2, Finding("mine", "warning", 1, 1, HOSTILE, "", subject="a b/c", cleared_step=2))
    writer.close()
    outputs.status(2, "crashed", HOSTILE, verdict="unclear")
    stored = texts(tmp_path)
    assert sorted(stored) == ["guard/ending", "guard/finding/mine/a_b_c", "guard/settings"]
    assert ["cleared at step 2" in text for _, text in stored["guard/finding/mine/a_b_c"]] == [False, True]
    for entries in stored.values():
        assert_inert(entries[0][1])
    assert (writer.all_writers, outputs.dropped()) == (None, {})


def test_wandb_holds_an_alert_the_texts_and_the_masked_settings_and_keeps_its_steps(
    make_trainer, tmp_path, monkeypatch
):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(wandb, "run", None)  # another test may have left one behind
    try:
        handle, finding = train_with_a_veto_at_the_last_step(make_trainer, "wandb")
    finally:
        wandb.finish()
        wandb.teardown()
    (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
    with path.open("rb") as file:
        records = [Record.FromString(encoded) for encoded in RecordReader().new_records(file)]

    (alert,) = [record.alert for record in records if "non_finite" in record.alert.title]
    assert (alert.title, alert.level) == ("warning, non_finite since step 3", "WARN")
    assert finding.evidence in alert.text
    summary = {item.key: json.loads(item.value_json) for record in records for item in record.summary.update}
    assert finding.advice in summary["guard/finding/non_finite"]
    assert handle.verdict in summary["guard/ending"]
    config = {item.key: json.loads(item.value_json) for record in records for item in record.config.update}
    assert config["grpo_guard"]["target_kl"] == 0.1 and TAIL.encode() not in path.read_bytes()
    logged = [item.key or item.nested_key[0] for record in records for item in record.history.item]
    assert logged.count("train/loss") == 3 and not [name for name in logged if name.startswith("guard/")]
    assert diagnose(path).rows == 3


def test_trackio_holds_the_alerts_and_the_masked_settings(make_trainer, tmp_path, monkeypatch):
    pytest.importorskip("trackio")
    from trackio.sqlite_storage import SQLiteStorage

    for name, module in list(sys.modules.items()):  # TRL has imported it, so the variable of that name comes too late
        if name.startswith("trackio") and "TRACKIO_DIR" in vars(module):
            monkeypatch.setattr(module, "TRACKIO_DIR", tmp_path / "trackio")
    handle, finding = train_with_a_veto_at_the_last_step(
        make_trainer, "trackio", project=tmp_path.name, run_name="mine", trackio_space_id=None
    )
    alerts = {alert["title"]: alert for alert in SQLiteStorage.get_alerts(tmp_path.name)}
    alert = alerts["warning, non_finite since step 3"]
    assert alert["level"] == "warn" and finding.evidence in alert["text"]
    ending = alerts[f"succeeded at step 3, with the verdict {handle.verdict}."]
    assert ending["level"] == "info" and "zero_clip_ratio" in ending["text"]
    config = SQLiteStorage.get_run_config(tmp_path.name, "mine")
    assert config["grpo_guard"]["target_kl"] == 0.1 and TAIL not in str(config)


def test_a_tracker_that_hangs_is_waited_for_only_once(monkeypatch):
    monkeypatch.setattr("grpo_guard.sinks.sink.AWAITED_SECONDS", 0.01)
    monkeypatch.setattr("grpo_guard.sinks.sink.CLOSING_SECONDS", 0.01)
    release = threading.Event()

    class Stuck:
        name = "stuck"

        def show_settings(self, settings, step):
            release.wait()

    outputs = Outputs("run", (), [TrackerSink(Stuck(), {})], FaultLog())
    outputs.status(0, "running")
    monkeypatch.setattr("grpo_guard.sinks.sink.AWAITED_SECONDS", None)  # a second wait would now never end
    outputs.finding(1, Finding("mine", "warning", 1, 1, "Evidence.", ""))
    outputs.status(1, "finished", verdict="unclear")
    assert outputs.dropped()["stuck"][0] == 3
    release.set()
