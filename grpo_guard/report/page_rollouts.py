"""The rounds and audit samples of the HTML page, each within a size, as `templates/page_rollouts.js` takes them."""

import json
import math
from collections.abc import Collection

from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import cut, one_line, printable
from grpo_guard.records import Group, Round, Sample
from grpo_guard.report.page_charts import Json
from grpo_guard.stats.series import LARGEST
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader

MAX_SAMPLE_CHARACTERS = 20_000
MAX_GROUP_CHARACTERS = 2_000
# Of JSON. A browser opens a page of some tens of megabytes in about a second.
ROUND_BYTES = 8 * 2**20
SAMPLE_BYTES = 12 * 2**20
TEXT_BYTES = 8 * 2**20
# So many steps before and after a mark are shown with it.
STEPS_AROUND = 2


def round_data(reader: RunReader, marked_steps: Collection[object], last_step: int) -> Json:
    """All the rounds, or if they do not fit, every n-th, those around a mark, and the newest.

    Text goes first to the rounds nearest a mark or the end, and then to the others, while there is room.
    """
    stride = math.ceil(reader.size(streams.TRAIN_ROUNDS) / ROUND_BYTES)
    room_for_marks = ROUND_BYTES // 2
    marks = [step for step in marked_steps if isinstance(step, int)]
    distances: dict[int, int] = {}  # of the steps that are near a mark or the end
    for distance in range(STEPS_AROUND, -1, -1):
        for mark in (*marks, last_step):
            distances[mark - distance] = distances[mark + distance] = distance

    def wanted(line: int, step: int, size: int) -> bool:
        nonlocal room_for_marks
        if line % max(stride, 1) == 0:  # the file may have been empty a moment ago
            return True
        if step not in distances:
            return False
        room_for_marks -= size
        return room_for_marks > 0

    by_index: dict[int, Round] = {}
    for round_ in (*reader.some_rounds(wanted), *reader.read(streams.RECENT_ROUNDS)):
        by_index[round_.index] = round_
    shown: dict[int, Json] = {}
    room_for_text = TEXT_BYTES
    for round_ in sorted(by_index.values(), key=lambda each: (distances.get(each.step, math.inf), -each.index)):
        if room_for_text > 0:
            round_ = reader.with_text(round_)
            room_for_text -= _text_size(round_)
        groups = list(map(_group, round_.groups))
        shown[round_.index] = {"index": round_.index, "step": round_.step, "groups": groups}
    return {"roundStride": stride, "rounds": [shown[index] for index in sorted(shown)], "textIsCut": room_for_text <= 0}


def sample_data(reader: RunReader) -> Json:
    """All the audit samples with their labels, or if they do not fit, every n-th."""
    labels = reader.labels()
    kept: list[Json] = []
    sizes: list[int] = []
    total_size = 0
    stride = 1
    count = 0
    for count, sample in enumerate(reader.samples(), 1):
        if (count - 1) % stride:
            continue
        shown = _sample(sample)
        shown["label"] = labels[sample.id].label if sample.id in labels else None
        kept.append(shown)
        sizes.append(len(json.dumps(shown)))
        total_size += sizes[-1]
        if total_size > SAMPLE_BYTES:
            kept = kept[::2]
            sizes = sizes[::2]
            total_size = sum(sizes)
            stride *= 2
    return {"samples": kept, "sampleCount": count}


def _sample(sample: Sample) -> Json:
    return {
        "step": sample.step,
        "round": sample.round_index,
        "groupPosition": sample.group_position,
        "position": sample.position,
        "reason": one_line(sample.reason),
        "random": sample.uniform,
        "reward": _score(sample.reward),
        "prompt": _text(sample.prompt, MAX_SAMPLE_CHARACTERS),
        "completion": _text(sample.completion, MAX_SAMPLE_CHARACTERS),
        "group": _group(sample.group),
    }


def _group(group: Group) -> Json:
    """A rollout is a list, as there may be a million: reward, advantage, length, cut off, scores, completion."""
    functions: dict[str, float | None] = {}  # for the names, in order
    checks: dict[str, float | None] = {}
    for rollout in group.rollouts:
        functions.update(rollout.rewards)
        checks.update(rollout.checks)

    rollouts = []
    for rollout in group.rollouts:
        scores = [*map(rollout.rewards.get, functions), *map(rollout.checks.get, checks)]
        numbers = [_score(rollout.reward), _score(rollout.advantage), rollout.length, rollout.truncated]
        rollouts.append([*numbers, list(map(_score, scores)), _text(rollout.completion, MAX_GROUP_CHARACTERS)])

    score_names = list(functions)
    for name in checks:
        score_names.append(f"check: {name}")
    columns = ", ".join(f"{name}: {cut(as_text(value), 80)}" for name, value in group.columns.items())
    return {
        "prompt": _text(group.prompt, MAX_GROUP_CHARACTERS),
        "columns": one_line(columns, 400),
        "tied": group.tied,
        "scores": [one_line(name, 40) for name in score_names],
        "rollouts": rollouts,
    }


def _text_size(round_: Round) -> int:
    """In characters, as the page shows it."""
    texts = [group.prompt for group in round_.groups] + [rollout.completion for _, rollout in round_.rollouts()]
    return sum(min(len(as_text(text)), MAX_GROUP_CHARACTERS) for text in texts if text is not None)


def _score(value: float | None) -> float | str | None:
    if value is None:
        return None
    if abs(value) < LARGEST:
        return float(f"{value:.4g}")
    return "not finite"


def _text(value: object, limit: int) -> str | None:
    if value is None:
        return None
    return printable(cut(as_text(value), limit))
