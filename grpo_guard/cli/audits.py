"""The `review` command. Heavy imports stay inside it, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard.cli.options import REPORTS, SinceStep
from grpo_guard.store.catalog import find_guarded_run, find_run, is_in_a_pack
from grpo_guard.store.reader import RunReader

RunPath = Annotated[
    Path, typer.Argument(help="A run folder, or a reports folder for its newest run. A pack takes --summary.")
]


def review(
    path: RunPath = REPORTS,
    random: Annotated[
        bool, typer.Option("--random", help="Show only the random samples, which alone give the hack rate.")
    ] = False,
    since_step: SinceStep = 0,
    again: Annotated[bool, typer.Option("--again", help="Also show the samples that have a label.")] = False,
    summary: Annotated[bool, typer.Option("--summary", help="Only print the counts and the hack rate.")] = False,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Who labels; it is stored with each label.")] = None,
) -> None:
    """Read audit samples in their groups, and label each as fine, hack or unsure.

    It also works while the run trains. Each label is stored at once, and the next review goes on from there.
    """
    from rich.console import Console

    from grpo_guard.cli.review import conclude, in_review_order, list_samples, step_through, summary_lines

    run = _open_run(path)
    samples = list_samples(run, since_step)
    labels = run.labels()
    if not samples and since_step:
        raise InputError(f"{path} has no audit samples from step {since_step:,} on.")
    if not samples:
        raise InputError(f"{path} has no audit samples. Audits are written unless audit_budget is 0.")

    if not summary:
        if is_in_a_pack(run.folder):
            raise InputError(
                f"{path} is part of a proof pack, which a new label would break. "
                "Label the run itself, or a copy of the pack's records folder. --summary works here."
            )
        queue = samples
        if random:
            queue = [sample for sample in queue if sample.uniform]
        if not again:
            queue = [sample for sample in queue if sample.id not in labels]
        console = Console(markup=False, highlight=False, emoji=False)
        if not queue:
            console.print("There is nothing left to label. --again shows the samples that have a label.")
        step_through(run, list(in_review_order(queue)), console, lambda: input("> "), by)
    for line in summary_lines(samples, run.labels(), since_step):
        typer.echo(line)
    for line in conclude(run, may_write=not summary):
        typer.echo(line)


def _open_run(path: Path) -> RunReader:
    run = RunReader(find_guarded_run(path) or find_run(path))  # the second raises, with the reason
    run.info()  # raises for a damaged run, and for one that a later release wrote
    return run
