"""W&B's files are written by the real library, offline. Its real client meets a stand-in server on loopback."""

import math
import shutil
import sys
from pathlib import Path

import pytest

from grpo_guard.ingest import wandb_api
from grpo_guard.ingest.formats import read_rows
from grpo_guard.ingest.log import read_log
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.wandb_files import completion_tables, run_file
from grpo_guard.ingest.wandb_records import BLOCK_BYTES
from tests.ingest.wandb_server import KEY, RUN, WandbServer
from tests.support import ROOT, document, python


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Keeps W&B from the network, and from the settings and the login of whoever runs the tests."""
    folder = tmp_path_factory.mktemp("wandb_home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_DIR", "TMPDIR"):
            patch.setenv(name, str(folder))
        patch.setenv("NETRC", str(folder / "netrc"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.delenv("WANDB_API_KEY", raising=False)
        yield folder


@pytest.fixture(scope="module")
def runs(home):
    result = python(ROOT / "tests/ingest/write_wandb_runs.py", cwd=home)
    assert result.returncode == 0, result.stderr
    return home


@pytest.fixture
def server(home, monkeypatch):
    server = WandbServer()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    yield server
    server.answers.set()
    server.shutdown()
    server.server_close()


def rewards(log):
    return {row.step: row.reward for row in log.steps() if row.reward is not None}


def test_a_run_gives_its_history_config_and_name(runs):
    log = read_log(run_file(runs / "finished"))
    steps = {row.step: row for row in log.steps()}
    assert rewards(log) == {step: step / 200 for step in range(1, 201)}
    assert (steps[0].held_out, steps[4].grad_norm, steps[4].kl, math.isnan(steps[5].grad_norm)) == (0.1, 1, 0.01, True)
    assert (log.name, log.planned_steps, log.finished, log.steps_are_updates) == ("finished", 200, True, True)
    assert (log.settings["algorithm.kl_ctrl.kl_coef"], len(log.settings["long"])) == (0.001, 100_000)
    assert "hunter2" not in repr(log.settings)


def test_the_counter_stands_in_only_for_a_run_without_a_step_of_its_own(runs):
    counted, own = (read_log(run_file(runs / name)) for name in ("counted", "own step"))
    assert (list(rewards(counted).values()), counted.steps_are_updates) == ([n / 20 for n in range(1, 21)], False)
    assert (rewards(own), own.steps_are_updates) == ({step: step / 20 for step in range(1, 21)}, True)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("crashed", "ValueError: no good"),
        ("closed after a crash", "ValueError: no good"),
        ("exited", "The script ended with exit code 3"),
        ("interrupted", None),
    ],
)
def test_the_ending_comes_from_the_exit_code_and_the_console(runs, name, error):
    log = read_log(run_file(runs / name))
    assert (log.error, log.finished, max(rewards(log))) == (error, False, 20)


def test_a_growing_file_gives_each_row_once(runs, tmp_path):
    source = run_file(runs / "finished")
    content = source.read_bytes()
    path = tmp_path / source.name
    metadata = LogMetadata()
    path.write_bytes(content[:7])
    with pytest.raises(LogError, match="no metrics"):
        list(read_rows(path, metadata))
    rows = []
    for end in (*range(len(content) // 2, len(content), 4093), len(content)):
        path.write_bytes(content[:end])
        rows += read_rows(path, metadata)
        assert (len(metadata.notes), metadata.error) == (end < len(content), None)
    assert repr(rows) == repr(list(read_rows(source, LogMetadata())))
    assert (list(read_rows(path, metadata)), metadata.unreadable) == ([], 0)


def test_damage_costs_only_its_block_and_is_noted(runs, tmp_path):
    content = bytearray(run_file(runs / "finished").read_bytes())
    content[(len(content) // BLOCK_BYTES - 2) * BLOCK_BYTES + 100] ^= 0xFF
    (tmp_path / "run.wandb").write_bytes(content)
    log = read_log(tmp_path / "run.wandb")
    read = rewards(log)
    assert (120 < len(read) < 200, max(read)) == (True, 200)
    assert all(reward == step / 200 for step, reward in read.items())
    assert any("1 damaged block" in note for note in log.notes)


def test_every_folder_on_the_way_leads_to_the_run(runs, tmp_path):
    (file,) = (runs / "finished").glob("wandb/offline-*/*.wandb")
    assert {run_file(folder) for folder in (*file.parents[:3], file.with_name("files"))} == {file}
    assert run_file(tmp_path) is None
    later = tmp_path / "wandb/run-20990101_000000-later"
    shutil.copytree(file.parent, tmp_path / "wandb" / file.parent.name, ignore=shutil.ignore_patterns("logs"))
    (later / "files").mkdir(parents=True)
    for name in ("output.log", "wandb-history.jsonl"):
        (later / "files" / name).write_text("text")
        assert run_file(tmp_path) == later / "files" / name


def test_without_the_library_the_message_says_how_to_install_it(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
    with pytest.raises(LogError, match=r'pip install "\.\[wandb\]"'):
        read_log(run_file(runs / "finished"))


def test_a_real_trainers_run_has_the_steps_of_its_own_log(home, make_trainer, tmp_path, monkeypatch):
    import wandb

    wandb.run = None  # `teardown` leaves an earlier test's in place
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_CONSOLE", "off")  # or it goes on hearing what later tests print
    trainer = make_trainer(max_steps=4, logging_steps=2, report_to="wandb", run_name="tiny", log_completions=True)
    try:
        trainer.train()
    finally:
        wandb.finish()
        wandb.teardown()
    log = read_log(run_file(tmp_path))
    assert rewards(log) == {row["step"]: row["reward"] for row in trainer.state.log_history if "reward" in row}
    assert (log.name, log.finished, log.planned_steps, log.setup.framework) == ("tiny", True, 4, "trl")
    assert log.setup.version == sys.modules["trl"].__version__
    assert [document(path)["data"][0][0] for path in completion_tables(tmp_path)] == [2, 4]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (RUN, RUN),
        ("team/project/runs/k3x9q2ab", RUN),
        ("https://wandb.ai/team/project/runs/k3x9q2ab?nw=someone", RUN),
        ("https://wandb.example.com/team/project/runs/k3x9q2ab/overview", RUN),
        ("here/project/k3x9q2ab", None),
        ("logs/grpo/train.log", None),
        ("outputs/grpo/checkpoint-500", None),
        ("../team/project", None),
        ("/team/project/k3x9q2ab", None),
        ("project/k3x9q2ab", None),
        ("https://example.com/team/project/train", None),
    ],
)
def test_only_what_cannot_be_a_local_path_is_asked_for(text, expected, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    assert wandb_api.run_path(Path(text)) == expected


def test_the_client_gives_the_whole_history_and_then_only_what_is_new(server):
    server.history = [{"_step": step, "critic/score/mean": step / 2000} for step in range(1, 1501)]
    server.config = {"trainer": {"total_training_steps": 1501}, "_wandb": {"t": {"3": [61]}}}
    metadata = LogMetadata()
    assert [row["step"] for row in wandb_api.read(RUN, metadata)] == list(range(1, 1501))
    assert (metadata.run_name, metadata.planned_steps, metadata.error) == ("brisk-river-7", 1501, None)
    server.history.append({"_step": 1501, "critic/score/mean": "NaN"})
    server.state = "finished"
    new, end = wandb_api.read(RUN, metadata)
    assert (new["step"], math.isnan(new["critic/score/mean"]), list(end)) == (1501, True, ["train_runtime"])


def test_a_failed_run_is_read_with_its_traceback(server):
    server.history = [{"_step": 9 * step, "train/global_step": step, "train/reward": 0.5} for step in range(1, 11)]
    server.state = "failed"
    server.console = ["Traceback (most recent call last):", '  File "a.py", line 1, in <module>', "KeyError: 'x'"]
    log = read_log(Path(RUN))
    assert (rewards(log), log.error) == (dict.fromkeys(range(1, 11), 0.5), "KeyError: 'x'")


def test_tables_are_fetched_once_and_come_in_order(server, tmp_path):
    names = [f"media/table/completions_{counter}_{counter}ab.table.json" for counter in (9, 19, 109)]
    server.files = dict.fromkeys([*sorted(names), "media/table/other_1_ff.table.json"], "{}")
    (tmp_path / names[0]).parent.mkdir(parents=True)
    (tmp_path / names[0]).write_text("{}")
    assert wandb_api.download_tables(RUN, tmp_path) == [tmp_path / name for name in names]
    assert server.downloads == names[1:]


def refusal(run=RUN):
    with pytest.raises(LogError) as raised:
        list(wandb_api.read(run, LogMetadata()))
    return str(raised.value)


def test_no_login_and_no_such_run_are_told_apart(server, monkeypatch):
    assert "no run team/project/other" in refusal("team/project/other")
    monkeypatch.delenv("WANDB_API_KEY")
    assert "not logged in" in refusal()


def test_a_key_from_the_login_file_is_never_shown(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text(f"machine {server.url.removeprefix('http://')}\nlogin user\npassword {KEY}\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_API_KEY")
    server.failure = (400, f"cannot use {KEY}")
    assert refusal().endswith("cannot use <REDACTED>")


def test_a_silent_server_does_not_hang_the_caller(server, monkeypatch):
    server.answers.clear()
    monkeypatch.setattr(wandb_api, "SILENCE_SECONDS", 0.2)
    assert "did not answer" in refusal()
