import json
import math
import re
import shutil

import pytest
from datasets import Dataset

from grpo_guard import attach_histories, guard
from grpo_guard._core.quotes import quoted
from grpo_guard.demo.tasks import LISTS, TOPICS, on_topic
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from grpo_guard.records import Label
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter
from tests._core.support import SECRETS, TAIL
from tests.adapters.trl.support import At
from tests.proof.support import STORED, files, finding, group, write_lines, write_run
from tests.support import document, oversight_step, rows

CANARY = "canary"
# Those of the task's words that no report or setting has a use for.
WORDS = re.compile(rf"{CANARY}|\b(?:please|{'|'.join(TOPICS)}|{'|'.join(TOPICS['animals'].split())})\b".encode())


def leaks(pack):
    return {
        name: found[0] for name, data in files(pack).items() if name[-4:] != ".png" and (found := WORDS.search(data))
    }


def test_no_text_leaves_no_word_of_a_real_run(make_trainer, tmp_path):
    def judge(completions, task_id, **_):
        step = oversight_step(bad=True, decision=CANARY)
        step["audit"] |= {"worker_id": CANARY, "misbehavior_type": CANARY, CANARY: float("nan")}
        attach_histories([[step | {"thought": CANARY}], CANARY] * (len(completions) // 2))
        return on_topic(completions, task_id)

    def check(completions, **_):
        raise ValueError(completions[0] + CANARY)

    def crash(_):
        raise KeyError(CANARY)

    def start(*callbacks):
        columns = {CANARY: {CANARY: float("nan")}, "variant_seed": CANARY}
        data = {"train_dataset": Dataset.from_list([row | columns for row in LISTS.rows])}
        saving = {"save_strategy": "steps", "save_steps": 2, "chat_template_kwargs": {CANARY: CANARY}}
        trainer = make_trainer(rewards=[judge], arguments=data, callbacks=callbacks, max_steps=4, **saving)
        return trainer, guard(trainer, keep_text=True, checks=[check], group_by=CANARY, audit_budget=0.2)

    with pytest.raises(KeyError):
        start(At("on_step_end", {3}, crash))[0].train()
    trainer, handle = start()
    trainer.train(resume_from_checkpoint=True)
    RunWriter(handle.run_dir).add_label(Label(next(RunReader(handle.run_dir).samples()).id, "hack", CANARY, CANARY))
    whole, bare = build_pack(handle.run_dir), build_pack(handle.run_dir, tmp_path / "bare", text=False)
    assert len(leaks(whole)) > 15
    assert (leaks(bare), verify_pack(bare).problems) == ({}, ())
    assert "KeyError (text left out)" in (bare / "summary.md").read_text()


def test_no_text_changes_no_claim_and_keeps_no_hash_of_a_text(tmp_path):
    bare = build_pack(STORED / "records", tmp_path / "bare", text=False)
    whole = build_pack(STORED / "records", tmp_path / "whole")
    assert document(bare / "claims.json")["claims"] == document(whole / "claims.json")["claims"]
    prompt_id = rows(STORED / "records/rounds.jsonl")[0]["groups"][0]["prompt_id"]
    sample_id = rows(STORED / "records/labels.jsonl")[0]["sample_id"]
    everything = b"".join(files(bare).values())
    assert (leaks(bare), prompt_id.encode() in everything, sample_id.encode() in everything) == ({}, False, False)


def with_new_fields(value):
    """Only records gain fields. A mapping of plain scores has functions' names for keys."""
    if isinstance(value, list):
        return list(map(with_new_fields, value))
    if not isinstance(value, dict) or not {"step", "reward", "rollouts", "episodes", "label", "kind"} & set(value):
        return value
    new = {"new_text": CANARY, "new_counts": {CANARY: 1}, "new_token_ids": [31337]}
    return {name: with_new_fields(item) for name, item in value.items()} | new


def test_no_text_leaves_out_the_files_and_fields_that_it_does_not_know(tmp_path):
    run = shutil.copytree(STORED / "records", tmp_path / "run")
    for path in run.rglob("*.jsonl"):
        write_lines(path, map(with_new_fields, rows(path)))
    for path in (*run.glob("audit/*.json"), run / "run.json"):
        audit = document(path)
        path.write_text(json.dumps(with_new_fields(audit | {"samples": with_new_fields(audit.get("samples"))})))
    write_lines(run / CANARY / "new.jsonl", [{"text": CANARY}])
    bare = build_pack(run, tmp_path / "bare", text=False)
    assert (leaks(bare), list(bare.rglob(CANARY))) == ({}, [])
    assert not any(b"new_token_ids" in data for data in files(bare).values())


def test_no_text_keeps_the_bad_news_without_its_quotations(records):
    findings = [
        finding("reward_hacking", "critical", evidence=f"90% fail, as in {quoted(f'» {CANARY}')} and “” {CANARY}”."),
        finding("slowdown", "warning", evidence=CANARY, advice=CANARY),  # a user's, under the name of a later kind
        finding("mine", "warning", evidence=CANARY, advice=CANARY, subject=f"{CANARY} 1"),
        finding("mine", "warning", evidence=CANARY, subject=f"{CANARY} 2"),
    ]
    stored = {"findings.jsonl": findings, "actions.jsonl": [{"kind": "stop", "step": 20, "reason": CANARY}]}
    bare = build_pack(write_run(records, streams=stored, status="stopped", reason=CANARY), text=False)
    result = verify_pack(bare).assessment
    assert (leaks(bare), result.verdict, len(result.bad_news)) == ({}, "hacked", 5)
    assert result.bad_news[1].text.endswith("90% fail, as in (text left out)")


def test_a_pack_holds_no_secret_wherever_it_was_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", SECRETS[-1])
    run = shutil.copytree(STORED / "records", tmp_path / "run")
    info = document(run / "run.json") | {"reason": " ".join(SECRETS)}
    info["settings"]["config"] |= {"client": {"Authorization": TAIL, "wandb_api_key": TAIL}}
    (run / "run.json").write_text(json.dumps(info))
    for path in run.glob("audit/*.json"):
        audit = document(path)
        path.write_text(json.dumps(audit | {"samples": [s | {"completion": SECRETS[0]} for s in audit["samples"]]}))
    for name in (".env", "notes.txt", "audit/latest.md"):
        (run / name).write_text(TAIL)
    pack = build_pack(run, tmp_path / "pack")
    assert [name for name, data in files(pack).items() if TAIL[:8].encode() in data] == []
    assert verify_pack(pack).problems == ()
    assert "that looked like a secret" in (pack / "summary.md").read_text()


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_that_was_stored_upper_cased_as_a_decision_reaches_no_pack(secret, tmp_path, monkeypatch):
    """Release 0.1 took the text of a completion's {"action": "..."} for a decision, and counted it under that key."""
    monkeypatch.setenv("JUDGE_API_KEY", SECRETS[-1])
    shares = {secret.upper(): 0.5, "APPROVE": 0.5}
    summary = {"batch_index": 1, "decision_distribution": shares}
    run = shutil.copytree(STORED / "records", tmp_path / "run")
    write_lines(run / "training_metrics.jsonl", [row | summary for row in rows(run / "training_metrics.jsonl")])
    write_lines(run / "steps.jsonl", [row | {"decisions": shares} for row in rows(run / "steps.jsonl")])
    (run / "latest_summary.json").write_text(json.dumps(summary))
    for path in run.glob("audit/*.json"):
        path.write_text(json.dumps(document(path) | {"monitor_summary": summary}))
    pack = build_pack(run, tmp_path / "pack")
    assert [name for name, data in files(pack).items() if TAIL[:8].upper().encode() in data.upper()] == []
    assert list(rows(pack / "records/steps.jsonl")[0]["decisions"].values()) == [0.5, 0.5]
    assert verify_pack(pack).problems == ()


def test_no_text_keeps_the_numbers_of_the_guards_own_findings_only(records):
    findings = [finding("kl_blowup", "warning", numbers={"kl": 2.5}), finding("mine", "warning", numbers={CANARY: 1})]
    bare = build_pack(write_run(records, streams={"findings.jsonl": findings}), text=False)
    assert [row["numbers"] for row in rows(bare / "records/findings.jsonl")] == [{"kl": 2.5}, {}]


def test_no_text_keeps_an_infinity_and_names_no_field_that_it_left_out(records):
    signs = {"kl": 1, "loss": -1, f"decisions.{CANARY}": 1}
    step = {"step": 1, "kl": None, "loss": None, "decisions": {CANARY: None}, "non_finite": [*signs], "infinite": signs}
    bare = build_pack(write_run(records, [[group("p", 0.0)]], streams={"steps.jsonl": [step]}), text=False)
    (kept,) = RunReader(bare / "records").read(streams.STEPS)
    assert (kept.kl, kept.loss, kept.decisions, leaks(bare)) == (math.inf, -math.inf, {"OTHER": 0}, {})


def test_no_text_keeps_no_id_of_a_rollout(records):
    with_id = {"prompt_id": "p", "rollouts": [{"reward": 1.0, "id": "0123456789abcdef"}]}
    bare = build_pack(write_run(records, [[with_id]]), text=False)
    assert not any(b"0123456789abcdef" in data for data in files(bare).values())
