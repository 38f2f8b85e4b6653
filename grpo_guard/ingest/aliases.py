"""What a name stands for: by the user's word, by a known trainer's use of it, or else by its own words."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from grpo_guard.ingest.frameworks import FRAMEWORKS, TRL, UNUSED
from grpo_guard.ingest.mapping import LOG_FIELDS, MANY, NameMap
from grpo_guard.ingest.meanings import LAST_RESORT, LIKELY, MAPPED, PLAIN, STANDARD, Meaning, meaning_of_words
from grpo_guard.records import StepMetrics

# These are no fields of StepMetrics. They only help to read the others.
HINTS = frozenset(
    (
        *("epoch", "plan", "share_done", "accuracy", "gold", "top_advantage", "eval_mark", "end_mark", "unused"),
        *("groups", "groups_all_wrong", "groups_all_right", "groups_mixed", "longest"),
    )
)
# A row with one of these has a reward, or something that may stand in for it.
SCORES = frozenset(("reward", "rewards", "accuracy", "gold"))
WANDB_COUNTER = "_step"  # it counts the calls of `log`

_LONGEST_NAME = 500
_SEPARATORS = re.compile(r"[\s/._-]+")
_PREFIX = re.compile(r"^(?:train|metrics|logs?|data)_")
_VALIDATION = re.compile(r"val_core_.+_mean@\d+|val_test_score(?:_.+)?")  # verl's, one for each data source
_DECISION = re.compile(r"(?:decision_distribution|decisions)/(.+)")
# TRL's, whatever words the function's own name has.
_FUNCTION = re.compile(
    r"(?:(?:train|metrics|logs?|data)\s*[/_.]\s*)?(?:self_distillation/)?rewards\s*([/_.])\s*(.+)",
    re.IGNORECASE | re.DOTALL,
)
_NO_FUNCTIONS = re.compile(
    r"chosen|rejected|accuracies|margins"  # DPO's
    r"|(?:(?:group|rewards?|total|raw)_)?(?:std|mean|avg|average|min|max|median|var|variance|total|overall|sum)"
    r"(?:_rewards?)?"  # of the total
)
# What may follow a function's name, as in `rewards/format/group_std`.
_STATISTIC = r"(?:(?:group|batch)_)?(?:mean|std|min|max)|median|var|variance|(?<=/)(?:\w+_std|\w*count|p\d\d)"
_FIELD_OF_STATISTIC = {"mean": "rewards", "std": "reward_stds"}


def _standard_names() -> dict[str, Meaning]:
    """The fields' own names, and those of the known trainers."""
    meanings = {name: Meaning(name, rank=STANDARD + 2) for name in LOG_FIELDS if name not in MANY}
    meanings["length"] = Meaning("length", rank=PLAIN + 2)  # it does not say of what
    for framework in FRAMEWORKS:
        for field, names in framework.names.items():
            for position, name in enumerate(names):
                meanings[name] = Meaning(field, rank=STANDARD + position + (framework is not TRL))
    return meanings


_STANDARD_NAMES = _standard_names()


def plain_name(name: str) -> str:
    """A log's name as the tables of the frameworks write it."""
    return _PREFIX.sub("", _SEPARATORS.sub("_", name.strip().lower()))


def meaning(name: str, mapped: NameMap | None = None) -> Meaning | None:
    """None for a name that the guard has no use for. A name that the user has mapped then counts as found."""
    if mapped is None or not mapped.names:
        return _meaning(name)
    field = mapped.field_of(name)
    if field in LOG_FIELDS:
        return Meaning(field, name if field in MANY else "", MAPPED)
    sense = _meaning(name)
    if sense and mapped.is_off(sense.field):
        return UNUSED
    return sense


@lru_cache(maxsize=4096)
def _meaning(name: str) -> Meaning | None:
    if len(name) > _LONGEST_NAME or name.strip().lower() in ("runtime", "_runtime"):  # W&B's clock
        return None
    if name == WANDB_COUNTER:
        return Meaning("step", rank=LAST_RESORT + 50)
    if name == "train_loss":  # transformers' is the closing mean
        return Meaning("loss", rank=LAST_RESORT)
    key = plain_name(name)
    if key in _STANDARD_NAMES:
        return _STANDARD_NAMES[key]
    if _VALIDATION.fullmatch(key):
        return Meaning("held_out", rank=STANDARD + 9)
    decision = _DECISION.fullmatch(name)
    if decision:
        return Meaning("decisions", decision[1])
    function = _FUNCTION.fullmatch(name.strip())
    if function and not _NO_FUNCTIONS.fullmatch(function[2]):
        return _function(*function.groups())
    sense = meaning_of_words(name)
    if sense is None and any(framework.needs(key) for framework in FRAMEWORKS):
        return UNUSED
    return sense


def _function(separator: str, function: str) -> Meaning | None:
    """Of a name such as `rewards/format/mean`, which wins over a bare `rewards/format`."""
    statistic = re.search(rf"\s*{re.escape(separator)}\s*({_STATISTIC})$", function)
    if not statistic:
        return Meaning("rewards", function, STANDARD + 1)
    function = function[: statistic.start()]
    if statistic[1] in _FIELD_OF_STATISTIC and function not in ("chosen", "rejected"):
        return Meaning(_FIELD_OF_STATISTIC[statistic[1]], function)
    return None


def fields_of(names: Iterable[str], mapped: NameMap | None = None) -> set[str]:
    """The fields and hints that these names may stand for."""
    fields = set()
    for name in names:
        sense = meaning(name, mapped)
        if sense:
            fields.add(sense.field)
    return fields


def has_reward(names: Iterable[str], mapped: NameMap | None = None) -> bool:
    """Whether any of the names may be a total reward, or a reward function's score."""
    return not fields_of(names, mapped).isdisjoint(("reward", "rewards"))


def known_columns(names: Iterable[str]) -> dict[tuple[str, str], str]:
    """The name to read for each (field, part), of those that leave no doubt.

    This is for a live trainer's row. It comes alone, so nothing can bear out a guess.
    """
    found = []
    for name in names:
        sense = _meaning(name)
        if sense and sense.rank < LIKELY:
            found.append((sense, name))
    columns: dict[tuple[str, str], str] = {}
    for sense, name in sorted(found, key=lambda pair: pair[0].rank):
        columns.setdefault((sense.field, sense.part), name)
    return columns


def parse_row(step: int, row: Mapping[str, object], **known: object) -> StepMetrics:
    """The metrics in a row that a live trainer logs.

    Args:
        step: The optimizer step.
        row: The trainer's own names and values. A value may be a tensor.
        known: Fields that come from elsewhere. They win over the row's.
    """
    numbers = {}
    for name, value in row.items():
        sense = _meaning(name)
        if value is not None and sense and sense.rank < LIKELY:
            try:
                numbers[name] = float(value)  # type: ignore[arg-type]
            except (TypeError, ValueError):
                continue
    fields: dict[str, Any] = {}
    for (field, part), name in _metric_columns(tuple(numbers)).items():
        if part:
            fields.setdefault(field, {})[part] = numbers[name]
        else:
            fields[field] = numbers[name]
    fields.update(known)
    return StepMetrics(step, **fields)


@lru_cache(maxsize=256)
def _metric_columns(names: tuple[str, ...]) -> Mapping[tuple[str, str], str]:
    return {key: name for key, name in known_columns(names).items() if key[0] not in (*HINTS, "step")}
