"""The `run` command. Heavy imports stay inside it, so that `--help` is quick."""

import os
from pathlib import Path
from typing import Annotated

import typer


def run(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND", help="After --. Such as python train.py, trl grpo, accelerate launch or torchrun."
        ),
    ],
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of guard()'s settings.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="One setting, over the file's: target_kl=0.05, checks=FILE.py:NAME."
        ),
    ] = None,
) -> None:
    """Run a training command as it is, and guard every GRPO or RLOO trainer that it trains.

    The report is reports/latest.md. The exit code is the command's own, whatever the verdict.
    """
    from grpo_guard.launch.command import become, require_runnable
    from grpo_guard.launch.config_file import read_plan
    from grpo_guard.launch.keywords import validate

    environment = dict(os.environ)
    plan = read_plan(config, assignments or ())
    require_runnable(command)
    validate(plan, command)
    # Validating has imported the user's files, which may have changed the environment and the working directory.
    os.chdir(plan.folder)
    become(command, environment | plan.variables())
