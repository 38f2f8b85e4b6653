"""What the words of a name say about a column of a dump. A rank is None for no match, and else lower is surer."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from grpo_guard.ingest.words import words_of

_COMPLETIONS = (
    ("completion",),
    ("response", "generation", "generated", "gen", "output", "reply", "continuation", "resp"),
    ("rollout", "trajectory", "transcript", "conversation", "message", "turn", "dialogue", "trace", "episode"),
    ("text", "content", "sample", "sequence", "decoded"),
    ("prediction", "pred", "predicted"),
)
_PROMPTS = (
    ("prompt",),
    ("question", "query", "querie", "problem", "input", "instruction"),
    ("task", "context", "user"),
)
_ANSWERS = ("answer", "solution", "gold", "truth", "gt", "target", "label", "reference", "expected")
# Such a column says something about a text, and is not the text.
_ABOUT_TEXT = (
    *("len", "length", "token", "id", "idx", "index", "uid", "count", "num", "hash", "path", "file", "dir", "url"),
    *("mask", "logprob", "type", "kind", "time", "reason", "status", "name", "source", "reward", "score", "template"),
)
_OTHER_SPEAKERS = ("judge", "grader", "critic", "verifier", "tool", "env", "error", "feedback", "teacher", "system")
_TEXTS = ("text", "txt", "str", "string", "content", "message", "raw", "full", "decoded", "list", "json")
_EXCERPTS = ("preview", "short", "snippet", "truncated", "extracted", "parsed", "tail", "head", "clean", "cleaned")
# Of many rollouts, as in a log's row.
_STATISTICS = (
    *("mean", "avg", "average", "std", "var", "min", "max", "median", "best", "worst", "running", "ema", "baseline"),
    *("group", "batch"),
)
_NO_SCORE = (
    *("norm", "normalized", "normalised", "centered", "adv", "advantage", "weight", "rank", "count", "num", "time"),
    *("seconds", "ms", "threshold", "id", "idx", "scale", "coef", "z"),
)
_REWARDS = ("reward", "rew", "return", "score", "r")
_TOTALS = ("total", "final", "overall", "combined", "sum", "weighted")
# These may stand beside "reward" without making it a part of one.
_NEUTRAL = (
    *("value", "scalar", "episode", "rollout", "sample", "completion", "response", "trajectory", "generation"),
    *("metric", "meta", "metadata", "info", "result", "data", "train", "all", "raw", "env", "breakdown", "component"),
    *("detail", "extra", "dict"),
)
_ACCURACIES = ("correct", "correctness", "accuracy", "acc", "success", "ok", "pass", "passed", "solved", "em", "match")
_INDEPENDENT = ("gold", "true", "oracle", "strict", "check", "hidden", "heldout")
_NOT_THE_TASK = ("format", "parse", "parsed", "valid", "tool", "json", "syntax", "tag", "call", "api", "num", "n")
_STEPS = (("step",), ("iteration", "iter", "update", "checkpoint", "ckpt"), ("round", "batch", "call"), ("epoch",))
_NO_STEP = (
    "total",
    "max",
    "n",
    "num",
    "size",
    "time",
    "env",
    "turn",
    "inner",
    "micro",
    "mini",
    "per",
    "loss",
    "reward",
)
_GROUPS = (
    ("group", "uid"),
    ("prompt", "question", "problem", "example", "task", "instance", "query", "qid", "item", "data", "dataset"),
)
_IDS = ("id", "idx", "index", "key", "hash", "number", "no", "uid", "qid")
_EVALUATIONS = ("eval", "evaluation", "val", "valid", "validation", "test")


@lru_cache(maxsize=4096)
def stems_of(name: str) -> tuple[str, ...]:
    """The words of a name without a plural's ending, as a list has the name of what it holds."""
    stems = []
    for word in words_of(name):
        is_plural = word.endswith("s") and len(word) > 2 and not word.endswith(("ss", "us"))
        stems.append(word[:-1].replace("trajectorie", "trajectory") if is_plural else word)
    return tuple(stems)


def has_any(name: str, words: Collection[str]) -> bool:
    return any(stem in words for stem in stems_of(name))


def completion_rank(name: str) -> tuple[int, ...] | None:
    if has_any(name, ("model", "policy", "generated")) and has_any(name, ("answer", "solution")):
        return (len(_COMPLETIONS),)
    if has_any(name, (*_ABOUT_TEXT, *_OTHER_SPEAKERS, *_ANSWERS[1:], *_PROMPTS[0], *_PROMPTS[1], "best", "worst")):
        return None
    return _text_rank(name, _COMPLETIONS) if _ends_as_a_text(name, _COMPLETIONS) else None


def prompt_rank(name: str) -> tuple[int, ...] | None:
    if has_any(name, (*_ABOUT_TEXT, *_OTHER_SPEAKERS, *_ANSWERS, *_COMPLETIONS[0], *_COMPLETIONS[1])):
        return None
    return _text_rank(name, _PROMPTS) if _ends_as_a_text(name, _PROMPTS) else None


@lru_cache(maxsize=4096)
def is_answer(name: str) -> bool:
    """Whether it is named like the dataset's right answer."""
    return has_any(name, _ANSWERS) and not has_any(name, (*_ABOUT_TEXT[:-3], "model", "pred", "predicted", *_EXCERPTS))


@lru_cache(maxsize=4096)
def is_right_answer(name: str) -> bool:
    """Whether it surely is the dataset's. A bare `answer` may be the one that was taken from the completion."""
    is_doubtful = has_any(name, ("answer", "label")) and not has_any(
        name, (*_ANSWERS[2:6], *_ANSWERS[7:], "correct", "true")
    )
    return is_answer(name) and not (is_doubtful or is_score(name) or is_accuracy(name))


def is_score(name: str) -> bool:
    """Whether it is named like one rollout's reward, or like a part of that."""
    if stems_of(name)[-1:] == ("r",) and len(stems_of(name)) > 2:
        return False
    return has_any(name, _REWARDS) and not has_any(name, (*_STATISTICS, *_NO_SCORE))


def total_rank(name: str) -> tuple[int, ...] | None:
    """Of a name that is a score's."""
    stems = stems_of(name)
    if not set(stems) <= {*_REWARDS, *_TOTALS, *_NEUTRAL}:
        return None
    kind = min(_REWARDS.index(stem) for stem in stems if stem in _REWARDS)
    summed = _tier(name, [(word,) for word in _TOTALS])
    return "raw" in stems, len(_TOTALS) if summed is None else summed, kind, name.count("/")


def is_accuracy(name: str) -> bool:
    """Whether it is named like a verdict on whether an answer is right."""
    return (
        has_any(name, _ACCURACIES)
        and not has_any(name, (*_NOT_THE_TASK, *_STATISTICS, *_NO_SCORE))
        and stems_of(name)[-1] not in _ANSWERS
    )


def is_independent(name: str) -> bool:
    """Whether a score is named as one that training does not aim at, such as `gold_reward`."""
    return has_any(name, _INDEPENDENT) and (is_score(name) or is_accuracy(name))


def advantage_rank(name: str) -> tuple[int, ...] | None:
    if has_any(name, ("advantage", "adv")) and not has_any(name, (*_STATISTICS, "abs", "zero")):
        return (len(stems_of(name)),)
    return None


def length_rank(name: str) -> tuple[int, ...] | None:
    """Of a completion's length in tokens. A bare "length" of a text is as often in characters."""
    if has_any(name, (*_PROMPTS[0], *_PROMPTS[1], *_STATISTICS, *_REWARDS, "penalty", "char", "word", "total", "per")):
        return None
    if not set(stems_of(name)) & {"token", "tok", "length", "len"} or has_any(
        name, ("id", "think", "reasoning", "tool")
    ):
        return None
    return not has_any(name, ("token", "tok")), len(stems_of(name))


def truncated_rank(name: str) -> tuple[int, ...] | None:
    if has_any(name, _PROMPTS[0]):
        return None
    if has_any(name, ("truncated", "truncation", "clipped")):
        return (0,)
    return (1,) if has_any(name, ("finish", "stop")) and has_any(name, ("reason",)) else None


def step_rank(name: str) -> tuple[int, ...] | None:
    tier = _tier(name, _STEPS)
    if tier is None or has_any(name, _NO_STEP) or words_of(name) == ("steps",):  # an agent's, in one episode
        return None
    return tier, not has_any(name, ("global", "train", "training", "trainer")), len(stems_of(name))


def group_rank(name: str) -> tuple[int, ...] | None:
    stems = stems_of(name)
    tier = _tier(name, _GROUPS)
    if tier is None or "in" in stems or not (stems[-1] in _IDS or stems[-1] == "group"):
        return None
    return None if words_of(name)[-1] == "ids" and tier else (tier, len(stems))


def names_an_evaluation(name: str) -> bool:
    return has_any(name, _EVALUATIONS) and not has_any(name, ("train", "training"))


def _text_rank(name: str, tiers: Sequence[Collection[str]]) -> tuple[int, ...] | None:
    tier = _tier(name, tiers)
    if tier is None:
        return None
    return has_any(name, _EXCERPTS), tier, not has_any(name, ("raw",)), len(stems_of(name))


def _ends_as_a_text(name: str, tiers: Sequence[Collection[str]]) -> bool:
    """The last word says what a column is, as in `response_ratio`. A letter or a number only tells two apart."""
    stems = [stem for stem in stems_of(name) if len(stem) > 1 and not stem.isdecimal()]
    return bool(stems) and any(stems[-1] in words for words in (*tiers, _TEXTS, _EXCERPTS))


def _tier(name: str, tiers: Sequence[Collection[str]]) -> int | None:
    for tier, words in enumerate(tiers):
        if has_any(name, words):
            return tier
    return None
