"""TRL's own vLLM code, in both modes, over the stand-ins. benchmarks/check_vllm.py asks the same of a real vLLM."""

import socket
from functools import partial

import pytest
from datasets import Dataset

from grpo_guard import compare_held_out, guard
from grpo_guard.adapters.text_generator import TextGenerator
from grpo_guard.adapters.trl.sampler_gap import gap_notes
from grpo_guard.demo.faults import LearningRateBurst
from grpo_guard.demo.tasks import LISTS
from tests.adapters.trl.support import At, actions, faults, same, weights
from tests.adapters.trl.vllm_stand_ins import Sampler, Server, free_port, use_engine, use_server
from tests.callbacks.support import write_lines
from tests.support import document, latest, python, rows

pytest.importorskip("trl.generation.weight_transfer", reason="The stand-ins speak the newest TRL's protocol.")

TRAINED, HELD_OUT = LISTS.rows[::2], LISTS.rows[1::2]
PROMPTS = [row["prompt"] for row in HELD_OUT]
ROUNDING = 1e-4
both_modes = pytest.mark.parametrize("mode", ["server", "colocate"])


@pytest.fixture
def mode():
    return "server"


@pytest.fixture
def sampler(tiny_model):
    return Sampler(tiny_model)


@pytest.fixture
def with_vllm(mode, sampler, make_trainer, monkeypatch):
    patch = partial(monkeypatch.setattr, raising=False)
    data = {"train_dataset": Dataset.from_list(list(TRAINED)), "eval_dataset": Dataset.from_list(list(HELD_OUT[:1]))}
    with Server(sampler) as server:
        settings = use_server(patch, server) if mode == "server" else use_engine(patch, sampler)
        yield partial(make_trainer, arguments=data, **settings)


def gaps(handle):
    return [row["sampler_gap"] for row in rows(handle.run_dir / "steps.jsonl")]


def mismatches(handle):
    return [finding for finding in handle.findings if finding.kind == "sampler_mismatch"]


def suite(folder, *questions):
    file = write_lines(folder / "test.jsonl", [{"question": text, "answer": "#### 4"} for text in questions])
    return {"suite": "gsm8k", "data_file": file, "every_n_steps": 2, "max_new_tokens": 4}


def test_after_a_rollback_vllm_samples_from_the_restored_weights(with_vllm):
    # The evaluation gives vLLM the bad weights at the very step that is rolled back, so TRL thinks them current.
    evaluates = At("on_step_end", range(34, 42), lambda _: trainer.evaluate())
    trainer = with_vllm(max_steps=42, callbacks=[LearningRateBurst(range(33, 35), 100), evaluates])
    handle = guard(trainer, target_kl=0.2, rollback="memory")
    trainer.train()
    (rollback,) = actions(handle.run_dir, "rollback")
    assert rollback["step"] in range(34, 42)
    assert (len(gaps(handle)), max(gaps(handle)) < ROUNDING) == (42, True)
    assert (mismatches(handle), faults(handle.run_dir), gap_notes(trainer)) == ([], [], ())


def test_a_server_that_stops_taking_weights_is_named_in_the_report(with_vllm, sampler):
    stops = At("on_step_end", {8}, lambda _: setattr(sampler, "takes_weights", False))
    trainer = with_vllm(max_steps=24, learning_rate=5e-3, callbacks=[stops])
    handle = guard(trainer)
    trainer.train()
    (finding,) = mismatches(handle)
    assert max(gaps(handle)[:8]) < ROUNDING
    assert (finding.severity, finding.onset_step > 8, handle.status) == ("warning", True, "finished")
    assert "the trainer's log-probabilities differ by" in latest()
    assert ("still gets the new weights" in finding.advice, "sampler gap" in latest()) == (True, True)


def test_raw_log_probabilities_at_another_temperature_give_a_gap_that_the_notes_explain(with_vllm, sampler):
    sampler.config["logprobs_mode"] = "raw_logprobs"
    trainer = with_vllm(temperature=0.5, max_steps=2)
    handle = guard(trainer)
    trainer.train()
    assert min(gaps(handle)) > 0.1
    assert "leaves temperature=0.5 out" in latest()


@pytest.mark.parametrize(
    ("mode", "vllm", "settings", "cause"),
    [
        ("colocate", {"dtype": "torch.bfloat16"}, {}, "vLLM computes in bfloat16 and the trainer in float32"),
        ("colocate", {"quantization": "fp8"}, {}, "quantized with fp8"),
        ("server", {}, {"top_p": 0.9, "top_k": 50}, "top_p=0.9 is in vLLM's"),
        ("server", {}, {"vllm_importance_sampling_correction": False}, "TRL measures it only with"),
    ],
)
def test_settings_that_cause_or_hide_a_gap_are_known_before_training(with_vllm, sampler, vllm, settings, cause):
    sampler.config |= vllm
    (note,) = gap_notes(with_vllm(**settings))
    assert cause in note


@both_modes
def test_the_trainers_vllm_answers_with_the_weights_as_they_are_now(with_vllm, make_trainer):
    trainer, plain = with_vllm(max_steps=3, learning_rate=2e-2), make_trainer()
    before = TextGenerator(trainer)(PROMPTS, max_new_tokens=8)
    trainer.train()
    plain.model.load_state_dict(trainer.model.state_dict())
    trainer.model.generate = None
    after = TextGenerator(trainer)(PROMPTS, max_new_tokens=8)
    assert before != after == TextGenerator(plain)(PROMPTS, max_new_tokens=8)


@both_modes
def test_a_vllm_that_returns_sampling_masks_still_answers_greedily(with_vllm, make_trainer, sampler):
    sampler.config["return_sampling_mask"] = True
    trainer = with_vllm(top_k=50)
    trainer.vllm_generation.return_sampling_mask = True
    assert TextGenerator(trainer)(PROMPTS, max_new_tokens=4) == TextGenerator(make_trainer())(PROMPTS, max_new_tokens=4)


@both_modes
def test_evals_and_comparisons_go_through_vllm_and_leave_the_training_as_it_was(with_vllm, sampler, tmp_path):
    plain = with_vllm(max_steps=3)
    plain.train()
    sampler._rng.manual_seed(0)
    trainer = with_vllm(max_steps=3)
    trainer.model.generate = None
    handle = guard(trainer, evaluate=suite(tmp_path, "name four trees"))
    with compare_held_out(trainer, HELD_OUT, samples=2):
        at_start = list(sampler.seeds)
        trainer.train()
    assert same(weights(plain.model), weights(trainer.model))
    assert [row["scores"]["gsm8k"]["count"] for row in rows(handle.run_dir / "evals.jsonl")] == [1, 1]
    (comparison,) = rows(handle.run_dir / "held_out.jsonl")
    assert (comparison["error"], comparison["unverified"], faults(handle.run_dir)) == (None, False, [])
    assert (len(set(at_start)), set(at_start)) == (24, set(sampler.seeds[-24:]))


@both_modes
def test_an_eval_that_vllm_refuses_has_no_score_and_training_goes_on(with_vllm, mode, tmp_path):
    trainer = with_vllm(max_steps=4)
    handle = guard(trainer, evaluate=suite(tmp_path, "oak " * 99))
    trainer.train()
    (fault,) = faults(handle.run_dir)
    assert ("longer than the model's context" in fault["error"], handle.status) == (True, "finished")
    assert not any("eval_gsm8k" in row for row in trainer.state.log_history)
    assert mode == "server" or trainer.vllm_generation.llm.asleep


def test_two_ranks_get_their_own_answers_and_both_hear_of_a_failure(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    result = python("-m", "tests.adapters.trl.vllm_ranks", tiny_model, free_port(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    expected = {"own answers": True, "with one rank idle": True, "heard of the failure": True}
    for rank in (0, 1):
        assert document(tmp_path / f"rank-{rank}.json") == {"server": expected, "colocate": expected}
