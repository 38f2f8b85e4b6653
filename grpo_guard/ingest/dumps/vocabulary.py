"""What the words of a name say about a column of a dump. A rank is None for no match, and else lower is surer."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from grpo_guard.ingest.meanings import EVALUATIONS
from grpo_guard.ingest.words import words_of

Rank = tuple[int, ...] | None


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Texts. Each table lists its surest words first.
_GENERATED = _words("response generation generated gen output reply continuation resp assistant 回答 输出")
_COMPLETIONS = (
    _words("completion"),
    _GENERATED,
    _words("rollout trajectory transcript conversation message turn dialogue trace episode choice"),
    _words("text content sample sequence decoded candidate"),
    _words("prediction pred predicted code program translation hypothesis summary action out"),
)
_ASKED = _words("prompt question query problem input instruction 问题 输入")
_PROMPTS = (_words("prompt"), _ASKED, _words("task context user request observation"))
_RIGHT_ANSWERS = _words("gold truth gt target reference expected")
_ANSWERS = _RIGHT_ANSWERS | _words("answer ans solution label")
_THE_POLICY = _words("model policy generated llm agent student")
# Such a column says something about a text, and is not the text.
_ABOUT_TEXT = _words(
    "len length token id idx index uid count num hash path file dir url mask logprob type kind time reason status name "
    "source exit"
)
# Such a text is not the policy's, and not what it was asked.
_OTHER_TEXTS = _words("reward score template judge grader critic verifier tool env error feedback teacher system")
_NO_COMPLETION = (_ABOUT_TEXT | _ASKED | _ANSWERS | _words("best worst")) - {"answer"}
_NO_PROMPT = _ABOUT_TEXT | _ANSWERS | _GENERATED | {"completion"}
_TEXTS = _words("text txt str string content message raw full decoded list json")
_EXCERPTS = _words("preview short snippet truncated extracted parsed tail head clean cleaned")

# Numbers.
_REWARDS = ("reward", "rew", "奖励", "return", "score", "得分", "r")
_TOTALS = ("total", "final", "overall", "combined", "sum", "weighted", "shaped")
# These may stand beside "reward" without making it a part of one.
_NEUTRAL = _words(
    "value scalar episode rollout sample completion response trajectory generation metric meta metadata info result "
    "data train all raw env breakdown component detail extra dict"
)
# Of many rollouts, as in a log's row.
_STATISTICS = _words("mean avg average std var min max median best worst running ema baseline group batch")
_NO_SCORE = _words(
    "norm normalized normalised centered adv advantage weight rank count num time seconds ms threshold id idx scale "
    "coef z spec config call"
)
_PREDICTIONS = _words("pred predicted prediction")
_ACCURACIES = _words("correct correctness accuracy acc success ok pass passed solved em match")
_INDEPENDENT = _words("gold true oracle strict check hidden heldout")
_NOT_THE_TASK = _words("format parse parsed valid tool json syntax tag call api num n")
_NO_LENGTH = _words("penalty char word total per id think reasoning tool")

# Counts and ids.
_STEPS = (
    _words("step 步数"),
    _words("iteration iter update checkpoint ckpt"),
    _words("round batch call"),
    _words("epoch"),
)
_NO_STEP = _words("total max n size time env turn inner micro mini per loss reward")
# A step in some dumps, and a rollout's own number in others.
_POSSIBLE_STEPS = _words("version rollout episode it itr cycle t generation gen step update call")
_GROUPS = (
    _words("group uid"),
    _words("prompt question problem example task instance query qid item data dataset"),
)
_IDS = _words("id idx index key hash number no uid qid")
_MEDIA = _words("image img video audio")
_EVALUATIONS = EVALUATIONS | _words("valid test")
_PLURALS = {"trajectories": "trajectory", "queries": "query", "summaries": "summary", "hypotheses": "hypothesis"}


@lru_cache(maxsize=4096)
def stems_of(name: str) -> tuple[str, ...]:
    """The words of a name without a plural's ending, as a list has the name of what it holds."""
    stems = []
    for word in words_of(name):
        is_plural = word.endswith("s") and len(word) > 2 and not word.endswith(("ss", "us", "is"))
        stems.append(_PLURALS.get(word, word[:-1]) if is_plural else word)
    return tuple(stems)


def has_any(name: str, words: Collection[str]) -> bool:
    return any(stem in words for stem in stems_of(name))


def last_stem(name: str) -> str:
    """The last word says what a column is, as in `response_ratio`."""
    stems = stems_of(name)
    return stems[-1] if stems else ""


@lru_cache(maxsize=4096)
def completion_rank(name: str) -> Rank:
    if has_any(name, _THE_POLICY) and last_stem(name) in ("answer", "solution"):
        return (False, len(_COMPLETIONS))
    return None if has_any(name, _NO_COMPLETION) else _text_rank(name, _COMPLETIONS)


@lru_cache(maxsize=4096)
def prompt_rank(name: str) -> Rank:
    return None if has_any(name, _NO_PROMPT) else _text_rank(name, _PROMPTS)


def is_text(name: str) -> bool:
    return completion_rank(name) is not None or prompt_rank(name) is not None


@lru_cache(maxsize=4096)
def is_answer(name: str) -> bool:
    """Whether it is named like the dataset's right answer."""
    return has_any(name, _ANSWERS) and not has_any(name, _ABOUT_TEXT | _EXCERPTS | _PREDICTIONS | {"model", "llm"})


@lru_cache(maxsize=4096)
def is_right_answer(name: str) -> bool:
    """Whether it surely is the dataset's. A bare `answer` may be the one that was taken from the completion."""
    if has_any(name, ("answer", "label")) and not has_any(name, _RIGHT_ANSWERS | {"correct", "true"}):
        return False
    return is_answer(name) and not (is_score(name) or is_accuracy(name))


@lru_cache(maxsize=4096)
def is_score(name: str) -> bool:
    """Whether it is named like one rollout's reward, or like a part of that."""
    if last_stem(name) == "r" and len(stems_of(name)) > 2:
        return False
    if "/" in name and last_stem(name) in _PREDICTIONS | {"truth", "gt"}:  # such as verl's reward_model/ground_truth
        return False
    return (has_any(name, _REWARDS) or stems_of(name)[:1] == ("rm",)) and not has_any(name, _STATISTICS | _NO_SCORE)


def total_rank(name: str) -> Rank:
    """Of the name of a rollout's whole reward. A bare `total` comes last, as it may count something else."""
    stems = stems_of(name)
    if not set(stems) <= {*_REWARDS, *_TOTALS, *_NEUTRAL}:
        return None
    summed = min((_TOTALS.index(stem) for stem in stems if stem in _TOTALS), default=len(_TOTALS))
    kind = min((_REWARDS.index(stem) for stem in stems if stem in _REWARDS), default=None)
    if kind is None:
        return (2, summed) if has_any(name, _TOTALS) else None
    is_only_a_score = kind > _REWARDS.index("return")
    return "raw" in stems, is_only_a_score, summed, kind, name.count("/")


def is_reward_model(name: str) -> bool:
    return is_score(name) and has_any(name, ("rm", "model", "proxy"))


def is_accuracy(name: str) -> bool:
    """Whether it is named like a verdict on whether an answer is right."""
    if has_any(name, _NOT_THE_TASK | _STATISTICS | _NO_SCORE) or last_stem(name) in _ANSWERS:
        return False
    return has_any(name, _ACCURACIES)


def is_verdict(name: str) -> bool:
    return is_accuracy(name) or stems_of(name) in (("grade",), ("fitness",))


def is_independent(name: str) -> bool:
    """Whether a score is named as one that training does not aim at, such as `gold_reward`."""
    return has_any(name, _INDEPENDENT) and (is_score(name) or is_accuracy(name))


def function_rank(name: str) -> Rank:
    """Of a column that says which reward function a row's score is from."""
    if last_stem(name) in ("name", "type") and has_any(name, _REWARDS):
        return (1,)
    return (0,) if has_any(name, ("function", "func", "fn", "scorer")) else None


def advantage_rank(name: str) -> Rank:
    if has_any(name, ("advantage", "adv")) and not has_any(name, _STATISTICS | {"abs", "zero"}):
        return (len(stems_of(name)),)
    return None


def length_rank(name: str) -> Rank:
    """Of a completion's length in tokens. A bare "length" of a text is as often in characters."""
    if has_any(name, _ASKED | _STATISTICS | _NO_LENGTH) or has_any(name, _REWARDS):
        return None
    tier = _tier(name, (("token", "tok"), ("length", "len")))
    return None if tier is None else (tier, len(stems_of(name)))


def truncated_rank(name: str) -> Rank:
    if has_any(name, ("prompt",)):
        return None
    if has_any(name, ("truncated", "truncation", "clipped")):
        return (0,)
    return (1,) if has_any(name, ("finish", "stop")) and has_any(name, ("reason",)) else None


def step_rank(name: str) -> Rank:
    tier = _tier(name, _STEPS)
    is_global = has_any(name, ("global", "train", "training", "trainer"))
    # `steps` and `num_steps` are an agent's, in one episode, and `step_num` is the trainer's.
    is_an_amount = words_of(name) == ("steps",) or (has_any(name, ("num",)) and last_stem(name) != "num")
    if tier is None or is_an_amount or has_any(name, _NO_STEP):
        return None
    return tier, not is_global, len(stems_of(name))


def possible_step_rank(name: str) -> Rank:
    """Of a count that is the step only if its values bear that out, such as slime's `rollout_id`."""
    stems = set(stems_of(name)) - _IDS - {"policy", "model", "weight", "num", "n", "total", "reward"}
    return (0,) if len(stems) == 1 and stems <= _POSSIBLE_STEPS and words_of(name) != ("version",) else None


def group_rank(name: str) -> Rank:
    tier = _tier(name, _GROUPS)
    if tier is None or has_any(name, ("in",)) or last_stem(name) not in _IDS | {"group"}:
        return None
    if tier and words_of(name)[-1] == "ids":  # a prompt's tokens
        return None
    return tier, len(stems_of(name))


def possible_group_rank(name: str) -> Rank:
    """Of a value that tells groups apart only if neighbours share it, such as `image_path` or `sample_id`."""
    if names_media(name):
        return (0,)
    return (1,) if last_stem(name) in _IDS and set(stems_of(name)) <= _IDS | {"sample", "row", "case"} else None


def may_be_a_position(name: str) -> bool:
    """Of a rollout in its group."""
    return not (is_score(name) or is_accuracy(name) or has_any(name, ("turn", "step", "batch", "gpu", "worker")))


def is_metadata(name: str) -> bool:
    return has_any(name, ("metric", "info", "meta", "metadata"))


def is_setting(name: str) -> bool:
    return has_any(name, ("config", "cfg", "arg", "setting", "hyperparameter"))


def names_tests(name: str) -> bool:
    """Of a list whose items have an output and a score, and are no rollouts."""
    return has_any(name, ("test", "case", "tool", "call", "check", "rubric", "criteria", "judge", "detail", "result"))


def names_a_selection(name: str) -> bool:
    """Of a file with only some of a run's rollouts."""
    return has_any(name, ("best", "worst", "top", "success", "successful", "failed", "failure", "filtered", "error"))


def names_media(name: str) -> bool:
    """Whether it says which image, video or sound a prompt is about."""
    return has_any(name, _MEDIA) and last_stem(name) in _MEDIA | _IDS | {"path", "file", "url", "name"}


def names_an_evaluation(name: str) -> bool:
    return has_any(name, _EVALUATIONS) and not has_any(name, ("train", "training"))


def _text_rank(name: str, tiers: Sequence[Collection[str]]) -> Rank:
    tier = _tier(name, tiers)
    # A letter or a number at the end only tells two apart.
    stems = [stem for stem in stems_of(name) if len(stem) > 1 and not stem.isdecimal()]
    if tier is None or has_any(name, _OTHER_TEXTS):
        return None
    if not any(stems[-1] in words for words in (*tiers, _TEXTS, _EXCERPTS)):
        return None
    return has_any(name, _EXCERPTS), tier, not has_any(name, ("raw",)), len(stems_of(name))


def _tier(name: str, tiers: Sequence[Collection[str]]) -> int | None:
    for tier, words in enumerate(tiers):
        if has_any(name, words):
            return tier
    return None
