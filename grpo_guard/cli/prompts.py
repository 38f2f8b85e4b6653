"""The `prompts` command. Heavy imports stay inside it, so that `--help` is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import count_of, number, one_line
from grpo_guard.cli.options import REPORTS, Map, Run, SinceStep, name_map, print_notes
from grpo_guard.store.files import json_line, write_atomic
from grpo_guard.store.reader import RunReader

if TYPE_CHECKING:
    from grpo_guard.audit.prompt_ledger import PromptRow

LISTED_PROMPTS = 10


def prompts(
    path: Annotated[
        Path, typer.Argument(help="A run folder, a reports folder for its newest run, a pack, or a dump.")
    ] = REPORTS,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write a line of JSON for each prompt, for prompt_filter() or `control PATH drop-prompts`.",
        ),
    ] = None,
    since_step: SinceStep = 0,
    min_groups: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="In how many groups a prompt must have tied. After one epoch, pass 1."),
    ] = 2,
    run: Run = None,
    names: Map = None,
) -> None:
    """List the prompts that always tie because they are too easy or too hard, and what they cost.

    A group whose rollouts all get the same reward gives no gradient.

    With --since-step, it also finds the prompts that have become too easy.
    """
    from grpo_guard.ingest.rollout_folder import rollout_folder

    if out is not None:
        _require_free(out)
    with rollout_folder(path, name_map(names), run) as (folder, notes):
        _list_prompts(path, RunReader(folder), out, since_step, min_groups)
    print_notes(notes)


def _list_prompts(path: Path, run: RunReader, out: Path | None, since_step: int, min_groups: int) -> None:
    from grpo_guard.audit.prompt_ledger import WASTEFUL, read_ledger, with_prompts
    from grpo_guard.report.summary import PromptSummary
    from grpo_guard.report.wording import wasted_prompt_lines

    run.info()  # raises for a damaged run, and for one that a later release wrote
    ledger = read_ledger(run, since_step=since_step, min_groups=min_groups)
    rows = list(ledger.rows())
    if not rows:
        when = f" from step {since_step:,} on" if since_step else ""
        raise InputError(f"{path} has no training rounds{when}.")

    totals = wasted_prompt_lines(PromptSummary.of(ledger), with_unproven=True)
    for line in totals:
        typer.echo(line)
    if not totals:
        typer.echo(f"None of {count_of(len(rows), 'prompt')} always ties.")
    listed = [row for row in rows[:LISTED_PROMPTS] if row.status in WASTEFUL]  # the wasteful ones come first
    for row in with_prompts(listed, run):
        typer.echo(_prompt_line(row))

    if out is not None:
        write_atomic(out, b"".join(map(json_line, with_prompts(rows, run))))
        use = f"dataset.filter(grpo_guard.prompt_filter({str(out)!r}))"
        typer.echo(one_line(f"Wrote {count_of(len(rows), 'prompt')}. To drop those that always tie: {use}"))
        typer.echo("To drop them from a run that is training, give the file to grpo-guard control PATH drop-prompts.")


def _prompt_line(row: "PromptRow") -> str:
    name = as_text(row.prompt)
    if row.prompt is None:  # the run kept no text
        name = f"{row.prompt_id} {as_text(row.columns)}"
    cost = f"{count_of(row.groups, 'group')} at {number(row.last_reward)}, {count_of(row.tokens, 'token')}"
    return f"  {row.status}  {cost}  {one_line(name, 80)}"


def _require_free(out: Path) -> None:
    """An earlier ledger may be replaced, but no other file: the dataset may well have a name like it."""
    if not out.absolute().parent.is_dir():
        raise InputError(f"Cannot write {out}: its folder does not exist.")
    if out.is_file():
        with out.open("rb") as file:
            line = file.readline(10**6)
        if not line or (line.startswith(b'{"prompt_id":') and b',"tied_groups":' in line):
            return
    if out.exists():
        raise InputError(f"{out} exists and is not a prompt ledger, so it was left alone. Choose another name.")
