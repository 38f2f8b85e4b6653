"""How a run ended."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.quotes import MAX_QUOTED_CHARACTERS, quoted
from grpo_guard._core.text import cut
from grpo_guard.detect.advice import either, setting_name
from grpo_guard.detect.detector import Detector
from grpo_guard.detect.run_curves import FINITE, SCALER_STEPS
from grpo_guard.detect.run_stats import RunStats
from grpo_guard.detect.setting_names import vocabulary_of
from grpo_guard.records import Finding, Setup, finite_numbers

# A NaN in the weights breaks the next generation, which is a few steps away at most. One from before these rows
# was survived, as an overflow of fp16 is.
_LAST_ROWS = 5
# What is logged on every step, so that a gap in it is a value that was not finite.
_EVERY_STEP = ("loss", "kl", "entropy")

_NUMBERS = r"(?:loss|grad\w*|logits?|norm|probabilit\w+|weights?)"
_NOT_FINITE = r"(?<![/-])(?:nans?|infs?|infinite|non-?finite|not finite)(?![/-]\w{4})"  # and no part of a path
_SAYS_NON_FINITE = re.compile(
    rf"\b{_NUMBERS}\b.{{0,60}}\b{_NOT_FINITE}\b|\b{_NOT_FINITE}\b.{{0,30}}\b{_NUMBERS}\b"
    r"|returned nan values|loss scale already at minimum",
    re.IGNORECASE,
)
_HOST_OUT_OF_MEMORY = re.compile(
    r"\bMemoryError|oom[-_]kill|Out Of Memory|[Cc]an(?:no|')t allocate memory|running low on memory"
)
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|ALLOC_FAILED")
_LOST_RANK = re.compile(r"NCCL|Watchdog caught|Connection (?:closed|reset) by peer|ChildFailedError|A worker failed")


def exhausted_memory(error: str | None) -> str | None:
    """The memory that an error says has run out: "host" or "accelerator". None for any other error."""
    if error and _HOST_OUT_OF_MEMORY.search(error):
        return "host"
    if error and _OUT_OF_MEMORY.search(error):
        return "accelerator"
    return None


@dataclass(frozen=True)
class Crashed(Detector):
    """The run ended in an error. It is critical if values that are not finite led to it.

    Numbers: `last_step`, `non_finite_step`.
    """

    kind = "crashed"
    subject = "run"
    can_be_critical = True

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        error = stats.context.error
        if error is None:
            return
        when = f"after step {stats.step:,}" if stats.step else "before its first step"
        shown = quoted(cut(mask_users_text(error), MAX_QUOTED_CHARACTERS - 1))
        evidence = f"The run crashed {when}: {shown}"

        # A want of memory is a cause of its own, so only a break that lasted to the very end counts beside it.
        onset = _non_finite_since(stats, 1 if exhausted_memory(error) else _LAST_ROWS)
        numbers = finite_numbers(last_step=stats.step, non_finite_step=onset)
        if onset is not None:
            evidence = f"Values were NaN or infinite at step {onset:,}, and the run crashed {when}: {shown}"
            yield self.finding(stats, "critical", onset, evidence, _divergence_advice(stats.setup), numbers)
        elif _SAYS_NON_FINITE.search(error):
            evidence = f"The run crashed on NaN or infinite values {when}: {shown}"
            yield self.finding(stats, "critical", stats.step, evidence, _divergence_advice(stats.setup), numbers)
        else:
            yield self.finding(stats, "warning", stats.step, evidence, _advice(stats.setup, error), numbers)


def _non_finite_since(stats: RunStats, rows: int) -> int | None:
    """The first step among the last `rows` that had a value that is not finite. None if there is none."""
    broken = stats.series("broken", 1)
    if not stats.curves.non_finite or not broken:
        return None
    last_steps = broken.steps[-rows:]
    steps = []
    if broken.low == FINITE or broken.count <= SCALER_STEPS:  # a norm that is never finite for longer is not logged
        steps += [step for step, level in zip(last_steps, broken.values[-rows:], strict=True) if level]
    for name, (first_step, _) in stats.curves.non_finite.items():
        series = stats.series(name, 1)
        if first_step >= last_steps[0]:
            steps.append(first_step)
        elif name in _EVERY_STEP and series and series.steps[-1] < first_step:
            steps.append(first_step)  # it has not been finite since
    return min(steps, default=None)


def _divergence_advice(setup: Setup) -> str:
    remedies = either(setup, "lower {learning_rate}", "use {bf16} over fp16")
    return (
        "Resume from a checkpoint from before that, as a later one may hold NaN weights. "
        f"Check that no reward is NaN or infinite. {remedies}"
    )


def _advice(setup: Setup, error: str) -> str:
    memory = exhausted_memory(error)
    if memory == "accelerator":
        options = ["lower {per_device_train_batch_size}", "lower {max_completion_length}"]
        if setting_name(setup, "gradient_accumulation_steps"):
            options[0] += " and raise {gradient_accumulation_steps} to match"
        if vocabulary_of(setup).has_engine or setup.settings.get("use_vllm"):
            options.append("lower {vllm_gpu_memory_utilization}")
        return f"The accelerator ran out of memory. {either(setup, *options)} Then resume from the last checkpoint."
    if memory == "host":
        return (
            "The host ran out of memory. Give the job more, or use fewer workers and less offloading to the CPU. "
            "Then resume from the last checkpoint."
        )
    if _LOST_RANK.search(error):
        return "One process died or hung, and this error does not say why. Look for the first error of each rank."
    return "Mend what the error names, and resume from the last checkpoint."
