"""The `compare` command. Heavy imports stay inside it, so that `--help` is quick."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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

if TYPE_CHECKING:
    from grpo_guard.ingest.mapping import NameMap
    from grpo_guard.ingest.sweeps import FoundRun
    from grpo_guard.pipeline.diagnosis import Replay
    from grpo_guard.report.ranking import Ranking
    from grpo_guard.report.summary import RunSummary


def compare(
    paths: Annotated[list[Path], typer.Argument(help="Runs or logs, or one folder or file that holds several.")],
    as_json: AsJson = False,
    mute: Mute = None,
    tune: Tune = None,
    run: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Runs within one file, or one a path.")] = None,
    reward_range: RewardRange = None,
    names: Map = None,
) -> None:
    """Rank runs, and put them side by side with what differs in their settings."""
    from grpo_guard.ingest.sweeps import run_labels
    from grpo_guard.pipeline.diagnosis import replay
    from grpo_guard.report.comparison import comparison_text, summarize_with_scores
    from grpo_guard.report.ranking import rank

    detectors = detector_choices(mute, tune)
    bounds = reward_bounds(reward_range)
    found, unread = _read(paths, run or [], name_map(names))
    is_sweep = len(paths) == 1 and not run
    compared, results, summaries = [], [], []
    for one in found:
        try:
            result = replay(one.log, detectors, bounds)
            summaries.append(summarize_with_scores(result))
        except InputError as error:
            if not is_sweep:
                raise
            unread.append(str(error))
        else:
            compared.append(one)
            results.append(result)
    if not results:
        raise InputError(" ".join((f"No run in {paths[0]} can be read.", *unread[:3])))

    ranking = rank(run_labels(compared), summaries)
    if as_json:
        typer.echo(json.dumps(strict(_as_object(results, summaries, ranking, unread)), indent=2))
    else:
        typer.echo(comparison_text(summaries, ranking, unread))
    exit_by_verdict(results)


def _read(paths: list[Path], runs: list[str], names: "NameMap") -> "tuple[list[FoundRun], list[str]]":
    """The runs that the arguments stand for, and why others in the same folder or file could not be read."""
    from grpo_guard.ingest.log import read_log
    from grpo_guard.ingest.sweeps import FoundRun, read_sweep

    if len(paths) == 1 and not runs:
        found, unread = read_sweep(paths[0], names)
        if len(found) + len(unread) > 1:
            return found, unread
        if unread:
            raise InputError(unread[0])
        raise InputError(f"{paths[0]} does not hold several runs. Give two or more paths, or a folder of runs.")

    chosen: list[str | None] = list(runs) or [None] * len(paths)
    if len(paths) == 1:
        paths = paths * len(chosen)
    if len(paths) < 2 or len(paths) != len(chosen):
        raise InputError("Give two or more paths. Give --run for each of them, or several times for a single path.")
    found = []
    for path, run in zip(paths, chosen, strict=True):
        found.append(FoundRun(read_log(path, run, names=names), path, run))
    return found, []


def _as_object(
    results: "list[Replay]", summaries: "list[RunSummary]", ranking: "Ranking", unread: list[str]
) -> dict[str, object]:
    """What `--json` prints. `runs` and the values of `settings` are in the order given, not in that of the ranking."""
    from grpo_guard.report.comparison import differing_settings

    runs = []
    for result, standing in zip(results, ranking.standings, strict=True):
        runs.append({"path": result.log.shown_path, **vars(result.diagnosis), **vars(standing)})
    return {
        "runs": runs,
        "settings": differing_settings(summaries),
        "ranking": [ranking.standings[position].name for position in ranking.order],
        "ranked_by": ranking.measure.label,
        "ranking_notes": [ranking.why, *ranking.notes],
        "left_out": unread,
    }
