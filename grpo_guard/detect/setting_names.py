"""What each trainer calls the settings that advice names. Every table is keyed by TRL's name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from grpo_guard.records import Setup

Version = tuple[int, ...]
# A setting's name. For one that came late or was renamed: each name by the first version seen with it.
Name = str | dict[Version, str]
_ALWAYS = (0,)


@dataclass(frozen=True)
class Vocabulary:
    """The words for one run's trainer, and what advice must know of its ways.

    Attributes:
        names: Its name for each setting that it has.
        choices: Where it has other values than TRL: its words for a setting of TRL's together with a value.
        kl_switch: The setting that turns the KL term on, if it is off and a coefficient alone would not do that.
        sampler: What generates the rollouts.
        has_engine: Whether that is always an inference engine, and never the trained model itself.
        splits_rounds: Whether by default it makes several updates from a round, so that clipping takes effect.
        user_loads_model: Whether the user's own script builds the model.
    """

    names: Mapping[str, str]
    choices: Mapping[tuple[str, str], str] = field(default_factory=dict)
    kl_switch: str | None = None
    sampler: str = "the sampler"
    has_engine: bool = True
    splits_rounds: bool = False
    user_loads_model: bool = False


def vocabulary_of(setup: Setup) -> Vocabulary:
    """The words for a run's trainer, as far as its version and settings are known. For an unknown one, plain words."""
    if setup.framework in _BY_SETUP:
        return _BY_SETUP[setup.framework](setup)
    return _FIXED.get(setup.framework, _UNKNOWN)


def is_built_on_trl(setup: Setup) -> bool:
    """Whether the trainer is TRL's own, or a subclass that shares its ways."""
    return setup.framework in ("trl", "ms-swift")


def caps_token_kl(setup: Setup) -> bool:
    """Whether the trainer is known to cut off each token's KL, so that the logged mean has a ceiling."""
    return setup.framework == "ms-swift" or str(setup.settings.get("trainer")).startswith("Unsloth")


def has_whole_config(setup: Setup) -> bool:
    """Whether the settings are all of a GRPOConfig, as a guarded run and TensorBoard's events have them."""
    return "remove_unused_columns" in setup.settings and "num_generations" in setup.settings


def _version(setup: Setup) -> Version | None:
    numbers = re.match(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", setup.version or "")
    if numbers is None:
        return None
    return tuple(int(number or 0) for number in numbers.groups())


def _in_version(table: Mapping[str, Name], version: Version | None) -> dict[str, str]:
    """The names that a version has. If it is not known, the newest name, followed by the older ones."""
    names = {}
    for key, name in table.items():
        if isinstance(name, str):
            names[key] = name
            continue
        so_far = [words for since, words in name.items() if version is None or since <= version]
        if version is None and len(so_far) > 1:
            names[key] = f"{so_far[-1]} (formerly {' or '.join(so_far[:-1])})"
        elif so_far:
            names[key] = so_far[-1]
    return names


_DR_GRPO = ("loss_type", "dr_grpo")
_CORRECTION_ON = ("vllm_importance_sampling_correction", "True")
_CORRECTION_BY_TOKEN = ("vllm_importance_sampling_mode", "token_truncate")
# Most trainers take one reward function, which does any weighting itself.
_OWN_REWARD_FUNCTION = {"reward_funcs": "the reward function", "reward_weights": "the reward function"}


# A trainer that is not known. Only what every GRPO trainer has is here.

_PLAIN_WORDS = {
    "learning_rate": "the learning rate",
    "beta": "the KL coefficient (beta)",
    "epsilon_high": "the upper clipping bound",
    "max_grad_norm": "the limit on the gradient norm",
    "num_iterations": "the number of updates on each batch of rollouts",
    "per_device_train_batch_size": "the batch size on each device",
    "temperature": "the sampling temperature",
    "num_generations": "the number of rollouts for each prompt",
    "max_completion_length": "the limit on a completion's length",
    "max_steps": "the number of steps",
    "num_train_epochs": "the number of epochs",
    "reward_funcs": "the reward functions",
    "reward_weights": "the reward functions' weights",
}


_UNKNOWN = Vocabulary(_PLAIN_WORDS, has_engine=False, user_loads_model=True)
# A loop under guard_loop() has these two as attributes.
_LOOP = replace(_UNKNOWN, names={**_PLAIN_WORDS, "learning_rate": "learning_rate", "beta": "beta"})


# TRL, and ms-swift, whose trainer is built on TRL's

_IN_EVERY_TRL_TRAINER = (
    *("learning_rate", "epsilon_high", "max_grad_norm", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("temperature", "num_generations", "max_completion_length", "max_steps", "num_train_epochs", "reward_funcs"),
)
_IN_SYNCHRONOUS_TRAINERS = (
    *_IN_EVERY_TRL_TRAINER,
    *("beta", "num_iterations", "steps_per_generation", "reward_weights", "loss_type", "vllm_gpu_memory_utilization"),
)
_IN_SDPO = (*_IN_SYNCHRONOUS_TRAINERS, "bf16", "disable_dropout", "mask_truncated_completions")
TRL: dict[str, Name] = {
    **{name: name for name in (*_IN_SDPO, "entropy_coef")},
    "vllm_importance_sampling_correction": {(0, 23): "vllm_importance_sampling_correction"},
    "vllm_importance_sampling_mode": {(0, 26): "vllm_importance_sampling_mode"},
}
_OTHER_TRL_TRAINERS = {
    "AsyncGRPOTrainer": (*_IN_EVERY_TRL_TRAINER, "max_staleness"),
    "SDPOTrainer": _IN_SDPO,
    "RLOOTrainer": tuple(name for name in _IN_SDPO if name != "loss_type"),
}

MS_SWIFT = {
    **{name: name for name in _IN_SYNCHRONOUS_TRAINERS},
    "mask_truncated_completions": "overlong_filter",
    "vllm_importance_sampling_mode": "rollout_importance_sampling_mode",
}


def _trl(setup: Setup) -> Vocabulary:
    trainer = str(setup.settings.get("trainer"))
    if trainer in _OTHER_TRL_TRAINERS:
        names = {name: name for name in _OTHER_TRL_TRAINERS[trainer]}
    elif has_whole_config(setup):  # the reward functions go to the trainer itself, and so are in no config
        names = {name: name for name in TRL if name in setup.settings or name == "reward_funcs"}
    else:
        names = _trl_names(_version(setup))
    return Vocabulary(names, sampler="vLLM", has_engine=False, user_loads_model=True)


@lru_cache(maxsize=16)  # an open finding words its advice again at every look
def _trl_names(version: Version | None) -> dict[str, str]:
    return _in_version(TRL, version)


# verl, and EasyR1, a fork of it with settings of its own

VERL: dict[str, Name] = {
    "learning_rate": "actor_rollout_ref.actor.optim.lr",
    "beta": "actor_rollout_ref.actor.kl_loss_coef",
    "epsilon_high": {(0, 4): "actor_rollout_ref.actor.clip_ratio_high"},
    "max_grad_norm": {_ALWAYS: "actor_rollout_ref.actor.grad_clip", (0, 8): "actor_rollout_ref.actor.optim.clip_grad"},
    "num_iterations": "actor_rollout_ref.actor.ppo_epochs",
    "per_device_train_batch_size": (
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu (with use_dynamic_bsz, ppo_max_token_len_per_gpu)"
    ),
    "temperature": "actor_rollout_ref.rollout.temperature",
    "num_generations": "actor_rollout_ref.rollout.n",
    "vllm_gpu_memory_utilization": "actor_rollout_ref.rollout.gpu_memory_utilization",
    "max_completion_length": "data.max_response_length",
    "steps_per_generation": "data.train_batch_size",  # a round is trained on in mini-batches of a fixed size
    "max_steps": "trainer.total_training_steps",
    "num_train_epochs": "trainer.total_epochs",
    "reward_funcs": {(0, 3): "custom_reward_function"},
    "reward_weights": {(0, 3): "custom_reward_function"},
}
_VERL_KL_SWITCH = "actor_rollout_ref.actor.use_kl_loss"
# A log with the metrics of the releases before 0.4 may be of a fork as old as this.
_OLDEST_VERL = (0, 1)


def _verl(setup: Setup) -> Vocabulary:
    version = _version(setup)
    if version is None and setup.settings.get("predates_dapo"):
        version = _OLDEST_VERL
    names = _OWN_REWARD_FUNCTION | _in_version(VERL, version)
    if version is not None and version < (0, 2):
        names["per_device_train_batch_size"] = "actor_rollout_ref.actor.ppo_micro_batch_size"
    choices = {}
    if version is None or version >= (0, 4):
        choices[_DR_GRPO] = "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm"
    if version is None or version >= (0, 6, 1):
        choices[_CORRECTION_ON] = choices[_CORRECTION_BY_TOKEN] = "algorithm.rollout_correction.rollout_is=token"

    # It has two KL terms, each with a coefficient and a switch.
    kl_switch = None
    if setup.settings.get("algorithm.use_kl_in_reward"):
        names["beta"] = "algorithm.kl_ctrl.kl_coef"
    elif not setup.settings.get(_VERL_KL_SWITCH):
        names["beta"] += " (with use_kl_loss=True)"
        if _VERL_KL_SWITCH in setup.settings:
            kl_switch = _VERL_KL_SWITCH
    return Vocabulary(names, choices, kl_switch, splits_rounds=True)


_EASYR1 = {
    **_OWN_REWARD_FUNCTION,
    "learning_rate": "worker.actor.optim.lr",
    "beta": "algorithm.kl_coef",
    "epsilon_high": "worker.actor.clip_ratio_high",
    "max_grad_norm": "worker.actor.max_grad_norm",
    "num_iterations": "worker.actor.ppo_epochs",
    "per_device_train_batch_size": "worker.actor.micro_batch_size_per_device_for_update",
    "temperature": "worker.rollout.temperature",
    "num_generations": "worker.rollout.n",
    "vllm_gpu_memory_utilization": "worker.rollout.gpu_memory_utilization",
    "max_completion_length": "data.max_response_length",
    "steps_per_generation": "data.rollout_batch_size",
    "max_steps": "trainer.max_steps",
    "num_train_epochs": "trainer.total_epochs",
}


# OpenRLHF

_DOTTED = (0, 10, 2)  # this release renamed every flag
OPENRLHF: dict[str, Name] = {
    **_OWN_REWARD_FUNCTION,
    "learning_rate": {_ALWAYS: "--actor_learning_rate", _DOTTED: "--actor.adam.lr"},
    "beta": {_ALWAYS: "--init_kl_coef", _DOTTED: "--algo.kl.init_coef"},
    "epsilon_high": {(0, 8, 10): "--eps_clip_low_high", _DOTTED: "--actor.eps_clip_low_high"},
    "max_grad_norm": {_ALWAYS: "--max_norm", _DOTTED: "--actor.max_norm"},
    "num_iterations": {_ALWAYS: "--max_epochs", _DOTTED: "--train.max_epochs"},
    "per_device_train_batch_size": {_ALWAYS: "--micro_train_batch_size", _DOTTED: "--train.micro_batch_size"},
    "temperature": {_ALWAYS: "--temperature", _DOTTED: "--rollout.temperature"},
    "num_generations": {_ALWAYS: "--n_samples_per_prompt", _DOTTED: "--rollout.n_samples_per_prompt"},
    "vllm_gpu_memory_utilization": {_ALWAYS: "--vllm_gpu_memory_utilization", _DOTTED: "--vllm.gpu_memory_utilization"},
    "max_completion_length": {
        _ALWAYS: "--generate_max_len",
        (0, 9, 8): "--max_new_tokens",
        _DOTTED: "--rollout.max_new_tokens",
    },
    "steps_per_generation": {_ALWAYS: "--rollout_batch_size", _DOTTED: "--rollout.batch_size"},
    "num_train_epochs": {_ALWAYS: "--num_episodes", _DOTTED: "--train.num_episodes"},
}


def _openrlhf(setup: Setup) -> Vocabulary:
    return Vocabulary(_in_version(OPENRLHF, _version(setup)), sampler="vLLM", splits_rounds=True)


# The others

TINKER = {
    **_OWN_REWARD_FUNCTION,
    "learning_rate": "learning_rate",
    "beta": "kl_penalty_coef",
    "temperature": "temperature",
    "num_generations": "group_size",
    "max_completion_length": "max_tokens",
    "max_steps": "max_steps",
}


# prime-rl has no reference model. Its logs state no version, so both ages of a name are given.
PRIME_RL = {
    "learning_rate": "trainer.optim.lr",
    "max_grad_norm": "trainer.optim.max_norm",
    "temperature": "the orchestrator's sampling.temperature",
    "num_generations": "the orchestrator's group_size (formerly orchestrator.rollouts_per_example)",
    "max_completion_length": "the orchestrator's sampling.max_completion_tokens (formerly sampling.max_tokens)",
    "max_steps": "max_steps",
    "max_staleness": "orchestrator.max_off_policy_steps",
    "reward_funcs": "the environment's rewards",
    "reward_weights": "the environment's rewards",
}


SLIME = {
    **_OWN_REWARD_FUNCTION,
    "learning_rate": "--lr",
    "beta": "--kl-loss-coef (with --use-kl-loss)",
    "epsilon_high": "--eps-clip-high",
    "max_grad_norm": "--clip-grad",
    "per_device_train_batch_size": "--micro-batch-size (with --use-dynamic-batch-size, --max-tokens-per-gpu)",
    "temperature": "--rollout-temperature",
    "num_generations": "--n-samples-per-prompt",
    "vllm_gpu_memory_utilization": "--sglang-mem-fraction-static",
    "max_completion_length": "--rollout-max-response-len",
    "steps_per_generation": "--rollout-batch-size",
    "max_steps": "--num-rollout",
}


NEMO_RL = {
    "learning_rate": "policy.optimizer.kwargs.lr (with Megatron, policy.megatron_cfg.optimizer.lr)",
    "beta": "loss_fn.reference_policy_kl_penalty",
    "epsilon_high": "loss_fn.ratio_clip_max",
    "max_grad_norm": "policy.max_grad_norm",
    "per_device_train_batch_size": "policy.train_micro_batch_size",
    "temperature": "policy.generation.temperature",
    "num_generations": "grpo.num_generations_per_prompt",
    "vllm_gpu_memory_utilization": "policy.generation.vllm_cfg.gpu_memory_utilization",
    "max_completion_length": "policy.generation.max_new_tokens (within policy.max_total_sequence_length)",
    "mask_truncated_completions": "grpo.overlong_filtering",
    "steps_per_generation": "grpo.num_prompts_per_step",
    "max_steps": "grpo.max_num_steps",
    "num_train_epochs": "grpo.max_num_epochs",
    "vllm_importance_sampling_correction": "loss_fn.use_importance_sampling_correction",
    "reward_funcs": "the environment's reward",
    "reward_weights": "the environment's reward",
}


SKYRL = {
    "learning_rate": "trainer.policy.optimizer_config.lr",
    "beta": "trainer.algorithm.kl_loss_coef",
    "epsilon_high": "trainer.algorithm.eps_clip_high",
    "max_grad_norm": "trainer.policy.optimizer_config.max_grad_norm",
    "num_iterations": "trainer.update_epochs_per_batch",
    "per_device_train_batch_size": "trainer.micro_train_batch_size_per_gpu",
    "temperature": "generator.sampling_params.temperature",
    "num_generations": "generator.n_samples_per_prompt",
    "vllm_gpu_memory_utilization": "generator.gpu_memory_utilization",
    "max_completion_length": "generator.sampling_params.max_generate_length",
    "mask_truncated_completions": "generator.apply_overlong_filtering",
    "steps_per_generation": "trainer.train_batch_size",
    "num_train_epochs": "trainer.epochs",
    "reward_funcs": "the environment's reward",
    "reward_weights": "the environment's reward",
}


_BY_SETUP: dict[str, Callable[[Setup], Vocabulary]] = {"trl": _trl, "verl": _verl, "openrlhf": _openrlhf}
_FIXED = {
    "loop": _LOOP,
    "ms-swift": Vocabulary(
        MS_SWIFT, {_CORRECTION_ON: "rollout_importance_sampling_mode=token_truncate"}, sampler="vLLM", has_engine=False
    ),
    "easyr1": Vocabulary(_EASYR1, sampler="vLLM", splits_rounds=True),
    "tinker": Vocabulary(TINKER),
    "prime-rl": Vocabulary(PRIME_RL, sampler="vLLM"),
    "slime": Vocabulary(SLIME, {_CORRECTION_ON: "--use-tis"}, sampler="SGLang"),
    "nemo-rl": Vocabulary(NEMO_RL, {_CORRECTION_BY_TOKEN: "loss_fn.sequence_level_importance_ratios=false"}),
    "skyrl": Vocabulary(SKYRL, splits_rounds=True),
}
