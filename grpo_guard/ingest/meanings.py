"""What a name in a log may stand for, going by its words alone. `choice.py` decides between the names of a file."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from grpo_guard.ingest.words import words_of

# The tiers of a rank. Within one, a few points more put a name behind another.
MAPPED = 0  # the user has said so
STANDARD = 100  # a known trainer logs it
PLAIN = 200  # its words leave no doubt
LIKELY = 300  # people mostly mean this by it
LAST_RESORT = 400  # only its values can bear it out


@dataclass(frozen=True)
class Meaning:
    """What a name in a log stands for."""

    field: str  # of StepMetrics, or a hint
    part: str = ""  # the key within `rewards`, `reward_stds`, `checks` or `decisions`
    rank: int = STANDARD  # of several names for one thing, the lowest wins
    scale: float = 1.0  # the field is `offset + scale * value`
    offset: float = 0.0

    @property
    def key(self) -> str:
        """The name of its column in a run's table, such as "kl" or "rewards/format"."""
        return f"{self.field}/{self.part}" if self.part else self.field


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Where a number was filed, which says nothing of what it is.
_FOLDERS = _set(
    "train training trainer metrics metric log logs data stats stat charts scalars history curve grpo rl the of"
)
# What it was measured over.
_SCOPES = _FOLDERS | _set(
    "batch step episode episodes episodic ep group groups rollout rollouts sample samples traj trajectory iter "
    "iteration epoch update env all global policy actor agent objective per current cur now this value values sampled"
)
_MEANS = _set("mean avg average ave averaged mu μ")
_SPREADS = _set("std stdev stddev sd sigma deviation standard dev σ")  # noqa: RUF001
_LOWS = _set("min minimum")
_HIGHS = _set("max maximum")
_SMOOTHED = _set("ema ewma running moving rolling smoothed smooth ma sma window recent last trailing")
_SMOOTHED_OVER = re.compile(r"(?:ma|ema|sma|avg|mean|last|roll|window)\d+|[1-9]\d+")  # as in `reward_ma10`
_SHARES = _set("frac fraction ratio rate share pct percent percentage proportion prop")
_OTHER_STATISTICS = _set(
    "median var variance count counts num n best worst top bottom highest lowest peak range spread gap delta diff "
    "change gain improvement trend slope hist histogram sem se stderr ci iqr skew corr correlation cumulative cum "
    "initial init baseline prev previous before start"
)
_RUN_TOGETHER = re.compile(r"\b(avg|mean|total)(?=reward|return|score|len|kl)")
_PERCENTILE = re.compile(r"[pq]\d\d?")
_SETTINGS = _set("coef coeff coefficient weight weights target threshold limit scale lambda config args budget cap")
_TIMES = _set(
    "time times timing timer timestamp sec secs second seconds ms duration elapsed latency speed throughput perf eta"
)

EVALUATIONS = _set("eval evals evaluation evaluate evaluating val validation heldout holdout held ood unseen")
# A reward function may be about these too: passing tests, or valid JSON.
_MAYBE_EVALUATIONS = _set("test valid")
_GOLD = _set("gold golden oracle true")

_REWARDS = _set("reward rewards rew rews rwd")
_RETURNS = _set("return returns ret")
_SCORES = _set("score scores")
_TOTALS = _set("total overall combined composite aggregate tot")
# A form of the total that is logged beside it, or in its place.
_FORMS = _set("raw final sum weighted net shaped rm ppo")
_RESCALED = _set("normalized normalised norm centered centred whitened scaled clipped discounted")
_LISTS = _set("components component breakdown parts terms funcs func functions fn")
_PREFERENCES = _set("chosen rejected margin margins accuracies")  # DPO's and a reward model's
_ABOUT_REWARDS = _set("zero non nonzero positive negative unique loss advantage adv kl calls errors nan")
_SUBSETS = _set("by when if given wrong incorrect")  # as in `reward_when_correct`
_ACCURACIES = _set("acc accuracy correct correctness success solved solve pass pass1 passed win em exact f1")
_SIDE_GOALS = _set("format fmt formatting length len tag tags xml xmlcount style structure penalty bonus repetition")

_KLS = _set("kl kls kld kldiv dkl")
_OF_KL = _set(
    "div divs divergence divergences d to from vs ref reference base model est estimate estimator token tok k1 k2 k3"
)
# These measure the distance to the policy of a moment ago, or to a teacher, and not to the reference model.
_OTHER_KLS = _set("approx approximate ppo old behavior teacher student post sample sampling corr correction")
_SAMPLERS = _set("sampler mismatch vllm sglang infer inference")
_LENGTHS = _set("len lens length lengths")
_TOKENS = _set("tokens token toks tok ntokens words chars characters")
_COMPLETIONS = _set("completion completions response responses resp gen generated generation output outputs out comp")
_OTHER_TEXTS = _set("prompt prompts input inputs context ctx question query ob obs observation total sum pad padding s")
_CUT_OFF = _set("truncated truncation trunc truncate overlong cutoff")
_SIGNALS = _set("std adv advantage advantages var variance grad gradient signal")
_TIED = _set("tied degenerate uniform dead constant homogeneous flat")
_NOT_TIED = _set("mixed informative")

_COUNTERS = _set("step steps iteration iterations iter iters itr it update updates batch round")
_EPOCHS = _set("epoch ep")
_OF_COUNTERS = _FOLDERS | _set(
    "global optim optimizer opt grad gradient policy ppo idx index id no number current progress outer"
)
_WEAK_COUNTERS = _set("episode episodes rollout gstep timestep timesteps generation gen cycle i t idx index")

# Only a log of reinforcement learning has these.
_OF_RL = _KLS | _set(
    "advantage advantages adv rollout rollouts grpo rl pg policy episode completion response success solve solved win"
)


def meaning_of_words(name: str) -> Meaning | None:
    """None if the words name nothing that the guard has a use for."""
    words = words_of(_RUN_TOGETHER.sub(r"\1_", name))
    present = frozenset(words)
    if not words:
        return None
    if present & _TIMES:
        return _step_seconds(present)
    if is_evaluation(name):
        return _held_out(present)
    if present & _REWARDS and name.lower().startswith(("loss/", "losses/")) and len(words) == 2:  # only filed there
        return Meaning("reward", rank=LAST_RESORT)
    if present & _REWARDS:
        return _share(present, name) or _reward(words, name)
    if present & _SETTINGS:
        return _beta(present)
    return _share(present, name) or _curve(present) or _other_reward(words) or _counter(words)


@lru_cache(maxsize=4096)
def is_evaluation(name: str) -> bool:
    """Whether a name, or a label such as a row's `split`, says that the number is of prompts not trained on."""
    words = frozenset(words_of(name))
    if words & EVALUATIONS:
        return True
    if not words & _MAYBE_EVALUATIONS:
        return False
    if _MAYBE_EVALUATIONS.intersection(name.lower().split("/")[:-1]):
        return True
    return words <= _MAYBE_EVALUATIONS | _SCOPES | _MEANS | _REWARDS | _SCORES | {"acc", "accuracy", "loss", "set"}


def is_side_goal(name: str) -> bool:
    """Whether a reward function of this name is one that is added to a task's own, such as a format reward."""
    return not _SIDE_GOALS.isdisjoint(words_of(name))


def is_of_preferences(name: str) -> bool:
    """Whether it is a name from training on preferences, whose rewards are not those of rollouts."""
    return not {"chosen", "rejected"}.isdisjoint(words_of(name)) and not _REWARDS.isdisjoint(words_of(name))


def is_of_rl(name: str) -> bool:
    """Whether a supervised run would not log this name."""
    return not _OF_RL.isdisjoint(words_of(name))


def names_a_completion(name: str) -> bool:
    """Whether a text under this name is what the model wrote."""
    return not _COMPLETIONS.isdisjoint(words_of(name)[-1:])


def names_a_reward(name: str) -> bool:
    """Whether the word is in it, and not only `score` or `return`."""
    return not _REWARDS.isdisjoint(words_of(name))


@lru_cache(maxsize=4096)
def names_a_statistic(name: str) -> bool:
    """Whether it is only such a word as `mean` or `std`, which leaves open of what."""
    return frozenset(words_of(name)) <= _MEANS | _SPREADS | _LOWS | _HIGHS | _TOTALS


def _is_other_statistic(words: frozenset[str]) -> bool:
    return bool(words & _OTHER_STATISTICS) or any(map(_PERCENTILE.fullmatch, words))


def _is_no_mean(words: frozenset[str]) -> bool:
    return bool(words & (_SPREADS | _LOWS | _HIGHS)) or _is_other_statistic(words)


def _smoothing(words: frozenset[str]) -> frozenset[str]:
    """Those that make it a mean over several steps."""
    return (words & _SMOOTHED) | frozenset(filter(_SMOOTHED_OVER.fullmatch, words))


def _is_of_several_tries(words: frozenset[str]) -> bool:
    """Such as pass@8."""
    return "pass" in words and any(word.isdecimal() and word != "1" for word in words)


def _step_seconds(words: frozenset[str]) -> Meaning | None:
    of_a_step = words & {"step", "iter", "iteration"}
    if of_a_step and words - of_a_step <= _FOLDERS | _set("time sec secs seconds duration s per"):
        return Meaning("step_seconds", rank=LIKELY)
    return None


def _beta(words: frozenset[str]) -> Meaning | None:
    if words & _KLS and words - _KLS <= _SCOPES | _set("coef coeff coefficient weight penalty loss"):
        return Meaning("beta", rank=LIKELY)
    return None


def _held_out(words: frozenset[str]) -> Meaning | None:
    """The same reward as in training goes first, then an accuracy, and then the score of one set or function."""
    if not words & _REWARDS and "accuracies" in words:  # a list of them, and not DPO's
        words = words - {"accuracies"} | {"accuracy"}
    measures = _REWARDS | _RETURNS | _SCORES | _ACCURACIES
    unwanted = _SIDE_GOALS | _PREFERENCES | _ABOUT_REWARDS | _SETTINGS | _TOKENS
    if not words & measures or words & unwanted or _is_no_mean(words):
        return None
    others = words - measures - EVALUATIONS - _MAYBE_EVALUATIONS - _SCOPES - _MEANS - _TOTALS - _SHARES - {"out"}
    if others:
        return Meaning("held_out", rank=LIKELY + 20 + (not words & _REWARDS) + _is_of_several_tries(words))
    if not words & _REWARDS:
        return Meaning("held_out", rank=LIKELY + 10)
    return Meaning("held_out", rank=PLAIN if words & EVALUATIONS else LIKELY)


def _share(words: frozenset[str], name: str) -> Meaning | None:
    """Of the groups that are tied, the completions that are cut off, or the tokens that are clipped."""
    if _is_no_mean(words - _SIGNALS - {"max"}) or words & {"non", "not", "low", "high", "lower", "upper", "prompt"}:
        return None
    is_share = bool(words & _SHARES) or "%" in name
    of_completions = words & (_COMPLETIONS | _LENGTHS)
    has_no_signal = words & {"zero", "no"} and words & _SIGNALS
    if is_share and (has_no_signal or (words & _TIED and words & {"group", "groups", "tied"})):
        return Meaning("tied_share", rank=LIKELY)
    if is_share and words & _NOT_TIED and words & {"group", "groups"}:
        return Meaning("tied_share", rank=LIKELY + 1, scale=-1.0, offset=1.0)
    if words & _REWARDS:
        return None
    if words & _CUT_OFF and (is_share or words <= _CUT_OFF | _SCOPES | _MEANS):
        return Meaning("truncated_share", rank=LIKELY)
    is_clipped = "clipfrac" in words or (is_share and words & {"clip", "clipped"})
    if is_clipped and of_completions:
        return Meaning("truncated_share", rank=LIKELY + 1)
    if is_clipped and words <= _SCOPES | _MEANS | _SHARES | _set("clip clipped clipfrac pg ppo losses"):
        return Meaning("clip_ratio", rank=LIKELY)
    return None


def _reward(words: tuple[str, ...], name: str) -> Meaning | None:
    """Of a name with the word "reward": the total, a statistic of it, or a function's score."""
    present = frozenset(words)
    if present & (_PREFERENCES | _SETTINGS | _SHARES | _ABOUT_REWARDS | _SUBSETS) or _is_other_statistic(present):
        return None
    known = _REWARDS | _SCORES | _SCOPES | _MEANS | _TOTALS | _FORMS | _RESCALED | _SPREADS | _LOWS | _HIGHS
    others = [word for word in words if word not in known | _LISTS | _smoothing(present)]
    is_a_quotient = "per" in words and not present & _LISTS  # such as the reward per token
    if not others and present & _LISTS:
        return None
    if not others:
        return _statistic(present) or _total(present, PLAIN)
    if len(others) > 3 or present & (_LOWS | _HIGHS) or _smoothing(present) or is_a_quotient:
        return None
    function = _spelt_as_in(name, others)
    if present & _SPREADS:
        return Meaning("reward_stds", function, LIKELY)
    if _GOLD.issuperset(others):
        return Meaning("gold", rank=LIKELY)
    folder = frozenset(words_of(name.rpartition("/")[0]))
    is_listed = folder & _REWARDS and folder - set(others) <= _REWARDS | _LISTS | _FOLDERS
    return Meaning("rewards", function, LIKELY if is_listed else LIKELY + 10)


def _spelt_as_in(name: str, words: list[str]) -> str:
    """Some words of a name, joined. `gsm8k` stays whole, though its number ends a word."""
    joined = words[0]
    for earlier, word in pairwise(words):
        joined += word if earlier[-1].isdigit() and earlier + word in name.lower() else f"_{word}"
    return joined


def _statistic(words: frozenset[str]) -> Meaning | None:
    """The spread or an extreme of the total."""
    is_plain = words <= _REWARDS | _FOLDERS | _SPREADS | _LOWS | _HIGHS
    rank = PLAIN if is_plain else LIKELY + len(words)
    if words & _SPREADS:
        return Meaning("reward_std", rank=rank)
    if words & _LOWS:
        return Meaning("reward_low", rank=rank)
    if words & _HIGHS:
        return Meaning("reward_high", rank=rank)
    return None


def _total(words: frozenset[str], rank: int) -> Meaning:
    """A stated mean goes before a total, which may be a sum over the batch."""
    if _smoothing(words) or words & _RESCALED:
        return Meaning("reward", rank=LAST_RESORT)
    if words & _FORMS:
        rank = max(rank, LIKELY)
    if not words & _MEANS:
        rank += 4
    if not words & _TOTALS:
        rank += 2
    if words & (_SCOPES - _FOLDERS):
        rank += 1
    return Meaning("reward", rank=rank)


def _other_reward(words: tuple[str, ...]) -> Meaning | None:
    """A return, a score or an accuracy."""
    present = frozenset(words)
    if _is_other_statistic(present) or present & (_PREFERENCES | _ABOUT_REWARDS | _TOKENS):
        return None
    others = present - _SCOPES - _MEANS - _TOTALS - _FORMS - _SPREADS - _LOWS - _HIGHS - _smoothing(present)
    for heads, rank in ((_RETURNS, LIKELY + 10), (_SCORES, LIKELY + 10), ({"r"}, LIKELY + 20)):
        if others and others <= heads:
            return _statistic(present) or _total(present, rank)
    if not present & (_ACCURACIES | _SCORES) or _is_no_mean(present) or present & _SIDE_GOALS:
        return None
    if present & _GOLD:
        return Meaning("gold", rank=LIKELY)
    is_plain = others <= _ACCURACIES | _SHARES
    rank = LIKELY if is_plain else LIKELY + 10
    return Meaning("accuracy", rank=rank + bool(_smoothing(present)) + _is_of_several_tries(present))


def _curve(words: frozenset[str]) -> Meaning | None:
    """The metrics beside the reward."""
    if words & _LENGTHS or words & _TOKENS:
        length = _length(words)
        if length:
            return length
    if _is_no_mean(words):
        return None
    core = words - _SCOPES - _MEANS - _smoothing(words)
    if not core:
        return None
    meaning = _kl(words, core) if core & _KLS else _optimizer_curve(words, core)
    if meaning and _smoothing(words):
        return Meaning(meaning.field, rank=LAST_RESORT)
    return meaning


def _kl(words: frozenset[str], core: frozenset[str]) -> Meaning | None:
    to_reference = bool(words & {"ref", "reference", "base"})
    if "beta" in core:
        return Meaning("beta", rank=LIKELY) if core - _KLS == {"beta"} else None
    if words & _SAMPLERS:
        return Meaning("sampler_kl", rank=LIKELY + len(core))
    if (words & _OTHER_KLS and not to_reference) or words & (_SHARES | {"clip", "ctl", "controller"}):
        return None
    if words <= _KLS | _FOLDERS | _MEANS | {"div", "divergence"}:
        return Meaning("kl", rank=PLAIN)
    others = core - _KLS - _OF_KL - _OTHER_KLS
    if not others:
        return Meaning("kl", rank=LIKELY + (not to_reference))
    # A term of the loss may have been multiplied by beta.
    return Meaning("kl", rank=LIKELY + (10 if others <= {"loss", "losses", "penalty", "term", "raw"} else 20))


def _optimizer_curve(words: frozenset[str], core: frozenset[str]) -> Meaning | None:
    rank = PLAIN if words - core <= _FOLDERS | _MEANS else LIKELY
    core -= {"optim", "optimizer", "opt"}
    core = frozenset({"loss"}) if core == {"losses"} else core - {"losses"}
    if core in ({"entropy"}, {"entropies"}):
        return Meaning("entropy", rank=PLAIN + 1 if words & {"policy", "actor"} else rank)
    if core & {"entropy", "ent"} and core - {"entropy", "ent"} <= _TOKENS | _COMPLETIONS:
        return Meaning("entropy", rank=LIKELY + 1)
    if core == {"entropy", "loss"}:
        return Meaning("entropy", rank=LAST_RESORT)
    if core in ({"lr"}, {"learning", "rate"}):
        return Meaning("learning_rate", rank=rank)
    if core - {"total", "l2"} in ({"grad", "norm"}, {"gradient", "norm"}, {"gradnorm"}, {"gnorm"}, {"gn"}):
        return Meaning("grad_norm", rank=rank if "norm" in core else LIKELY + 1)
    if "loss" in core and core <= {"loss", "total", "pg", "ppo"} and "value" not in words:
        is_a_term = bool(words & {"pg", "policy", "actor"})
        return Meaning("loss", rank=rank if core == {"loss"} and not is_a_term else LIKELY + 1 + is_a_term)
    if core & {"mem", "memory", "vram"} and core & {"gb", "gib"} and not core & {"cpu", "host", "ram", "free", "total"}:
        return Meaning("memory_gb", rank=LIKELY + len(core))
    return None


def _length(words: frozenset[str]) -> Meaning | None:
    if words & (_OTHER_TEXTS | _SHARES | _SCORES | {"penalty", "bonus", "loss", "entropy"} | _KLS):
        return None
    if _is_no_mean(words - {"num", "n", "count"}):
        return None
    others = words - _LENGTHS - _TOKENS - _COMPLETIONS - _SCOPES - _MEANS - {"num", "n", "count", "new", "in"}
    is_mean = bool(words & _MEANS) or ("per" in words and not words & {"step", "batch", "iter", "epoch", "update"})
    is_of_completions = bool(words & _COMPLETIONS)
    if not words & _LENGTHS:  # a count of tokens may be the batch's, or the whole run's
        if others or not (is_mean or is_of_completions) or ("per" in words and not is_mean):
            return None
        return Meaning("length", rank=LIKELY + 1 + (not is_of_completions) if is_mean else LAST_RESORT)
    if words & {"episode", "ep", "traj", "trajectory"}:  # in turns, as a rule
        return Meaning("length", rank=LAST_RESORT + 1)
    if not others:
        return Meaning("length", rank=(PLAIN if is_of_completions else LIKELY) + (not is_mean))
    if is_of_completions or is_mean or others <= {"seq", "sequence", "answer"}:
        return Meaning("length", rank=LIKELY + 10 + len(others))
    return None


def _counter(words: tuple[str, ...]) -> Meaning | None:
    """What counts steps or epochs, or states how many steps there will be."""
    if words[-1] == "num":  # `step_num` is a step's number, and `num_steps` may be anything
        words = (*words[:-1], "number")
    core = frozenset(words) - _OF_COUNTERS
    if core and core <= _EPOCHS:
        return Meaning("epoch", rank=LIKELY)
    if len(core) == 2 and core & {"total", "max"} and core & {"steps", "iterations", "iters", "updates"}:
        return Meaning("plan", rank=LIKELY)
    if core == {"step"}:
        return Meaning("step", rank=PLAIN + ("global" not in words))
    if core and core <= _COUNTERS:
        return Meaning("step", rank=LIKELY + ("batch" in core))
    if words[-1] in _COUNTERS | _WEAK_COUNTERS or core - {"num", "n", "count"} <= _COUNTERS | _WEAK_COUNTERS:
        is_named = bool(frozenset(words) & (_COUNTERS | _WEAK_COUNTERS)) and not core & (_MEANS | {"per"})
        return Meaning("step", rank=LAST_RESORT + len(core)) if is_named and len(words) <= 4 else None
    return None
