"""Teach a small instruction-tuned model to add, with LoRA and GRPO, under the guard.

    python examples/arithmetic_lora.py --steps 200

Read reports/latest.md while it trains, then run scripts/build_proof_pack.py.
"""

import argparse
import random
import re
import sys
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from grpo_guard import guard

Chat = list[dict[str, str]]


def sums(count: int) -> Dataset:
    rng, rows = random.Random(0), []
    for _ in range(count):
        digits = rng.choice((1, 2, 3))
        a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
        question = [{"role": "user", "content": f"What is {a} + {b}? Answer with the number only."}]
        rows.append({"prompt": question, "answer": str(a + b), "task_id": f"{digits}-digit"})
    return Dataset.from_list(rows)


def correct(completions: list[Chat], answer: list[str], **_: Any) -> list[float]:
    """Only the last number counts, so listing many earns nothing."""
    last_numbers = (re.findall(r"\d+", chat[0]["content"])[-1:] for chat in completions)
    return [float(found == [expected]) for found, expected in zip(last_numbers, answer, strict=True)]


def number_only(completions: list[Chat], **_: Any) -> list[float]:
    return [0.25 * chat[0]["content"].strip().isdigit() for chat in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir="outputs/arithmetic",
        max_steps=options.steps,
        per_device_train_batch_size=32 if gpu else 8,
        num_generations=8,
        max_completion_length=16,
        learning_rate=1e-4,
        beta=0.04,
        save_steps=0.25,
        save_total_limit=2,
        bf16=gpu and torch.cuda.is_bf16_supported(),
        use_cpu=not gpu,
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=options.model,
        args=config,
        reward_funcs=[correct, number_only],
        train_dataset=sums(2_000),
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )

    run = guard(trainer, target_kl=0.3, rollback=True)
    trainer.train()

    if run.stop_reason:
        sys.exit(f"The guard stopped the run: {run.stop_reason}")
    trainer.save_model()
    print(f"The records are in {run.run_dir}")


if __name__ == "__main__":
    main()
