"""The `compare` command. Heavy imports stay inside it, so that `--help` is quick."""

import json
from pathlib import Path
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard.cli.options import (
    AsJson,
    Map,
    Mute,
    RewardRange,
    Tune,
    detector_choices,
    exit_by_verdict,
    name_map,
    reward_bounds,
)
from grpo_guard.store.files import strict


def compare(
    paths: Annotated[list[Path], typer.Argument(help="Two or more runs or logs.")],
    as_json: AsJson = False,
    mute: Mute = None,
    tune: Tune = None,
    run: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Runs within one file, or one a path.")] = None,
    reward_range: RewardRange = None,
    names: Map = None,
) -> None:
    """Put runs side by side, with what differs in their settings."""
    from grpo_guard.ingest.log import read_log
    from grpo_guard.pipeline.diagnosis import replay
    from grpo_guard.report.builder import summarize_replay
    from grpo_guard.report.terminal import comparison_text, differing_settings

    runs: list[str | None] = list(run) if run else [None] * len(paths)
    if len(paths) == 1:
        paths = paths * len(runs)
    if len(paths) < 2 or len(paths) != len(runs):
        raise InputError("Give two or more paths. Give --run for each of them, or several times for a single path.")
    detectors = detector_choices(mute, tune)
    bounds = reward_bounds(reward_range)
    results = [
        replay(read_log(path, name, names=name_map(names)), detectors, bounds)
        for path, name in zip(paths, runs, strict=True)
    ]
    summaries = [summarize_replay(result) for result in results]
    if as_json:
        diagnoses = [{"path": result.log.path, **vars(result.diagnosis)} for result in results]
        typer.echo(json.dumps(strict({"runs": diagnoses, "settings": differing_settings(summaries)}), indent=2))
    else:
        typer.echo(comparison_text(summaries))
    exit_by_verdict(results)
