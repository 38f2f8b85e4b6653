"""The `watch` command. Heavy imports stay inside it, so that `--help` is quick."""

import signal
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import count_of, one_line
from grpo_guard.cli.diagnose import write_page
from grpo_guard.cli.options import (
    REPORTS,
    Html,
    LogPath,
    Map,
    MaxSteps,
    Mute,
    Reports,
    RewardRange,
    Run,
    Tune,
    detector_choices,
    exit_by_verdict,
    name_map,
    print_notes,
    reward_bounds,
)

if TYPE_CHECKING:
    from grpo_guard.cli.follow import Follower
    from grpo_guard.pipeline.diagnosis import Replay


def watch(
    path: LogPath,
    html: Html = None,
    mute: Mute = None,
    tune: Tune = None,
    run: Run = None,
    max_steps: MaxSteps = None,
    reward_range: RewardRange = None,
    interval: Annotated[
        float, typer.Option(min=0.05, max=86_400, help="Seconds between two checks for a change.")
    ] = 2.0,
    reports: Reports = REPORTS,
    alerts: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An Apprise URL that gets each warning, and a crash.")
    ] = None,
    names: Map = None,
) -> None:
    """Follow a growing run, log or dump until it ends, or until Ctrl-C. Another tool's run gets a live report."""
    from grpo_guard.cli.follow import Alerts, Choices, Follower
    from grpo_guard.ingest.wandb_api import run_path
    from grpo_guard.sinks.alerts import alert_sinks

    if not path.exists() and run_path(path) is None:
        raise InputError(f"Cannot read {path}: there is no such file or folder.")
    choices = Choices(run, max_steps, name_map(names), detector_choices(mute, tune), reward_bounds(reward_range))
    try:
        sinks = Alerts(alert_sinks(alerts or ()))
    except (ImportError, ValueError) as error:
        raise InputError(f"--alerts: {error}") from None

    with ExitStack() as closing:
        _end_on_sigterm(closing)
        follower = Follower(path, choices, reports, closing)
        display = _Display(follower, html)
        problem = InputError(f"Stopped before {path} had been read.")
        with suppress(KeyboardInterrupt):
            for update in follower.updates(interval):
                if isinstance(update, InputError):
                    if str(update) != str(problem):
                        typer.echo(f"Waiting. {one_line(str(update))}", err=True)
                    problem = update
                else:
                    display.show(update)
                    sinks.tell(update)
        last_update = follower.last_update()
        if last_update is not None:
            display.show(last_update)
            sinks.tell(last_update)
    for sink, (count, why) in sinks.close().items():
        typer.echo(one_line(f"{count_of(count, 'alert')} did not reach {sink}: {why}."), err=True)
    if follower.fatal or display.last is None:
        raise follower.fatal or problem
    exit_by_verdict([display.last])


class _Display:
    """On a terminal, the whole diagnosis at each change. Elsewhere, a line for each thing that has changed."""

    def __init__(self, follower: "Follower", html: Path | None) -> None:
        self.last: Replay | None = None
        self._follower = follower
        self._html = html

    def show(self, update: "Replay") -> None:
        from rich.console import Console

        from grpo_guard.cli.follow import changed_lines
        from grpo_guard.report.terminal import diagnosis_text

        before, self.last = self.last, update
        importer = self._follower.importer
        write_page(self._html, update, importer.folder if importer else None)
        if sys.stdout.isatty():
            Console().clear()
            typer.echo(diagnosis_text(self._follower.summary(update)))
        else:
            said = before.diagnosis.notes if before else ()
            print_notes(note for note in update.diagnosis.notes if note not in said)
            for line in changed_lines(before, update):
                typer.echo(line)
        if before is None or sys.stdout.isatty():
            if importer:
                print_notes([f"Report: {importer.report}"])
            elif self._follower.problem:
                print_notes([f"No report is kept. {self._follower.problem}"])


def _end_on_sigterm(closing: ExitStack) -> None:
    """A scheduler's signal ends the run folder as Ctrl-C does."""
    if threading.current_thread() is threading.main_thread():
        earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
        closing.callback(signal.signal, signal.SIGTERM, earlier)
