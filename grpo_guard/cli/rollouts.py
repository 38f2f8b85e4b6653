"""The `rollouts` command. Heavy imports stay inside it, so that `--help` is quick."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import count_of, number, one_line, two_ends
from grpo_guard.cli.options import REPORTS, Map, Run, name_map, print_notes
from grpo_guard.store.files import json_line

if TYPE_CHECKING:
    from grpo_guard.records import Steps
    from grpo_guard.store.search import Counts, Query, Results

LISTED_ROLLOUTS = 20
SHOWN_CHARACTERS = 400

# The weights of a fair sample add up to about the number of all the rollouts.
_WEIGHT_TOLERANCE = 0.3
_STEPS = re.compile(r"([0-9]{0,18})(?:\s*([:-])\s*([0-9]{0,18}))?")

Row = Mapping[str, Any]


def rollouts(
    path: Annotated[
        Path, typer.Argument(help="A run folder, a reports folder for its newest run, a pack, or a dump.")
    ] = REPORTS,
    match: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX", help="A pattern that the completion must hold, in RE2's syntax. (?i) ignores case."
        ),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(
            metavar="SQL",
            help="A condition in DuckDB's SQL, such as 'reward > 0.9 AND strict = 0'. It can name reward, "
            "advantage, length, truncated, split, step, prompt, completion, "
            "and any reward function, check or dataset column.",
        ),
    ] = None,
    steps: Annotated[
        str | None,
        typer.Option(
            metavar="A:B", help="From step A to step B, both included. Either may be left out. 7 is one step."
        ),
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="A prompt's id, or a piece of its text.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="At most so many, evenly spaced over the matches. By default 20, or all with --json.",
        ),
    ] = None,
    count: Annotated[bool, typer.Option("--count", help="Only print how many there are.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each one whole, as a line of JSON.")] = False,
    run: Run = None,
    names: Map = None,
) -> None:
    """Find rollouts by their text, scores, step, dataset columns or prompt, also while the run trains.

    All the given filters must hold. Rollouts of evaluations come last. Finding nothing is exit code 0.
    """
    from grpo_guard.ingest.rollout_folder import rollout_folder
    from grpo_guard.store.search import Query

    query = Query(match, where, _parse_steps(steps), prompt)
    with rollout_folder(path, name_map(names), run) as (folder, notes):
        _print_results(folder, query, limit, count=count, as_json=as_json)
    print_notes(notes)


def _print_results(path: Path, query: "Query", limit: int | None, *, count: bool, as_json: bool) -> None:
    from grpo_guard.store.search import search

    if count:
        counts = search(path, query, lambda results: results.counts())
        typer.echo(counts.found)
    elif as_json and limit is None:
        counts = search(path, query, _json_printer())
    else:
        counts, rows = search(path, query, lambda results: results.spread(limit or LISTED_ROLLOUTS))
        lines = map(_as_json, rows) if as_json else _listing(counts, rows, query.match)
        for line in lines:
            typer.echo(line)
    print_notes(counts.notes())
    note = _missing_text_note(counts, query)
    if note:
        typer.echo(note, err=True)


def _parse_steps(text: str | None) -> "Steps | None":
    if text is None:
        return None
    parts = _STEPS.fullmatch(re.sub("(?<=[0-9])[,_](?=[0-9]{3})", "", text.strip()))
    if parts is None or not parts[0] or (parts[2] == "-" and not parts[1]):
        raise InputError(f"--steps takes a step, or a range such as 100:200, 100: or :200, not {text!r}.")
    first, separator, last = parts.groups()
    if not separator:
        last = first
    return int(first) if first else None, int(last) if last else None


def _json_printer() -> Callable[["Results"], "Counts"]:
    """Prints the rows as they come. If the search has to begin again, none is printed twice."""
    from grpo_guard.store.search import Counts

    last: tuple[object, ...] = ()
    found = 0
    weighted = 0.0

    def print_rows(results: "Results") -> Counts:
        nonlocal last, found, weighted
        printed_before = last
        for row in results.rows():
            place = (row["split"] != "train", row["round_index"], row["group_position"], row["position"])
            if place > printed_before:
                typer.echo(_as_json(row))
                last = max(last, place)
                found += 1
                weighted += row["weight"]
        return results.counts_with(found, weighted)

    return print_rows


def _as_json(row: Row) -> str:
    """With the prompt, completion, history and columns as the trainer had them."""
    from grpo_guard.store.rollout_table import stored_history, stored_value

    fields = {name: value for name, value in row.items() if not name.endswith(("_json", "_is_chat"))}
    for name in ("rewards", "checks"):
        fields[name] = row.get(name) or {}
    fields["columns"] = json.loads(row["columns"])
    fields["prompt"] = stored_value(row, "prompt")
    fields["completion"] = stored_value(row, "completion")
    fields["history"] = stored_history(row)
    return json_line(fields).decode().rstrip("\n")


def _listing(counts: "Counts", rows: list[dict[str, Any]], match: str | None) -> Iterator[str]:
    shown_prompt = None
    for row in rows:
        if row["prompt_id"] != shown_prompt:
            shown_prompt = row["prompt_id"]
            yield one_line(f"Prompt {shown_prompt}: {_ending(row['prompt'] or '(its text was not kept)')}")
        yield f"  {one_line(_facts(row))}"
        text = "(its text was not kept)" if row["completion"] is None else _excerpt(row["completion"], match)
        yield f"    {one_line(text)}"
    summary = f"Found {counts.found:,} of {count_of(counts.searched, 'rollout')}."
    if len(rows) < counts.found:
        shown = "This is the first." if len(rows) == 1 else f"These {len(rows):,} are spread over the run."
        summary += f" {shown} --limit shows more, and --json all of them whole."
    yield summary


def _facts(row: Row) -> str:
    facts = [f"step {row['step']:,}" + (" (eval)" if row["split"] == "eval" else ""), f"reward {number(row['reward'])}"]
    scores = dict(row.get("rewards") or {})
    if len(scores) == 1:  # a lone function is the reward itself
        scores = {}
    scores |= {f"check {name}": score for name, score in (row.get("checks") or {}).items()}
    facts += islice((f"{name} {number(score)}" for name, score in scores.items() if score is not None), 12)
    if row["length"] is not None:
        facts.append(count_of(row["length"], "token") + (", cut off" if row["truncated"] else ""))
    return "  ".join([*facts, f"id {row['id']}"])


def _ending(prompt: str) -> str:
    """The question is at the end, behind a system prompt that all share."""
    return prompt if len(prompt) <= SHOWN_CHARACTERS // 2 else f"…{prompt[-SHOWN_CHARACTERS // 2 :]}"


def _excerpt(text: str, match: str | None) -> str:
    """The part around the first match, or else the two ends."""
    if match is None or len(text) <= SHOWN_CHARACTERS:
        return two_ends(text, SHOWN_CHARACTERS)
    start = max(_first_match(text, match) - SHOWN_CHARACTERS // 4, 0)
    end = start + SHOWN_CHARACTERS
    return f"{'…' * (start > 0)}{text[start:end]}{'…' * (end < len(text))}"


def _first_match(text: str, pattern: str) -> int:
    """By the search's own engine, since Python's reads some patterns otherwise, and can take for ever."""
    from grpo_guard.store.search import match_spans

    spans = match_spans(text, pattern)
    return spans[0][0] if spans else 0


def _missing_text_note(counts: "Counts", query: "Query") -> str:
    """A search of text cannot find what has none, and a count alone would then flatter."""
    finds_prompt = query.prompt is not None and not counts.found
    if counts.with_text == counts.searched or not (query.reads_completions_or_prompts or finds_prompt):
        return ""
    if not counts.weight:
        return "The text of these rollouts was not kept, so few or none could be searched."
    note = f"Only {counts.with_text:,} of {count_of(counts.searched, 'rollout')} have their text."
    if finds_prompt:
        return note
    if abs(counts.weight / counts.searched - 1) > _WEIGHT_TOLERANCE:
        return f"{note} Too few of them were drawn at random to estimate how many of all would match."
    share = counts.weighted / counts.weight
    return f"{note} By their weights, about {share * counts.searched:,.0f} of all would match ({share:.1%})."
