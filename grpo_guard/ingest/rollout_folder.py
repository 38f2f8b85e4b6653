"""Gives the rollouts of any run as a run folder holds them, for what only reads them."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from grpo_guard._core.errors import InputError
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.records import Round
from grpo_guard.store.catalog import find_guarded_run

if TYPE_CHECKING:
    import pyarrow as pa


def load_rollouts(
    path: str | os.PathLike[str],
    *,
    match: str | None = None,
    where: str | None = None,
    steps: tuple[int | None, int | None] | None = None,
    prompt: str | None = None,
    names: Mapping[str, str] | None = None,
) -> "pa.Table":
    """A run's rollouts as an Arrow table, in the order in which they were generated, those of evaluations last.

    docs/reference/files.md lists the columns. Where the text was thinned, weight each row by its `weight`.

    Args:
        path: A run folder, a reports folder for its newest run, a pack, or another tool's dump. The run
            may be going on.
        match: A regular expression, in RE2's syntax, that the completion must hold.
        where: A condition in DuckDB's SQL, such as "reward > 0.5 AND checks.strict = 0 AND task_id = 'sums'".
        steps: The first and the last step. Either may be None.
        prompt: A prompt's id, or a piece of its text.
        names: What `--map` says: a dump's name for a field, such as {"completion": "model_out"}.

    Raises:
        ValueError: The path holds no run, or `match` or `where` is wrong.
    """
    from grpo_guard.store.search import Query, Results, search

    with rollout_folder(Path(path).expanduser(), NameMap.of((names or {}).items())) as (folder, _):
        return search(folder, Query(match, where, steps, prompt), Results.table)


@contextmanager
def rollout_folder(path: Path, names: NameMap, run: str | None = None) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The run's own folder, or a temporary one with the rounds of a dump, and the notes on how that was read."""
    folder = find_guarded_run(path)
    if folder is not None:
        yield folder, ()
        return
    # Only now, as a search of a run folder takes less time than these take to load.
    from grpo_guard.ingest.log import read_log
    from grpo_guard.store.searchable import SearchableRounds

    log = read_log(path, run, names=names, prefers_dump=True)
    if log.rollouts is None:
        problem = f"{path} is a log ({log.format}), and has no rollouts."
        raise InputError(" ".join((problem, "Give the run's folder, or a dump of its completions.", *log.notes)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rounds = SearchableRounds(folder, path.name)
        for record in log.rollouts.records():
            if isinstance(record, Round):
                rounds.add(record)
        yield folder, log.notes
