"""The `grpo-guard` command. Exit 0 is fine, 1 is a failed check, 2 is bad input."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from grpo_guard.demo.scenario_names import ScenarioName
from grpo_guard.report.text import count_of, one_line, printable
from grpo_guard.store.files import StoreError

app = typer.Typer(help="Watch, steer and audit GRPO runs.", no_args_is_help=True, add_completion=False)

REPORTS = Path("reports")


@app.callback()
def _tolerate_a_narrow_encoding() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


@app.command()
def demo(
    scenario: Annotated[ScenarioName, typer.Option(help="What happens in the run.")] = ScenarioName.HEALTHY,
    reports: Annotated[Path, typer.Option(metavar="DIR", help="Where the report and the pack go.")] = REPORTS,
) -> None:
    """Train a tiny model under the guard, on a CPU, with no download."""
    with _bad_input():
        typer.echo("Loading torch and TRL...")
        try:
            from grpo_guard.demo.run import run_demo
        except ModuleNotFoundError as error:
            _fail(f'The demo needs {error.name}. In a grpo-guard checkout: pip install ".[train]"')
        run_demo(scenario, reports)


@app.command()
def proof(
    path: Annotated[Path, typer.Argument(help="A run folder, or a reports folder for its newest run.")] = REPORTS,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default proof-<run>, beside the run.")] = None,
) -> None:
    """Pack a run into one folder for a reviewer."""
    from grpo_guard.proof.build import build_pack

    with _bad_input():
        typer.echo(f"Proof pack: {one_line(str(build_pack(path, out)))}")


@app.command()
def verify(pack: Annotated[Path, typer.Argument(help="A proof pack's folder.")]) -> None:
    """Name every file of a pack that is changed, missing or added."""
    from grpo_guard.proof import manifest

    with _bad_input():
        result = manifest.verify(pack)
    for problem, name in result.problems:
        typer.echo(f"{problem}: {one_line(name)}")
    if result.problems:
        typer.echo(f"FAILED: {count_of(len(result.problems), 'problem')}.")
        raise typer.Exit(1)
    typer.echo(f"OK: all {result.files} files match the manifest, whose SHA-256 is {result.manifest_sha256}.")


@contextmanager
def _bad_input() -> Iterator[None]:
    try:
        yield
    except (StoreError, OSError) as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    typer.echo(f"Error: {printable(message)}", err=True)
    raise typer.Exit(2)
