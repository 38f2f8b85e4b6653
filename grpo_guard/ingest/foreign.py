"""A run that the guard did not watch: its log, its dump, or both.

A log and a dump in one folder are joined by their steps. If the user names only one, the other is looked for beside
it, and is joined only if their rewards agree. A dump without steps is never joined.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from grpo_guard.ingest.dumps.dump import Dump
from grpo_guard.ingest.following import Rewritten
from grpo_guard.ingest.joining import Fit, Joiner, fit_of
from grpo_guard.ingest.log_feed import LogFeed
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.ingest.run_log import Keeps, Log, Records, Rollouts
from grpo_guard.ingest.sources import Sources, find_sources
from grpo_guard.ingest.tracked_runs import tracker_of
from grpo_guard.records import Round, Setup, StepMetrics
from grpo_guard.stats.columns import Columns, in_batches


@dataclass(frozen=True)
class Pair:
    """A dump, and the log of its run if there is one."""

    dump: Dump
    log: Log | None = None
    logged: Mapping[int, StepMetrics] = field(default_factory=dict)  # the log's rows by their step
    fit: Fit = field(default_factory=Fit)


class ForeignRun:
    """Reads a path that is no run folder.

    Args:
        path: A log, a dump, a folder with either or both, or the path of a run at W&B.
        wanted: One of several runs in a file.
        names: The user's.
        prefers_dump: Whether to keep a folder's dump, and not its log, if the two cannot be joined.

    Attributes:
        sources: Its files, as they were last found.
        is_half_read: Whether an error came in the middle of a file, so that reading cannot go on from there.
    """

    def __init__(self, path: Path, wanted: str | None, names: NameMap, prefers_dump: bool = False) -> None:
        self.sources = Sources()
        self.is_half_read = False
        self._path = path
        self._wanted = wanted
        self._names = names
        self._prefers_dump = prefers_dump
        self._feed = LogFeed(path, names, wanted)
        self._tracker = tracker_of(path, names)
        self._dump: Dump | None = None
        self._problems: dict[str, str] = {}  # why the "log" or the "dump" that was only found beside it is not read
        self._given_up: set[str] = set()  # those of the two that failed in the middle, and are not read again

    def read(self) -> Log:
        """The whole run. Raises LogError."""
        self.find()
        log, _ = self.read_log(follows=False, to_the_end=True)
        self.read_dump(log, follows=False, to_the_end=True)
        pair = self.paired(log)
        if not isinstance(pair, Pair):
            return pair
        whole: list[Joiner] = []  # one that has given every record, and so has the steps

        def records(keeps: Keeps | None = None) -> Iterator[Round | StepMetrics]:
            joiner = Joiner(pair.dump, pair.fit)
            yield from joiner.records(pair.logged, math.inf, keeps)
            if keeps is None:
                whole[:] = [joiner]

        def steps() -> Iterator[StepMetrics]:
            if not whole:
                for _ in records():
                    pass
            return iter(whole[0].rows)

        return self.joined(pair, records, steps)

    def find(self) -> None:
        """Look for its files, unless there can be no others than those it has."""
        if self._tracker:
            self.sources = self._tracker.sources()
        elif not (self.sources.logs and self.sources.dump) or self._path.is_dir():
            self.sources = find_sources(self._path, self._names)

    def forget_dump(self) -> None:
        """So that it is read again from its start."""
        self._dump = None
        self._given_up.discard("dump")

    def read_log(self, *, follows: bool, to_the_end: bool) -> tuple[Log | None, bool]:
        """The log, and whether it has changed. One that only lies beside the dump may be of anything."""
        sources = self.sources
        if not (sources.logs or self._tracker) or "log" in self._given_up:
            return None, False
        self._problems.pop("log", None)
        was_read = False
        try:
            has_news = self._feed_log(follows=follows, to_the_end=to_the_end)
            was_read = True
            return self._feed.log(), has_news
        except LogError as error:
            is_half_read = not was_read and len(self._feed.store) > 0
            if sources.dump is None or sources.given == "log" or self._tracker:
                self.is_half_read = is_half_read
                raise LogError(sources.hint or str(error)) from None
            if not sources.given and sources.logs != (self._path,):
                self._problems["log"] = f"{sources.logs[0].name} was not read: {error}"
            if is_half_read:
                self._given_up.add("log")
            return None, False

    def _feed_log(self, *, follows: bool, to_the_end: bool) -> bool:
        if self._tracker and not self.sources.logs:
            return self._tracker.read_into(self._feed)
        if follows:
            return self._feed.read_new(self.sources.logs, to_the_end=to_the_end)
        self._feed.read_whole(self.sources.logs)
        return True

    def read_dump(self, log: Log | None, *, follows: bool, to_the_end: bool) -> bool:
        """Whether the dump has changed. Raises Rewritten if what was read of it no longer holds."""
        source = self.sources.dump
        if source is None and self._tracker and log:
            source = self._tracker.dump(log.name)
        if self._dump and (source is None or source.layouts != self._dump.source.layouts):
            raise Rewritten
        if source is None or "dump" in self._given_up:
            return False
        is_the_run = log is None or self.sources.given == "dump"
        dump = self._dump or Dump(source, self._names, self._wanted if is_the_run else None)
        dump.source = source
        self._problems.pop("dump", None)
        self._dump = None
        try:
            has_news = dump.read(follows=follows, to_the_end=to_the_end)
            dump.interpret(log.steps() if log else ())
        except LogError as error:
            if is_the_run:
                self.is_half_read = dump.has_rollouts
                raise
            self._problems["dump"] = f"The rollouts in {source.name} were not read: {error}"
            if dump.has_rollouts:
                self._given_up.add("dump")
            return False
        self._dump = dump
        return has_news

    def paired(self, log: Log | None) -> Pair | Log:
        """What has been read, without a part that is of another run. A log without a dump is the whole run."""
        dump = self._dump
        missing = self._names.missing()
        if missing:
            known = [*self._feed.store.names, *((*dump.source.layout.taken().values(), *dump.kinds) if dump else ())]
            shown = ", ".join(list(dict.fromkeys(known))[:24])
            raise LogError(f"--map names {missing[0]!r}, which it does not have. It has: {shown}.")
        if dump is None:
            assert log is not None
            return replace(log, notes=(*log.notes, *self._notes()))
        if log is None:
            return Pair(dump)

        logged = {row.step: row for row in log.steps()}
        fit = fit_of(dump, logged) if dump.numbered else Fit()
        # What the user has put into one folder goes together. What only lies beside what they named must show it.
        is_put_together = not self.sources.given and log.numbered and log.steps_are_updates
        if dump.numbered and (is_put_together or fit.agrees):
            return Pair(dump, log, logged, fit)
        if self.sources.given == "dump" or (self._prefers_dump and not self.sources.given):
            dump.interpret(())
            return Pair(dump)
        dump.forget(math.inf)
        note = (
            f"The rollouts in {dump.source.name} were not read, as their steps or rewards are not the log's. "
            "Name them to read them alone."
        )
        return replace(log, notes=(*log.notes, *self._notes(), note))

    def joined(self, pair: Pair, records: Records, steps: Callable[[], Iterator[StepMetrics]]) -> Log:
        """The run of a pair, with these records and steps."""
        dump, log = pair.dump, pair.log
        notes = [*self._notes(), *dump.notes()]
        rollouts = Rollouts(
            records,
            dump.training_size(),
            tuple(dump.roles.checks.values()),
            is_alone=log is None,
            has_text=dump.source.layout.completion is not None,
            has_total=dump.weights is None,
        )

        def batches() -> Iterator[Columns]:
            return in_batches(steps())

        if log is None:
            setup = Setup(dump.source.layout.framework)
            log = Log(self._path, dump.format, steps, batches, dump.numbered, setup=setup)
            return replace(log, notes=tuple(notes), rollouts=rollouts)
        if self.sources.logs and (self.sources.given or self._path.is_dir()):
            name = self.sources.logs[0].name
            notes.insert(0, f"The log {name} and the rollouts in {dump.source.name} were joined by their steps.")
        if pair.fit.overlaps and not pair.fit.agrees:
            notes.append("The dump's rewards are not the log's, so the curves are the log's alone.")
        log = replace(log, format=f"{log.format} and {dump.format}", steps=steps, batches=batches)
        return replace(log, notes=(*log.notes, *notes), rollouts=rollouts)

    def _notes(self) -> list[str]:
        return [*self.sources.notes, *self._problems.values()]
