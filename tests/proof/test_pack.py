import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from grpo_guard import guard
from grpo_guard.cli import app
from grpo_guard.demo.tiny import build_trainer
from tests.support import ROOT, document, python, rows
from tests.trl.support import At, poison_gradient


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture(scope="module")
def recorded(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    for steps in (1, 4):
        trainer = build_trainer(tiny_model, folder / "out", max_steps=steps)
        trainer.add_callback(At("on_pre_optimizer_step", {2}, poison_gradient))
        handle = guard(trainer, reports_dir=folder / "reports")
        trainer.train()
    return handle.run_dir


@pytest.fixture
def run(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(recorded.parent, tmp_path / "reports") / recorded.name


@pytest.fixture
def pack(run):
    assert cli("proof", run, "--out", "pack")[0] == 0
    return Path("pack")


def test_the_script_packs_the_newest_run_with_no_arguments(run, tmp_path):
    result = python(ROOT / "scripts" / "build_proof_pack.py", cwd=tmp_path)
    pack = Path(result.stdout.removeprefix("Proof pack: ").strip())
    assert pack == run.with_name(f"proof-{run.name}")
    summary = (pack / "summary.md").read_text()
    for part in ("step 4 of 4, 128 rollouts", "Step 2, refused a non-finite update", "### Sample 1", "`trl`"):
        assert part in summary
    assert summary.split("## Trends")[0] == (run / "report.md").read_text().split("## Trends")[0]
    assert document(pack / "settings.json")["config"]["num_generations"] == 8
    assert rows(pack / "records/rounds.jsonl") == rows(run / "rounds.jsonl")
    assert {"plots/trends.png", "audit/batch_0001.md"} <= set(document(pack / "manifest.json")["files"])
    assert cli("verify", pack)[0] == 0


def test_packing_and_verifying_need_no_training_libraries(run, tmp_path):
    block = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'trl', 'datasets']));"
    script = block + "from grpo_guard.cli import app; app()"
    assert python("-c", script, "proof", "--out", "pack", cwd=tmp_path).returncode == 0
    assert python("-c", script, "verify", "pack", cwd=tmp_path).stdout.startswith("OK")
    demo = python("-c", script, "demo", cwd=tmp_path)
    assert (demo.returncode, '".[train]"' in demo.stderr) == (2, True)


def test_verify_names_each_file_that_is_changed_or_missing(pack):
    paths = [path for path in pack.rglob("*") if path.is_file()]
    assert len(paths) > 12
    for path in paths:
        content, name = path.read_bytes(), path.relative_to(pack).as_posix()
        for problem, spoil in (
            ("changed", lambda p=path, c=content: p.write_bytes(c + b" ")),
            ("missing", path.unlink),
        ):
            spoil()
            assert cli("verify", pack) == (1, f"{problem}: {name}\nFAILED: 1 problem.\n")
        path.write_bytes(content)


def test_verify_names_added_files_and_follows_no_link(pack, tmp_path):
    shutil.move(pack / "summary.md", tmp_path / "outside.md")
    (pack / "summary.md").symlink_to(tmp_path / "outside.md")
    (pack / "link").symlink_to(tmp_path)
    (pack / "records" / ".\x1b[2J").touch()
    os.mkfifo(pack / "pipe")
    problems = ["added: link", "added: pipe", "added: records/.\\x1b[2J", "changed: summary.md"]
    assert cli("verify", pack)[1].splitlines()[:-1] == problems


def test_a_killed_run_with_a_torn_line_packs_as_not_responding(run):
    info = document(run / "run.json") | {"status": "running", "step": 1, "heartbeat": "2020-01-01T00:00:00+00:00"}
    (run / "run.json").write_text(json.dumps(info))
    with (run / "steps.jsonl").open("a") as steps:
        steps.write('{"step": 5, "rew')
    assert cli("proof", run, "--out", "pack")[0] == 0
    assert Path("pack/summary.md").read_text().startswith("# Not responding after step 4")
    assert len(rows(Path("pack/records/steps.jsonl"))) == 4


def test_a_gap_in_the_records_is_told(run):
    (run / "steps.jsonl").write_text('{"step": 1}\n')
    assert cli("proof", run, "--out", "pack")[0] == 0
    assert "3 steps that the records do not hold" in Path("pack/summary.md").read_text()


def test_a_terminal_without_unicode_still_gets_an_answer(pack, tmp_path, monkeypatch):
    (pack / "\u65e5\u672c").touch()
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert python("-m", "grpo_guard", "verify", pack, cwd=tmp_path).stdout.startswith("added: ??")


def test_only_an_untouched_pack_of_the_same_run_is_replaced(run, pack):
    assert cli("proof", run, "--out", pack)[0] == 0
    (other,) = set(run.parent.glob("run-*")) - {run}
    assert cli("proof", other, "--out", pack)[0] == 2
    (pack / "notes.txt").write_text("mine")
    assert cli("proof", run, "--out", pack)[0] == 2
    assert (pack / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run.json", '{"format_version": 99}', "Upgrade it"),
        ("run.json", "[", "not valid JSON"),
        ("run.json", '{"format_version": 1}', "run_id: Field required"),
        ("steps.jsonl", '{"step": 1}\r{"step": 2}\r', "steps.jsonl, line 1"),
        ("steps.jsonl", "oops\n", "steps.jsonl, line 1"),
        ("training_metrics.jsonl", '{"monitoring_mode": "sentinel"}\n', "training_metrics.jsonl"),
        ("audit/batch_0001.json", "3", "batch_0001.json"),
    ],
)
def test_a_damaged_run_is_bad_input_and_leaves_no_half_pack(run, file, content, message):
    (run / file).write_text(content)
    before = set(run.parent.iterdir())
    code, output = cli("proof")
    assert (code, message in output, ".tmp" in output) == (2, True, False)
    assert set(run.parent.iterdir()) == before


def test_wrong_paths_are_bad_input(run):
    Path("empty").mkdir()
    for arguments, message in (
        (("proof", "nowhere"), "not a folder"),
        (("proof", "empty"), "No run in empty"),
        (("proof", run, "--out", run / "pack"), "inside the run folder"),
        (("proof", "--out", "/dev/null/pack"), "Cannot write"),
        (("verify", run), "not a proof pack"),
    ):
        code, output = cli(*arguments)
        assert (code, message in output) == (2, True), output


def test_what_the_first_format_stored_still_opens_whole(tmp_path):
    stored = ROOT / "tests" / "fixtures" / "format-1"
    assert cli("verify", stored)[0] == 0
    assert cli("proof", stored / "records", "--out", tmp_path / "pack")[0] == 0
    summary = (tmp_path / "pack" / "summary.md").read_text()
    for part in (
        "step 8 of 20, 32 rollouts",
        "update 5 times",
        "Post-mortem of step 8",
        "4 rollouts at step 8",
        "Sample 1",
    ):
        assert part in summary
