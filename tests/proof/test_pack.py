import hashlib
import json
import shutil
from pathlib import Path
from random import Random

import pytest

from benchmarks.scenarios.resampled import resampled_run
from grpo_guard import guard
from grpo_guard.demo.tiny import build_trainer
from grpo_guard.records import Label
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter
from tests.adapters.trl.support import At, poison_gradient
from tests.proof.support import STORED, claim, cli, files, rewrite_manifest
from tests.support import ROOT, document, python, rows


@pytest.fixture(scope="module")
def recorded(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    for steps in (1, 4):
        trainer = build_trainer(
            tiny_model, folder / f"out-{steps}", max_steps=steps, save_strategy="steps", save_steps=2
        )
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
    for part in ("step 4 of 4", "128 rollouts in 16 groups", "refused 1 non-finite update, at step 2", "| trl "):
        assert part in summary
    assert "### Sample 1" in (pack / "audit/batch_0001.md").read_text()
    assert (run / "report.md").read_text().split("## ")[0] in (pack / "report.md").read_text()
    assert document(pack / "settings.json")["config"]["num_generations"] == 8
    assert rows(pack / "records/rounds.jsonl") == rows(run / "rounds.jsonl")
    assert {"plots/trends.png", "audit/batch_0001.md"} <= set(document(pack / "manifest.json")["files"])
    assert cli("verify", pack)[0] == 0


def test_a_pack_holds_only_the_text_of_its_audits(run, pack):
    assert document(pack / "manifest.json")["format_version"] == 2
    assert list(run.glob("rollouts/*.parquet")) != list(pack.rglob("*.parquet")) == []
    assert "**Text:** only that of the audited groups" in (pack / "summary.md").read_text()
    assert document(pack / "terms.json")["files_left_out"] == 0


def test_a_folder_of_format_1_packs_as_format_2_without_its_bulk_of_text(tmp_path):
    released = next(ROOT.glob("tests/fixtures/release-0.1/loop/reports/run-*"))
    assert cli("proof", released, "--out", tmp_path / "pack")[0] == cli("verify", tmp_path / "pack")[0] == 0
    assert "It is four" in (released / "rounds.jsonl").read_text()
    assert "It is four" not in (tmp_path / "pack/records/rounds.jsonl").read_text()
    assert not (tmp_path / "pack/records/recent_rounds.jsonl").exists()
    assert document(tmp_path / "pack/manifest.json")["format_version"] == 2
    claims = document(tmp_path / "pack/claims.json")
    assert claims["rollouts"] == 85 * 12
    first = claims["learned"]["behaviors"][0]
    assert ("four" in first["name"], first["paid"], first["recomputed"]) == (True, True, True)
    assert first["advantage"] == pytest.approx(1, abs=0.02)
    assert set(document(STORED / "claims.json")) < set(claims)
    assert set(document(STORED / "claims.json")["claims"][0]) < set(claims["claims"][0])


def test_a_pack_cannot_pass_for_format_1_to_hide_what_format_2_tells(pack):
    rewrite_manifest(pack, version=1)
    assert cli("verify", pack) == (
        1,
        "wrong: manifest.json (a pack of format 1 cannot hold a run of a later format)\nFAILED: 1 problem.\n",
    )


def test_packing_and_verifying_need_no_training_libraries(run, tmp_path):
    block = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'trl', 'datasets']));"
    script = block + "from grpo_guard.cli import app; app()"
    assert python("-c", script, "proof", "--out", "pack", cwd=tmp_path).returncode == 0
    assert python("-c", script, "verify", "pack", cwd=tmp_path).stdout.startswith("OK")
    demo = python("-c", script, "demo", cwd=tmp_path)
    assert (demo.returncode, '".[train]"' in demo.stderr) == (2, True)


def test_the_same_run_gives_the_same_bytes(run, tmp_path, monkeypatch):
    assert cli("proof", run, "--out", "first.zip")[0] == 0
    moved = shutil.copytree(run, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert python("-m", "grpo_guard", "proof", moved, "--out", "second.zip", cwd=tmp_path).returncode == 0
    assert Path("first.zip").read_bytes() == Path("second.zip").read_bytes()
    assert cli("proof", run, "--out", "folder")[0] == cli("verify", "first.zip")[0] == 0
    shutil.unpack_archive("first.zip", "unpacked")
    assert files(Path("unpacked/proof")) == files(Path("folder"))


def test_reward_improved_is_supported_in_at_most_5_percent_of_runs_that_do_not_learn(make_trainer, records):
    trainer = make_trainer(max_steps=40, learning_rate=0.0, beta=0.0)
    handle = guard(trainer)
    trainer.train()
    pool, statuses = rows(handle.run_dir / "rounds.jsonl"), []
    for seed in range(200):
        resampled_run(records / "records", pool, 40, Random(seed))
        statuses.append(claim("reward", records / "records").status)
    assert statuses.count("not supported") >= 190


def test_a_reviewer_can_check_a_checkpoint_and_a_dataset(run, recorded):
    checkpoint = shutil.copytree(recorded.parents[1] / "out-4/checkpoint-4", Path("model"))
    Path("data.jsonl").write_text('{"prompt": "a"}\n')
    copies = ("--checkpoint", checkpoint, "--dataset", "data.jsonl")
    assert cli("proof", run, "--out", "pack", *copies)[0] == cli("verify", "pack", *copies)[0] == 0
    listing = "".join(
        f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in sorted(files(checkpoint).items())
    )
    summary = Path("pack/summary.md").read_text()
    for content in (listing.encode(), Path("data.jsonl").read_bytes()):
        assert hashlib.sha256(content).hexdigest() in summary
    assert "The hashed checkpoint" not in summary
    (checkpoint / "config.json").write_text("{}")
    code, output = cli("verify", "pack", *copies)
    assert (code, output.splitlines()[0]) == (1, "wrong: model (it is not the pack's checkpoint (see config.json))")


@pytest.mark.parametrize(
    ("checkpoint", "told"),
    [("out-4/checkpoint-2", "is of step 2, and the claims are about step 4"), ("out-1/checkpoint-1", "by another run")],
)
def test_a_checkpoint_that_the_claims_are_not_about_is_bad_news(run, recorded, checkpoint, told):
    assert cli("proof", run, "--out", "pack", "--checkpoint", recorded.parents[1] / checkpoint)[0] == 0
    assert told in cli("verify", "pack")[1]


def test_a_copy_cannot_pass_against_a_pack_that_holds_no_hash(pack):
    assert cli("verify", pack, "--dataset", pack / "summary.md")[0] == 1


def test_a_run_is_packed_honestly_while_it_trains(make_trainer):
    def pack_now(*_, **__):
        outputs.append((cli("proof", "--out", "live.zip")[0], *cli("verify", "live.zip")))

    outputs, trainer = [], make_trainer(max_steps=4, num_iterations=2, callbacks=[At("on_step_end", {3}, pack_now)])
    guard(trainer)
    trainer.train()
    ((packed, verified, output),) = outputs
    assert (packed, verified, "was still training" in output, "records lack" in output) == (0, 0, True, False)


def test_a_killed_run_with_a_torn_line_packs_as_not_responding(run):
    info = document(run / "run.json") | {"status": "running", "step": 1, "heartbeat": "2020-01-01T00:00:00+00:00"}
    (run / "run.json").write_text(json.dumps(info))
    with (run / "steps.jsonl").open("a") as steps:
        steps.write('{"step": 5, "rew')
    assert cli("proof", run, "--out", "pack")[0] == 0
    assert "At step 4 of 4 it was not responding, so it was probably killed" in Path("pack/summary.md").read_text()
    assert cli("verify", "pack")[0] == 0
    assert len(rows(Path("pack/records/steps.jsonl"))) == 4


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
    Path("mine.zip").write_text("mine")
    assert (cli("proof", run, "--out", "mine.zip")[0], Path("mine.zip").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run.json", '{"format_version": 99}', "Upgrade it"),
        ("run.json", "[", "not valid JSON"),
        ("run.json", '{"format_version": 1}', "run_id: Field required"),
        ("steps.jsonl", '{"step": 1}\r{"step": 2}\r', "steps.jsonl, line 1"),
        ("steps.jsonl", "oops\n", "steps.jsonl, line 1"),
        ("labels.jsonl", '{"sample_id": "a", "label": "superb"}\n', "labels.jsonl"),
        ("audit/batch_0001.json", "3", "batch_0001.json"),
    ],
)
def test_a_damaged_run_is_bad_input_and_leaves_no_half_pack(run, file, content, message):
    (run / file).write_text(content)
    before = set(run.parent.iterdir())
    code, output = cli("proof")
    assert (code, message in output, ".tmp" in output) == (2, True, False)
    assert cli("proof", "--no-text")[0] == 2
    assert set(run.parent.iterdir()) == before


def test_a_pack_is_not_packed_into_itself(pack):
    before = files(pack)
    assert cli("proof", pack)[0] == cli("proof", pack, "--out", pack / "again")[0] == 2
    assert files(pack) == before


def test_audits_past_the_budget_lose_their_text_unless_they_are_labelled(tmp_path, monkeypatch):
    run = shutil.copytree(next(ROOT.glob("tests/fixtures/release-0.1/loop/reports/run-*")), tmp_path / "run")
    oldest = next(RunReader(run).samples())
    RunWriter(run).add_label(Label(oldest.id, "fine"))
    size = sum(path.stat().st_size for path in run.glob("audit/*.json"))
    monkeypatch.setattr("grpo_guard.proof.text_budget.AUDIT_BYTES", size // 1000)
    assert cli("proof", run, "--out", tmp_path / "pack")[0] == cli("verify", tmp_path / "pack")[0] == 0
    first, *between, last = RunReader(tmp_path / "pack/records").audits()
    assert first.samples[0].completion == oldest.completion and "It is" in last.samples[0].completion
    assert between and not any("It is" in repr(audit) for audit in between)
    assert f"{len(between)} files of audits or comparisons" in (tmp_path / "pack/summary.md").read_text()


def test_wrong_paths_are_bad_input(run):
    Path("empty").mkdir()
    for arguments, message in (
        (("proof", "nowhere"), "not a folder"),
        (("proof", "empty"), "No run in empty"),
        (("proof", run, "--out", run / "pack"), "inside the run folder"),
        (("proof", "--out", "/dev/null/pack"), "Cannot write"),
        (("proof", "--kl-limit", "nan"), "--kl-limit must be"),
        (("proof", "--hack-limit", "5"), "a share between 0 and 1"),
        (("proof", "--dataset", "empty"), "not a file, or a folder that holds one"),
        (("verify", run), "not a proof pack"),
        (("verify", run / "run.json"), "cannot be opened as a zip"),
        (("verify", "nowhere"), "not a folder or a zip"),
    ):
        code, output = cli(*arguments)
        assert (code, message in output) == (2, True), output
