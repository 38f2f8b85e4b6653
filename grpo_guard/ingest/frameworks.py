"""The trainers whose logs are known: how each is recognised, and the names whose words do not tell, or mislead.

Names are written as `aliases.plain_name` gives them: in lower case, with "_" for every separator, and without a leading
"train_". They come from each trainer's source; for EasyR1, prime-rl, slime and NeMo-RL, from undated copies of it.

TRL's GRPOTrainer and RLOOTrainer, and ms-swift, were run. The others are tested on logs that are generated in their
layouts, and those of verl and tinker-cookbook were compared with what their real loggers write.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from grpo_guard.ingest.meanings import STANDARD, Meaning

# Of a name that is kept for a trainer's sake, and means nothing in the log at hand.
UNUSED = Meaning("unused")
# Of the share of the groups whose rewards differ.
_NOT_MIXED = Meaning("tied_share", scale=-1.0, offset=1.0)


@dataclass(frozen=True)
class Framework:
    """One trainer's way of logging.

    Attributes:
        name: As `Setup.framework` has it.
        marks: Names that only it logs. A log is its log if it has all the names of one of these sets.
        names: By field, the names that mean the same in any log, best first.
        own: What a name means in its logs only, by a pattern for the whole name. The first that matches holds.
        lists_functions: Whether a name such as `reward/math` is a reward function. If not, it is a part of the data.
        unknown_if_zero: The fields for which 0 throughout means that it was not computed, or was rounded away.
        settings: What its marks show of its set-up.
    """

    name: str
    marks: tuple[set[str], ...]
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    own: Mapping[str, Meaning] = field(default_factory=dict)
    lists_functions: bool = True
    unknown_if_zero: tuple[str, ...] = ()
    settings: Mapping[str, object] = field(default_factory=dict)

    def needs(self, plain_name: str) -> bool:
        """Whether its logs cannot be recognised or read without this name."""
        return any(plain_name in mark for mark in self.marks) or self.own_meaning(plain_name) not in (None, UNUSED)

    def own_meaning(self, plain_name: str) -> Meaning | None:
        """None for a name that means in its logs what it means elsewhere."""
        for pattern, meaning in self.own.items():
            if re.fullmatch(pattern, plain_name):
                return meaning
        return None


# Also Unsloth, and RLOOTrainer, which kl_in_reward.py tells apart. In TRL 0.22 RLOO's `reward` has the KL term in it.
# Without `step_time`, a step's seconds come from the progress bar, and include evaluations and saves.
TRL = Framework(
    "trl",
    marks=(
        {"frac_reward_zero_std"},
        {"completions_mean_length"},
        {"clip_ratio_region_mean"},
        {"reward", "reward_std", "learning_rate", "epoch"},  # the oldest has only what transformers' Trainer adds
    ),
    names={
        "step": ("global_step", "trainer_global_step", "step"),
        "reward": ("reward", "objective_scores"),
        "length": ("completions_mean_length", "completion_length"),
        "tied_share": ("frac_reward_zero_std",),
        "truncated_share": ("completions_clipped_ratio", "clipped_completions_ratio"),
        "kl": ("kl", "objective_kl"),
        "entropy": ("entropy", "policy_entropy_avg"),
        "clip_ratio": ("clip_ratio_region_mean", "clip_ratio", "objective_clip_ratio", "cispo_clip_ratio"),
        "sampler_gap": ("sampling_sampling_logp_difference_mean",),
        "importance_ratio": ("sampling_importance_sampling_ratio_mean",),
        "step_seconds": ("step_time",),
        "held_out": ("eval_reward",),
        "epoch": ("epoch",),
        "eval_mark": ("eval_runtime", "eval_loss"),
        "end_mark": ("runtime", "train_runtime"),
    },
    own={"episode": UNUSED},
)

TRL_ASYNC = Framework(
    "trl",
    marks=({"perf_step_s"}, {"sample_staleness_mean"}, {"frac_zero_std_groups"}, {"reward_trained"}),
    names={"tied_share": ("frac_zero_std_groups",), "step_seconds": ("perf_step_s",)},
    own={"reward_group_std": Meaning("reward_std", rank=STANDARD + 9)},
    lists_functions=False,
    settings={"trainer": "AsyncGRPOTrainer"},
)

# Up to release 1.10 at least. It has no reference model, so its `kl` is the KL to the sampler.
TRL_EARLY_ASYNC = Framework(
    "trl",
    marks=({"weight_sync_time_s", "ratio"}, {"training_tok_s", "ratio"}),
    own={"kl": Meaning("sampler_kl"), "ratio": Meaning("importance_ratio"), "seq_len": UNUSED},
    settings={"trainer": "AsyncGRPOTrainer"},
)

TRL_SELF_DISTILLATION = Framework(
    "trl",
    marks=({"self_distillation_reward_mean"},),
    names={
        "reward": ("self_distillation_reward_mean",),
        "reward_std": ("self_distillation_reward_std",),
        "reward_low": ("self_distillation_reward_min",),
        "reward_high": ("self_distillation_reward_max",),
        "tied_share": ("self_distillation_flat_group_fraction",),
    },
    lists_functions=False,
    settings={"trainer": "SDPOTrainer"},
)

# The step and the planned steps come from one value, such as "7/2174". See also kl_in_reward.py.
MS_SWIFT = Framework(
    "ms-swift",
    marks=({"global_step_max_steps"},),
    names={
        "step": ("global_step_max_steps",),
        "truncated_share": ("response_clip_ratio",),
        "sampler_kl": ("rollout_correction_k3_kl", "rollout_correction_kl"),
        "importance_ratio": ("rollout_correction_is_weight_mean",),
        "memory_gb": ("memory(gib)",),
    },
    own={"entropy_mean": Meaning("entropy")},
)

# With its forks. Its gap to the sampler is in probability, where TRL's is in log-probability. Its share of cut-off
# completions can be too high, which steps.py mends.
VERL = Framework(
    "verl",
    marks=({"critic_score_mean"}, {"critic_rewards_mean"}, {"actor_pg_loss"}, {"actor_grad_norm"}),
    names={
        "step": ("training_global_step",),
        "reward": ("critic_score_mean", "critic_rewards_mean"),
        "reward_low": ("critic_score_min", "critic_rewards_min"),
        "reward_high": ("critic_score_max", "critic_rewards_max"),
        "length": ("response_length_mean",),
        "truncated_share": ("response_length_clip_ratio",),
        "longest": ("response_length_max",),
        "kl": ("actor_kl_loss", "actor_reward_kl_penalty", "critic_kl"),
        "beta": ("actor_kl_coef", "actor_reward_kl_penalty_coeff", "critic_kl_coeff"),
        "entropy": ("actor_entropy", "actor_entropy_loss"),
        "clip_ratio": ("actor_pg_clipfrac",),
        "grad_norm": ("actor_grad_norm",),
        "learning_rate": ("actor_lr",),
        "loss": ("actor_pg_loss",),
        "sampler_probability_gap": ("training_rollout_probs_diff_mean",),
        "sampler_kl": ("rollout_corr_k3_kl", "rollout_corr_kl", "mismatch_mismatch_k3_kl", "mismatch_mismatch_kl"),
        "importance_ratio": ("rollout_corr_rollout_is_mean", "mismatch_rollout_is_mean"),
        "step_seconds": ("timing_s_step", "perf_time_per_step"),
        # The peak so far, which a leak lifts too.
        "memory_gb": (
            *("perf_max_memory_allocated_gb", "actor_perf_max_memory_allocated_gb", "perf_max_memory_reserved_gb"),
        ),
        "host_memory_gb": ("perf_cpu_memory_used_gb", "actor_perf_cpu_memory_used_gb"),
        "epoch": ("training_epoch",),
        "top_advantage": ("critic_advantages_max",),
        # rLLM's. Some of its trainers log counts, and others shares.
        "groups_all_wrong": ("batch_solve_none",),
        "groups_all_right": ("batch_solve_all",),
        "groups_mixed": ("batch_solve_partial",),
    },
    own={"episode_(?:length|reward)_.+": UNUSED},  # verl-agent's, in turns
    unknown_if_zero=("learning_rate",),  # up to release 0.4 the console has three decimals
)

EASY_R1 = Framework(
    "easyr1",
    marks=({"reward_overall", "critic_score_mean"}, {"actor_pg_clipfrac_higher"}),
    names={"clip_ratio": ("actor_pg_clipfrac_higher",), "held_out": ("val_reward_score",)},
    own={"reward_overall": Meaning("reward", rank=STANDARD + 9)},
    unknown_if_zero=("learning_rate",),
)

OPENRLHF = Framework(
    "openrlhf",
    marks=({"actor_lr", "policy_loss"}, {"ppo_clip_ratio", "response_length"}, {"act_lr"}),
    names={"clip_ratio": ("ppo_clip_ratio",), "sampler_kl": ("vllm_kl",), "step_seconds": ("timing_step_total",)},
    own={
        "response_length": Meaning("length"),
        "group_reward_std": Meaning("reward_std"),
        "truncated|rollout_truncated_rate": Meaning("truncated_share"),
        "entropy_loss": Meaning("entropy"),  # the entropy itself
        "policy_loss": Meaning("loss"),
        "eval_.+_pass1": Meaning("held_out"),
    },
    lists_functions=False,
)
# Its progress bar over the micro-batches of one step, which has a reward too.
INNER_BAR = "Train epoch ["

TINKER = Framework(
    "tinker",
    marks=({"env_all_reward_total"}, {"progress_done_frac"}, {"optim_kl_sample_train_v1"}),
    names={
        "reward": ("env_all_reward_total",),
        "length": ("env_all_ac_tokens_per_turn",),
        "kl": ("kl_policy_base",),
        "entropy": ("optim_entropy",),
        "learning_rate": ("optim_lr",),
        "sampler_kl": ("optim_kl_sample_train_v2", "optim_kl_sample_train_v1"),
        "held_out": ("test_env_all_reward_total",),
        "share_done": ("progress_done_frac",),
    },
    own={"env_all_by_group_frac_mixed": _NOT_MIXED, "time_total": Meaning("step_seconds")},
    lists_functions=False,
    unknown_if_zero=("learning_rate",),
)

# It has no reference model: `mismatch_kl` is the KL to the sampler.
PRIME_RL = Framework(
    "prime-rl",
    marks=(
        *({"mismatch_kl_mean"}, {"mismatch_kl_all_mean"}, {"progress_ckpt_step"}, {"agg_all_reward_mean"}),
        *({"batch_effective_batch_size"}, {"effective_batch_size_all"}, {"async_level"}, {"max_off_policy"}),
    ),
    names={
        # Not `agg/effective`, which leaves out the groups that were filtered.
        "reward": ("agg_all_reward_mean",),
        "length": ("agg_all_num_output_tokens_mean", "decode_len_all_mean", "decode_len_mean"),
        "truncated_share": ("agg_all_is_truncated_mean", "is_truncated_all_mean", "is_truncated_mean"),
        "sampler_kl": ("mismatch_kl_all_mean", "mismatch_kl_mean", "mismatch_kl"),
        "grad_norm": ("optim_grad_norm",),
    },
    own={
        "reward_(?:all_)?mean|reward_reward": Meaning("reward", rank=STANDARD + 9),
        "entropy_(?:all_)?mean": Meaning("entropy"),
        "loss_mean": Meaning("loss"),
        # It counts only the groups that are all wrong or all right.
        "batch_effective_batch_size|effective_batch_size_all|agg_all_solved_some": _NOT_MIXED,
        "val_reward(?:_mean)?": Meaning("held_out"),
        r"eval_(?!.+_effective_).+_avg@\d+": Meaning("held_out", rank=STANDARD + 1),
        "perf_peak_memory": Meaning("memory_gb"),
        "seq_len.*": UNUSED,  # with the prompt
        "reward_.+": UNUSED,  # of one environment, or the extremes of the groups' means
    },
    lists_functions=False,
)

# Its steps are rollouts. With several updates a rollout, TensorBoard files the `train/` metrics under the update's
# number, so they do not line up with the reward.
SLIME = Framework(
    "slime",
    marks=({"rollout_raw_reward"}, {"lr_pg_0"}),
    names={
        "reward": ("rollout_raw_reward",),  # `rollout/rewards` is normalised within each group
        "length": ("rollout_response_lengths", "rollout_response_len_mean"),
        "learning_rate": ("lr_pg_0",),
        "sampler_gap": ("train_rollout_logprob_abs_diff",),
        "sampler_kl": ("train_rollout_kl",),
    },
    own={
        "rollout_step": Meaning("step", rank=STANDARD - 1),  # `train/step` counts the updates, several to a rollout
        "rollout_truncated(?:_ratio)?": Meaning("truncated_share"),
        "rollout_repetition_frac": Meaning("degenerate_share"),
        "kl_loss": Meaning("kl"),
        "entropy_loss": Meaning("entropy"),
        "pg_clipfrac": Meaning("clip_ratio"),
        "perf_step_time": Meaning("step_seconds"),
        r"eval_(?!.*(?:steps?|strategy|ratio|_len|frac|count|pass@|time|second)).+": Meaning("held_out"),  # a set's
    },
    lists_functions=False,
    unknown_if_zero=("entropy",),
)

NEMO_RL = Framework(
    "nemo-rl",
    marks=(
        *({"token_mult_prob_error"}, {"mean_gen_tokens_per_sample"}, {"generation_kl_error"}),
        {"mean_generation_length", "total_step_time"},
    ),
    names={
        "length": ("mean_gen_tokens_per_sample",),
        "sampler_kl": ("gen_kl_error", "generation_kl_error"),
        "step_seconds": ("timing_train_total_step_time",),
    },
    own={
        "avg_total_reward": Meaning("reward", rank=STANDARD + 1),
        "avg_reward": Meaning("reward", rank=STANDARD + 2),
        "mean_generation_length": Meaning("length"),
        "truncation_rate": Meaning("truncated_share"),
        "kl_penalty": Meaning("kl"),  # it has been divided by its coefficient
        "approx_entropy": Meaning("entropy"),
        "sampling_importance_ratio": Meaning("importance_ratio"),
        "total_step_time": Meaning("step_seconds"),
        "(?:validation|eval)_accuracy": Meaning("held_out"),
        "policy_kl_error": UNUSED,
    },
    lists_functions=False,
)

SKYRL = Framework(
    "skyrl",
    marks=({"reward_avg_raw_reward"},),
    names={
        "reward": ("reward_avg_raw_reward",),
        "length": ("generate_avg_num_tokens",),
        "kl": ("policy_policy_kl", "loss_avg_kl"),
        "entropy": ("policy_policy_entropy",),
        "clip_ratio": ("policy_ppo_clip_ratio",),
        "loss": ("policy_policy_loss",),
        "grad_norm": ("policy_raw_grad_norm",),
        "learning_rate": ("policy_policy_lr",),
    },
    own={"timing_step": Meaning("step_seconds"), "eval_all_avg_score": Meaning("held_out")},
    lists_functions=False,
    unknown_if_zero=("learning_rate",),
)

# The guard's batch metrics. What else they say of rewards is about tasks and scenarios.
GUARD = Framework(
    "",
    marks=({"zero_gradient_group_fraction", "reward_group_count"},),
    names={"tied_share": ("zero_gradient_group_fraction",), "groups": ("reward_group_count",)},
    own={"(?:per|running|best)_.+": UNUSED},
    lists_functions=False,
)

# The first whose marks a log has wrote it. So one that shares names with another comes before it.
FRAMEWORKS = (
    *(MS_SWIFT, EASY_R1, OPENRLHF, VERL, TINKER, PRIME_RL, SLIME, NEMO_RL, SKYRL),
    *(TRL_SELF_DISTILLATION, TRL_EARLY_ASYNC, TRL_ASYNC, TRL, GUARD),
)
UNKNOWN = Framework("", marks=(), unknown_if_zero=("entropy",))


def framework_of(plain_names: Collection[str]) -> Framework:
    """The trainer that logs these names."""
    for framework in FRAMEWORKS:
        if any(mark.issubset(plain_names) for mark in framework.marks):
            return framework
    return UNKNOWN
