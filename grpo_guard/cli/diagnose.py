"""The `diagnose` command. Heavy imports stay inside it, so that `--help` is quick."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from grpo_guard._core.errors import InputError
from grpo_guard.cli.options import (
    AsJson,
    Html,
    LogPath,
    Map,
    MaxSteps,
    Mute,
    RewardRange,
    Run,
    Tune,
    detector_choices,
    exit_by_verdict,
    name_map,
    reward_bounds,
)
from grpo_guard.store.files import prepare_folder, strict, write_atomic

if TYPE_CHECKING:
    from grpo_guard.pipeline.diagnosis import Replay


def diagnose(
    path: LogPath,
    as_json: AsJson = False,
    html: Html = None,
    mute: Mute = None,
    tune: Tune = None,
    run: Run = None,
    max_steps: MaxSteps = None,
    reward_range: RewardRange = None,
    names: Map = None,
) -> None:
    """Say whether a run is healthy, wasted, diverged or hacked, and why."""
    from grpo_guard.ingest.log import read_log
    from grpo_guard.pipeline.diagnosis import replay
    from grpo_guard.report.builder import summarize_replay
    from grpo_guard.report.terminal import diagnosis_text

    detectors = detector_choices(mute, tune)
    bounds = reward_bounds(reward_range)
    log = read_log(path, run, max_steps, name_map(names))
    if html and log.rollouts:  # the page shows rollouts and audit samples from a run folder
        from grpo_guard.run.importer import Importer

        with tempfile.TemporaryDirectory() as scratch:
            with Importer(Path(scratch), detectors, bounds) as importer:
                result = importer.advance(log)
            write_page(html, result, importer.folder)
    else:
        result = replay(log, detectors, bounds)
        write_page(html, result)
    if as_json:
        typer.echo(json.dumps(strict(result.diagnosis), indent=2))
    else:
        typer.echo(diagnosis_text(summarize_replay(result)))
    exit_by_verdict([result])


def write_page(path: Path | None, result: "Replay", imported: Path | None = None) -> None:
    """For `--html`."""
    if path is None:
        return
    from grpo_guard.report.html import SIGNATURE, page

    if path.exists():
        with path.open("rb") as file:
            head = file.read(1000)
        if head and SIGNATURE.encode() not in head:
            raise InputError(f"{path} exists and is not a page of ours, so it was left alone. Choose another name.")
    write_atomic(prepare_folder(path.parent) / path.name, page(result, imported))
