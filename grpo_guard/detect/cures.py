"""Adds to a finding's advice the `grpo-guard control` command that cures it, where the run can take that command."""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_guard.detect.onset import ONSET_MARGIN
from grpo_guard.detect.run_stats import RunStats
from grpo_guard.records import WEIGHT_PREFIX, Finding

# A finding is the same wherever its run's folder lies. Whoever shows it, and knows the folder, fills that in.
_FOLDER = "PATH"
_COMMAND = f"grpo-guard control {_FOLDER}"
_LEDGER = f"grpo-guard prompts {_FOLDER}"


@dataclass(frozen=True)
class _Cure:
    needs: str  # among the commands that `run.json` lists
    words: str  # a clause with the command


def with_cure(finding: Finding, stats: RunStats) -> Finding:
    """The finding, with its command at the end of its advice if it has one."""
    possible = stats.setup.settings.get("commands")
    if not finding.advice or not isinstance(possible, list | tuple):
        return finding
    clauses = []
    for remedy in _REMEDIES.get(finding.kind, ()):
        cure = remedy(finding, stats)
        if cure is not None and cure.needs in possible:
            clauses.append(cure.words)
    if not clauses:
        return finding
    return replace(finding, advice=f"{finding.advice} While it trains, {', and '.join(clauses)}.")


def with_folder(text: str, folder: Path | None) -> str:
    """Advice whose commands can be pasted as they are."""
    if folder is None:
        return text
    for start in (_COMMAND, _LEDGER):
        text = text.replace(f"{start} ", f"{start.removesuffix(_FOLDER)}{shlex.quote(str(folder))} ")
    return text


def _set(name: str, value: float | None, effect: str) -> _Cure | None:
    if value is None or not 0 < abs(value) < math.inf:
        return None
    needs = "weight" if name.startswith(WEIGHT_PREFIX) else name
    return _Cure(needs, f"{_COMMAND} set {shlex.quote(f'{name}={value:.2g}')} {effect}")


def _latest(stats: RunStats, metric: str) -> float:
    series = stats.series(metric, 1)
    return series.values[-1] if series else math.nan


def _rate_to_set(stats: RunStats) -> float:
    """The value of `set learning_rate` that would change nothing. In a warm-up that is the rate at which it ends."""
    rate = stats.series("learning_rate", 2)
    if rate is None or not rate.values[-2] < rate.values[-1] < stats.setup.settings.get("learning_rate", 0.0):
        return _latest(stats, "learning_rate")
    has_been_changed = "learning_rate" in stats.curves.commanded or stats.curves.undone
    return math.nan if has_been_changed else float(stats.setup.settings["learning_rate"])


def _lower_rate(finding: Finding, stats: RunStats) -> _Cure | None:
    return _set("learning_rate", _rate_to_set(stats) / 2, "halves the learning rate")


def _lower_rate_if_gradients_fail(finding: Finding, stats: RunStats) -> _Cure | None:
    return _lower_rate(finding, stats) if "learning_rate" in finding.advice else None


def _raise_rate(finding: Finding, stats: RunStats) -> _Cure | None:
    return _set("learning_rate", _rate_to_set(stats) * 3, "triples the learning rate")


def _rate_before_the_jump(finding: Finding, stats: RunStats) -> _Cure | None:
    return _set("learning_rate", finding.numbers.get("learning_rate_before"), "puts the learning rate back")


def _firmer_kl(finding: Finding, stats: RunStats) -> _Cure | None:
    target = stats.context.target_kl
    if target and not stats.curves.beta_is_held:
        return _set("target_kl", target / 2, "halves the KL target")
    return _set("beta", 2 * math.exp(_latest(stats, "beta")), "doubles beta")


def _raise_target(finding: Finding, stats: RunStats) -> _Cure | None:
    target = max(2 * (stats.context.target_kl or 0.0), finding.numbers.get("kl_now", 0.0))
    return _set("target_kl", target, "raises the target")


def _raise_weight(finding: Finding, stats: RunStats) -> _Cure | None:
    function = stats.curves.task.functions.get(finding.subject)
    return _set(WEIGHT_PREFIX + finding.subject, 2 * function.weight, "doubles its weight") if function else None


def _roll_back(finding: Finding, stats: RunStats) -> _Cure | None:
    last_good_step = finding.onset_step - ONSET_MARGIN
    if finding.severity != "critical" or last_good_step <= 0:
        return None
    settings = stats.setup.settings
    saves = settings.get("save_strategy") == "steps" and (settings.get("save_steps") or 0) <= last_good_step
    if not (saves or settings.get("save_strategy") == "epoch" or settings.get("rollback") == "memory"):
        return None
    return _Cure("rollback", f"{_COMMAND} rollback {last_good_step} goes back to a checkpoint from before it")


def _drop_tied_prompts(finding: Finding, stats: RunStats) -> _Cure | None:
    tied = stats.series("tied", 1)
    if tied and tied.low >= 1:  # every prompt always ties, so none would be left
        return None
    words = (
        f"{_LEDGER} --out tied.jsonl lists the prompts that always tie, and {_COMMAND} drop-prompts tied.jsonl "
        "drops them"
    )
    return _Cure("drop-prompts", words)


def _stop(finding: Finding, stats: RunStats) -> _Cure | None:
    return _Cure("stop", f"{_COMMAND} stop saves a checkpoint and ends the run")


_BREAKING = (_roll_back, _lower_rate)
_REMEDIES: dict[str, tuple[Callable[[Finding, RunStats], _Cure | None], ...]] = {
    "kl_blowup": _BREAKING,
    "entropy_explosion": _BREAKING,
    "length_collapse": _BREAKING,
    "degenerate_text": _BREAKING,
    "reward_collapse": _BREAKING,
    "entropy_collapse": (_lower_rate, _firmer_kl),
    "exploding_gradients": (_lower_rate,),
    "heavy_clipping": (_lower_rate,),
    "non_finite": (_lower_rate_if_gradients_fail,),
    "learning_rate_jump": (_rate_before_the_jump, _roll_back),
    "no_learning": (_raise_rate,),
    "kl_above_target": (_raise_target,),
    "kl_limits_reward": (_raise_target,),
    "reward_tradeoff": (_raise_weight,),
    "overfitting": (_firmer_kl, _stop),
    "no_signal": (_drop_tied_prompts,),
    "memory_growth": (_stop,),
}
