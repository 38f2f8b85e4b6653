"""What a trainer's version and set-up keep the guard from doing, each with its reason and its cure.

Each `missing_` function gives None where nothing stands in the way.
"""

import shlex
from collections.abc import Mapping
from typing import TypeGuard

import transformers
import trl

from grpo_guard.adapters.trl.beta import BETA_NAMES, read_beta
from grpo_guard.adapters.trl.code_search import reaches
from grpo_guard.adapters.trl.dialects import has_kl_in_reward, round_methods
from grpo_guard.adapters.trl.optimizers import optimizer_name
from grpo_guard.adapters.trl.protocols import GRPOTrainer, is_sharded
from grpo_guard.run.adapter import Missing, Offered

_SAVING = ("_save_checkpoint", "_get_output_dir")

# What keeps the guard out of TRL's other RL trainers, by how the name of the class or of a parent ends.
_CLOSED_TRAINERS = {
    "AsyncGRPOTrainer": "it generates and scores its rollouts in another process",
    "OnlineDPOTrainer": "it trains on pairs of completions, and scores them inside its training step",
    "PPOTrainer": "it has a training loop of its own, and no groups of rollouts",
}


def is_grpo_trainer(trainer: object) -> TypeGuard[GRPOTrainer]:
    """Whether `guard()` takes this trainer: it samples a group for each prompt, and scores it with reward functions.

    Its attributes tell, since RLOO's, SDPO's and Unsloth's generated copies are no subclasses of TRL's GRPOTrainer.
    """
    if not isinstance(trainer, transformers.Trainer) or _closed_because(trainer):
        return False
    return hasattr(trainer, "reward_funcs") and hasattr(trainer, "beta") and hasattr(trainer.args, "num_generations")


def unseen_trainer_note(trainer: object) -> str | None:
    """For an RL trainer that the guard cannot see into: why not, and what to use in its place.

    None for a trainer that `guard()` takes, and for one that trains on no reward, such as SFT's or DPO's.
    """
    if not isinstance(trainer, transformers.Trainer) or is_grpo_trainer(trainer):
        return None
    reason = _closed_because(trainer)
    if reason is None and getattr(trainer, "reward_funcs", None):
        reason = "it does not sample and score groups of rollouts as TRL's GRPOTrainer does"
    if reason is None:
        return None
    folder = shlex.quote(str(trainer.args.output_dir))
    return (
        f"The guard cannot see into {type(trainer).__name__}: {reason}.\n"
        f"To have its curves judged as it trains, run `grpo-guard watch {folder}`, or watch its console log."
    )


def require_grpo_trainer(trainer: object, who: str) -> GRPOTrainer:
    """The trainer, if the guard takes it. Otherwise this raises TypeError, with a message that begins with `who`."""
    if is_grpo_trainer(trainer):
        return trainer
    refusal = f"{who} takes a trl.GRPOTrainer, or a subclass or copy of it, not {type(trainer).__name__}."
    more = unseen_trainer_note(trainer) or "It takes a trl.RLOOTrainer too."
    raise TypeError(f"{refusal}\n{more}")


def has_own_reward_step(trainer: GRPOTrainer) -> bool:
    """Whether the trainer's class replaces the method in which TRL calls the reward functions."""
    name = round_methods(trainer).rewards
    original = trl.RLOOTrainer if has_kl_in_reward(trainer) else trl.GRPOTrainer
    return getattr(type(trainer), name, None) is not getattr(original, name, None)


def has_rewards(trainer: GRPOTrainer) -> bool:
    """Whether the trainer has a reward, and does not only distil. An environment's has a name, and no function."""
    return bool(trainer.reward_funcs or getattr(trainer, "reward_func_names", None))


def has_step_metrics(trainer: GRPOTrainer) -> bool:
    """Whether the values that the trainer will log can be read as it collects them."""
    metrics = getattr(trainer, "_metrics", None)
    return isinstance(metrics, Mapping) and isinstance(metrics.get("train"), Mapping)


def declare_rollouts(trainer: GRPOTrainer) -> Offered | Missing:
    """Whether the guard sees single rollouts."""
    if not has_rewards(trainer):
        return Missing(
            "{setting} needs scored rollouts, but this trainer has no reward function.",
            "Drop {setting}.",
            blind_spot="Rewards and rollouts: this trainer has no reward function.",
        )
    methods = round_methods(trainer)
    obstacle = _lacks(trainer, methods.whole, methods.rewards, "reward_func_names", "reward_weights", "num_generations")
    if obstacle is None and not reaches(type(trainer), methods.whole, [methods.rewards]):
        obstacle = f"{type(trainer).__name__} scores its rollouts without {methods.rewards}"
    if obstacle:
        return Missing(
            f"{{setting}} needs single rollouts, but {obstacle}.",
            "Drop {setting}, or use a version of TRL that docs/reference/stacks.md lists.",
            blind_spot=f"Single rollouts are not seen: {obstacle}. "
            "Rewards are the trainer's own means, and there are no samples, audits or checks of the text.",
        )
    if has_own_reward_step(trainer):
        return Offered(blind_spot="NaN rewards: this trainer has its own reward step, in which they look like None.")
    return Offered()


def declare_step_metrics(trainer: GRPOTrainer) -> Offered | Missing:
    """Whether the guard gets the metrics of every step. The trainer's log will do, if it has a row for each."""
    if has_step_metrics(trainer):
        return Offered()
    obstacle = f"{type(trainer).__name__} has no _metrics in the form that the guard knows"
    blind_spot = f"KL and entropy are known only as means at the steps that the trainer logs: {obstacle}."
    if trainer.args.logging_strategy == "steps" and trainer.args.logging_steps == 1:
        return Offered(blind_spot)
    return Missing(
        f"{{setting}} needs the metrics of every step, but {obstacle}.",
        f"Set logging_steps=1 in {_config_name(trainer)}, or drop {{setting}}.",
        blind_spot,
    )


def missing_veto(trainer: GRPOTrainer) -> Missing | None:
    """Why a non-finite update cannot be refused."""
    stepper = _steps_in_backward(trainer)
    if stepper is None:
        return None
    obstacle = f"{stepper} updates the weights inside backward, before the guard can check the gradients"
    return Missing(blind_spot=f"Non-finite updates are not refused: {obstacle}.")


def missing_checkpoints(trainer: GRPOTrainer) -> Missing | None:
    """Why the guard's state cannot go into the trainer's checkpoints."""
    obstacle = _lacks(trainer, *_SAVING)
    if obstacle is None:
        return None
    blind_spot = f"Checkpoints do not hold the guard's state, so a resume starts a new report: {obstacle}."
    return Missing(blind_spot=blind_spot)


def missing_steering(trainer: object, otherwise: str = "drop {setting}") -> Missing | None:
    """Why a new beta would not reach the loss. `otherwise` says how to do without steering."""
    obstacle = _steering_obstacle(trainer)
    if obstacle is None:
        return None
    need, cure = obstacle
    return Missing(f"{{setting}} needs {need}.", f"{cure}, or {otherwise}.")


def require_steerable(trainer: object, feature: str, *, otherwise: str) -> None:
    """Raise ValueError for a feature that steers beta, unless a new beta would reach this trainer's loss."""
    missing = missing_steering(trainer, otherwise)
    if missing:
        raise missing.error(feature)


def missing_snapshot_rollback(trainer: GRPOTrainer) -> Missing | None:
    """Why a copy of the training state in memory cannot be put back."""
    return _missing_rollback(trainer, _lacks(trainer, "_buffered_inputs"))


def missing_checkpoint_rollback(trainer: GRPOTrainer) -> Missing | None:
    """Why a checkpoint cannot be loaded in the middle of the run."""
    lack = _lacks(trainer, "_buffered_inputs") or _lacks(trainer, *_SAVING) or _lacks(trainer, "_load_from_checkpoint")
    missing = _missing_rollback(trainer, lack)
    if missing:
        return missing
    if trainer.args.save_only_model:
        return Missing(
            "rollback needs the optimizer's state, which save_only_model=True leaves out of checkpoints.",
            f'Turn that off in {_config_name(trainer)}, or pass rollback="memory".',
        )
    return None


def declare_regular_saves(trainer: GRPOTrainer) -> Offered | Missing:
    """Whether the trainer writes checkpoints by itself before its last step."""
    args = trainer.args
    saves_only_at_the_end = args.save_strategy == "steps" and 0 < args.max_steps <= args.save_steps
    if args.save_strategy in ("steps", "epoch") and not saves_only_at_the_end:
        return Offered()
    return Missing(
        "rollback needs checkpoints, but this trainer saves none while it trains.",
        f'Set save_strategy="steps" and a save_steps under max_steps in {_config_name(trainer)}, '
        'or pass rollback="memory".',
    )


def _closed_because(trainer: object) -> str | None:
    for parent in type(trainer).__mro__:
        for ending, reason in _CLOSED_TRAINERS.items():
            if parent.__name__.endswith(ending):
                return reason
    return None


def _missing_rollback(trainer: GRPOTrainer, lack: str | None) -> Missing | None:
    """What rules out either kind of rollback. `lack` names what this kind needs of the trainer and does not find."""
    stepper = _steps_in_backward(trainer)
    obstacle = lack
    if is_sharded(trainer):
        obstacle = "DeepSpeed or FSDP has sharded the weights"
    elif stepper:
        obstacle = f"{stepper} keeps its state out of the guard's reach"
    if obstacle:
        return Missing(f"rollback cannot restore this trainer: {obstacle}.", "Drop rollback.")
    if getattr(trainer.args, "sync_ref_model", False):
        return Missing("rollback cannot restore a reference model that sync_ref_model changes.", "Drop one of the two.")
    return None


def _steering_obstacle(trainer: object) -> tuple[str, str] | None:
    """What steering needs and does not find, and the cure."""
    beta = read_beta(trainer)
    name = type(trainer).__name__
    set_beta = f"Set beta above 0 in {_config_name(trainer)} (0.04 is a common start)"
    if beta is None:
        return f"a trainer with a beta or kl_coef, but {name} has neither", "Pass a GRPOTrainer"
    if not beta > 0:
        return f"a reference model, but this trainer has beta={beta:g}", set_beta
    if not hasattr(trainer, "reward_funcs"):  # not one of TRL's online trainers, so no more is known about it
        return None
    # With PEFT the reference is the model itself, with its adapter off.
    if getattr(trainer, "ref_model", True) is None and not hasattr(getattr(trainer, "model", None), "peft_config"):
        return "a reference model, but this trainer was built with beta=0 and has none", set_beta
    if any(getattr(trainer, loss, None) is not None for loss in ("liger_grpo_loss", "liger_loss")):
        is_old_switch = getattr(getattr(trainer, "args", None), "use_liger_loss", None)  # as in TRL 0.22 to 0.24
        switch = "use_liger_loss" if is_old_switch else "use_liger_kernel"
        return "a loss that reads beta at each step, but the Liger loss keeps a copy", f"Set {switch}=False"
    user_of_beta = round_methods(trainer).whole if has_kl_in_reward(trainer) else "compute_loss"
    if not reaches(type(trainer), user_of_beta, BETA_NAMES, passing_over=["compute_liger_loss"]):
        need = f"a loss that reads beta at each step, but that of {name} never does"
        return need, f"Use self.beta in its {user_of_beta}"
    return None


def _steps_in_backward(trainer: GRPOTrainer) -> str | None:
    """Who updates the weights inside the backward pass, if anyone does."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    name = optimizer_name(trainer)
    if name.endswith(("lomo", "layerwise")):
        return f"the optimizer {name}"
    return None


def _config_name(trainer: object) -> str:
    """The class in which the user wrote the trainer's settings."""
    name = type(getattr(trainer, "args", None)).__name__.removeprefix("Unsloth")
    return name if name.endswith("Config") else "GRPOConfig"


def _lacks(trainer: GRPOTrainer, *names: str) -> str | None:
    """A clause that names those of these attributes that the trainer does not have."""
    absent = [name for name in names if not hasattr(trainer, name)]
    if not absent:
        return None
    return f"{type(trainer).__name__} has no {' or '.join(absent)}"
