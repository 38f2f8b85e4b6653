"""The `rescore` command. Heavy imports stay inside it, so that `--help` is quick."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard.cli.options import AsJson, Map, Run, name_map, parse_weights
from grpo_guard.detect.verdict import BAD_VERDICTS
from grpo_guard.store.files import strict


def rescore(
    path: Annotated[Path, typer.Argument(help="A run folder, a reports folder for its newest run, a pack, or a dump.")],
    functions: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE.py:NAME...", help="Reward functions. One with the name of one of the run's takes its place."
        ),
    ],
    check: Annotated[
        bool, typer.Option("--check", help="They are independent checks: keep the reward, and judge the run again.")
    ] = False,
    replace: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The run's function that one with a new name replaces.")
    ] = None,
    add: Annotated[bool, typer.Option("--add", help="Those with new names come on top of the run's reward.")] = False,
    weight: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="Of a function in the new total. 0 leaves it out.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score at most N rollouts, for a function that is slow.")
    ] = None,
    as_json: AsJson = False,
    run: Run = None,
    names: Map = None,
) -> None:
    """Score a run's rollouts with a mended reward or a new check, and say what that would change.

    A function with a new name is tried both as a reward and as a check, unless an option says which it is.
    The exit code is 1 if a check gives a bad verdict, so pass --check in a script. Nothing is written.
    """
    from grpo_guard.ingest.log import read_log
    from grpo_guard.pipeline import rescoring
    from grpo_guard.report.rescore import rescoring_text
    from grpo_guard.rewards.calling import prints_to_stderr
    from grpo_guard.rewards.loading import load_functions
    from grpo_guard.rewards.mending import Choices

    choices = Choices(tuple(replace or ()), add, parse_weights(weight))
    if not path.exists():
        raise InputError(f"There is no {path}. The run comes first: rescore PATH FILE.py:NAME")
    # First, as the functions' file can take a minute to import, and may change the working folder.
    log = read_log(path.absolute(), run, names=name_map(names), prefers_dump=True)
    with prints_to_stderr(), _counter() as progress:
        loaded = load_functions(functions)
        result = rescoring.rescore(log, loaded, choices, as_checks=check, max_rollouts=sample, progress=progress)
    if as_json:
        typer.echo(json.dumps(strict(result), indent=2))
    else:
        typer.echo(rescoring_text(result))
    has_known_check = result.checked is not None and not set(result.checked.checks) <= set(result.guessed)
    if result.checked and has_known_check and result.checked.diagnosis.verdict in BAD_VERDICTS:
        raise typer.Exit(1)


@contextmanager
def _counter() -> Iterator[Callable[[int, int], None]]:
    """Counts the scored rollouts on a terminal, since a reward model on a CPU takes minutes."""
    line = ""

    def count(scored: int, total: int) -> None:
        nonlocal line
        if sys.stderr.isatty():
            line = f"Scored {scored:,} of {total:,} rollouts"
            typer.echo(f"{line}\r", nl=False, err=True)

    try:
        yield count
    finally:
        if line:
            typer.echo(f"{' ' * len(line)}\r", nl=False, err=True)
