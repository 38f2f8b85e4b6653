"""The `diagnose` and `watch` commands. Heavy imports stay inside them, so that `--help` is quick."""

import json
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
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
    result = replay(read_log(path, run, max_steps, name_map(names)), detectors, bounds)
    _write_page(html, result)
    if as_json:
        typer.echo(json.dumps(strict(result.diagnosis), indent=2))
    else:
        typer.echo(diagnosis_text(summarize_replay(result)))
    exit_by_verdict([result])


def watch(
    path: LogPath,
    html: Html = None,
    mute: Mute = None,
    tune: Tune = None,
    run: Run = None,
    max_steps: MaxSteps = None,
    reward_range: RewardRange = None,
    names: Map = None,
    interval: Annotated[
        float, typer.Option(min=0.05, max=86_400, help="Seconds between two checks for a change.")
    ] = 2.0,
) -> None:
    """Follow a growing run or log until it ends, or until Ctrl-C."""
    from rich.console import Console

    from grpo_guard.cli.follow import Follower, changed_lines
    from grpo_guard.ingest.log import read_log
    from grpo_guard.report.terminal import diagnosis_text

    if not path.exists():
        raise InputError(f"Cannot read {path}: there is no such file or folder.")
    read = partial(read_log, path, run, max_steps, name_map(names))
    follower = Follower(path, read, detector_choices(mute, tune), reward_bounds(reward_range))
    last: Replay | None = None
    problem = InputError(f"{path} has not been read.")
    with suppress(KeyboardInterrupt):
        for update in follower.updates(interval):
            if isinstance(update, InputError):
                if str(update) != str(problem):
                    typer.echo(f"Waiting. {one_line(str(update))}", err=True)
                problem = update
                continue
            before, last = last, update
            _write_page(html, last)
            if sys.stdout.isatty():
                Console().clear()
                typer.echo(diagnosis_text(follower.summary(last)))
            else:
                for line in changed_lines(before, last):
                    typer.echo(line)
    if last is None:
        raise problem
    exit_by_verdict([last])


def _write_page(path: Path | None, result: "Replay") -> None:
    if path is None:
        return
    from grpo_guard.report.html import SIGNATURE, page

    if path.exists():
        with path.open("rb") as file:
            head = file.read(1000)
        if head and SIGNATURE.encode() not in head:
            raise InputError(f"{path} exists and is not a page of ours, so it was left alone. Choose another name.")
    write_atomic(prepare_folder(path.parent) / path.name, page(result))
