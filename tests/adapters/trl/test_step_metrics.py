from types import SimpleNamespace

import pytest
import torch
from trl import GRPOTrainer

from grpo_guard import guard
from grpo_guard.adapters.trl.step_reader import StepReader
from tests.adapters.trl.support import At, faults
from tests.support import rows


def words(completions, **_):
    return [float(len(completion.split())) for completion in completions]


def letters(completions, **_):
    return [float(len(completion)) for completion in completions]


def steps_of(trainer):
    handle = guard(trainer)
    trainer.train()
    assert faults(handle.run_dir) == []
    return rows(handle.run_dir / "steps.jsonl")


def test_a_step_with_a_new_round_has_the_reward_weights_that_scored_it(make_trainer):
    trainer = make_trainer(rewards=[words, letters], reward_weights=[1.0, 0.1], num_iterations=2, max_steps=3)
    trainer.add_callback(At("on_step_end", [1], lambda _: trainer.reward_weights.mul_(2)))
    weights = [step.get("weights") or None for step in steps_of(trainer)]
    assert weights == [{"words": 1.0, "letters": 0.1}, None, {"words": 2.0, "letters": 0.2}]


def test_a_kl_of_0_that_was_never_computed_is_unknown(make_trainer):
    class LogsZero(GRPOTrainer):
        def compute_loss(self, *args, **kwargs):
            self._metrics["train"]["kl"].append(0.0)
            return super().compute_loss(*args, **kwargs)

    steps = steps_of(make_trainer(trainer_class=LogsZero, beta=0.0, max_steps=2))
    assert [step["kl"] for step in steps] == [None, None]


def test_batches_that_are_masked_whole_dilute_neither_kl_nor_entropy(make_trainer):
    batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "max_completion_length": 4}
    trainer = make_trainer(mask_truncated_completions=True, max_steps=2, **batches)
    logged = {}
    trainer.add_callback(At("on_step_end", [2], lambda _: logged.update(trainer._metrics["train"])))
    first, second = steps_of(trainer)
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    for name in ("entropy", "kl"):
        computed = [value for value in logged[name] if value]
        assert 0 < len(computed) < len(logged[name]) / 2
        assert second[name] == pytest.approx(sum(computed) / len(computed))


def test_a_step_that_is_masked_whole_has_no_kl_or_entropy(make_trainer):
    silent = {"suppress_tokens": [0, 1]}
    (step,) = steps_of(make_trainer(mask_truncated_completions=True, generation_kwargs=silent, max_steps=1))
    assert (step["truncated_share"], step["kl"], step["entropy"]) == (1.0, None, None)


@pytest.mark.parametrize(
    ("group_norms", "overflow", "is_finite"),
    [([0.6, 0.8], False, True), ([-1.0, 0.0], False, False), ([], True, False)],
)
def test_a_norm_of_1_from_an_old_deepspeed_is_believed_only_if_its_groups_were_finite(
    make_trainer, group_norms, overflow, is_finite
):
    """test_sharded.py has the same on DeepSpeed 0.19 itself."""
    trainer = make_trainer()
    zero = SimpleNamespace(get_grad_norm_direct=torch.tensor, overflow=overflow)
    trainer.is_deepspeed_enabled, trainer.optimizer = True, SimpleNamespace(optimizer=zero)
    reader = StepReader(trainer, sees_phases=False)
    reader.step_begins()
    assert [zero.get_grad_norm_direct(norm).item() for norm in group_norms] == pytest.approx(group_norms)
    reader.note_grad_norm(1.0)
    assert (reader.read().grad_norm == 1.0) == is_finite
