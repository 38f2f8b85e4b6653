"""The trainers whose logs are known: how each is recognised, and the names whose words do not tell, or mislead.

Names are written as `aliases.plain_name` gives them: in lower case, with "_" for every separator, and without a leading
"train_". Each was checked against the trainer's source.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from grpo_guard.ingest.meanings import Meaning

# Of a name that is kept for a trainer's sake, and means nothing in the log at hand.
UNUSED = Meaning("unused")


@dataclass(frozen=True)
class Framework:
    """One trainer's way of logging.

    Attributes:
        name: As `Setup.framework` has it.
        marks: Names that only it logs. A log is its log if it has all the names of one of these sets.
        names: By field, the names that mean the same in any log, best first.
        own: What a name means in its logs only, by a pattern for the whole name. The first that matches holds.
    """

    name: str
    marks: tuple[set[str], ...]
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    own: Mapping[str, Meaning] = field(default_factory=dict)

    def own_meaning(self, plain_name: str) -> Meaning | None:
        """None for a name that means in its logs what it means elsewhere."""
        for pattern, meaning in self.own.items():
            if re.fullmatch(pattern, plain_name):
                return meaning
        return None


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
        "tied_share": ("frac_reward_zero_std", "frac_zero_std_groups"),
        "truncated_share": ("completions_clipped_ratio", "clipped_completions_ratio"),
        "kl": ("kl", "objective_kl"),
        "entropy": ("entropy", "policy_entropy_avg"),
        "clip_ratio": ("clip_ratio_region_mean", "clip_ratio", "objective_clip_ratio"),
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

MS_SWIFT = Framework(
    "ms-swift",
    marks=({"global_step_max_steps"},),
    names={"step": ("global_step_max_steps",), "memory_gb": ("memory(gib)",)},
)

VERL = Framework(
    "verl",
    marks=({"critic_score_mean"}, {"critic_rewards_mean"}, {"actor_pg_loss"}, {"actor_grad_norm"}),
    names={
        "step": ("training_global_step",),
        "reward": ("critic_score_mean", "critic_rewards_mean"),
        "reward_low": ("critic_score_min", "critic_rewards_min"),
        "reward_high": ("critic_score_max", "critic_rewards_max"),
        "length": ("response_length_mean",),
        "truncated_share": ("response_length_clip_ratio", "response_clip_ratio"),
        "kl": ("actor_kl_loss", "actor_reward_kl_penalty", "critic_kl"),
        "beta": ("actor_kl_coef", "actor_reward_kl_penalty_coeff"),
        "entropy": ("actor_entropy", "actor_entropy_loss"),
        "clip_ratio": ("actor_pg_clipfrac",),
        "grad_norm": ("actor_grad_norm",),
        "learning_rate": ("actor_lr",),
        "loss": ("actor_pg_loss",),
        "sampler_gap": ("training_rollout_probs_diff_mean",),
        "importance_ratio": (
            *("rollout_corr_rollout_is_mean", "mismatch_rollout_is_mean", "rollout_correction_is_weight_mean"),
        ),
        "step_seconds": ("timing_s_step", "perf_time_per_step"),
        # The peak so far, which a leak lifts too.
        "memory_gb": (
            *("perf_max_memory_allocated_gb", "actor_perf_max_memory_allocated_gb", "perf_max_memory_reserved_gb"),
        ),
        "host_memory_gb": ("perf_cpu_memory_used_gb", "actor_perf_cpu_memory_used_gb"),
        "epoch": ("training_epoch",),
        "top_advantage": ("critic_advantages_max",),
    },
)

TINKER = Framework(
    "tinker",
    marks=({"env_all_reward_total"},),
    names={
        "reward": ("env_all_reward_total",),
        "length": ("env_all_ac_tokens_per_turn",),
        "entropy": ("optim_entropy",),
        "learning_rate": ("optim_lr",),
        "held_out": ("test_env_all_reward_total",),
        "share_done": ("progress_done_frac",),
    },
    own={"env_all_by_group_frac_mixed": Meaning("tied_share", scale=-1.0, offset=1.0)},
)

# The guard's batch metrics. What else they say of rewards is about tasks and scenarios.
GUARD = Framework(
    "",
    marks=({"zero_gradient_group_fraction", "reward_group_count"},),
    names={"tied_share": ("zero_gradient_group_fraction",), "groups": ("reward_group_count",)},
    own={"(?:per|running|best)_.+": UNUSED},
)

# The first whose marks a log has wrote it. Those that build on TRL's trainer come before TRL.
FRAMEWORKS = (MS_SWIFT, VERL, TINKER, TRL, GUARD)
UNKNOWN = Framework("", marks=())


def framework_of(plain_names: Collection[str]) -> Framework:
    """The trainer that logs these names."""
    for framework in FRAMEWORKS:
        if any(mark.issubset(plain_names) for mark in framework.marks):
            return framework
    return UNKNOWN
