"""The `grpo-guard` command. Exit 0 is fine, 1 is a bad verdict or a failed check, 2 is bad input."""

import gc
import io
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import printable
from grpo_guard._core.version import __version__
from grpo_guard.cli.audits import review
from grpo_guard.cli.compare import compare
from grpo_guard.cli.control import control
from grpo_guard.cli.diagnose import diagnose
from grpo_guard.cli.explain import explain
from grpo_guard.cli.importing import import_
from grpo_guard.cli.launch import run
from grpo_guard.cli.packs import proof, verify
from grpo_guard.cli.preflight import preflight
from grpo_guard.cli.prompts import prompts
from grpo_guard.cli.rescore import rescore
from grpo_guard.cli.rollouts import rollouts
from grpo_guard.cli.view import view
from grpo_guard.cli.watch import watch
from grpo_guard.demo.scenario_names import ScenarioName

# Reading a long run makes millions of objects and no circles. By default, collecting would take a third of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(help="Watch, steer and audit GRPO runs.", no_args_is_help=True, add_completion=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"grpo-guard {__version__}")
        raise typer.Exit


@app.callback()
def _prepare(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):  # it may have a narrow encoding
        sys.stdout.reconfigure(errors="replace")


def demo(
    scenario: Annotated[ScenarioName, typer.Option(help="What happens in the run.")] = ScenarioName.HEALTHY,
    reports: Annotated[Path, typer.Option(metavar="DIR", help="Where the report and the pack go.")] = Path("reports"),
) -> None:
    """Train a tiny model under the guard, on a CPU, with no download."""
    typer.echo("Loading torch and TRL...")
    try:
        from grpo_guard.demo.run import run_demo
    except ModuleNotFoundError as error:
        raise InputError(f'The demo needs {error.name}. In a grpo-guard checkout: pip install ".[train]"') from None
    run_demo(scenario, reports)


def _register(command: Callable[..., None], panel: str) -> None:
    """Add a command, whose bad input then gives one line and exit code 2."""

    @wraps(command)
    def guarded(*args: object, **kwargs: object) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            typer.echo(f"Error: {printable(str(error))}", err=True)
            raise typer.Exit(2) from None

    # The options after the first word of `run`'s command are that command's own.
    parsing = {"allow_interspersed_args": command is not run}
    app.command(command.__name__.rstrip("_"), rich_help_panel=panel, context_settings=parsing)(guarded)


_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Before training": (demo, preflight),
    "During training": (run, view, watch, control),
    "After training": (diagnose, explain, rollouts, rescore, compare, import_, review, prompts, proof, verify),
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        _register(_command, _panel)
