"""What can be known from a trainer before it trains: its settings, and the facts that `detect/setup/` judges."""

from dataclasses import replace
from pathlib import Path

import torch

from grpo_guard._core.faults import FaultLog
from grpo_guard.adapters.trl.adapter import output_dir
from grpo_guard.adapters.trl.dialects import has_kl_in_reward, is_swift
from grpo_guard.adapters.trl.optimizers import bare_scheduler, sees_weights, trained_parameters
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.adapters.trl.sampler_gap import compute_precision, gap_notes
from grpo_guard.adapters.trl.weight_sample import rounding_facts
from grpo_guard.detect.setup.reference import dropout_finding
from grpo_guard.records import Finding, Setup
from grpo_guard.run.state import RunStart

# The generation settings that can make every rollout of a prompt the same.
_SAMPLING_SETTINGS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "seed")
_ENVIRONMENTS = ("tools", "environment_factories", "rollout_func", "use_gym_env", "multi_turn_scheduler")


def describe(trainer: GRPOTrainer, beta: float, checkpoint: Path | None, faults: FaultLog) -> RunStart:
    """How the trainer's run begins. If its settings cannot be read, the run goes on without them.

    Args:
        trainer: The trainer, about to take its first step.
        beta: As the user set it, which the trainer may no longer hold.
        checkpoint: The one that it resumes from, if any.
        faults: Where a failure to read the settings is recorded.
    """
    state = trainer.state
    start = RunStart(
        state.global_step, state.max_steps, beta, trainer.args.learning_rate, output_dir(trainer), checkpoint, {}
    )
    if checkpoint is not None:
        with faults.shield("looking at the set-up"):
            start = replace(start, restored_learning_rate=_restored_learning_rate(trainer))
    facts: dict[str, object] = {}
    for measure in (_trainable_facts, _dropout_facts, _sampling_facts, _precision_facts):
        with faults.shield("looking at the set-up"):
            facts |= measure(trainer)
    with faults.shield("reading the trainer's settings"):
        start = replace(start, settings=_settings(trainer, beta, facts), notes=gap_notes(trainer))
    return start


def dropout_warning(trainer: GRPOTrainer) -> Finding | None:
    """The finding that the run will open with, if its model has dropout and its loss a KL term."""
    return dropout_finding(Setup("trl", settings={"beta": trainer.beta, **_dropout_facts(trainer)}))


def _restored_learning_rate(trainer: GRPOTrainer) -> float | None:
    """The peak rate that a checkpoint's schedule has brought. None where that does not stand for `learning_rate`."""
    optimizer = trainer.optimizer
    wanted = trainer.args.learning_rate
    # Loading a checkpoint leaves `defaults` alone. In an optimizer of the user's own, they are the user's choice.
    if getattr(optimizer, "defaults", {}).get("lr", wanted) != wanted:
        return None
    rates = getattr(bare_scheduler(trainer), "base_lrs", None)
    if not rates or wanted in rates:
        return None
    return float(rates[0])


def _settings(trainer: GRPOTrainer, beta: float, facts: dict[str, object]) -> dict[str, dict[str, object]]:
    """The trainer's sections of the settings in `run.json`."""
    run: dict[str, object] = {
        "trainer": type(trainer).__name__,
        "framework": "ms-swift" if is_swift(trainer) else "trl",
        "kl_in_reward": has_kl_in_reward(trainer),
        "model": getattr(trainer.model.config, "_name_or_path", None),
        "peft": hasattr(trainer.model, "peft_config"),
        "reward_functions": list(getattr(trainer, "reward_func_names", ())),
        "reward_weights": getattr(trainer, "reward_weights", None),
        # With these a reward can rest on a state that the rollouts do not show.
        "has_environment": any(getattr(trainer, name, None) for name in _ENVIRONMENTS),
        "processes": trainer.accelerator.num_processes,
    }
    return {"run": run | facts, "config": trainer.args.to_dict() | {"beta": beta}}


def _trainable_facts(trainer: GRPOTrainer) -> dict[str, object]:
    """How many tensors are trainable. Weights are not counted, as a rank may hold only a shard of each tensor."""
    marks = _adapter_marks(trainer.model)
    tensors = trainable = in_adapter = 0
    for name, parameter in trainer.model.named_parameters():
        tensors += 1
        trainable += parameter.requires_grad
        in_adapter += any(mark in f"{name}." for mark in marks)
    # PEFT thaws an adapter whenever it switches to it. By then the optimizer has been built without it.
    if sees_weights(trainer) and not trained_parameters(trainer):
        trainable = 0
    return {"tensors": tensors, "trainable_tensors": trainable, "adapter_tensors": in_adapter}


def _adapter_marks(model: torch.nn.Module) -> list[str]:
    """What the names of a PEFT adapter's tensors hold. The adapter "ref" is TRL's copy, and is frozen on purpose."""
    return [f".{adapter}." for adapter in getattr(model, "peft_config", ()) if adapter != "ref"]


def _dropout_facts(trainer: GRPOTrainer) -> dict[str, object]:
    """The highest rate of the dropout layers, and the rates that modules have copied from the model's config.

    A LoRA adapter's own dropout is left out: it acts only on what the adapter adds, which begins at 0.
    """
    in_layers = 0.0
    from_config: dict[str, float] = {}
    for path, module in trainer.model.named_modules():
        if "lora_" in path:
            continue
        if isinstance(module, torch.nn.Dropout):
            in_layers = max(in_layers, module.p)
        for name, rate in vars(module).items():
            if name.endswith("dropout") and isinstance(rate, float) and rate > from_config.get(name, 0.0):
                from_config[name] = rate
    return {"layer_dropout": in_layers, "config_dropout": from_config}


def _sampling_facts(trainer: GRPOTrainer) -> dict[str, object]:
    """The settings that the trainer gives its sampler, and those that the checkpoint brings along."""
    args = trainer.args
    given = getattr(trainer, "generation_config", None)
    if given is None or args.use_vllm:
        sampling = _sampling_settings(vars(args) | {"seed": None} | dict(args.generation_kwargs or {}))
    else:
        sampling = _sampling_settings(vars(given))
    checkpoints_own = getattr(trainer.model, "generation_config", None)
    return {"sampling": sampling, "checkpoint_sampling": _sampling_settings(getattr(checkpoints_own, "__dict__", {}))}


def _sampling_settings(settings: dict[str, object]) -> dict[str, object]:
    return {name: settings[name] for name in _SAMPLING_SETTINGS if isinstance(settings.get(name), int | float)}


def _precision_facts(trainer: GRPOTrainer) -> dict[str, object]:
    is_quantized = getattr(trainer.model, "is_quantized", False)
    return {"full_precision": compute_precision(trainer) == "float32" and not is_quantized, **rounding_facts(trainer)}
