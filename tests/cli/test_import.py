import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from grpo_guard import diagnose, load_rollouts
from grpo_guard.cli import app
from grpo_guard.cli.follow import Follower
from grpo_guard.run.analysis.text_recorder import TextRecorder
from grpo_guard.store.catalog import find_run
from grpo_guard.store.reader import RunReader
from tests.cli.test_commands import call
from tests.ingest.dumps.support import by, plain, rollouts, verl_log, verl_rows, write_lines
from tests.sinks.support import endpoint
from tests.support import HOSTILE, ROOT, assert_inert, document, latest, strict_json

ROWS = rollouts(steps=40, groups=4)


def write_steps(folder, rows, **more):
    for step, alike in by(rows, "step"):
        write_lines(folder / "rollouts" / f"{step}.jsonl", verl_rows(alike))
        write_lines(folder / "metrics.jsonl", verl_log(alike, **more), "a")


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("import")
    write_steps(folder / "verl", ROWS)
    result = call("import", folder / "verl", "--reports", folder / "reports")
    assert result.exit_code == 0, result.output
    return folder


def test_an_imported_run_says_so_and_has_the_verdict_of_its_source(imported):
    report = latest(imported / "reports")
    assert report.startswith("# Verdict: healthy")
    assert ("**imported**" in report, "imported from verl (" in report, "640 rollouts" in report) == (True, True, True)
    direct, stored = diagnose(imported / "verl"), diagnose(imported / "reports")
    assert (direct.verdict, direct.rows, direct.reward_last) == (stored.verdict, stored.rows, stored.reward_last)
    assert load_rollouts(imported / "verl").to_pylist() == load_rollouts(imported / "reports").to_pylist()


@pytest.mark.parametrize("flags", [[], ["--no-text"]])
def test_an_imported_run_is_reviewed_and_packed_and_its_pack_says_where_it_came_from(imported, tmp_path, flags):
    assert CliRunner().invoke(app, ["review", str(imported / "reports")], input="f\nq\n").exit_code == 0
    assert RunReader(find_run(imported / "reports")).labels()
    assert call("proof", imported / "reports", "--out", tmp_path / "pack", *flags).exit_code == 0
    assert call("verify", tmp_path / "pack").exit_code == 0
    claims = document(tmp_path / "pack" / "claims.json")
    assert [news["text"][:25] for news in claims["bad_news"]] == ["The run was imported from"]
    assert claims["claims"][0]["status"] == "supported"


def test_every_command_that_only_reads_takes_a_dump(imported, tmp_path):
    dump = imported / "verl" / "rollouts"
    wanted = sum(row["reward"] > 1 and row["completion"].endswith("3") and row["step"] <= 9 for row in ROWS)
    assert (
        call("rollouts", dump, "--match", "is 3$", "--where", "reward > 1", "--steps", ":9", "--count").stdout
        == f"{wanted}\n"
    )
    assert call("prompts", dump).exit_code == 0
    assert call("diagnose", dump, "--html", tmp_path / "page.html").exit_code == 0
    assert ROWS[-1]["completion"].split()[5] in (tmp_path / "page.html").read_text()
    assert len(strict_json(call("compare", dump, imported / "reports", "--json").stdout)["runs"]) == 2


def test_what_cannot_be_imported_is_named_and_leaves_nothing(imported, tmp_path):
    rows = [row | {"format_reward": "high" if n == 600 else 1.0} for n, row in enumerate(plain(ROWS))]
    cases = {
        "is a run folder already": ("import", imported / "reports", "--reports", tmp_path / "reports"),
        "must be another folder": ("import", imported / "verl", "--reports", imported / "verl"),
        "format_reward: 'high' is not a number": (
            "import",
            write_lines(tmp_path / "a.jsonl", rows),
            "--reports",
            tmp_path / "reports",
        ),
        "no field 'rewad'. Did you mean reward?": ("import", imported / "verl", "--map", "rewad=x"),
        "`grpo-guard import` makes one": ("proof", imported / "verl"),
        "has no rollouts": ("rollouts", write_lines(tmp_path / "log" / "a.jsonl", verl_log(ROWS))),
        "--alerts": ("watch", imported / "verl", "--alerts", "nonsense"),
    }
    for cause, arguments in cases.items():
        result = call(*arguments)
        assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert not list((tmp_path / "reports").glob("run-*"))


def test_a_dumps_text_and_names_stay_text(tmp_path):
    rows = [
        row | {"completion": HOSTILE + row["completion"], f"{HOSTILE} reward": row["reward"]}
        for row in plain(ROWS[:160])
    ]
    result = call("import", write_lines(tmp_path / "a.jsonl", rows), "--reports", tmp_path / "reports")
    assert (result.exit_code, "\x1b" in result.output) == (0, False)
    assert_inert(latest(tmp_path / "reports"))


def test_a_log_alone_is_imported_with_its_crash(tmp_path):
    lines = [str({"loss": 0.1, "grad_norm": 1.0, "reward": 0.5, "epoch": step / 100}) for step in range(1, 21)]
    error = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
    error += "RuntimeError: CUDA error: out of memory"
    (tmp_path / "train.log").write_text("\n".join([*lines, error, ""]))
    assert call("import", tmp_path / "train.log", "--reports", tmp_path / "reports").exit_code == 0
    assert RunReader(find_run(tmp_path / "reports")).info().status == "crashed"
    assert "CUDA error" in latest(tmp_path / "reports")


def wait_for(text, report):
    deadline = time.monotonic() + 120
    while not (report.exists() and text in report.read_text()):
        assert time.monotonic() < deadline, report.read_text() if report.exists() else "no report"
        time.sleep(0.05)


def test_watch_keeps_the_report_of_a_growing_verl_run_and_alerts_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run = tmp_path / "verl"
    run.mkdir()
    report = tmp_path / "reports" / "latest.md"
    with endpoint() as (service, alerts):
        command = [
            sys.executable,
            "-m",
            "grpo_guard",
            "watch",
            run,
            "--interval",
            "0.05",
            "--alerts",
            f"json://{service}",
        ]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            try:
                assert process.stderr.readline().startswith(b"Waiting")
                write_steps(run, ROWS[:320])
                wait_for("Step 20,", report)
                assert "**watched**" in report.read_text()
                write_steps(run, ROWS[320:], **{"actor/grad_norm": float("nan")})
                wait_for("Step 40,", report)
                process.send_signal(signal.SIGTERM)
                assert process.wait(60) == 1
            finally:
                process.kill()
    assert report.read_text().startswith("# Verdict: diverged")
    assert [alert["title"].split(" since")[0] for _, alert in alerts].count("verl: critical, non_finite") == 1
    (folder,) = report.parent.glob("run-*")
    assert (load_rollouts(folder).num_rows, json.loads(Path(folder, "run.json").read_text())["status"]) == (
        640,
        "finished",
    )


def test_watch_ends_at_a_bad_record_and_keeps_what_came_before(tmp_path, monkeypatch):
    dump = write_lines(tmp_path / "dump" / "a.jsonl", plain(ROWS[:64]))
    waits = []

    def write_a_bad_record(follower, seconds):
        waits.append(write_lines(dump, [plain(ROWS)[64] | {"reward": "high"}], "a"))
        assert len(waits) < 3

    monkeypatch.setattr(Follower, "_wait", write_a_bad_record)
    result = call("watch", dump, "--reports", tmp_path / "reports")
    assert (result.exit_code, "record 65, reward: 'high'" in result.output) == (2, True)
    assert load_rollouts(tmp_path / "reports").num_rows == 64


def test_ctrl_c_in_the_first_reading_leaves_no_half_of_a_run(tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(TextRecorder, "add_round", interrupt)
    result = call("watch", write_lines(tmp_path / "dump" / "a.jsonl", plain(ROWS)), "--reports", tmp_path / "reports")
    assert (result.exit_code, "Stopped before" in result.output) == (2, True)
    assert list((tmp_path / "reports").glob("[!.]*")) == []
