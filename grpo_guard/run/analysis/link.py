"""The training process's end of the analysis process: it hands tasks over, and starts a new process if that one dies.

A task stays here until it is reported done. A new process gets all that are not, and so nothing is lost with the old.
"""

import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from grpo_guard._core.faults import OTHER_RECORDS, ROLLOUTS, TEXTS, Fault, FaultLog, Losses
from grpo_guard._core.functions import ScoreFunction
from grpo_guard._core.masking import mask_users_text
from grpo_guard.records import Finding
from grpo_guard.rewards.errands import carry_out
from grpo_guard.run.analysis.messages import (
    JobRequest,
    JobResult,
    Opening,
    Outbox,
    Progress,
    Reading,
    ReadRequest,
    StepTaken,
    Task,
    received,
)
from grpo_guard.run.analysis.workers import Ending, ProcessWorker, ThreadWorker, Worker, greeted
from grpo_guard.run.backlog import MEBIBYTE, Backlog, Entry
from grpo_guard.run.behavior_shares import BehaviorShares
from grpo_guard.run.parcel import Parcel

# Past this, rounds lose their completions, though two may always wait whole.
MAX_TEXT_BYTES = 128 * MEBIBYTE
# Past this much more, they are dropped.
MAX_NUMBER_BYTES = 32 * MEBIBYTE
# What is rare and matters most, such as a finding, has this to itself.
RESERVE_BYTES = 8 * MEBIBYTE
# A process that has done nothing for so long is taken to be deadlocked.
DEADLOCK_SECONDS = 300.0

_WHOLE_ROUNDS = 2
_TASK_BYTES = 2_000  # of a small task, as Python objects
_GATHER_SECONDS = 0.25  # quick steps send the tasks that nobody waits for together
_EXIT_SECONDS = 5.0
# After so many processes that failed to start, a thread does the work.
_FAILED_STARTS = 3
# A round on which so many processes have died loses its text, and after as many again, all of it.
_DEATHS_ON_A_TASK = 3
_FIRST_REST_SECONDS = 0.02  # between a death and the next start. It doubles while no task gets done.
_LONGEST_REST_SECONDS = 5.0


class AnalysisLink:
    """Starts a run's analysis process, and keeps it going until `close`. No method waits unless it says so.

    Args:
        opening: What each process is told first.
        scorers: The user's functions that the process may ask to have called, by name.
        shares: Gets the marks of the user's behaviors.
        faults: Gets the process's own faults and losses too.

    Attributes:
        text_weight: As the process last reported it.
        study_findings: What its last study of the behaviors says of a hack. None before the first.
    """

    def __init__(
        self, opening: Opening, scorers: Mapping[str, ScoreFunction], shares: BehaviorShares, faults: FaultLog
    ) -> None:
        self.text_weight = opening.info.text_weight
        self.study_findings: tuple[Finding, ...] | None = None
        self._opening = opening
        self._scorers = scorers
        self._shares = shares
        self._faults = faults
        self._backlog: Backlog[Task] = Backlog(faults, "The analysis process is behind, or its disk does not answer.")
        self._unsent: deque[Task] = deque()
        self._urgent: list[ReadRequest | JobResult] = []
        self._to_send = threading.Event()
        self._whole_rounds: deque[Entry[Task]] = deque(maxlen=_WHOLE_ROUNDS)  # the newest
        self._worker: Worker | None = None
        self._is_ready = False
        self._has_opened = False  # whether the process has got as far as its tasks
        self._was_deadlocked = False
        self._is_closed = False
        self._killed_at = time.monotonic()
        self._sent_at = 0.0
        self._tasks_done = 0
        self._reading: Reading | None = None
        self._thread = threading.Thread(target=self._supervise, name="grpo-guard-analysis-link", daemon=True)
        self._thread.start()

    def add_round(self, parcel: Parcel, request: ReadRequest | None = None) -> None:
        """Hand a round over. With `request` it is also judged at once, even if there is no room to store its text."""
        with self._backlog.changed:
            waiting = [entry for entry in self._whole_rounds if not entry.is_over]
            if len(waiting) < _WHOLE_ROUNDS or self._backlog.size + parcel.size <= self._text_limit():
                self._whole_rounds.append(self._put(parcel, parcel.size, {ROLLOUTS: parcel.rollouts}, None))
            else:
                self._backlog.drop({TEXTS: parcel.rollouts})
                rest = parcel.without_text()
                self._put(rest, rest.size, _rest_of(rest), MAX_NUMBER_BYTES)
                if request is not None:
                    request = replace(request, parcel=parcel)
            if request is not None:
                self._urgent.append(request)
        self._to_send.set()

    def add(self, task: Task) -> None:
        """Hand over a small record, which is not a round."""
        room = MAX_NUMBER_BYTES
        if not isinstance(task, StepTaken):
            room += RESERVE_BYTES
        self._put(task, 0, {OTHER_RECORDS: 1}, room)

    def send_gathered(self) -> None:
        """Send what `add` has taken, unless that was done a moment ago. A round or a call takes it along anyway."""
        if self._unsent and time.monotonic() - self._sent_at >= _GATHER_SECONDS:
            self._to_send.set()

    def call(self, task: Task, where: str) -> Entry[Task]:
        """Hand a task over and wait for it, but not for ever. The entry says whether it was done, and its result."""
        entry = self._put(task, 0, {}, None)
        self._to_send.set()
        self._backlog.wait_for(entry, where)
        return entry

    def wait_at_most(self, seconds: float, task: Task) -> None:
        """Hand a task over and wait for it. It is no fault if it is not done in this time."""
        entry = self._put(task, 0, {}, None)
        self._to_send.set()
        self._backlog.wait_at_most(entry, seconds)

    def is_ready(self, seconds: float = 0.0) -> bool:
        """Whether a process is listening, or is within this time."""
        with self._backlog.changed:
            return self._backlog.changed.wait_for(lambda: self._is_ready, seconds)

    def reading(self, round_index: int, seconds: float) -> Reading | None:
        """The answer to the ReadRequest for a round, if it comes within this time."""

        def has_come() -> bool:
            return self._reading is not None and self._reading.round_index == round_index

        with self._backlog.changed:
            self._backlog.changed.wait_for(lambda: has_come() or not self._is_ready, seconds)
            # A request that is still unsent is of no more use, and may hold a whole round.
            self._urgent = [message for message in self._urgent if not isinstance(message, ReadRequest)]
            return self._reading if has_come() else None

    def end_deadlock(self) -> None:
        """Have a new process take over from one that has stopped working."""
        worker = self._worker
        seconds_stuck = min(self._backlog.seconds_stuck, time.monotonic() - self._killed_at)
        if worker is not None and seconds_stuck > DEADLOCK_SECONDS:
            self._killed_at = time.monotonic()
            self._was_deadlocked = True
            worker.kill()

    def close(self) -> None:
        """End the process. What it has not done by now is counted as lost."""
        with self._backlog.changed:
            self._is_closed = True
            is_behind = bool(self._backlog.entries)
            self._backlog.abandon()
            self._unsent.clear()
            self._whole_rounds.clear()
        self._to_send.set()
        if not is_behind:
            self._thread.join(_EXIT_SECONDS)
        worker = self._worker
        if worker is not None:
            worker.kill()
            self._thread.join(1.0)

    def _put(self, task: Task, size: int, at_stake: Losses, room: int | None) -> Entry[Task]:
        """Queue a task. `room` is in bytes, beside what the text may take. With None there is always room."""
        with self._backlog.changed:
            limit = None if room is None else self._text_limit() + room
            entry = self._backlog.put(task, size + _TASK_BYTES, at_stake, limit)
            if not entry.is_over:
                self._unsent.append(task)
            return entry

    def _text_limit(self) -> int:
        return max(MAX_TEXT_BYTES, sum(entry.size for entry in self._whole_rounds if not entry.is_over))

    def _supervise(self) -> None:
        """Start one worker after another, until the link is closed or none can be started."""
        failures = 0  # of processes in a row that found by themselves that they cannot start
        idle_deaths = 0  # in a row, with no task done between them
        deaths_on_task = 0
        while not self._is_closed and failures <= _FAILED_STARTS:
            tasks_done = self._tasks_done
            self._has_opened = False
            self._was_deadlocked = False
            try:
                ending = self._run(ProcessWorker() if failures < _FAILED_STARTS else ThreadWorker())
            except Exception as error:  # noqa: BLE001
                ending = Ending(f"It could not be started: {error}", was_killed=False)
            if self._is_closed:
                return
            if self._tasks_done > tasks_done:
                idle_deaths = deaths_on_task = 0
            idle_deaths += 1
            # A process that the system kills, as for its memory, must not be moved into the trainer.
            if self._has_opened or ending.was_killed:
                failures = 0
                fault = Fault("running its analysis process", f"{ending.description} It was started again.")
            else:
                failures += 1
                cure = "If that goes on, a thread does its work, which slows training."
                fault = Fault("starting its analysis process", f"{ending.description} {cure}")
            self._faults.tell(replace(fault, error=mask_users_text(fault.error)))
            if self._has_opened and not self._was_deadlocked:
                deaths_on_task += 1
            if deaths_on_task >= _DEATHS_ON_A_TASK:
                deaths_on_task = 0
                self._lighten_oldest_task()
            self._opening = replace(self._opening, takes_over_audits=idle_deaths < _DEATHS_ON_A_TASK)
            time.sleep(min(_FIRST_REST_SECONDS * 2 ** min(idle_deaths, 10), _LONGEST_REST_SECONDS))
        self._backlog.stop_waiting()

    def _run(self, worker: Worker) -> Ending:
        """Serve one worker until it ends."""
        with self._backlog.changed:
            self._worker = worker
            self._unsent = deque(entry.work for entry in self._backlog.entries)
            self._urgent = []
            wake = self._to_send = threading.Event()  # its own, as the last sender may not have ended yet
            wake.set()
        threading.Thread(target=self._send, args=(worker, wake), name="grpo-guard-analysis-sender", daemon=True).start()
        try:
            self._set_ready(greeted(worker))
            for reply in received(worker.replies):
                self._take(reply, worker)
        finally:
            self._set_ready(False)
            with self._backlog.changed:
                self._worker = None
            self._to_send.set()
            ending = worker.wait()
            worker.replies.close()
        return ending

    def _set_ready(self, is_ready: bool) -> None:
        with self._backlog.changed:
            self._is_ready = is_ready
            self._backlog.changed.notify_all()

    def _send(self, worker: Worker, wake: threading.Event) -> None:
        if hasattr(signal, "pthread_sigmask"):  # a script may have made SIGPIPE fatal again
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        outbox = Outbox(worker.requests)
        messages: list[object] = [self._opening]
        while outbox.send(*messages):
            messages = []
            wake.wait()
            wake.clear()
            with self._backlog.changed:
                if self._is_closed or self._worker is not worker:
                    break
                messages = [*self._urgent, *self._unsent]
                self._urgent = []
                self._unsent.clear()
                self._sent_at = time.monotonic()
        with suppress(OSError):
            worker.requests.close()

    def _take(self, reply: object, worker: Worker) -> None:
        match reply:
            case Progress():
                for fault in reply.faults:
                    self._faults.tell(fault)
                self._faults.lose(reply.lost)
                self._shares.add(reply.marks)
                if reply.study_findings is not None:
                    self.study_findings = reply.study_findings
                self._has_opened |= reply.is_open
                self.text_weight = max(self.text_weight, reply.text_weight)
                with self._backlog.changed:
                    self._backlog.note_progress()
                    if reply.done and self._backlog.entries:
                        self._tasks_done += 1
                        self._backlog.finish(self._backlog.entries[0], reply.result)
            case Reading():
                with self._backlog.changed:
                    self._reading = reply
                    self._backlog.changed.notify_all()
            case JobRequest():
                threading.Thread(target=self._do_job, args=(reply, worker), name="grpo-guard-job", daemon=True).start()

    def _do_job(self, request: JobRequest, worker: Worker) -> None:
        result = carry_out(request.where, pickle.loads(request.job), self._scorers, self._faults)
        with self._backlog.changed:
            if self._worker is worker:
                self._urgent.append(JobResult(request.number, result))
        self._to_send.set()

    def _lighten_oldest_task(self) -> None:
        """Drop the oldest task's text, or else the task. It may be what kills each process, as by its size."""
        with self._backlog.changed:
            if not self._backlog.entries:
                return
            entry = self._backlog.entries[0]
            if isinstance(entry.work, Parcel) and entry.work.has_text:
                entry.work = entry.work.without_text()
                entry.at_stake = _rest_of(entry.work)
                self._faults.lose({TEXTS: entry.work.rollouts})
            else:
                self._faults.lose(entry.at_stake)
                self._backlog.finish(entry, is_done=False)


def _rest_of(parcel: Parcel) -> Losses:
    """What is lost with a round whose text has been counted already. Its rollouts then count only once."""
    return {ROLLOUTS: parcel.rollouts, TEXTS: -parcel.rollouts}
