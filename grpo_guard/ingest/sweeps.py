"""The runs that one folder or file holds, and a name for each that tells it from the others."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from grpo_guard._core.errors import InputError
from grpo_guard.ingest.formats import read_rows
from grpo_guard.ingest.log import Log, read_log
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import RUN_KEY, LogError, LogMetadata
from grpo_guard.store.catalog import PACK_RECORDS, RunCatalog, is_run_folder, run_folder_of
from grpo_guard.store.checkpoints import TRAINER_STATE

MAX_RUNS = 200

# A folder that holds one of these is the output of a single run.
_PART_OF_A_RUN = re.compile(rf"checkpoint-\d+|global_step_\d+|{re.escape(TRAINER_STATE)}|.*tfevents.*|run-.*\.wandb")
# What lies beside the logs of a sweep, and is passed over without a word.
_NO_LOG = re.compile(
    r"\..*|__pycache__|labels\.jsonl|debug(?:-[\w.-]+)?\.log|.*(?:-wal|-shm|-journal)"
    r"|.*\.(?:py|sh|sbatch|md|ya?ml|toml|png|jpe?g|svg|pdf|html|safetensors|bin|pt|lock)"
)
# The folder of a guarded run or of a W&B run, whose name is only a time and an id.
_GENERATED_NAME = re.compile(r"(?:offline-)?run-\d{8}[-_]\d{6}-.+")
_SAME_IN_EVERY_RUN = re.compile(rf"{re.escape(TRAINER_STATE)}|logging\.jsonl|reports|wandb|files|checkpoint-\d+")


@dataclass(frozen=True)
class FoundRun:
    """A run, and where the user would say that it is."""

    log: Log
    place: Path  # the path that was given, or the entry of the folder that was given
    chosen_as: str | None = None  # its name or number, if it is one of several in a file


def read_sweep(path: Path, names: NameMap) -> tuple[list[FoundRun], list[str]]:
    """The runs of a reports folder, of a folder of logs or output folders, or of a file that names several.

    Returns:
        Those that could be read, and for each other one why not. The folder of a single run gives neither.
    """
    found: list[FoundRun] = []
    unread: list[str] = []
    entries = list(sweep_entries(path)) if path.is_dir() else []
    if path.is_file():
        entries = [(path, path)]
    for entry, place in entries:
        try:
            found.append(FoundRun(read_log(entry, names=names), place))
        except (InputError, OSError) as error:
            runs = run_names(entry, names)
            if len(runs) < 2:
                unread.append(str(error))
                continue
            for run in runs:
                try:
                    found.append(FoundRun(read_log(entry, run, names=names), place, run))
                except InputError as error_of_run:
                    unread.append(f"Run {run}: {error_of_run}")
        if len(found) > MAX_RUNS:
            raise LogError(f"{path} holds more than the limit of {MAX_RUNS} runs. Name those to compare.")
    return _without_copies(found), unread


def _without_copies(runs: list[FoundRun]) -> list[FoundRun]:
    """A guarded run's output folder is the same run again, with less in it."""
    outputs = set()
    for run in runs:
        if run.log.info and run.log.settings.get("output_dir"):
            outputs.add(PurePath(str(run.log.settings["output_dir"])).name)
    return [run for run in runs if run.log.info or run.place.name not in outputs]


def sweep_entries(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each path that may be a run, with its place."""
    if run_folder_of(folder):
        return
    started = {entry.folder: entry.started for entry in RunCatalog(folder).runs()}
    children = sorted(folder.iterdir(), key=lambda child: (started.get(child, 0.0), _natural_order(child)))
    if any(_PART_OF_A_RUN.fullmatch(child.name) for child in children):
        return
    # A link such as `latest-run` leads to a run that is there under its own name too.
    seen = {child.resolve() for child in children if not child.is_symlink()}
    for child in children:
        if _NO_LOG.fullmatch(child.name) or (child.is_symlink() and child.resolve() in seen):
            continue
        runs = _runs_within(child)
        for run in runs:
            yield run, child if len(runs) == 1 else run


def _runs_within(path: Path) -> list[Path]:
    """All the runs of a reports folder or of W&B's, or else the path itself."""
    if not path.is_dir() or is_run_folder(path):
        return [path]
    for reports in (path, path / "reports"):
        runs = RunCatalog(reports).runs()
        if runs and not is_run_folder(reports / PACK_RECORDS):
            return [entry.folder for entry in reversed(runs)]
    if path.name == "wandb":
        return sorted(run for run in path.iterdir() if _GENERATED_NAME.fullmatch(run.name))
    return [path]


def _natural_order(path: Path) -> list[str]:
    """So that seed2 comes before seed10."""
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def run_names(path: Path, names: NameMap) -> list[str]:
    """Those of the runs that a file holds side by side. Empty if it cannot be read."""
    runs: dict[str, None] = {}
    try:
        for row in read_rows(path, LogMetadata(names)):
            if RUN_KEY in row:
                runs[str(row[RUN_KEY])] = None
            if len(runs) > MAX_RUNS:
                break
    except (InputError, OSError):
        return []
    if len(runs) > MAX_RUNS:
        raise LogError(f"{path} holds more than the limit of {MAX_RUNS} runs. Choose some with --run.")
    return list(runs)


def run_labels(runs: Sequence[FoundRun]) -> list[str]:
    """A unique label for each run: its `run_name`, or else the shortest end of its path that no other run's has."""
    ends = _distinct_ends(_telling_paths(runs))
    given = list(map(_given_name, runs))
    counts = Counter(given)
    labels = []
    for name, end in zip(given, ends, strict=True):
        if not name:
            labels.append(end)
        elif counts[name] > 1 and end != name:
            labels.append(f"{name} ({end})")
        else:
            labels.append(name)
    while len(set(labels)) < len(labels):
        counts = Counter(labels)
        labels = [f"{label} #{number}" if counts[label] > 1 else label for number, label in enumerate(labels, 1)]
    return labels


def _given_name(run: FoundRun) -> str:
    """Older releases of transformers set `run_name` to the output folder, which is no name."""
    name = run.log.name.strip()
    if name and name != run.log.settings.get("output_dir"):
        return name
    if run.chosen_as and run.chosen_as.isdigit():
        return f"{run.place.name} run {run.chosen_as}"
    return run.chosen_as or ""


def _telling_paths(runs: Sequence[FoundRun]) -> list[PurePath]:
    """The place of each run. Where that has a generated name, its output folder, if no other run has the same."""
    outputs = [str(run.log.settings.get("output_dir") or "") for run in runs]
    paths = []
    for run, output in zip(runs, outputs, strict=True):
        path: PurePath = run.place.absolute()
        if _GENERATED_NAME.fullmatch(path.name) and PurePath(output).name and outputs.count(output) == 1:
            path = PurePath(output)
        paths.append(path)
    counts = Counter(map(_without_common_end, set(paths)))
    # Two checkpoints of one run differ in nothing else.
    return [path if counts[_without_common_end(path)] > 1 else _without_common_end(path) for path in paths]


def _without_common_end(path: PurePath) -> PurePath:
    while _SAME_IN_EVERY_RUN.fullmatch(path.name) and path.parent.name:
        path = path.parent
    return path


def _distinct_ends(paths: Sequence[PurePath]) -> list[str]:
    ends = []
    for path in paths:
        others = [other.parts for other in paths if other != path]
        size = 1
        while size < len(path.parts) and any(parts[-size:] == path.parts[-size:] for parts in others):
            size += 1
        ends.append(PurePath(*path.parts[-size:]).as_posix())
    return ends
