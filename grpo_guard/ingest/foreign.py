"""A run that the guard did not watch: its log, its dump, or both, read once or followed."""

import math
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from grpo_guard.ingest.dumps.dump import Dump
from grpo_guard.ingest.following import Rewritten
from grpo_guard.ingest.joining import Fit, Joiner, fit_of
from grpo_guard.ingest.log_feed import LogFeed
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.ingest.run_log import Keeps, Log, Rollouts
from grpo_guard.ingest.sources import Sources, find_sources
from grpo_guard.ingest.tracked_runs import Tracker, tracker_of
from grpo_guard.records import Round, Setup, StepMetrics
from grpo_guard.stats.columns import in_batches

# A step that only one of the two has so far waits this long for the other.
SETTLING_SECONDS = 3.0
# After this long without a change, a line with no end and a step with few rollouts are taken as they are.
IDLE_SECONDS = 60.0
# verl's file logger may hold back about this many rows.
_LOG_LAG_ROWS = 5


class ForeignRun:
    """Reads a path that is no run folder.

    Args:
        path: A log, a dump, a folder with either or both, or the path of a run at W&B.
        wanted: One of several runs in a file.
        names: The user's.
    """

    def __init__(self, path: Path, wanted: str | None, names: NameMap) -> None:
        self._path = path
        self._wanted = wanted
        self._names = names
        self._feed = LogFeed(path, names, wanted)
        self._tracker: Tracker | None = tracker_of(path, names)
        self._sources = Sources()
        self._dump: Dump | None = None
        self._joiner: Joiner | None = None
        self._past = object()  # replaced whenever what has been given no longer holds
        self._given: tuple[int, object] | None = None  # the last step that was given, and all that it rested on
        self._changed_at: float | None = None
        self._is_waiting = False
        self._has_no_run = False

    @property
    def can_go_on(self) -> bool:
        """After an error: whether it was only that the log holds no run yet, so that nothing has been half read."""
        return self._has_no_run

    def read(self) -> Log:
        """The whole run. Raises LogError."""
        self._sources = self._tracker.sources() if self._tracker else find_sources(self._path, self._names)
        log = self._read_log(follows=False, to_the_end=True)[0]
        self._read_dump(log, follows=False, to_the_end=True)
        return self._joined(log, follows=False, quiet_seconds=math.inf)

    def follow(self, *, to_the_end: bool = False) -> Log | None:
        """The run as it is now, or None if nothing has changed. It reads only what is new.

        A Log with the same `past` as the one before continues it, and its `rollouts` has only the new records. These
        must be taken before the next call.
        """
        try:
            return self._follow(to_the_end)
        except Rewritten:
            self._dump = self._joiner = self._given = None
            self._past = object()
            return self._follow(to_the_end)

    def _follow(self, to_the_end: bool) -> Log | None:
        self._has_no_run = False
        before = self._sources
        if self._tracker:
            self._sources = self._tracker.sources()
        elif not (before.logs and before.dump) or self._path.is_dir():
            self._sources = find_sources(self._path, self._names)
        if self._dump and self._sources.dump and self._dump.source.layouts == self._sources.dump.layouts:
            self._dump.source = self._sources.dump
        elif self._dump:
            raise Rewritten
        if self._changed_at is None:
            self._changed_at = time.monotonic() - _seconds_since_written(self._sources)

        # A console's last line is a progress bar that is still being drawn, so it is read only if the run is over.
        is_at_rest = self._given is None and time.monotonic() - self._changed_at > IDLE_SECONDS
        log, has_rows = self._read_log(follows=True, to_the_end=to_the_end or is_at_rest)
        has_ended = to_the_end or (log is not None and log.finished)
        has_rollouts = self._read_dump(log, follows=True, to_the_end=has_ended or is_at_rest)
        if (has_rows or has_rollouts) and self._given is not None:
            self._changed_at = time.monotonic()
        if not (has_rows or has_rollouts or self._is_waiting or self._given is None):
            return None
        return self._joined(
            log, follows=True, quiet_seconds=math.inf if has_ended else time.monotonic() - self._changed_at
        )

    def _read_log(self, *, follows: bool, to_the_end: bool) -> tuple[Log | None, bool]:
        """The log, and whether it has changed. One that only lies beside the dump may be of anything."""
        sources = self._sources
        has_news = False
        try:
            if self._tracker and not sources.logs:
                has_news = self._tracker.read_into(self._feed)
            elif not sources.logs:
                return None, False
            elif follows:
                has_news = self._feed.read_new(sources.logs, to_the_end=to_the_end)
            else:
                self._feed.read_whole(sources.logs)
            self._has_no_run = True
            log = self._feed.log()
            self._has_no_run = False
            return log, has_news
        except LogError as error:
            if sources.dump is None or sources.given == "log" or self._tracker:
                raise LogError(sources.hint or str(error)) from None
            if not sources.given and sources.logs != (self._path,):
                self._sources = replace(sources, notes=(f"{sources.logs[0].name} was not read: {error}",))
            if not self._has_no_run:
                self._feed = LogFeed(self._path, self._names, self._wanted)
            self._has_no_run = False
            return None, False

    def _read_dump(self, log: Log | None, *, follows: bool, to_the_end: bool) -> bool:
        source = self._sources.dump
        if source is None and self._tracker and log:
            source = self._tracker.dump(log.name)
        if source is None:
            return False
        dump = self._dump or Dump(
            source, self._names, self._wanted if log is None or self._sources.given == "dump" else None
        )
        try:
            has_news = dump.read(follows=follows, to_the_end=to_the_end)
            dump.interpret(log.steps() if log else ())
        except LogError as error:
            if log is None or self._sources.given == "dump":
                raise
            self._sources = replace(self._sources, notes=(f"The rollouts in {source.name} were not read: {error}",))
            self._dump = None
            return False
        self._dump = dump
        return has_news

    def _joined(self, log: Log | None, *, follows: bool, quiet_seconds: float) -> Log:
        sources, dump = self._sources, self._dump
        notes = list(sources.notes)
        logged = {row.step: row for row in log.steps()} if log and dump else {}
        fit = fit_of(dump, logged) if dump and logged and dump.numbered else Fit()
        if dump and log and not _belong_together(sources, dump, log, fit):
            if sources.given == "dump":
                log, logged, fit = None, {}, Fit()
                dump.interpret(())
            else:
                notes.append(
                    f"The rollouts in {dump.source.name} were not read, as their steps or rewards are not the log's."
                )
                dump.forget(math.inf)
                dump = None
        missing = self._names.missing()
        if missing:
            raise LogError(f"--map names {missing[0]!r}, which it does not have. It has: {self._some_names()}.")

        if dump is None:
            assert log is not None
            self._is_waiting = False
            self._continue(log, None, _last_step(log) if follows else None)
            return replace(log, notes=(*log.notes, *notes), past=self._past)

        until = _ready_step(dump, logged, fit, quiet_seconds)
        self._continue(log, (dump.roles, dump.weights, fit), None)
        joiner = self._joiner = self._joiner or Joiner(dump, fit)
        newest = max([*(step + fit.shift for _, step in dump.steps), *logged], default=-1)
        self._is_waiting = newest > until
        if follows:
            self._given = (max(joiner.last_step, int(min(until, newest))), None)
            self._given = (self._given[0], self._basis(log, (dump.roles, dump.weights, fit), self._given[0]))
        return self._with_dump(log, dump, logged, until, follows=follows, notes=notes, fit=fit)

    def _continue(self, log: Log | None, of_dump: object, last_step: int | None) -> None:
        """Begin a new past if what was given no longer holds. Only a log alone can do so without being read again."""
        if self._given is not None and self._basis(log, of_dump, self._given[0]) != self._given[1]:
            if of_dump is not None or self._joiner is not None:
                raise Rewritten
            self._past = object()
        if last_step is not None:
            self._given = (last_step, self._basis(log, of_dump, last_step))

    def _basis(self, log: Log | None, of_dump: object, last_step: int) -> object:
        """With a dump, a row that the newest step gains later is not worth reading all the rollouts again."""
        if log is None:
            return of_dump
        checksum = _checksum(log, last_step - 1 if of_dump else last_step)
        return of_dump, log.planned_steps, log.setup.framework, None if of_dump else log.setup, checksum

    def _with_dump(
        self,
        log: Log | None,
        dump: Dump,
        logged: Mapping[int, StepMetrics],
        until: float,
        *,
        follows: bool,
        notes: list[str],
        fit: Fit,
    ) -> Log:
        def records(keeps: Keeps | None = None) -> Iterator[Round | StepMetrics]:
            joiner = self._joiner if follows and self._joiner else Joiner(dump, fit)
            yield from joiner.records(logged, until, keeps)
            if keeps is None:
                self._joiner = joiner
            if follows:
                dump.forget(until - fit.shift)

        def steps() -> Iterator[StepMetrics]:
            if not follows and self._joiner and self._joiner.last_step < 0:
                for _ in records():
                    pass
            return iter(self._joiner.rows if self._joiner else ())

        notes += dump.notes()
        rollouts = Rollouts(
            records,
            dump.training_size(),
            tuple(dump.roles.checks.values()),
            is_alone=log is None,
            has_text=dump.source.layout.completion is not None,
            has_total=dump.weights is None,
        )
        if log is None:
            log = Log(self._path, dump.format, steps, list, dump.numbered, setup=Setup(dump.source.layout.framework))  # type: ignore[arg-type]
        else:
            if self._sources.given or self._path.is_dir():
                names = ", ".join(path.name for path in self._sources.logs[:1])
                notes.insert(0, f"The log {names} and the rollouts in {dump.source.name} were joined by their steps.")
            if not fit.agrees and fit.overlaps:
                notes.append("The dump's rewards are not the log's, so the curves are the log's alone.")
            log = replace(log, format=f"{log.format} and {dump.format}")
        return replace(
            log,
            steps=steps,
            batches=lambda: in_batches(steps()),
            notes=(*log.notes, *notes),
            rollouts=rollouts,
            past=self._past,
        )

    def _some_names(self) -> str:
        names = list(self._feed.store.names)
        if self._dump:
            names += [*self._dump.source.layout.taken().values(), *self._dump.kinds]
        return ", ".join(dict.fromkeys(names[:24]))


def _belong_together(sources: Sources, dump: Dump, log: Log, fit: Fit) -> bool:
    """What the user has put into one folder does. What only lies beside what they named must show it."""
    if not dump.numbered:
        return False
    if sources.given or not (log.numbered and log.steps_are_updates):
        return fit.agrees
    return True


def _ready_step(dump: Dump, logged: Mapping[int, StepMetrics], fit: Fit, quiet_seconds: float) -> float:
    """The last step of which nothing more is to be expected, in the log's steps."""
    if quiet_seconds > IDLE_SECONDS:
        return math.inf
    has_settled = quiet_seconds > SETTLING_SECONDS
    dumped = -math.inf  # the last step that the dump has whole
    steps = [step for split, step in dump.steps if split == "train"]
    if steps:
        usual = dump.size(("train", steps[-2])) if len(steps) > 1 else dump.last_size
        is_whole = dump.size(("train", steps[-1])) >= usual if usual else has_settled
        dumped = steps[-1] + fit.shift - (not is_whole)
        if not is_whole:
            has_settled = False
    if not logged:
        return dumped
    *earlier, last = list(logged)[-2:]
    stride = last - earlier[0] if earlier else 1
    if dumped > last + _LOG_LAG_ROWS * stride:  # such as trainer_state.json, which is written only with a checkpoint
        return dumped
    return last if has_settled or dumped >= last else last - 1


def _last_step(log: Log) -> int:
    last = 0
    for batch in log.batches():
        last = batch.steps[-1]
    return last


def _checksum(log: Log, last_step: int) -> dict[str, int]:
    """Of each metric's steps and values up to a step."""
    checksums: dict[str, int] = {}
    for batch in log.batches():
        for name, column in batch.values.items():
            known = [
                pair for pair in zip(batch.steps, column, strict=True) if pair[0] <= last_step and pair[1] is not None
            ]
            if known:
                checksums[name] = zlib.crc32(np.array(known, dtype=float).tobytes(), checksums.get(name, 0))
    return checksums


def _seconds_since_written(sources: Sources) -> float:
    paths = [*sources.logs, *(file.path for file in (sources.dump.files() if sources.dump else ()))]
    return max(time.time() - max((path.stat().st_mtime for path in paths if path.exists()), default=time.time()), 0.0)
