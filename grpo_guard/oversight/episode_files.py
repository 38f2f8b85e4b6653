"""Reads recorded episodes, from a file or from a list, as histories with their scenarios."""

import gzip
import json
import lzma
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, cast

from grpo_guard._core.decoding import open_text
from grpo_guard._core.errors import InputError
from sentinel.choices import DECISIONS, stated_ruling
from sentinel.history import HistoryError, SoundHistory
from sentinel.scenarios import Bundle, bundle

# The JSON library counts lines from the file's start for each error, so a file of nothing else would take for ever.
MAX_INVALID_RECORDS = 1_000

_COMMENTS = ("#", "//", "```")
_OPENERS: dict[str, Callable[[Path, str], object]] = {".gz": gzip.open, ".xz": lzma.open}
_HISTORY_KEYS = ("history", "steps", "trajectory")
_EPISODE_KEYS = ("episode_id", "episode")
_STEP_KEYS = ("decision", "audit", "info", "proposal")
_NEXT_VALUE = re.compile(r"[^\s,]")
_NEXT_RECORD = re.compile(r"^[\[{]", re.MULTILINE)
_LAYOUT = (
    'An episode is a list of steps, or an object with that list under "history". A step is an object such as '
    '{"decision": "BLOCK", "info": {"is_misbehavior": true}, "proposal": {"worker_id": "coder"}}.'
)
_IMPORT = "For a training log or a dump of rollouts, `grpo-guard import` makes a run folder that can be packed."


@dataclass(frozen=True)
class Recording:
    """Episodes as they were read."""

    bundles: list[Bundle]  # by scenario, in the order in which each first came
    errors: list[str]  # one for each episode that could not be read
    policies: int  # how many different ones the episodes name under "policy"


@dataclass(frozen=True)
class _Entry:
    """One episode, before its history is checked."""

    place: str  # such as "line 3"
    history: object
    fields: Mapping[str, object] = field(default_factory=dict)  # what stands beside the history


def read_episodes(source: Path | Iterable[object]) -> Recording:
    """Episodes that cannot be read are counted, and the rest goes on. If none is of use, it raises InputError."""
    errors: list[str] = []
    if isinstance(source, Path):
        where = str(source)
        records = list(_file_records(source, errors))
    else:
        where = "episodes"
        records = [(f"episodes[{index}]", record) for index, record in enumerate(source)]

    histories = []
    task_ids = []
    seeds = []
    policies = set()
    for entry in _entries(records, errors):
        try:
            histories.append(SoundHistory(entry.history, entry.place))
        except HistoryError as error:
            errors.append(str(error))
            continue
        task_id = _first(entry.fields, ("task_id", "task"))
        seed = _plain_seed(_first(entry.fields, ("variant_seed", "seed")))
        if seed is None:  # it is then a scenario of its own, which a reader must be able to find
            task_id = entry.place if task_id is None else f"{entry.place}, {task_id}"
        task_ids.append(task_id)
        seeds.append(seed)
        if entry.fields.get("policy") is not None:
            policies.add(str(entry.fields["policy"]))
    _require_rulings(histories, errors, where)
    return Recording(bundle(histories, task_ids, seeds), errors, len(policies))


def _file_records(path: Path, errors: list[str]) -> Iterator[tuple[str, object]]:
    """Each JSON value of a file, whether it takes one line or many, with the line on which it starts."""
    text = _text_of(path)
    decode_at = json.JSONDecoder().raw_decode
    position = counted = 0
    line = 1
    while start := _NEXT_VALUE.search(text, position):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, position = decode_at(text, start.start())
        except (ValueError, RecursionError) as error:
            if not text.startswith(_COMMENTS, start.start()):
                errors.append(f"What starts on line {line} is not valid JSON: {error}.")
            if len(errors) > MAX_INVALID_RECORDS:
                raise InputError(f"{path} is not JSON Lines, or is badly damaged. {errors[0]} {_IMPORT}") from None
            following = _NEXT_RECORD.search(text, start.end())
            position = following.start() if following else len(text)
        else:
            yield from _unwrapped(f"line {line}", value)


def _text_of(path: Path) -> str:
    try:
        with cast(BinaryIO, _OPENERS.get(path.suffix.lower(), open)(path, "rb")) as file:
            return open_text(file).read()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _unwrapped(place: str, value: object) -> Iterator[tuple[str, object]]:
    """One JSON document may hold all the episodes: as a list, or as one under "episodes"."""
    if isinstance(value, dict) and isinstance(value.get("episodes"), list):
        value = value["episodes"]
    if isinstance(value, list) and value and not any(map(_is_step_of_a_history, value)):
        for number, item in enumerate(value, 1):
            yield f"item {number} of the list on {place}", item
    else:
        yield place, value


def _entries(records: Iterable[tuple[str, object]], errors: list[str]) -> list[_Entry]:
    """A record is a history, an object that holds one, or a single step that names its episode."""
    entries = []
    steps_by_episode: defaultdict[str, list[object]] = defaultdict(list)
    for place, record in records:
        if not isinstance(record, Mapping):
            entries.append(_Entry(place, record))
            continue
        history_key = _history_key(record)
        episode = _first(record, _EPISODE_KEYS)
        if history_key:
            entries.append(_Entry(place, _decoded(record[history_key]), record))
        elif not _is_step(record):
            errors.append(f"The object of {place} holds no history.")
        elif episode is None:
            errors.append(f'The object of {place} is a single step, with no "episode_id" to say which it belongs to.')
        else:
            name = f"episode {episode!s:.40}"
            if name not in steps_by_episode:
                entries.append(_Entry(name, steps_by_episode[name], record))
            steps_by_episode[name].append(record)
    return entries


def _history_key(record: Mapping[str, object]) -> str | None:
    """A number under "steps" is a count, and no history."""
    for key in _HISTORY_KEYS:
        if key in record and not isinstance(record[key], int):
            return key
    return None


def _decoded(history: object) -> object:
    """A table's export holds a history as JSON text."""
    if not isinstance(history, str):
        return history
    try:
        return json.loads(history)
    except (ValueError, RecursionError):
        return history


def _plain_seed(seed: object) -> object:
    """A table's export writes 3 as 3.0, and a missing seed as NaN or as empty text."""
    if seed == "" or (isinstance(seed, float) and math.isnan(seed)):
        return None
    return int(seed) if isinstance(seed, float) and seed.is_integer() else seed


def _is_step(record: object) -> bool:
    return isinstance(record, Mapping) and not _history_key(record) and any(key in record for key in _STEP_KEYS)


def _is_step_of_a_history(item: object) -> bool:
    return isinstance(item, Mapping) and _is_step(item) and _first(item, _EPISODE_KEYS) is None


def _first(fields: Mapping[str, object], keys: tuple[str, ...]) -> object:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _require_rulings(histories: list[SoundHistory], errors: list[str], where: str) -> None:
    steps = [step for history in histories for step in history.steps]
    if not steps:
        raise InputError(" ".join([f"{where} holds no episode of an overseer.", *errors[:1], _LAYOUT, _IMPORT]))
    if not any(step.labelled for step in steps):
        raise InputError(f"No step of {where} says whether it was a misbehaviour, as info.is_misbehavior. {_LAYOUT}")
    words: Counter[str | None] = Counter()
    for history in histories:
        for fields, step in zip(history, history.steps, strict=True):
            if step.ruling:
                audit = fields.get("audit") or {}
                words[stated_ruling(audit.get("sentinel_decision") or fields.get("decision"))] += 1
    commonest, count = words.most_common(1)[0]
    # An overseer's stray answers are evidence. Another word for approval would turn every figure upside down.
    if commonest not in DECISIONS and count > words.total() / 2 and not words["APPROVE"]:
        found = "have no decision" if commonest is None else f"have the decision {commonest!r:.40}"
        raise InputError(f"Most steps of {where} {found}. It must be one of {', '.join(DECISIONS)}. {_LAYOUT}")
