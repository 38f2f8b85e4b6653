"""The trainer that Unsloth generates, beyond what the contract suite asks of it."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from peft import LoraConfig

from grpo_guard import TextGenerator, guard
from grpo_guard.demo.tasks import LISTS
from tests.adapters.trl import vllm_stand_ins
from tests.adapters.trl.stacks import STACK, build_unsloth
from tests.adapters.trl.support import At, faults, training_logs
from tests.support import rows

real = pytest.mark.skipif(STACK != "unsloth", reason="scripts/test_trl_versions.py --stack unsloth runs this.")

PROMPTS = [row["prompt"] for row in LISTS.rows]


@pytest.mark.skipif(STACK == "unsloth", reason="It needs TRL as it is.")
@pytest.mark.parametrize("takes_adapter", [True, False])
def test_an_engine_that_keeps_the_base_weights_never_answers_for_the_trainer(make_trainer, tiny_model, takes_adapter):
    """On TRL's own trainer, with what Unsloth adds under fast_inference."""
    trainer = make_trainer(arguments={"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)})
    untrained = TextGenerator(trainer)(PROMPTS, max_new_tokens=8)
    trainer.train()
    trained = TextGenerator(trainer)(PROMPTS, max_new_tokens=8)
    engine = vllm_stand_ins.SharedEngine(vllm_stand_ins.Sampler(tiny_model))
    backend = SimpleNamespace(llm=engine, mode="colocate", tensor_parallel_size=1, enable_sleep_mode=False)
    backend.sync_weights = lambda: None
    backend.generate = lambda prompts, images: None
    if takes_adapter:
        backend._unsloth_load_lora = vllm_stand_ins.adapter_loader(trainer.model)
    trainer.vllm_generation = backend
    with mock.patch("grpo_guard.generation.engine.import_module", lambda name: SimpleNamespace(SamplingParams=dict)):
        assert TextGenerator(trainer)(PROMPTS, max_new_tokens=8) == trained != untrained
    assert engine.calls == takes_adapter


@real
def test_it_is_the_generated_trainer_and_its_numbers_are_recorded(tiny_model, tmp_path):
    trainer = build_unsloth(tiny_model, tmp_path / "out", max_steps=3, logging_steps=1, gradient_accumulation_steps=2)
    assert type(trainer).__name__ == "UnslothGRPOTrainer"
    handle = guard(trainer, reports_dir=tmp_path)
    trainer.train()
    steps = rows(handle.run_dir / "steps.jsonl")
    for name in ("reward", "kl", "grad_norm"):
        assert [row[name] for row in steps] == pytest.approx([log[name] for log in training_logs(trainer)], abs=1e-6)
    assert faults(handle.run_dir) == []


@real
def test_the_kl_of_0_that_it_logs_without_a_reference_is_unknown(tiny_model, tmp_path):
    trainer = build_unsloth(tiny_model, tmp_path / "out", max_steps=2, logging_steps=1, beta=0.0)
    handle = guard(trainer, reports_dir=tmp_path)
    trainer.train()
    assert [log["kl"] for log in training_logs(trainer)] == [0, 0]
    assert [row["kl"] for row in rows(handle.run_dir / "steps.jsonl")] == [None, None]


@real
def test_under_fast_inference_the_answers_are_the_trained_adapters(tiny_model, tmp_path, monkeypatch):
    patch = partial(monkeypatch.setattr, raising=False)
    settings = vllm_stand_ins.use_engine(patch, None) | {"vllm_enable_sleep_mode": False}

    def fast_inference(model):
        model.vllm_engine = vllm_stand_ins.SharedEngine(vllm_stand_ins.Sampler(tiny_model))
        model.load_lora = vllm_stand_ins.adapter_loader(model)

    trainer = build_unsloth(tiny_model, tmp_path / "out", engine=fast_inference, max_steps=8, **settings)
    before = TextGenerator(trainer)(PROMPTS, max_new_tokens=8)
    trainer.train()
    calls = trainer.model.vllm_engine.calls
    after = TextGenerator(trainer)(PROMPTS, max_new_tokens=8)
    assert trainer.model.vllm_engine.calls == calls + 1
    trainer.vllm_generation = None
    assert before != after == TextGenerator(trainer)(PROMPTS, max_new_tokens=8)


@real
def test_an_eval_between_the_steps_of_a_round_leaves_gradient_checkpointing_on(tiny_model, tmp_path):
    settings = {"max_steps": 4, "num_iterations": 4, "gradient_checkpointing": True}
    trainer = build_unsloth(tiny_model, tmp_path / "out", **settings)
    generate = trainer.model.generate

    def as_unsloth_generates(*args, **kwargs):
        """Its own needs a GPU. This one switches the modes as that does."""
        was_training = trainer.model.training
        trainer.model.for_inference()
        output = generate(*args, **kwargs)
        if was_training:
            trainer.model.for_training(use_gradient_checkpointing=True)
        return output

    trainer.model.generate = as_unsloth_generates
    seen = []
    layer = trainer.model.get_base_model().model.layers[0]
    trainer.add_callback(At("on_step_end", {2}, lambda _: TextGenerator(trainer)(PROMPTS[:2], max_new_tokens=2)))
    trainer.add_callback(At("on_pre_optimizer_step", range(5), lambda _: seen.append(layer.gradient_checkpointing)))
    trainer.train()
    assert seen == [True] * 4
