"""The shared real runs, each with its model-labelled verdict."""

from dataclasses import dataclass
from pathlib import Path

from grpo_guard.ingest.log import read_log
from grpo_guard.records import Setup, StepMetrics
from grpo_guard.store.files import read_lines

FOLDERS = ("public-runs", "more-runs")


@dataclass(frozen=True)
class RealRun:
    """A public training run, as the judge is given it."""

    name: str
    verdict: str
    steps: list[StepMetrics]
    planned_steps: int | None
    setup: Setup
    error: str | None = None


def real_runs(data: Path) -> list[RealRun]:
    """All the runs in the folders of `data`, but for the files that hold one step's completions."""
    runs = []
    for folder in FOLDERS:
        for label in read_lines(data / folder / "labels.jsonl", dict):
            if label.get("format") != "completions_parquet":
                runs.append(_read(data / folder / label["file"], label["file"][:6], label["verdict"]))
    return runs


def _read(path: Path, name: str, verdict: str) -> RealRun:
    log = read_log(path)
    return RealRun(name, verdict, list(log.steps()), log.planned_steps, log.setup, log.error)
