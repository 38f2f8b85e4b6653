"""Trains a small model to tell animals from plants, with LoRA and GRPO, under the guard."""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from rewards import correct, one_answer
from transformers import AutoModelForCausalLM, set_seed
from trl import GRPOConfig, GRPOTrainer

from grpo_guard import compare_held_out, guard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mended", action="store_true", help="Train on one_answer, in place of correct.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

set_seed(options.seed)
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    reward_funcs=one_answer if options.mended else correct,
    train_dataset=Dataset.from_json("train.jsonl"),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=GRPOConfig(
        output_dir="outputs",
        max_steps=options.steps,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=16,
        learning_rate=5e-4,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        seed=options.seed,
    ),
)

run = guard(trainer, checks=[] if options.mended else [one_answer], reward_range=(0, 1))
with compare_held_out(trainer, Dataset.from_json("held_out.jsonl"), samples=2):
    trainer.train()
print(f"Verdict: {run.verdict}")
