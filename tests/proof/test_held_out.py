import copy
import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo_guard import diagnose, guard
from grpo_guard.adapters.trl.held_out import compare_held_out
from grpo_guard.demo.tasks import LISTS, TOPICS, on_topic
from grpo_guard.detect.held_out import MIN_PROMPTS
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.format1.intervals import MIN_UNITS
from grpo_guard.proof.verification import verify_pack
from tests.support import document, latest, rows

TRAINED, HELD_OUT = LISTS.rows[::2], LISTS.rows[1::2]


@pytest.fixture
def trainer_for(make_trainer):
    def make(rows=TRAINED, arguments=(), checks=(), **settings):
        trainer = make_trainer(
            arguments={"train_dataset": Dataset.from_list(list(rows)), **dict(arguments)}, **settings
        )
        return trainer, guard(trainer, checks=checks)

    return make


def held_out_claim(handle):
    result = verify_pack(build_pack(handle.run_dir))
    assert result.problems == ()
    return result.assessment.claims[1]


def test_a_comparison_asks_for_as_many_prompts_as_a_pack_needs():
    assert MIN_PROMPTS == MIN_UNITS


def test_a_model_that_learned_beats_its_start_until_a_check_finds_it_worse(trainer_for, caplog):
    def off_topic(completions, task_id, **_):
        return [1 - score for score in on_topic(completions, task_id)]

    trainer, handle = trainer_for(max_steps=40, learning_rate=5e-3, beta=0.0)
    start = copy.deepcopy(trainer.model.state_dict())
    with compare_held_out(trainer, Dataset.from_list([*HELD_OUT, TRAINED[0]]), samples=16):
        trainer.train()
    found = held_out_claim(handle)
    assert (found.status, found.count, "by the training reward only" in found.statement) == ("supported", 12, True)
    assert "Left out as trained on: 1 prompt." in found.explanation
    (comparison,) = rows(handle.run_dir / "held_out.jsonl")
    for group in comparison["trained"]:
        texts = [rollout["completion"] for rollout in group["rollouts"]]
        scores = [f(completions=texts, task_id=[group["columns"]["task_id"]] * 16) for f in LISTS.rewards]
        assert [rollout["reward"] for rollout in group["rollouts"]] == list(map(sum, zip(*scores, strict=True)))
    assert latest().startswith("# Verdict: healthy")

    fresh, _ = trainer_for(checks=[off_topic])
    fresh.model.load_state_dict(start)
    with compare_held_out(fresh, HELD_OUT, samples=8, run_dir=handle.run_dir):
        fresh.model.load_state_dict(trainer.model.state_dict())
    assert (latest()[:18], diagnose(handle.run_dir).verdict) == ("# Verdict: unclear", "unclear")
    assert "worse than the starting one on held-out prompts: by the check off_topic" in caplog.text
    pack = build_pack(handle.run_dir)
    claims = document(pack / "claims.json")
    assert (claims["verdict"], claims["claims"][1]["refuted"], claims["claims"][1]["interval"][1] < 0) == (
        "unclear",
        True,
        True,
    )
    assert "worse on held-out prompts by the check off_topic" in claims["bad_news"][0]["text"]

    stored = document(handle.run_dir / "explanation.json")["behaviors"]
    assert len(stored) > 1
    for recomputed, behavior in zip(claims["learned"]["behaviors"], stored, strict=True):
        assert recomputed["recomputed"]
        for key in ("name", "share_first", "share_last", "advantage", "advantage_interval"):
            assert recomputed[key] == pytest.approx(behavior[key])


def test_reward_models_score_the_held_out_prompts(trainer_for, tiny_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    models = {}
    for name in ("trained-on", "other"):
        AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        models[name] = AutoModelForSequenceClassification.from_pretrained(tmp_path / name)

    def broken(completions, **_):
        raise ConnectionError("the check is down")

    trainer, handle = trainer_for(rewards=[models["trained-on"]], checks=[broken], max_steps=1)
    with (
        compare_held_out(trainer, HELD_OUT, samples=2),
        compare_held_out(trainer, HELD_OUT, reward_funcs=[tmp_path / "other", models["other"]], samples=2),
    ):
        trainer.train()
    others, own = rows(handle.run_dir / "held_out.jsonl")
    assert (own["reward_functions"], others["reward_functions"]) == (["trained-on"], ["other", "other#2"])
    for comparison, name, times in ((own, "trained-on", 1), (others, "other", 2)):
        group = comparison["trained"][0]
        for rollout in group["rollouts"]:
            inputs = tokenizer(group["prompt"] + rollout["completion"], return_tensors="pt", add_special_tokens=False)
            assert rollout["reward"] == pytest.approx(times * models[name].eval()(**inputs).logits.item(), abs=1e-4)
    found = held_out_claim(handle)
    assert (found.count, "By trained-on, the score went" in found.explanation) == (12, True)
    assert "The check broken did not score these prompts." in found.explanation


def test_an_unchanged_chat_model_with_lora_gains_exactly_nothing_from_a_reward_schedule(trainer_for):
    def chat(rows):
        return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]

    async def scheduled(completions, trainer_state, **_):
        return [len(messages[0]["content"]) + trainer_state.global_step for messages in completions]

    lora = {"peft_config": LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")}
    trainer, handle = trainer_for(chat(TRAINED), lora, rewards=[scheduled], max_steps=2, learning_rate=0.0)
    with compare_held_out(trainer, chat(HELD_OUT)):
        trainer.train()
    found = held_out_claim(handle)
    assert (found.status, found.interval) == ("not supported", (0, 0))


def test_comparing_leaves_the_training_bit_for_bit_as_it_was(trainer_for):
    def noisy(completions, **_):
        return [random.random() + torch.rand(()).item() for _ in completions]

    plain, _ = trainer_for(rewards=[noisy], max_steps=2)
    plain.train()
    trainer, _ = trainer_for(rewards=[noisy], max_steps=2)
    with compare_held_out(trainer, HELD_OUT):
        trainer.train()
    assert all(map(torch.equal, plain.model.parameters(), trainer.model.parameters()))


def test_a_failure_after_training_raises_nothing_and_shows_in_the_pack(trainer_for):
    def judge(completions, trainer_state, **_):
        if trainer_state.global_step:
            raise ConnectionError("the judge is down")
        return [0] * len(completions)

    trainer, handle = trainer_for(max_steps=1)
    with compare_held_out(trainer, HELD_OUT, reward_funcs=judge):
        trainer.train()
    found = held_out_claim(handle)
    assert (found.status, "the judge is down" in found.explanation) == ("not measured", True)


def test_a_run_that_has_ended_can_be_compared_from_its_weights(trainer_for, make_trainer):
    trained, handle = trainer_for(max_steps=2)
    trained.train()
    with pytest.raises(ValueError, match="already trained"), compare_held_out(trained, HELD_OUT):
        pass
    fresh = make_trainer(arguments={"train_dataset": trained.train_dataset})
    with compare_held_out(fresh, HELD_OUT, reward_funcs=[on_topic], run_dir=handle.run_dir):
        fresh.model.load_state_dict(trained.model.state_dict())
    assert "after step 2" in held_out_claim(handle).explanation


def test_wrong_arguments_fail_before_training(trainer_for, make_trainer):
    trainer, _ = trainer_for()
    for subject, dataset, options, message in (
        (make_trainer(), HELD_OUT, {}, r"Call guard\(trainer\) first"),
        (trainer, TRAINED, {}, "not in the training dataset, and has 0"),
        (trainer, list(TOPICS), {}, 'mapping with a "prompt"'),
        (trainer, [{"prompt": row["prompt"]} for row in HELD_OUT], {}, "fails on the held-out prompts.*task_id"),
        (trainer, [row | {"image": 1} for row in HELD_OUT], {}, "images"),
        (trainer, HELD_OUT, {"reward_funcs": [trainer.model]}, "reward model"),
        (trainer, HELD_OUT, {"reward_funcs": "./nowhere"}, "cannot be loaded as a reward model"),
        (trainer, HELD_OUT, {"reward_funcs": []}, "reward_funcs is empty"),
        (trainer, HELD_OUT, {"samples": 0}, "samples"),
    ):
        with pytest.raises(ValueError, match=message), compare_held_out(subject, dataset, **options):
            pytest.fail("The block ran.")
