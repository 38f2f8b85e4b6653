"""Tool calls, environments, a rollout_func of several turns, and prompts with images."""

import inspect
import json
import string

import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from trl import GRPOTrainer

from grpo_guard import guard
from grpo_guard._core.json_values import as_text
from grpo_guard.demo.tiny import build_trainer
from tests.adapters.trl.support import faults, training_logs
from tests.support import latest, rows, whole_rounds

CALL = '<tool_call>\n{"name": "look_up", "arguments": {"word": "otter"}}\n</tool_call>'
QUESTIONS = [{"prompt": [{"role": "user", "content": f"What is animal {number}?"}]} for number in range(4)]
SMALL = {"per_device_train_batch_size": 4, "num_generations": 2, "max_steps": 2, "logging_steps": 1}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def needs(argument):
    known = argument in inspect.signature(GRPOTrainer.__init__).parameters
    return pytest.mark.skipif(not known, reason=f"This TRL has no {argument}.")


def turns(completions, **_):
    return [len(completion) + len(as_text(completion)) / 1000 for completion in completions]


def look_up(word: str) -> str:
    """Gives the meaning of a word.

    Args:
        word: The word.
    """
    return f"An {word} swims."


class Library:
    def reset(self, **_):
        self.visits = 0

    def look_up(self, word: str) -> str:
        """Gives the meaning of a word.

        Args:
            word: The word.
        """
        self.visits += 1
        return look_up(word)


def rollouts(handle):
    rounds = whole_rounds(handle.run_dir)
    return [rollout for round_ in rounds for group in round_["groups"] for rollout in group["rollouts"]]


def assert_agrees_with_trl(trainer, handle):
    assert faults(handle.run_dir) == []
    for row, log in zip(rows(handle.run_dir / "steps.jsonl"), training_logs(trainer), strict=True):
        logged = [log["reward"], log["completions/mean_length"], log["completions/clipped_ratio"]]
        assert [row["reward"], row["length"], row["truncated_share"]] == pytest.approx(logged)


@pytest.fixture
def tool_user(tmp_path, monkeypatch):
    """Builds trainers on Qwen3's chat template. Every second first answer is made to be a tool call."""
    from trl.chat_template_utils import qwen3_chat_template

    monkeypatch.chdir(tmp_path)
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate(string.printable)}, []))
    letters.decoder = decoders.Fuse()
    special = {"eos_token": "<|im_end|>", "pad_token": "<pad>", "chat_template": qwen3_chat_template}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special)
    tokenizer.save_pretrained("model")
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained("model")

    def generate(input_ids, **_):
        answered = ["swims" in text for text in tokenizer.batch_decode(input_ids)]
        texts = ["It swims." if done else ("No idea.", CALL)[index % 2] for index, done in enumerate(answered)]
        answers = tokenizer([f"{text}<|im_end|>" for text in texts], padding=True, return_tensors="pt")
        return torch.cat([input_ids, answers["input_ids"]], dim=1)

    def make(**arguments):
        arguments["train_dataset"] = Dataset.from_list(QUESTIONS)
        settings = SMALL | {"max_completion_length": 300}
        trainer = build_trainer("model", "out", rewards=[turns], trainer_arguments=arguments, **settings)
        trainer.model.generate = generate
        return trainer

    return make


@needs("tools")
def test_every_turn_of_a_tool_call_is_kept_and_only_the_policys_tokens_count(tool_user):
    trainer = tool_user(tools=[look_up])
    handle = guard(trainer, keep_text=True, audit_budget=1.0)
    trainer.train()
    assert_agrees_with_trl(trainer, handle)
    plain, with_tool = rollouts(handle)[:2]
    assert [message["role"] for message in with_tool["completion"]] == ["assistant", "tool", "assistant"]
    assert with_tool["completion"][0]["tool_calls"][0]["function"]["arguments"] == {"word": "otter"}
    assert (plain["length"], with_tool["length"]) == (len("No idea.") + 1, len(CALL) + len("It swims.") + 2)
    assert "An otter swims." in latest()


@needs("environment_factory")
def test_a_check_sees_each_rollouts_own_environment(tool_user):
    def visits(environments, **_):
        return [environment.visits for environment in environments]

    trainer = tool_user(environment_factory=Library)
    handle = guard(trainer, checks=[visits])
    trainer.train()
    assert_agrees_with_trl(trainer, handle)
    assert [rollout["checks"]["visits"] for rollout in rollouts(handle)] == [0, 1] * 4


@needs("environment_factory")  # before that, a rollout_func needed vLLM
def test_the_turns_that_a_rollout_funcs_environment_wrote_do_not_count_as_length(make_trainer):
    def play(prompts, trainer):
        count, eos = len(prompts), trainer.processing_class.eos_token_id
        ids = {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": [[9, 8, 7, 6, eos]] * count,
        }
        return ids | {"logprobs": [[0.0] * 5] * count, "env_mask": [[1, 0, 0, 1, 1]] * count, "won": [True] * count}

    trainer = make_trainer(arguments={"rollout_func": play}, max_steps=2)
    handle = guard(trainer)
    trainer.train()
    assert_agrees_with_trl(trainer, handle)
    assert {rollout["length"] for rollout in rollouts(handle)} == {3}


def save_vision_model(tiny_model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }} {% endfor %}{% endfor %}"
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    patches = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(pixels, tokenizer, chat_template=template, **patches).save_pretrained(folder)
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES),
        text_config=transformers.LlamaConfig(vocab_size=len(tokenizer), **SIZES),
        image_token_index=image_id,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return {"generation_kwargs": {"suppress_tokens": [image_id, tokenizer.pad_token_id]}}


def test_the_images_of_a_vision_models_prompts_are_noted_and_not_stored(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = SMALL | save_vision_model(tiny_model, "model")
    question = [{"role": "user", "content": "name four fruit"}]
    dataset = Dataset.from_list([{"prompt": question, "image": Image.effect_noise((96, 64), 50)} for _ in range(4)])
    trainer = build_trainer("model", "out", rewards=[turns], trainer_arguments={"train_dataset": dataset}, **settings)
    handle = guard(trainer, keep_text=True)
    trainer.train()
    assert_agrees_with_trl(trainer, handle)
    groups = [group for round_ in whole_rounds(handle.run_dir) for group in round_["groups"]]
    assert all(group["columns"]["image"].startswith("<image 96x64 ") for group in groups)
    assert all(len(json.dumps([group["prompt"], group["columns"]])) < 300 for group in groups)
    assert len({group["prompt_id"] for group in groups}) == 4
    assert "image 96x64" in latest()
