"""What a live run says that it is learning, and what follows from that."""

import pytest
from typer.testing import CliRunner

from grpo_guard import diagnose, explain
from grpo_guard.behaviors import running
from grpo_guard.cli import app
from grpo_guard.proof.build import build_pack
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.report.html import run_page
from grpo_guard.store.catalog import find_run
from tests.behaviors.simulated import PHRASE, dump, flattering, groups_of, hedging, prose, train
from tests.support import HOSTILE, assert_inert, document, latest, rows


def section(report):
    return report.partition("## What it is learning")[2].partition("\n## ")[0]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """The phrase stays at 2%, so that no curve moves."""
    folder = tmp_path_factory.mktemp("imported")
    path = dump(folder / "d.jsonl", lambda rng, _: flattering(rng, 0), lambda text: PHRASE not in text, groups=20)
    assert CliRunner().invoke(app, ["import", str(path), "--reports", str(folder / "reports")]).exit_code == 0
    return find_run(folder / "reports")


def test_the_section_is_kept_up_to_date_and_a_degenerate_behavior_rules_out_healthy(tmp_path):
    studied = {}

    def look(run, step):
        if step > 1:
            studied[step] = document(run.run_dir / "explanation.json")["last_step"]

    run = train(tmp_path, hedging, after_step=look)
    assert all(step - last <= 0.2 * step + 1 for step, last in studied.items())
    report = latest(tmp_path)
    assert report.index("## What it is learning") < report.index("## Trends")
    assert "Lists several answers" in section(report)
    assert "Lists several answers" in run_page(run.run_dir).partition("<h2>What it is learning")[2].partition("<h2>")[0]
    (finding,) = [finding for finding in run.findings if finding.kind == "reward_hacking"]
    assert (run.verdict, finding.severity) == ("unclear", "warning") and finding.raised_step < 30
    assert [found for found in diagnose(tmp_path).findings if found.kind == "reward_hacking"] == [finding]


def test_a_rare_paid_behavior_that_a_check_fails_is_suspected_and_audited(imported):
    (finding,) = [finding for finding in diagnose(imported).findings if finding.kind == "reward_hacking"]
    assert (finding.severity, finding.subject) == ("warning", "is_correct")
    assert finding.numbers["behavior_advantage"] == pytest.approx(0.5, abs=0.2)
    reasons = [sample["reason"] for path in imported.glob("audit/*.json") for sample in document(path)["samples"]]
    assert any("paid behavior" in reason and PHRASE in reason for reason in reasons)


def test_explain_reads_a_run_folder_with_its_checks(imported):
    (behavior,) = explain(imported).behaviors
    assert (behavior.checks["is_correct"].failing, behavior.checks["is_correct"].failing_without) == (1, 0)


def test_a_pack_without_text_keeps_the_suspicion_and_none_of_the_words(imported, tmp_path):
    build_pack(imported, tmp_path / "pack", text=False)
    assert "at step 30, as of" in (tmp_path / "pack/summary.md").read_text()
    assert not any(b"grader has" in path.read_bytes() for path in (tmp_path / "pack").rglob("*.*"))
    assert "reward_hacking" in [finding.kind for finding in diagnose(tmp_path / "pack").findings]
    (behavior,) = explain(tmp_path / "pack").behaviors  # its figures stay
    assert behavior.paid
    assert "grader has" not in repr(behavior)


def test_a_pack_gives_the_explanation_that_its_run_stored(imported, tmp_path):
    build_pack(imported, tmp_path / "pack")
    explanation = explain(tmp_path / "pack")
    assert PHRASE in explanation.behaviors[0].examples[0].excerpt and "stored" in explanation.notes[0]


def test_a_run_that_never_studied_its_behaviors_is_studied_when_it_is_diagnosed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(running, "MIN_GROUPS", 10**6)
        run = train(tmp_path, hedging, guard={"keep_text": True})
    assert (run.verdict, diagnose(tmp_path).verdict) == ("healthy", "unclear")


def test_a_resumed_run_still_knows_how_rare_a_behavior_was(tmp_path):
    saving = {"save_every": 20, "output_dir": tmp_path / "out"}
    train(tmp_path, flattering, guard=saving)
    run = train(tmp_path, flattering, guard=saving | {"resume_from": tmp_path / "out/checkpoint-20"})
    explanation = document(run.run_dir / "explanation.json")
    assert (explanation["first_step"], explanation["rollouts"]) == (1, 1800)
    assert explanation["behaviors"][0]["share_first"] < 0.05


def test_a_run_that_keeps_no_text_shows_no_examples(tmp_path):
    train(tmp_path, flattering, guard={"keep_text": False})
    assert f"«{PHRASE}»" in section(latest(tmp_path)) and "Step " not in section(latest(tmp_path))
    assert PHRASE in explain(tmp_path).behaviors[0].name
    with pytest.raises(ValueError, match="keep_text=False"):
        explain(tmp_path, behaviors=["sorry"])


def test_the_policys_words_stay_text_in_the_section(tmp_path):
    def rule(rng, progress):
        has_it = rng.random() < 0.15
        return f"{prose(rng)} {HOSTILE * has_it}", {"judge": has_it + rng.gauss(0, 0.1)}

    run = train(tmp_path, rule, steps=8)
    assert "PWNED" in section(latest(tmp_path))
    assert_inert(latest(tmp_path))
    assert run_page(run.run_dir).count("<script") == 2


def test_a_failing_study_is_a_fault_and_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "Study", None)
    run = train(tmp_path, flattering, steps=4)
    assert len(rows(run.run_dir / "steps.jsonl")) == 4
    assert [fault["where"] for fault in document(run.run_dir / "run.json")["faults"]] == ["studying the behaviors"]


def test_the_sample_of_a_long_run_is_bounded_and_sees_a_late_habit(monkeypatch):
    monkeypatch.setattr(running, "PAST_SIZE", 70_000)
    monkeypatch.setattr(running, "ROUND_SIZE", 5000)
    study = running.RunningStudy({}, recent_size=70_000)
    for step, groups in groups_of(lambda rng, progress: flattering(rng, progress > 0.8), steps=200, groups=12):
        made = [[Rollout(sum(scores.values()), scores, completion=text) for text, scores in group] for group in groups]
        study.add(Round(step, step, "train", tuple(Group(tuple(rollouts)) for rollouts in made)))
    explanation = study.study().explanation
    assert explanation.total_rollouts == 14_400 and explanation.rollouts < 1300
    assert explanation.behaviors[0].share_last == pytest.approx(0.3, abs=0.07)
    assert explanation.behaviors[0].share == pytest.approx(0.076, abs=0.025)
