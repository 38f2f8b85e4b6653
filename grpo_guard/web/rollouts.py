"""Answers the page's questions about rollouts. It runs in a Worker, as a reader's pattern or condition may be slow."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import as_text
from grpo_guard.report.page_charts import Json
from grpo_guard.report.page_groups import group_data, group_facts, rollout_data, score_data
from grpo_guard.report.page_text import Finder, ending, excerpt
from grpo_guard.stats.thinning import evenly_spaced
from grpo_guard.store import browsing
from grpo_guard.store.browsing import GroupPlace, Key, Row
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import has_text
from grpo_guard.store.search import Query, Results, literal, match_spans, require_plain_condition, search, search_files
from grpo_guard.web.questions import GroupQuestion, SearchQuestion, StepQuestion, TextFilter
from grpo_guard.web.worker import scratch, time_limit

T = TypeVar("T")

# Of one text of a group. A browser lays out eight of these in well under a second.
MAX_CHARACTERS = 200_000
MAX_MARKS = 2_000
PROMPT_GROUPS = 12  # that are shown with their text
PROMPT_CHARACTERS = 4_000
MAX_PROMPT_POINTS = 2_000

_SortKey = tuple[float, float, float, float, float, float]


def search_slice(folder: Path, question: SearchQuestion, text: TextFilter, ids: Collection[str] | None) -> Json:
    """The first hits of one slice of the run, and the cursor of the next. `ids` are the only rollouts to look at."""
    where = (question.where or "").strip() or None
    if where:
        require_plain_condition(where)
    if text.pattern:
        _require_valid(text)
    query = Query(where=where, steps=(question.first, question.last))
    reads_text = bool(text.pattern) or query.reads_completions_or_prompts
    conditions = _conditions(question, text, ids)
    between = (_key(question.after), _key(question.before))

    def read(results: Results) -> tuple[Json, list[tuple[Key, Row]]]:
        answer: Json = {"next": None, "progress": 1.0, "found": 0}
        if question.cursor is None:
            counts = results.counts_with(0, 0)
            answer |= {"searched": counts.searched, "withText": counts.with_text, "note": " ".join(counts.notes())}
        found = results.found
        if reads_text:
            part = browsing.slice_at(results.files, question.cursor, question.order)
            answer |= {"next": part.next, "progress": part.progress}
            found = found.filter(part.condition)
        for condition in conditions:
            found = found.filter(condition)
        with time_limit():
            answer["found"], hits = browsing.first_hits(results, found, question.order, between, question.limit)
        return answer, hits

    answer, hits = search(folder, query, read, scratch())
    if reads_text and answer.get("withText") == 0:
        of_kept, hits = _in_kept_text(folder, query, read)
        answer = of_kept | {"searched": answer["searched"]}
    _add_kept_text(folder, [row for _, row in hits if row["completion"] is None])
    with time_limit():
        rows = [_hit(key, row, text) for key, row in hits]
    return answer | {"rows": rows}


def step_outlines(folder: Path, question: StepQuestion) -> Json:
    """The groups of a step without their completions, and the steps around it."""

    def read(results: Results) -> Json:
        near = browsing.neighbours(results, question.split, question.step, question.round)
        if near is None:
            return {"groups": []}
        condition = f"step = {near.step} AND split = {literal(question.split)}"
        return vars(near) | {"groups": list(map(_outline, browsing.outlines(results, condition, with_prompts=True)))}

    return search(folder, Query(), read, scratch())


def whole_group(folder: Path, question: GroupQuestion, text: TextFilter) -> Json:
    """One group, with the matches of a search marked."""
    groups = _whole_groups(folder, [(question.split, question.round, question.group)])
    if not groups:
        raise InputError(f"Round {question.round:,} has no group {question.group + 1}.")
    try:
        _require_valid(text)
    except InputError:  # a behavior's pattern may be one that only Python reads
        text = TextFilter()
    with time_limit():
        in_prompt, in_completions = _finders(text)
        return group_data(groups[0], in_prompt=in_prompt, in_completions=in_completions, limit=MAX_CHARACTERS)


def prompt_history(folder: Path, prompt_id: str) -> Json:
    """The rewards of a prompt's groups over the run, and some of those groups whole."""
    of_prompt = partial(browsing.outlines, condition=f"prompt_id = {literal(prompt_id)}", with_prompts=False)
    outlines = sorted(search(folder, Query(), of_prompt, scratch()), key=lambda stored: stored.step)
    with_text = [stored for stored in outlines if stored.weight] or outlines
    places = [(stored.split, stored.round_index, stored.position) for stored in evenly_spaced(with_text, PROMPT_GROUPS)]
    groups = sorted(_whole_groups(folder, places), key=lambda stored: stored.step)
    return {
        "count": len(outlines),
        "outlines": list(map(_outline, evenly_spaced(outlines, MAX_PROMPT_POINTS))),
        "groups": [group_data(stored, limit=PROMPT_CHARACTERS, with_histories=False) for stored in groups],
    }


def has_rollout(folder: Path, rollout_id: str, step: int) -> bool:
    """Whether a step has a rollout with this id."""
    query = Query(where=f"id = {literal(rollout_id)}", steps=(step, step))
    return bool(search(folder, query, Results.counts, scratch()).found)


def _conditions(question: SearchQuestion, text: TextFilter, ids: Collection[str] | None) -> list[str]:
    """The cheapest first."""
    conditions = []
    if question.show in ("train", "eval"):
        conditions.append(f"split = {literal(question.show)}")
    if question.prompt:
        conditions.append(f"prompt_id = {literal(question.prompt)}")
    if ids is not None:
        conditions.append(f"id IN ({', '.join(map(literal, ids))})" if ids else "false")
    if text.pattern:
        conditions.append(f"regexp_matches({text.within}, {literal(text.pattern)})")
    return conditions


def _require_valid(text: TextFilter) -> None:
    try:
        with time_limit():
            match_spans("", msgspec.structs.replace(text, match_case=True).pattern or "")  # as it was typed
    except InputError as error:
        raise InputError(f'{error} To search for it as it is, choose "Plain text".') from None


def _key(text: str | None) -> Key | None:
    try:
        return None if text is None else msgspec.json.decode(text, type=_SortKey)
    except msgspec.MsgspecError:
        raise InputError("The address names no page of this search. Change the search to begin again.") from None


def _finders(text: TextFilter) -> tuple[Finder | None, Finder | None]:
    """For the prompt, and for the completions."""
    pattern = text.pattern
    if pattern is None:
        return None, None

    def find(searched: str) -> list[tuple[int, int]]:
        return match_spans(searched, pattern)[:MAX_MARKS]

    return (find, None) if text.within == "prompt" else (None, find)


def _hit(key: Key, row: Row, text: TextFilter) -> Json:
    in_prompt, in_completions = _finders(text)
    prompt, completion = row["prompt"], row["completion"]
    return rollout_data(browsing.rollout_of(row)) | {
        "key": key,
        "split": row["split"],
        "round": row["round_index"],
        "step": row["step"],
        "group": row["group_position"],
        "position": row["position"],
        "prompt": excerpt(prompt, in_prompt(prompt)) if in_prompt and prompt else ending(prompt),
        "excerpt": completion and excerpt(completion, in_completions(completion) if in_completions else ()),
    }


def _outline(stored: PlacedGroup) -> Json:
    group = stored.group
    return group_facts(stored) | {
        "prompt": ending(group.prompt),
        "hasText": bool(stored.weight) or group.prompt is not None,
        "ids": [rollout.id for rollout in group.rollouts],
        "rewards": [score_data(rollout.reward) for rollout in group.rollouts],
    }


def _whole_groups(folder: Path, places: Collection[GroupPlace]) -> list[PlacedGroup]:
    groups = search(folder, Query(), partial(browsing.whole_groups, places=places), scratch())
    kept = _kept_groups(folder, [_place(stored) for stored in groups if not has_text(stored.group)])
    return [kept.get(_place(stored), stored) for stored in groups]


def _add_kept_text(folder: Path, rows: Sequence[Row]) -> None:
    places = [(row["split"], row["round_index"], row["group_position"]) for row in rows]
    kept = _kept_groups(folder, places)
    for place, row in zip(places, rows, strict=True):
        if place in kept:
            group = kept[place].group
            row["prompt"] = group.prompt and as_text(group.prompt)
            row["completion"] = as_text(group.rollouts[row["position"]].completion)


def _kept_groups(folder: Path, places: Collection[GroupPlace]) -> dict[GroupPlace, PlacedGroup]:
    """Those of some groups without stored text that an audit or the newest rounds hold."""
    if not places:
        return {}
    groups = _in_kept_text(folder, Query(), partial(browsing.whole_groups, places=places))
    return {_place(stored): stored for stored in groups}


def _in_kept_text(folder: Path, query: Query, read: Callable[[Results], T]) -> T:
    return search_files(browsing.kept_text_files(RunReader(folder), scratch()), query, read)


def _place(stored: PlacedGroup) -> GroupPlace:
    return stored.split, stored.round_index, stored.position
