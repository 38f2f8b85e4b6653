"""The `proof` and `verify` commands. Heavy imports stay inside them, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from grpo_guard.report.text import count_of, one_line


def proof(
    path: Annotated[Path, typer.Argument(help="A run folder, or a reports folder for its newest run.")] = Path(
        "reports"
    ),
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default proof-<run>, beside the run.")] = None,
) -> None:
    """Pack a run into one folder for a reviewer."""
    from grpo_guard.proof.build import build_pack

    typer.echo(f"Proof pack: {one_line(str(build_pack(path, out)))}")


def verify(pack: Annotated[Path, typer.Argument(help="A proof pack's folder.")]) -> None:
    """Name every file of a pack that is changed, missing or added."""
    from grpo_guard.proof import manifest

    result = manifest.verify(pack)
    for problem, name in result.problems:
        typer.echo(f"{problem}: {one_line(name)}")
    if result.problems:
        typer.echo(f"FAILED: {count_of(len(result.problems), 'problem')}.")
        raise typer.Exit(1)
    typer.echo(f"OK: all {result.files} files match the manifest, whose SHA-256 is {result.manifest_sha256}.")
