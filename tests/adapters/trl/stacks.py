"""The tiny trainer of `grpo_guard.demo.tiny`, built as another kind of trainer. Each builder takes its arguments.

Importing Unsloth or ms-swift changes TRL for the whole process, so each has a stack of scripts/test_trl_versions.py.
"""

import json
import os
import tempfile
from functools import cache, partial

from grpo_guard.demo.tasks import LISTS

STACK = os.environ.get("TESTED_STACK", "")


def _dataset(task, trainer_arguments):
    from datasets import Dataset

    return {"train_dataset": Dataset.from_list(list(task.rows)), **(trainer_arguments or {})}


def _build(trainer_class, config_class, model, output_dir, task, rewards, trainer_arguments, settings):
    from transformers import PrinterCallback

    from grpo_guard.demo.tiny import SETTINGS

    config = config_class(output_dir=str(output_dir), **SETTINGS | settings)
    rewards = list(task.rewards if rewards is None else rewards)
    trainer = trainer_class(model=model, reward_funcs=rewards, args=config, **_dataset(task, trainer_arguments))
    trainer.remove_callback(PrinterCallback)
    return trainer


def build_rloo(model, output_dir, *, task=LISTS, rewards=None, trainer_class=None, trainer_arguments=None, **settings):
    from trl import RLOOConfig, RLOOTrainer

    trainer_class = trainer_class or RLOOTrainer
    return _build(trainer_class, RLOOConfig, str(model), output_dir, task, rewards, trainer_arguments, settings)


def build_sdpo(model, output_dir, *, task=LISTS, rewards=None, trainer_arguments=None, **settings):
    from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

    settings = {"beta": 0.0, **settings}
    return _build(SDPOTrainer, SDPOConfig, str(model), output_dir, task, rewards, trainer_arguments, settings)


@cache
def patch_unsloth(*, compiled=False):
    """Have Unsloth generate its trainer, as it does by itself where there is a GPU."""
    os.environ.update(UNSLOTH_ALLOW_CPU="1", UNSLOTH_DISABLE_STATISTICS="1", HF_HUB_OFFLINE="1")
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", tempfile.mkdtemp(prefix="unsloth-"))
    if not compiled:
        os.environ.update(UNSLOTH_COMPILE_DISABLE="1", TORCHDYNAMO_DISABLE="1")
    from unsloth.models import rl

    rl.patch_trl_disable_gradient_checkpointing()
    rl._patch_trl_rl_trainers_impl("grpo_trainer")
    rl.patch_trl_vllm_generation()


def pytest_configure():
    """As a plugin, which the stack's script names: Unsloth must come before any test imports TRL."""
    if STACK == "unsloth":
        patch_unsloth()


def build_unsloth(model, output_dir, *, task=LISTS, rewards=None, trainer_arguments=None, engine=None, **settings):
    """Unsloth's trainer and loss, over a stock model with a LoRA adapter. Call `patch_unsloth` first.

    `engine(model)` may give the model what `fast_inference=True` does.
    """
    import torch
    import trl
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from unsloth.models.llama import FastLlamaModel

    torch.manual_seed(0)
    lora = LoraConfig(r=16, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora)
    adapted.for_training = partial(FastLlamaModel.for_training, adapted)
    adapted.for_inference = partial(FastLlamaModel.for_inference, adapted)
    if engine:
        engine(adapted)
    arguments = {"processing_class": AutoTokenizer.from_pretrained(model), **(trainer_arguments or {})}
    as_in_trl = {"optim": "adamw_torch", "gradient_accumulation_steps": 1, "warmup_steps": 0, "weight_decay": 0.0}
    return _build(trl.GRPOTrainer, trl.GRPOConfig, adapted, output_dir, task, rewards, arguments, as_in_trl | settings)


def swift_options(model, output_dir, rows, **settings):
    """The options of `swift rlhf` that train the tiny model on these rows, which are saved beside `output_dir`."""
    os.environ.update(USE_HF="1", HF_HUB_OFFLINE="1", LOG_LEVEL="WARNING")
    dataset = output_dir.with_name("rows.jsonl")
    dataset.parent.mkdir(parents=True, exist_ok=True)
    with dataset.open("w", encoding="utf-8") as file:
        for row in rows:
            columns = {name: value for name, value in row.items() if name != "prompt"}
            print(json.dumps({"messages": [{"role": "user", "content": row["prompt"]}], **columns}), file=file)
    return {
        **{"rlhf_type": "grpo", "model": str(model), "model_type": "llama", "template": "dummy", "check_model": False},
        **{"dataset": [str(dataset)], "output_dir": str(output_dir), "add_version": False, "report_to": ["none"]},
        **{"tuner_type": "full", "torch_dtype": "float32", "bf16": False, "fp16": False, "use_cpu": True},
        **{"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1, "num_generations": 8},
        **{"max_completion_length": 8, "temperature": 1.0, "top_k": -1, "top_p": 1.0, "log_entropy": True},
        **{"learning_rate": 2e-3, "lr_scheduler_type": "constant", "weight_decay": 0.0, "beta": 0.05},
        **{"save_strategy": "no", "gradient_checkpointing": False, "dataloader_num_workers": 0, "disable_tqdm": True},
        **settings,
    }


def build_swift(model, output_dir, *, task=LISTS, rewards=None, trainer_arguments=None, **settings):
    """The trainer that `swift rlhf` builds, just before it trains."""
    rows = _dataset(task, trainer_arguments)["train_dataset"]
    options = swift_options(model, output_dir, rows, **settings)
    from swift.arguments import RLHFArguments
    from swift.pipelines.train.rlhf import SwiftRLHF

    class Builder(SwiftRLHF):
        def train(self, trainer):
            return trainer

    return Builder(RLHFArguments(reward_funcs=list(task.rewards if rewards is None else rewards), **options)).run()
