"""How the trainers that the guard takes differ: where each generates and scores, and where it puts its KL term.

RLOO, and ms-swift with `kl_in_reward`, take beta times each rollout's KL off its reward. A stored reward is the
weighted sum of the functions' scores, without that term or `reward_clip_range`, so a new beta never looks like a change
in reward. The stored advantage is the trainer's, with both. With `num_iterations` above 1, KL is measured, and beta is
steered, once a round.

Unsloth logs no entropy, cuts each token's KL off at 10, and with several processes logs only the main one's KL. SDPO
has no KL term. `swift.py` has the rest about ms-swift.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RoundMethods:
    """The names of the three methods in which a trainer makes a round.

    Attributes:
        whole: Generates, scores and computes the advantages. It calls the other two.
        generation: Samples the completions. Older TRL has no such method.
        rewards: Calls the reward functions, and returns the scores of all ranks' rollouts.
    """

    whole: str = "_generate_and_score_completions"
    generation: str = "_generate"
    rewards: str = "_calculate_rewards"


_TRL = RoundMethods()
_SDPO = RoundMethods(whole="_prepare_training_batch")
_SWIFT = RoundMethods(generation="_generate_completions", rewards="_compute_rewards_per_func")


def round_methods(trainer: object) -> RoundMethods:
    """The names for this trainer. `capabilities.py` checks that it has them."""
    if is_swift(trainer):
        return _SWIFT
    if hasattr(trainer, _SDPO.whole) and not hasattr(trainer, _TRL.whole):
        return _SDPO
    return _TRL


def is_swift(trainer: object) -> bool:
    """Whether this is ms-swift's GRPOTrainer. It inherits TRL's reward step, and never calls it."""
    return hasattr(trainer, _SWIFT.rewards) and hasattr(trainer, "to_samples")


def has_kl_in_reward(trainer: object) -> bool:
    """Whether the trainer takes beta times a rollout's KL off its reward, and has no KL term in its loss.

    Such a trainer estimates KL as the plain log-ratio (k1), which is below 0 by chance while the true KL is small.
    """
    if is_swift(trainer):
        return bool(getattr(trainer, "kl_in_reward", False))
    args = getattr(trainer, "args", None)
    return hasattr(args, "normalize_advantages") and not hasattr(args, "scale_rewards")  # RLOO's settings


def masks_cut_off_completions(trainer: object) -> bool:
    """Whether the loss leaves out the completions that reached the length limit."""
    switch = "overlong_filter" if is_swift(trainer) else "mask_truncated_completions"
    return bool(getattr(trainer, switch, False))
