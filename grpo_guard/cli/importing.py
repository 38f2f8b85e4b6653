"""The `import` command. Heavy imports stay inside it, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.cli.options import (
    REPORTS,
    Map,
    MaxSteps,
    Mute,
    Reports,
    RewardRange,
    Run,
    Tune,
    detector_choices,
    name_map,
    reward_bounds,
)
from grpo_guard.store.catalog import is_in_a_pack


def import_(
    path: Annotated[Path, typer.Argument(help="Another tool's log, its dump of rollouts, or a folder with both.")],
    reports: Reports = REPORTS,
    names: Map = None,
    run: Run = None,
    max_steps: MaxSteps = None,
    reward_range: RewardRange = None,
    mute: Mute = None,
    tune: Tune = None,
) -> None:
    """Make a run folder of another tool's log and rollouts, for `review` and `proof`.

    The other commands read a dump anew each time, so import a large one once, and give them the run folder.
    """
    from grpo_guard.ingest.log import read_log
    from grpo_guard.report import wording
    from grpo_guard.report.builder import summarize_replay
    from grpo_guard.run.importer import Importer

    detectors = detector_choices(mute, tune)
    bounds = reward_bounds(reward_range)
    require_apart(path, reports)
    log = read_log(path, run, max_steps, name_map(names))
    if log.info is not None:
        if is_in_a_pack(log.path):
            raise InputError(f"{path} is a proof pack, which needs no import. The other commands read it as it is.")
        raise InputError(f"{log.path} is a run folder already. `review` and `proof` take it as it is.")
    with Importer(reports, detectors, bounds) as importer:
        result = importer.advance(log)
        summary = summarize_replay(result)
    lines = [f"Imported {wording.source_line(summary)}", *(f"  - {note}" for note in result.diagnosis.notes)]
    lines += [wording.headline(summary.findings), f"Report: {importer.report}", f"Run folder: {importer.folder}"]
    for line in lines:
        typer.echo(one_line(line, 2000))


def require_apart(path: Path, reports: Path) -> None:
    """With a run folder in it, the path would from then on stand for that."""
    if path.resolve() == reports.expanduser().resolve():
        raise InputError(f"--reports must be another folder than {path}, such as {path / 'reports'}.")
