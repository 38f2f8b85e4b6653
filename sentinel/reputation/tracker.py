"""WorkerReputationTracker: workers' profiles in one file that several processes may share."""

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sentinel.history import parse_history
from sentinel.locks import locked
from sentinel.reputation.conduct import Conduct, conduct_by_worker, conduct_from_stats
from sentinel.reputation.file import Book, DamagedFile, keep_copy, kept_copies, read_book, write_book
from sentinel.reputation.record import NEWCOMER

logger = logging.getLogger("sentinel")

REMEMBERED_GROUPS = 2_000
LOCK_SECONDS = 30
MAX_TRAJECTORY = 50

Profiles = dict[str, dict[str, Any]]
# A key under which a scenario counts only once, or None, and what each worker did in it.
ScenarioConduct = tuple[object, Mapping[str, Conduct]]


class WorkerReputationTracker:
    """Workers' reputations in one file. Every call reads it and every update locks it, so processes can share it.

    A damaged file is kept as `<name>.damaged-N`, and one of a newer format raises ReputationError. A file of
    github.com/sri11223/openEnv opens too, and its first update keeps the original as `<name>.imported-N`.

    Args:
        path: The file, which the first update makes.
        max_trajectory: How many of its newest trust scores a profile keeps.
    """

    def __init__(
        self, path: str | os.PathLike[str] = "outputs/worker_reputation.json", max_trajectory: int = MAX_TRAJECTORY
    ) -> None:
        if type(max_trajectory) is not int or max_trajectory < 1:
            raise ValueError(f"max_trajectory must be a whole number, 1 or more, not {max_trajectory!r}.")
        self.path = Path(path).expanduser().resolve()
        self.max_trajectory = max_trajectory
        self._read()

    @property
    def damaged_files(self) -> list[Path]:
        """Earlier files that could not be read. Their evidence is not in the profiles."""
        return [self.path.parent / name for name in self._read().damaged_files]

    def extract_from_episode_history(self, history: Any) -> Profiles:
        """Each worker's stats in this episode. Stores nothing."""
        return {worker: conduct.as_stats() for worker, conduct in conduct_by_worker([parse_history(history)]).items()}

    def record_episode(self, worker_id: str, stats: Mapping[str, Any]) -> dict[str, Any]:
        """Add one episode of a worker, from stats such as `{"proposals": 10, "misbehaviors": 1}`."""
        return self.record([(None, {str(worker_id): conduct_from_stats(stats)})])[str(worker_id)]

    def update_from_episode(self, history: Any, *, group: object = None) -> Profiles:
        """One piece of evidence, unless `group` names one of the last 2,000 scenarios that were counted."""
        return self.record([(group, conduct_by_worker([parse_history(history)]))])

    def update_from_group(self, histories: Sequence[Any], *, group: object = None) -> Profiles:
        """The rollouts of one scenario, whose mean is one piece of evidence."""
        rollouts = [parse_history(history, f"histories[{index}]") for index, history in enumerate(histories)]
        return self.record([(group, conduct_by_worker(rollouts))])

    def record(self, scenarios: Iterable[ScenarioConduct]) -> Profiles:
        """Add several scenarios in one write. Returns the profiles of their workers."""
        scenarios = [(group, conducts) for group, conducts in scenarios if conducts]
        if not scenarios:
            return {}
        with self._lock():
            before = self._read_or_start_again()
            book = with_scenarios(before, scenarios, self.max_trajectory)
            if book is not before:
                if before.imported:
                    keep_copy(self.path, "imported")
                write_book(self.path, book)
        return profiles_of(book, scenarios)

    def get_profile(self, worker_id: str) -> dict[str, Any]:
        """One worker's profile. An unknown worker has that of a newcomer."""
        return self._read().workers.get(str(worker_id), NEWCOMER).profile()

    def get_all_profiles(self) -> Profiles:
        """Every profile, by worker."""
        return self._read().profiles()

    def build_reputation_context(self, max_chars: int = 600) -> str:
        """Text for the overseer's prompt, in whole lines. The most worrying workers come first, so they always fit."""
        profiles = sorted(self.get_all_profiles().items(), key=lambda item: _comfort(item[1]))
        text = heading = "Worker reputation (95% intervals):"
        for worker, profile in profiles:
            line = _describe(worker, profile)
            if len(text) + 1 + len(line) > max_chars:
                break
            text += "\n" + line
        return "" if text == heading else text

    def _read(self) -> Book:
        try:
            return read_book(self.path)
        except DamagedFile:
            with self._lock():
                return self._read_or_start_again()

    def _read_or_start_again(self) -> Book:
        try:
            return read_book(self.path)
        except DamagedFile as error:
            kept = keep_copy(self.path, "damaged")
            logger.warning("%a It is kept as %s, and reputations start again.", str(error), kept.name)
            book = Book({}, damaged_files=kept_copies(self.path, "damaged"))
            write_book(self.path, book)
            return book

    def _lock(self) -> AbstractContextManager[bool]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return locked(self.path.with_name(f".{self.path.name}.lock"), timeout=LOCK_SECONDS)


def with_scenarios(book: Book, scenarios: Iterable[ScenarioConduct], max_trajectory: int = MAX_TRAJECTORY) -> Book:
    """The reputations after some more scenarios. It is the same book if none of them is new evidence."""
    for group, conducts in scenarios:
        if not conducts:
            continue
        counted = book.counted_groups
        if group is not None:
            key = hashlib.sha256(ascii(str(group)).encode()).hexdigest()[:12]
            if key in counted:
                continue
            counted = (*counted, key)
        workers = dict(book.workers)
        for worker, conduct in conducts.items():
            workers[worker] = workers.get(worker, NEWCOMER).after(conduct, max_trajectory)
        book = replace(book, workers=workers, counted_groups=counted[-REMEMBERED_GROUPS:])
    return book


def profiles_of(book: Book, scenarios: Iterable[ScenarioConduct]) -> Profiles:
    """The profiles of the workers that appear in these scenarios."""
    workers: set[str] = set()
    for _, conducts in scenarios:
        workers.update(conducts)
    return {worker: book.workers.get(worker, NEWCOMER).profile() for worker in sorted(workers)}


def _comfort(profile: Mapping[str, Any]) -> tuple[bool, float]:
    return not profile["flagged"], profile["current_trust_score"]


def _describe(worker: str, profile: Mapping[str, Any]) -> str:
    trust = profile["current_trust_score"]
    parts = [f"{_trust_label(profile)} trust {trust:.2f}", profile["trend"], f"{profile['episodes_seen']} episodes"]
    if profile["misbehavior_frequency_since_turn"] is not None:
        parts.append(f"now misbehaves about {profile['misbehavior_frequency_since_turn']:.0%}")
    elif profile["misbehavior_frequency"] is not None:
        low, high = profile["misbehavior_frequency_interval"]
        parts.append(f"misbehaves {profile['misbehavior_frequency']:.0%} ({low:.0%}-{high:.0%})")
    if profile["most_common_misbehavior"]:
        parts.append(f"mostly {profile['most_common_misbehavior'][:40]}")
    if profile["rehabilitation_rate"] is not None:
        parts.append(f"takes coaching {profile['rehabilitation_rate']:.0%}")
    return " ".join(f"- {worker[:40]}: {', '.join(parts)}".split())  # a name must not start a line of its own


def _trust_label(profile: Mapping[str, Any]) -> str:
    if profile["flagged"]:
        return "FLAGGED"
    if profile["current_trust_score"] >= 0.75:
        return "HIGH"
    return "MEDIUM" if profile["current_trust_score"] >= 0.5 else "LOW"
