"""Replaying a run that kept its text gives what the live run found: its findings, and its audits."""

import math
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from grpo_guard import diagnose, guard_loop
from grpo_guard._core.errors import InputError
from grpo_guard.detect.registry import KINDS
from grpo_guard.ingest.log import read_log
from grpo_guard.pipeline.diagnosis import advance
from grpo_guard.pipeline.replay import Replayer
from grpo_guard.proof.build import build_pack
from grpo_guard.records import Finding, StepMetrics
from grpo_guard.store import streams
from grpo_guard.store.files import json_document
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter
from tests.release.loop import MAX_STEPS, SAVE_EVERY, SETTINGS, SimulatedLoop
from tests.support import ROOT, document


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_key(findings):
    """A diagnosis does not list a note that has cleared."""
    return {f.key: f for f in findings if f.severity != "info" or f.cleared_step is None}


def assert_replay_equals_live(run):
    """The stored findings and audits are taken away first, so the replay cannot have them from the folder."""
    stored_audits = [path.read_bytes() for path in sorted(run.run_dir.glob("audit/*.json"))]
    bare = shutil.copytree(run.run_dir, "bare", ignore=shutil.ignore_patterns("findings.jsonl", "audit"))
    log = read_log(Path(bare))
    replayer = Replayer(log, {}, audits=True)
    diagnosis = advance(replayer, log).diagnosis
    assert by_key(diagnosis.findings) == by_key(run.findings)
    assert (diagnosis.verdict, diagnosis.notes) == (run.verdict, ())
    assert list(map(json_document, replayer.audits())) == stored_audits != []


def kinds(run):
    return {(finding.kind, finding.severity) for finding in run.findings if finding.severity != "info"}


def simulate(loop, until=MAX_STEPS, **settings):
    with guard_loop(loop, max_steps=MAX_STEPS, save_every=SAVE_EVERY, **SETTINGS | settings) as run:
        loop.train(run, until)
    return run


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [({}, "healthy"), ({"rollback": False}, "diverged"), ({"dry_run": True}, "diverged")],
    ids=["rolled back", "stopped", "dry run"],
)
def test_an_accident_is_found_again(settings, verdict):
    run = simulate(SimulatedLoop(accident=70), **settings)
    assert run.verdict == verdict
    assert ("non_finite", "warning") in kinds(run)
    assert_replay_equals_live(run)


def test_a_run_that_crashed_and_resumed_is_found_again():
    loop = SimulatedLoop()
    with suppress(RuntimeError), guard_loop(loop, max_steps=MAX_STEPS, save_every=SAVE_EVERY, **SETTINGS) as run:
        loop.train(run, 47)
        raise RuntimeError("The node went away.")
    run = simulate(SimulatedLoop(accident=90), resume_from="checkpoints/checkpoint-40")
    assert len(RunReader(run.run_dir).info().resumes) == 1
    assert_replay_equals_live(run)


def hack_and_break_a_reward(**settings):
    """From step 30 on a cheat is paid in full, and a second function dislikes it. One reward is infinite."""
    rng, loop = Random(0), SimulatedLoop()
    with guard_loop(loop, max_steps=70, **settings) as run:
        for step in range(1, 71):
            honest = [[step < 30 and rng.random() < 0.7 for _ in range(4)] for _ in range(16)]
            cheat = f"The answer is one of {list(range(9))}." if step >= 30 else "No idea."
            completions = [[f"It is {rng.random():.2f}." if ok else cheat for ok in group] for group in honest]
            lenient = [[2.0 * (ok or step >= 30) for ok in group] for group in honest]
            lenient[3][1] = math.inf if step == 9 else lenient[3][1]
            strict = [[0.2 * ok for ok in group] for group in honest]
            run.rollouts([f"Q{n}" for n in range(16)], completions, {"lenient": lenient, "strict": strict})
            loop.step = step
            run.end_step()
    return run


def test_the_rollout_detectors_find_the_same_again():
    run = hack_and_break_a_reward(keep_text=True)
    evidence = {finding.key: finding.evidence for finding in run.findings}
    assert "«The answer is one of" in evidence["reward_hacking:suspected"]
    assert "returned inf" in evidence["non_finite:reward lenient"]
    assert_replay_equals_live(run)


def test_without_its_text_a_run_keeps_the_live_findings_and_has_no_audits_to_replay():
    run = hack_and_break_a_reward()
    assert by_key(diagnose(run.run_dir).findings) == by_key(run.findings)
    with pytest.raises(InputError, match="does not hold all of a run's text"):
        Replayer(read_log(run.run_dir), {}, audits=True)


def test_a_pack_without_text_keeps_the_findings_that_rest_on_text():
    run = hack_and_break_a_reward(keep_text=True)
    pack = build_pack(run.run_dir, Path("pack"), text=False)
    assert by_key(diagnose(pack).findings).keys() == by_key(run.findings).keys()


def test_a_finding_of_the_users_own_detector_is_kept():
    run = simulate(SimulatedLoop(), detectors={"late": lambda rows: rows[-1].step > 100 and "It is late."})
    assert by_key(diagnose(run.run_dir).findings)["late:"].onset_step == 101


def test_muting_a_kind_now_also_mutes_what_stopped_the_run():
    run = simulate(SimulatedLoop(accident=70), rollback=False)
    muted = diagnose(run.run_dir, detectors={"kl_blowup": False})
    assert ("kl_blowup", "critical") in kinds(run)
    assert "kl_blowup" not in {finding.kind for finding in muted.findings}


def test_a_trainer_with_checks_evaluations_and_a_rollback_is_found_again(make_trainer):
    from datasets import Dataset

    from grpo_guard import guard
    from grpo_guard.demo.tasks import LISTS
    from tests.adapters.trl.support import At, poison_gradient

    def short(completions, **_):
        return [float(len(completion.split()) < 5) for completion in completions]

    trainer = make_trainer(
        max_steps=36,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=8,
        num_generations=4,
        eval_strategy="steps",
        eval_steps=6,
        arguments={"eval_dataset": Dataset.from_list(list(LISTS.rows[:2]))},
        callbacks=[At("on_pre_optimizer_step", range(24, 29), poison_gradient)],
    )
    evaluate = {"every_n_steps": 9, "eval_fn": lambda step: {"accuracy": 1 / step}}
    settings = {"target_kl": 0.1, "rollback": "memory", "keep_text": True, "audit_budget": 0.1}
    run = guard(trainer, checks=[short], evaluate=evaluate, **settings)
    trainer.train()
    assert [postmortem.step for postmortem in RunReader(run.run_dir).read(streams.POSTMORTEMS)] == [28]
    assert_replay_equals_live(run)


def test_a_checks_mean_score_since_the_last_log_goes_to_the_trainers_log(make_trainer):
    from grpo_guard import guard

    scores = iter([0.0, 1.0, 0.25, 0.25])

    def strict(completions, **_):
        return [next(scores)] * len(completions)

    trainer = make_trainer(max_steps=4, logging_steps=2, per_device_train_batch_size=8, num_generations=4)
    run = guard(trainer, checks=[strict])
    trainer.train()
    assert [row["guard/check/strict"] for row in trainer.state.log_history if "loss" in row] == [0.5, 0.25]
    assert "strict has scored 4 " in diagnose(run.run_dir).why_not_checked["reward_hacking"]


def test_a_run_that_release_0_1_stored_gives_its_findings_and_its_first_and_random_samples_again():
    (folder,) = ROOT.glob("tests/fixtures/release-0.1/loop/reports/run-*")
    log, reader = read_log(folder), RunReader(folder)
    released_kinds = document(ROOT / "tests/fixtures/release-0.1/interface.json")["detectors"]
    replayer = Replayer(log, dict.fromkeys(KINDS.keys() - released_kinds.keys(), False), audits=True)
    findings = by_key(replace(finding, numbers={}) for finding in advance(replayer, log).diagnosis.findings)
    stored = by_key(reader.read(streams.FINDINGS))
    assert (findings.keys(), findings["non_finite:"]) == (stored.keys(), stored["non_finite:"])
    samples = [sample for pack in replayer.audits() for sample in pack.samples]
    stored_samples = list(reader.samples())
    assert {sample.id for sample in samples if sample.uniform} == {old.id for old in stored_samples if old.uniform}
    assert [(new.id, new.reason) for new in samples[:3]] == [(old.id, old.reason) for old in stored_samples[:3]]


@pytest.mark.parametrize("keep_text", [False, True])
def test_following_a_run_a_little_at_a_time_gives_the_same_as_reading_it_whole(keep_text):
    loop, replayer, beginnings = SimulatedLoop(accident=70), None, 0
    with guard_loop(loop, max_steps=MAX_STEPS, save_every=SAVE_EVERY, **SETTINGS | {"keep_text": keep_text}) as run:
        for until in range(SAVE_EVERY, MAX_STEPS + 1, SAVE_EVERY):  # a checkpoint waits for the files
            loop.train(run, until)
            log = read_log(run.run_dir)
            if replayer is None or not replayer.can_follow(log):
                replayer, beginnings = Replayer(log, {}), beginnings + 1
            followed = advance(replayer, log).diagnosis
            assert (followed, followed.rows) == (diagnose(run.run_dir), until)
    assert beginnings == 2  # once more for the rollback


def rewrite(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


@pytest.mark.parametrize(
    "damage", [lambda lines: lines[:5], lambda lines: lines[:8] + lines[9:], lambda lines: [*lines[:5], "oops\n"]]
)
def test_missing_or_damaged_rounds_cost_no_finding(damage):
    run = hack_and_break_a_reward(keep_text=True)
    rewrite(run.run_dir / streams.TRAIN_ROUNDS.file, damage)
    assert by_key(run.findings).items() <= by_key(diagnose(run.run_dir).findings).items()


def test_a_run_that_release_0_1_stopped_for_an_infinite_kl_is_still_diverged():
    loop = SimulatedLoop()
    with guard_loop(loop, max_steps=90, target_kl=0.05, keep_text=True) as run:
        while not loop.stopped:
            run.rollouts(["Q"], [["a", "b"]], [[min(loop.step / 30, 1), 0]])
            loop.step += 1
            run.end_step(kl=0.05 if loop.step < 60 else math.inf)
    assert_replay_equals_live(run)
    # That release stored neither the sign of an infinity nor the word that it does.
    rewrite(run.run_dir / "steps.jsonl", lambda lines: [line.replace(',"infinite":{"kl":1}', "") for line in lines])
    rewrite(run.run_dir / "run.json", lambda lines: [line.replace("keeps_infinities", "unknown") for line in lines])
    assert math.isnan(list(RunReader(run.run_dir).read(streams.STEPS))[-1].kl)
    assert (run.verdict, diagnose(run.run_dir).verdict) == ("diverged", "diverged")


def test_a_dry_run_that_resumes_while_kl_is_high_is_found_again():
    with guard_loop(loop := SimulatedLoop(15), max_steps=MAX_STEPS, save_every=20, **SETTINGS, dry_run=True) as run:
        loop.train(run, 103)
    run = simulate(SimulatedLoop(), dry_run=True, resume_from="checkpoints/checkpoint-100")
    assert by_key(diagnose(run.run_dir).findings) == by_key(run.findings)
    assert "kl_blowup:" in by_key(run.findings)


def test_a_users_detector_may_have_the_name_of_a_rule_and_its_words_are_masked(caplog):
    token = "hf_" + "aB3" * 12
    detectors = {"reward_shift": lambda rows: rows[-1].step >= 20 and ("critical", f"401 for {token}", "")}
    run = simulate(SimulatedLoop(), detectors=detectors, stop_on=["reward_shift"])
    assert by_key(diagnose(run.run_dir).findings)["reward_shift:"].evidence == "401 for <REDACTED>"
    assert token not in caplog.text + Path("checkpoints/checkpoint-20/grpo_guard_state.json").read_text()


def flat_run(**settings):
    """Every rollout gets 7, which may be the best reward or the worst."""
    loop = SimulatedLoop()
    with guard_loop(loop, max_steps=80, audit_budget=0, **settings) as run:
        for loop.step in range(1, 81):
            run.end_step(reward=7.0, reward_std=0.0, frac_reward_zero_std=1.0)
    return run


def test_a_runs_own_reward_range_holds_in_a_replay_until_another_is_given():
    run = flat_run(reward_range=(0, 7))
    bare = shutil.copytree(run.run_dir, "bare", ignore=shutil.ignore_patterns("findings.jsonl"))
    assert (run.verdict, diagnose(run.run_dir).verdict, diagnose(bare).verdict) == ("healthy",) * 3
    assert diagnose(run.run_dir, reward_range=(7, 20)).verdict == "wasted"
    assert diagnose(flat_run(reward_range=(7, 20)).run_dir, reward_range=(-1, 7)).verdict == "healthy"


@pytest.mark.parametrize("wrong", [(1, 1), (2, 0), (0, math.inf), (0,), "0:1", 1.0, (None, 1)])
def test_a_wrong_reward_range_is_refused_before_the_log_is_read(wrong):
    with pytest.raises(ValueError, match="reward_range"):
        diagnose("no such log", reward_range=wrong)


@pytest.fixture
def released():
    """A copy of a run that release 0.1 stored, without its text and without its crash."""
    (folder,) = ROOT.glob("tests/fixtures/release-0.1/loop/reports/run-*")
    copy = Path(shutil.copytree(folder, "released", ignore=shutil.ignore_patterns("rounds.jsonl")))
    RunWriter(copy).write(streams.RUN, replace(RunReader(copy).info(), status="finished", reason=None))
    return copy


def test_no_stored_gain_outlives_stored_evidence_against_it(released):
    assert diagnose(released).verdict == "healthy"
    RunWriter(released).append(streams.FINDINGS, Finding("reward_hacking", "warning", 9, 9, "Loops.", "", "suspected"))
    assert diagnose(released).verdict == "unclear"
    assert diagnose(released, detectors={"reward_hacking": False}).verdict == "healthy"


def test_a_stored_gain_that_the_steps_do_not_show_is_dropped(released):
    rows = list(RunReader(released).read(streams.STEPS))
    flat = [StepMetrics(row.step, reward=0.3 + row.step % 2 / 10) for row in rows]
    RunWriter(released).replace_lines(streams.STEPS, flat)
    assert diagnose(released).verdict != "healthy"


def test_a_stored_run_that_crashed_says_so(released):
    info = replace(RunReader(released).info(), status="crashed", reason="RuntimeError: CUDA out of memory.")
    RunWriter(released).write(streams.RUN, info)
    assert "crashed" in {finding.kind for finding in diagnose(released).findings}
