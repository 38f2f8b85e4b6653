"""The `preflight` command. Heavy imports stay inside it, so that `--help` is quick."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard.cli.options import AsJson, parse_weights

# Where a function's schedule stands. Half-way, a warm-up has ended and a bonus that fades still pays.
_TRAINER_STATE = {"global_step": 500, "max_steps": 1000, "epoch": 0.5, "num_train_epochs": 1, "log_history": ()}


def preflight(
    functions: Annotated[
        list[str], typer.Argument(metavar="FILE.py:NAME...", help="The reward functions. Their file is imported.")
    ],
    data: Annotated[Path, typer.Option(metavar="FILE", help="Some rows of the dataset: JSON Lines, Parquet or CSV.")],
    weight: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="A function's weight in the sum. By default 1.")
    ] = None,
    answer_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default it is the column that the functions read.")
    ] = None,
    example: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A completion that deserves full marks, or @FILE with one.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest completion that the model may write.")] = 2048,
    budget: Annotated[
        int | None, typer.Option(help="Completions that each function may score: 5,000, or 500 if one is slow.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="A call that takes longer counts as a hang.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Try reward functions on right, wrong and cheating answers, before any training. Exits 1 on a critical flaw."""
    from grpo_guard._core.decoding import open_text
    from grpo_guard.probes.dataset import read_dataset
    from grpo_guard.probes.review import Request, review
    from grpo_guard.probes.reward import Limits, Policy
    from grpo_guard.report.preflight import preflight_text
    from grpo_guard.rewards.caller import on_this_thread
    from grpo_guard.rewards.calling import prints_to_stderr
    from grpo_guard.rewards.loading import load_functions
    from grpo_guard.store.files import strict

    weights = parse_weights(weight)
    limits = Limits(budget, timeout)
    # First, as the functions' file can take a minute to import, and may change the working folder.
    rows = read_dataset(data)
    if example is not None and example.startswith("@"):
        with Path(example[1:]).open("rb") as file:
            example = open_text(file).read()
    with prints_to_stderr():
        loaded = load_functions(functions)
        for name in weights.keys() - loaded.keys():
            raise InputError(f"--weight names {name}, and the functions are: {', '.join(loaded)}.")
        policy = Policy(SimpleNamespace(**_TRAINER_STATE), max_tokens=max_tokens)
        result = review(Request(loaded, rows, weights, answer_column, example, limits), policy, on_this_thread)
    if as_json:
        typer.echo(json.dumps({"passed": result.passed, **strict(result)}, indent=2))
    else:
        typer.echo(preflight_text(result))
    if not result.passed:
        raise typer.Exit(1)
