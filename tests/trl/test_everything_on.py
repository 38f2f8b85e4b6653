import signal
from pathlib import Path

from transformers import AutoModelForCausalLM

from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from tests.sinks.support import endpoint
from tests.support import latest, python, rows
from tests.trl.launched import SCORES, with_everything
from tests.trl.support import At, faults, same, weights


def test_a_run_with_everything_on_is_killed_resumed_and_keeps_the_best_checkpoints(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    at_20 = []
    with endpoint() as (host, received):
        result = python("-m", "tests.trl.launched", "everything_killed", tiny_model, host, cwd=tmp_path)
        assert result.returncode == -signal.SIGKILL, result.stderr
        at_8 = weights(AutoModelForCausalLM.from_pretrained("kept/best"))
        trainer, handle = with_everything(tiny_model, host)
        trainer.add_callback(At("on_step_end", {20}, lambda model: at_20.append(weights(model))))
        trainer.train(resume_from_checkpoint=True)

    assert (handle.status, faults(handle.run_dir)) == ("finished", [])
    assert [Path("kept", link).resolve().name for link in ("best", "latest")] == ["checkpoint-8", "checkpoint-24"]
    assert {path.name for path in Path("kept").glob("checkpoint-*")} >= {"checkpoint-8", "checkpoint-20"}
    assert same(weights(AutoModelForCausalLM.from_pretrained("kept/best")), at_8)
    assert same(weights(AutoModelForCausalLM.from_pretrained("kept/checkpoint-20")), at_20[0])

    assert {row["step"]: row["scores"]["score"]["value"] for row in rows(handle.run_dir / "evals.jsonl")} == SCORES
    held_out = [row["held_out"] for row in rows(handle.run_dir / "steps.jsonl")]
    assert list(filter(None, held_out)) == list(SCORES.values())[:-1]
    logged = [row["step"] for row in rows(handle.run_dir / "metrics_rank0000.jsonl") if "loss" in row]
    assert logged == list(range(1, 25))
    assert [event["status"] for _, event in received if "status" in event] == ["running", "running", "succeeded"]
    pack = build_pack(handle.run_dir)
    assert ["0.5 at step 24" in text for text in (latest(), (pack / "report.md").read_text())] == [True, True]
    assert not verify_pack(pack).problems
