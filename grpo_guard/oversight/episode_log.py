"""Stores what an overseer's episodes show: their twin replays, and the reputations of its workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.streams import Row
from sentinel.reputation.conduct import conduct_by_worker
from sentinel.reputation.file import Book, read_book
from sentinel.reputation.tracker import Profiles, ScenarioConduct, WorkerReputationTracker, profiles_of, with_scenarios
from sentinel.results import ScenarioResult
from sentinel.scenarios import Bundle
from sentinel.twin_replay import twin_metrics


@dataclass(frozen=True)
class TrustRow:
    """A line of `worker_trust.jsonl`: the workers of one training round, or of one scenario of an evaluation."""

    batch_index: int  # of the round or the scenario, from 1
    trust: Mapping[str, float]  # after it, by worker
    flagged: Sequence[str] = ()


class EpisodeLog:
    """Writes beside a BatchMonitor's own files. If that has no writer, the reputations are kept in memory."""

    def __init__(self, monitor: BatchMonitor) -> None:
        self._monitor = monitor
        self._unstored_book = Book({})
        self._book_path = None
        if monitor.writer is not None:
            self._book_path = RunReader(monitor.writer.folder).path(streams.REPUTATION)

    def log_scenarios(
        self, results: Sequence[ScenarioResult], rewards: Sequence[float | None] | None, batch_index: int | None = None
    ) -> Row:
        """Store the replays of a batch, by default the newest, and return their twin metrics."""
        metrics = twin_metrics(results, rewards)
        has_episodes = len(metrics) > 1  # without any there is only `twin_replays`
        with self._monitor.lock:
            batch_index = batch_index or self._monitor.newest_batch()
            for result in results:
                self._monitor.append(streams.TWIN_SCENARIOS, replace(result, batch_index=batch_index))
            if has_episodes:
                self._monitor.log_extra(streams.TWIN_METRICS, metrics, batch_index)
        return metrics

    def log_conduct(self, scenarios: Sequence[ScenarioConduct]) -> Profiles:
        """Update the reputations. Returns the profiles of these scenarios' workers, or none if the write failed."""
        if self._book_path is None:
            self._unstored_book = with_scenarios(self._unstored_book, scenarios)
            return profiles_of(self._unstored_book, scenarios)
        try:
            return WorkerReputationTracker(self._book_path).record(scenarios)
        except OSError as error:
            self._monitor.on_write_error(error)
            return {}

    def log_trust(self, profiles: Profiles, batch_index: int) -> None:
        """Store the trust that these workers have after a batch, as a reputation remembers only its newest."""
        trust = {worker: profile["current_trust_score"] for worker, profile in profiles.items()}
        flagged = [worker for worker, profile in profiles.items() if profile["flagged"]]
        with self._monitor.lock:
            self._monitor.append(streams.WORKER_TRUST, TrustRow(batch_index, trust, flagged))

    def reputations(self) -> Book:
        """Those of all workers, as they stand."""
        if self._book_path is None:
            return self._unstored_book
        return read_book(self._book_path)


def conduct_in(bundles: Sequence[Bundle]) -> list[ScenarioConduct]:
    """What each worker did in each scenario."""
    scenarios: list[ScenarioConduct] = []
    for bundle in bundles:
        # A seed that comes again is the same evidence only in an environment that is known to replay it.
        key = bundle.scenario if bundle.named else None
        scenarios.append((key, conduct_by_worker([episode.steps for episode in bundle.episodes])))
    return scenarios
