"""Finds the log and the dump that a path stands for.

Of several dumps in a folder, a trainer's own wins, and a selection such as `best_samples.jsonl` loses. Where that does
not decide, the folder is refused.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from grpo_guard.ingest import wandb_files
from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.dump import DumpSource
from grpo_guard.ingest.dumps.files import DumpFile, describe, families, layout_of
from grpo_guard.ingest.dumps.layout import NoDump
from grpo_guard.ingest.folders import data_files, find_logs
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError

# Beside what the user has named, only files and folders with such a name are opened.
_DUMP_NAME = re.compile(
    r"completion|rollout|generation|sample|trajector|response|dump|episode|transcript|_data|^\d+\.", re.IGNORECASE
)
_DEPTH = 5
_MAX_FAMILIES = 60


@dataclass(frozen=True)
class Sources:
    """The files of one run.

    Attributes:
        logs: In the order in which to read them.
        given: "log" or "dump" where the user named only that, and the other was found beside it.
        hint: Why the file is no dump, for the message if it is no log either.
    """

    logs: tuple[Path, ...] = ()
    dump: DumpSource | None = None
    given: str = ""
    notes: tuple[str, ...] = ()
    hint: str = ""

    def paths(self) -> list[Path]:
        """The files of the log and of the dump, as they are now."""
        paths = list(self.logs)
        if self.dump is not None:
            paths += [file.path for file in self.dump.files()]
        return paths


def find_sources(path: Path, names: NameMap) -> Sources:
    """Raises LogError for a folder that holds no run, or several."""
    if path.is_dir():
        return _in_folder(path, names)
    if not path.is_file():
        return Sources((path,))
    if path.suffix == ".wandb":
        return Sources((path,), tracked_dump(partial(wandb_files.completion_tables, path.parent), names))
    file = describe(path, path)
    try:
        layout = layout_of([file], names)
    except NoDump as problem:
        return replace(_with_dump_beside(path, names), hint=problem.hint)
    dump = DumpSource(path.name, {file.family: layout}, lambda: [file])
    if layout.has_metrics:
        return Sources((path,), dump)
    return Sources(_logs_beside(path.parent, names, [path]), dump, given="dump")


def tracked_dump(tables: Callable[[], list[Path]], names: NameMap) -> DumpSource | None:
    """Of the tables that a tracker has of a run. None if they hold no rollouts."""
    with suppress(LogError):
        return _dump_among(tables, None, names)
    return None


def _in_folder(folder: Path, names: NameMap) -> Sources:
    problem = None
    try:
        dump = _dump_among(lambda: data_files(folder, _DEPTH), folder, names)
    except LogError as error:
        dump, problem = None, error
    dump_files = [file.path for file in dump.files()] if dump else []
    left_out = [file.path for files in dump.left_out.values() for file in files] if dump else []
    try:
        logs = tuple(find_logs(folder, names, dump_files + left_out))
    except LogError as error:
        if dump is None:
            raise problem or error from None
        if dump.layout.has_metrics and len(dump_files) == 1:
            return Sources(tuple(dump_files), dump)
        return Sources(_logs_beside(folder.absolute().parent, names, dump_files), dump, given="dump")
    if problem is not None and not isinstance(problem, NoDump):
        return Sources(logs, notes=(f"Its rollouts were not read: {problem}",))
    if dump is None and logs == (wandb_files.run_file(folder),):
        dump = tracked_dump(partial(wandb_files.completion_tables, folder), names)
    if dump is None and folder.name.startswith("checkpoint-"):
        return _with_dump_beside(logs[0], names)
    return Sources(logs, dump, hint=problem.hint if isinstance(problem, NoDump) else "")


def _with_dump_beside(log: Path, names: NameMap) -> Sources:
    folder = log.absolute().parent
    if folder.name.startswith("checkpoint-"):
        folder = folder.parent

    def files() -> list[Path]:
        near = data_files(folder, 3, enters=_DUMP_NAME.search)
        return [
            path for path in near if (path.parent != folder or _DUMP_NAME.search(path.name)) and path != log.absolute()
        ]

    with suppress(LogError):
        return Sources((log,), _dump_among(files, folder, names), given="log")
    return Sources((log,))


def _logs_beside(folder: Path, names: NameMap, dump_files: list[Path]) -> tuple[Path, ...]:
    with suppress(LogError, OSError):
        logs = find_logs(folder.absolute(), names, [path.absolute() for path in dump_files])
        return tuple(log for log in logs if not _is_only_a_dump(log, names))
    return ()


def _is_only_a_dump(path: Path, names: NameMap) -> bool:
    """Then it is another run's, though its rows could be read as a log."""
    with suppress(LogError):
        return path.is_file() and not layout_of([describe(path, path)], names).has_metrics
    return False


def _dump_among(paths: Callable[[], Iterable[Path]], root: Path | None, names: NameMap) -> DumpSource | None:
    """The one family of files that holds training rollouts, with those of its evaluations."""

    def by_family() -> dict[str, list[DumpFile]]:
        return families(paths(), root)

    found = by_family()
    layouts = {}
    near_miss = None
    for family in sorted(found, key=lambda family: not _DUMP_NAME.search(family))[:_MAX_FAMILIES]:
        try:
            layouts[family] = layout_of(found[family], names)
        except NoDump as problem:
            if problem.hint and len(found) == 1:
                near_miss = problem
    if not layouts:
        if near_miss:
            raise near_miss
        return None

    # A dataset may have texts and scores too, but it has no steps.
    numbered = _preferred(list(layouts), lambda family: layouts[family].step or found[family][0].step is not None)
    training = _preferred(numbered, lambda family: found[family][0].split == "train")
    chosen = _preferred(training, lambda family: not vocabulary.names_a_selection(family))
    chosen = _preferred(chosen, lambda family: layouts[family].framework)
    chosen = _preferred(chosen, lambda family: not vocabulary.is_verdict(layouts[family].reward or ""))
    if len(chosen) > 1:
        raise LogError(f"it holds {len(chosen)} dumps of rollouts: {', '.join(chosen[:8])}. Name the one to read.")
    kept = {family: layouts[family] for family in (*chosen, *(other for other in numbered if other not in training))}

    def files() -> list[DumpFile]:
        return [file for family, members in by_family().items() if family in kept for file in members]

    left_out = [family for family in layouts if family not in kept and not layouts[family].has_metrics]
    return DumpSource(chosen[0], kept, files, {family: found[family] for family in left_out})


def _preferred(candidates: list[str], is_better: Callable[[str], object]) -> list[str]:
    """The better ones, or all if none is."""
    return list(filter(is_better, candidates)) or candidates
