"""The options that several commands share, and what turns them into arguments."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.detect.verdict import BAD_VERDICTS

if TYPE_CHECKING:
    from grpo_guard.ingest.mapping import NameMap
    from grpo_guard.pipeline.diagnosis import Replay

REPORTS = Path("reports")

LogPath = Annotated[
    Path,
    typer.Argument(
        help="A run folder, a reports folder for its newest run, a pack, a checkpoint folder, any trainer's log, "
        "a W&B run as ENTITY/PROJECT/RUN_ID, or a dump of rollouts."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML page with charts and samples.")]
Mute = Annotated[
    list[str] | None,
    typer.Option(metavar="KIND", help="Turn off a kind of finding, such as no_signal. Repeat it for several."),
]
Tune = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KIND.SETTING=NUMBER",
        help="Change a detector's threshold, such as no_signal.tied_share=0.9. Repeat it for several.",
    ),
]
Run = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Which of several runs in a file to read: its name, or its number from 1."),
]
Reports = Annotated[Path, typer.Option(metavar="DIR", help="Where the run folder and latest.md go.")]
MaxSteps = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="How many steps the run was planned to have, if the log does not say."),
]
SinceStep = Annotated[int, typer.Option(min=0, metavar="STEP", help="Leave out what came before this step.")]
RewardRange = Annotated[
    str | None, typer.Option(metavar="LOW:HIGH", help="The lowest and highest total reward of a rollout, such as -1:2.")
]
Map = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="FIELD=NAME",
        help="What a name in a log or dump stands for, such as reward=my_score or completion=model_out. Repeat it for "
        "several. Write a nested name with slashes. FIELD= alone turns a field off. A wrong FIELD lists all of them.",
    ),
]


def name_map(entries: list[str] | None) -> "NameMap":
    """`--map` as the readers take it."""
    from grpo_guard.ingest.mapping import NameMap

    pairs = []
    for entry in entries or ():
        field, equals, name = entry.partition("=")
        if not equals:
            raise InputError(f"--map takes FIELD=NAME, such as reward=my_score, not {entry!r}.")
        pairs.append((field.strip().lower(), name.strip()))
    return NameMap.of(pairs)


def parse_weights(entries: list[str] | None) -> dict[str, float]:
    """`--weight` by the name of the function."""
    weights = {}
    for entry in entries or ():
        name, _, value = entry.rpartition("=")
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not name or not math.isfinite(number):
            raise InputError(f"--weight takes NAME=NUMBER, such as accuracy=2, not {entry!r}.")
        weights[name.strip()] = number
    return weights


def print_notes(notes: Iterable[str]) -> None:
    """How a foreign file was read. It goes to stderr, so that a command's result can be piped."""
    for note in notes:
        typer.echo(one_line(note, 2000), err=True)


def detector_choices(mute: list[str] | None, tune: list[str] | None) -> dict[str, Any]:
    """`--mute` and `--set` in the form of `guard()`'s `detectors`."""
    from grpo_guard.detect.settings import require_valid

    detectors: dict[str, Any] = {}
    for entry in tune or ():
        name, _, value = entry.partition("=")
        kind, _, setting = name.partition(".")
        try:
            detectors.setdefault(kind, {})[setting] = float(value)
        except ValueError:
            raise InputError(
                f"--set takes KIND.SETTING=NUMBER, such as no_signal.tied_share=0.9, not {entry!r}."
            ) from None
    detectors |= dict.fromkeys(mute or (), False)
    try:
        require_valid(detectors, ())
    except ValueError as error:
        raise InputError(str(error)) from None
    return detectors


def reward_bounds(text: str | None) -> tuple[float, float] | None:
    """`--reward-range` in the form of `guard()`'s `reward_range`."""
    if text is None:
        return None
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise InputError(f"--reward-range takes LOW:HIGH, such as 0:1 or -1:2.5, not {text!r}.") from None
    if not -math.inf < low < high < math.inf:
        raise InputError(f"--reward-range takes two finite numbers, the lower one first, not {text!r}.")
    return low, high


def exit_by_verdict(results: "list[Replay]") -> None:
    if any(result.diagnosis.verdict in BAD_VERDICTS for result in results):
        raise typer.Exit(1)
