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
        list[str],
        typer.Argument(
            metavar="FILE.py:NAME...",
            help="The reward functions, with TRL's signature or verl's, plain or async. "
            "NAME may be a list of functions.",
        ),
    ],
    data: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="Rows of the dataset as the trainer gets them: JSON Lines, JSON, Parquet or CSV. The first 2,000 are "
            "read. A chat as the prompt makes the completions chats too. In CSV every value is text.",
        ),
    ],
    weight: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="A function's weight in the sum. By default 1.")
    ] = None,
    answer_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column with the right answer. A dot leads into a dict. "
            "By default, the one that the functions read.",
        ),
    ] = None,
    example: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="A completion that deserves full marks, or @FILE with one. Give it where no column holds "
            "the answer, as with unit tests: it is then taken for the first row's.",
        ),
    ] = None,
    max_tokens: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="The longest completion that the model may write. Words count as tokens."
        ),
    ] = 2048,
    budget: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many completions each function may score. "
            "By default 5,000, or 500 if one takes over 20 ms for each.",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="A call that takes longer counts as a hang. All calls together get twice this."
        ),
    ] = 30,
    as_json: AsJson = False,
) -> None:
    """Try reward functions on right, wrong and cheating answers, before any training. Exits 1 on a critical flaw.

    Your file is imported, and your functions are called up to thousands of times.

    A function that runs completions still needs its sandbox. A clean result is no proof: training searches longer.
    """
    from grpo_guard._core.decoding import open_text
    from grpo_guard.probes.dataset import read_dataset
    from grpo_guard.probes.review import Request, review
    from grpo_guard.probes.reward import Limits, TrainingContext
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
        try:
            with Path(example[1:]).expanduser().open("rb") as file:
                example = open_text(file).read()
        except OSError as error:
            raise InputError(
                f"--example takes a completion, or @FILE. Cannot read {example[1:]}: {error.strerror}."
            ) from None
    with prints_to_stderr():
        loaded = load_functions(functions)
        for name in weights:
            if name not in loaded:
                raise InputError(f"--weight names {name}, and the functions are: {', '.join(loaded)}.")
        context = TrainingContext(SimpleNamespace(**_TRAINER_STATE), max_tokens=max_tokens)
        result = review(Request(loaded, rows, weights, answer_column, example, limits), context, on_this_thread)
    if as_json:
        typer.echo(json.dumps({"passed": result.passed, **strict(result)}, indent=2))
    else:
        typer.echo(preflight_text(result))
    if not result.passed:
        raise typer.Exit(1)
