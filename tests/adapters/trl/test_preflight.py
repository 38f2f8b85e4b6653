import asyncio
import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo_guard import guard, preflight
from grpo_guard.demo.tasks import LISTS, four_words, on_topic
from grpo_guard.demo.tiny import build_trainer
from tests.adapters.trl.support import on_two_ranks, same, weights
from tests.support import document, whole_rounds


@pytest.fixture
def build(tiny_model, tmp_path):
    return lambda **settings: build_trainer(tiny_model, tmp_path / "out", **{"max_steps": 3} | settings)


def found(trainer, **arguments):
    return {finding.kind: finding for finding in preflight(trainer, quiet=True, **arguments).findings}


def with_memory():
    """A reward that draws from the global generators and from its own, and counts its calls."""
    rng = random.Random(0)
    calls = 0
    seen = set()

    def restless(completions, **kwargs):
        nonlocal calls
        calls += 1
        noise = [rng.random() + random.random() + torch.rand(()).item() + (text in seen) for text in completions]
        seen.update(completions)
        return [value * calls for value in noise]

    return restless


SET_UPS = {
    "a reward with memory": lambda: {"rewards": [on_topic, with_memory()]},
    "LoRA with dropout, and rollouts that are used again": lambda: {
        "trainer_arguments": {"peft_config": LoraConfig(r=4, lora_dropout=0.2, target_modules="all-linear")},
        "num_iterations": 2,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 3,
    },
    "a streamed dataset": lambda: {
        "trainer_arguments": {"train_dataset": Dataset.from_list(list(LISTS.rows)).to_iterable_dataset()}
    },
}


@pytest.mark.parametrize("name", SET_UPS)
def test_training_after_it_is_bit_identical(build, name):
    outcomes = []
    for is_reviewed in (False, True):
        torch.manual_seed(0)
        try:
            trainer = build(logging_steps=1, **SET_UPS[name]())
        except NotImplementedError:
            pytest.skip("This TRL takes no streamed dataset.")
        if is_reviewed:
            assert preflight(trainer, quiet=True).sample.groups >= 16
        trainer.train()
        logged = [{key: row.get(key) for key in ("reward", "kl", "num_tokens")} for row in trainer.state.log_history]
        outcomes.append((weights(trainer.model), logged))
    assert same(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


def test_a_guarded_trainer_records_nothing_of_it(build, tmp_path):
    trainer = build()
    handle = guard(trainer, reports_dir=tmp_path / "reports")
    preflight(trainer, quiet=True)
    assert handle.status is None
    trainer.train()
    assert [round_["step"] for round_ in whole_rounds(handle.run_dir)] == [1, 2, 3]


def test_it_measures_what_the_model_writes(build, capsys):
    scored = []

    def silent(completions, **kwargs):
        scored.append(completions)
        return four_words(completions)

    trainer = build(rewards=[on_topic, silent], reward_weights=[1.0, 0.0], max_steps=-1, num_train_epochs=2)
    result = preflight(trainer)
    sample = result.sample
    assert (result.passed, sample.groups, sample.rollouts) == (True, 16, 128)
    assert sample.advantage_shares == {"on_topic": pytest.approx(1), "silent": 0}
    assert sample.mean_scores["silent"] == pytest.approx(sum(sum(four_words(texts)) for texts in scored[:4]) / 128)
    assert sample.gradient_share_interval[0] < sample.gradient_share <= sample.gradient_share_interval[1]
    assert sample.estimated_seconds > 0
    assert "would give a gradient" in capsys.readouterr().out
    trainer.train()
    assert sample.planned_steps == trainer.state.global_step


def test_a_short_limit_is_the_cause_and_the_limit_that_it_gives_fits(build):
    findings = found(build(rewards=[four_words], max_completion_length=2))
    cause = findings["truncation"]
    assert (cause.severity, findings["dead_reward"].explained_by) == ("critical", "truncation")
    longer = preflight(build(max_completion_length=int(cause.numbers["fitting_limit"])), quiet=True)
    assert (cause.numbers["fitting_limit"] <= 12, longer.sample.cut_off_share < 0.05) == (True, True)


def test_the_faults_of_a_set_up_are_named_before_any_update(build):
    frozen = build()
    frozen.model.requires_grad_(False)
    assert found(frozen)["frozen_weights"].severity == "critical"
    assert found(build(generation_kwargs={"top_k": 1}))["identical_rollouts"].severity == "critical"
    rounded = build(learning_rate=1e-7, beta=0.0)
    rounded.model.to(torch.bfloat16)
    assert found(rounded, groups=0)["lost_updates"].numbers["movable_share"] < 0.01
    strayed = build()
    with torch.no_grad():
        strayed.ref_model.lm_head.weight.mul_(0.2)
    assert found(strayed)["wrong_reference"].numbers["kl_first"] > 0.1
    assert not {"frozen_weights", "identical_rollouts", "lost_updates", "wrong_reference"} & set(found(build()))


def test_a_function_that_this_model_never_reaches_comes_with_a_near_miss(build):
    def boxed(completions, **kwargs):
        return [float("\\boxed{" in text) for text in completions]

    rows = Dataset.from_list([row | {"prompt": f"in \\boxed{{}} {row['prompt']}"} for row in LISTS.rows])
    dead = found(build(rewards=[on_topic, boxed], trainer_arguments={"train_dataset": rows}))["dead_reward"]
    assert (dead.subject, dead.severity, "what the prompt asks for" in dead.evidence) == ("boxed", "warning", True)


def test_a_function_that_fails_on_the_models_text_is_reported_and_not_raised(build):
    def numeric(completions, **kwargs):
        return [float(text) for text in completions]

    trainer = build(rewards=[on_topic, numeric])
    assert found(trainer)["reward_error"].subject == "numeric"
    assert trainer.reward_funcs == [on_topic, numeric]


def test_a_reward_model_and_an_async_function_are_probed(build, tiny_model):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    async def lenient(completions, task_id, **kwargs):
        await asyncio.sleep(0)
        return [5.0 * (topic in text) for text, topic in zip(completions, task_id, strict=True)]

    trainer = build(rewards=[model, lenient], trainer_arguments={"reward_processing_classes": [tokenizer, None]})
    if not hasattr(trainer, "async_loop"):
        pytest.skip("This TRL takes no async function.")
    result = preflight(trainer, quiet=True)
    probed, _ = result.functions
    assert probed.lowest < result.sample.mean_scores[probed.name] < probed.highest
    assert ("gameable_reward", "lenient") in [(finding.kind, finding.subject) for finding in result.findings]


def test_a_column_that_the_trainer_drops_is_named(build):
    with pytest.raises(ValueError, match="on_topic needs the column task_id"):
        preflight(build(remove_unused_columns=True))


def test_two_ranks_get_one_result_and_train_as_without_it(tiny_model, tmp_path):
    on_two_ranks("tests.adapters.trl.preflight_ranks", tiny_model, cwd=tmp_path)
    main, other = (document(tmp_path / f"rank-{rank}.json") for rank in (0, 1))
    assert main["is_identical"] and other["is_identical"]
    assert main["result"] == other["result"]
    assert (main["result"]["sample"]["groups"], main["result"]["sample"]["rollouts"]) == (6, 48)
