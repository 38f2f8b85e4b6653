"""The one table of the metrics that a step has, and the one rule for which way a score is better."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A number that describes an optimizer step."""

    name: str  # its field of StepMetrics
    label: str  # as it stands within a sentence or a table
    title: str  # of a chart of it
    legend: str  # of its line in a chart, whose title says the rest
    heavy_tailed: bool = False  # positive, with rare huge values: it is averaged and drawn in logarithms
    is_share: bool = False  # from 0 to 1, and shown as a percentage
    from_rollouts: bool = False  # unknown on a step that reuses an earlier round


METRICS = {
    metric.name: metric
    for metric in (
        Metric("reward", "reward", "Reward", "training", from_rollouts=True),
        Metric("reward_std", "reward spread", "Reward spread", "spread", from_rollouts=True),
        Metric("held_out", "held-out score", "Held-out score", "held out"),
        Metric("kl", "KL", "KL", "KL", heavy_tailed=True),
        Metric("beta", "beta", "Beta", "beta", heavy_tailed=True),
        Metric("entropy", "entropy", "Entropy", "entropy"),
        Metric("sampler_gap", "sampler gap", "Sampler against trainer", "gap in log-probability"),
        Metric("sampler_probability_gap", "sampler gap in probability", "Sampler against trainer", "in probability"),
        Metric("sampler_kl", "KL to the sampler", "KL between sampler and trainer", "KL"),
        Metric("length", "length in tokens", "Length in tokens", "length", from_rollouts=True),
        Metric("tied_share", "tied groups", "Tied groups", "tied", is_share=True, from_rollouts=True),
        Metric("truncated_share", "cut off", "Cut-off completions", "cut off", is_share=True, from_rollouts=True),
        Metric("degenerate_share", "looping", "Looping completions", "looping", is_share=True, from_rollouts=True),
        Metric("clip_ratio", "clip ratio", "Clip ratio", "clipped", is_share=True),
        Metric("grad_norm", "gradient norm", "Gradient norm", "norm", heavy_tailed=True),
        Metric("learning_rate", "learning rate", "Learning rate", "rate"),
        Metric("loss", "loss", "Loss", "loss"),
        Metric("importance_ratio", "importance ratio", "Importance ratio", "ratio"),
        Metric("changed_share", "weights changed", "Weights changed by a step", "changed", is_share=True),
        Metric("step_seconds", "seconds a step", "Seconds a step", "time"),
        Metric("memory_gb", "accelerator memory in GB", "Accelerator memory in GB", "accelerator"),
        Metric("host_memory_gb", "host memory in GB", "Host memory in GB", "host"),
    )
}

_COSTS = frozenset(
    (
        *("loss", "losses", "perplexity", "ppl", "nll", "crossentropy", "xent", "bpb", "bpc"),
        *("wer", "cer", "mse", "rmse", "mae", "mape", "ece", "brier"),
    )
)
# An error may also be what a task is about, as in `errors_fixed`. It is the cost at a name's end, or before a measure.
_ERRORS = frozenset(("error", "errors", "err"))
_MEASURES = frozenset(("", "rate", "ratio", "count", "mean", "avg", "max", "frac", "fraction", "pct", "percent", "per"))
_COST_PAIRS = frozenset((("cross", "entropy"), ("bits", "per"), ("edit", "distance")))
_MERITS = frozenset(
    ("acc", "accuracy", "f1", "recall", "precision", "auc", "bleu", "rouge", "exact", "reward", "rewards", "free")
)
_NEGATIONS = frozenset(("no", "without"))
# TRL logs each reward function as `rewards/<its name>/mean`, and a reward is a merit whatever its function is called.
_REWARD_FUNCTION = re.compile(r"(?:^|[_/])rewards/.+/mean$")
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")


def lower_is_better(name: str) -> bool:
    """Whether a score of this name is a cost, such as `eval_ppl` or `errorRate`, and not a merit.

    It goes by whole words, so `application_acc` is no perplexity. Of several telling words the last decides, so
    `error_detection_acc` is an accuracy and `reward_loss` a loss. With none, higher is better.
    """
    if _REWARD_FUNCTION.search(name):
        return False
    is_cost = False
    words = ["", *map(str.lower, _WORD.findall(name)), ""]
    for previous, word, following in zip(words, words[1:], words[2:], strict=False):
        stem = word.rstrip("0123456789")
        names_a_cost = stem in _COSTS or word.endswith(("loss", "perplexity"))
        if word in _MERITS:
            is_cost = False
        elif names_a_cost or (stem in _ERRORS and following in _MEASURES):
            is_cost = previous not in _NEGATIONS
        elif (previous, word) in _COST_PAIRS:
            is_cost = True
    return is_cost
