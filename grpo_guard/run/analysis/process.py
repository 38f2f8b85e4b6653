"""The analysis process's two threads: one listens and judges each new round at once, and one works through the tasks.

So a finding never waits for the disk. The process ends when the trainer closes the pipe or dies.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from typing import IO

from grpo_guard._core.faults import FaultLog
from grpo_guard.detect.rollout_judge import RolloutJudge
from grpo_guard.run.analysis.dispatcher import Dispatcher
from grpo_guard.run.analysis.messages import (
    GREETING,
    Finish,
    JobResult,
    Opening,
    Outbox,
    Progress,
    Reading,
    ReadRequest,
    received,
)
from grpo_guard.run.backlog import MEBIBYTE
from grpo_guard.run.parcel import Parcel
from grpo_guard.store.claim import ORPHAN_SECONDS

# With this much text waiting, or this long after the run's end, rounds are stored without being ranked for audits.
HURRY_BYTES = 16 * MEBIBYTE
HURRY_SECONDS = 20.0
TICK_SECONDS = 0.25
# The listener takes the interpreter lock dozens of times for a round. The default of 5 ms each would make it late.
_SWITCH_SECONDS = 0.0005
# A process that uses this share of a core is working, also if one task takes long.
_BUSY_SHARE = 0.05
_WATCH_SECONDS = 1.0


def main() -> None:
    """The entry point of the analysis process. It serves its stdin and stdout, and never returns."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # nothing that a library prints may get among the replies
    for ignored in (signal.SIGINT, signal.SIGTERM):  # a scheduler sends them to all, and the trainer then needs us
        signal.signal(ignored, signal.SIG_IGN)
    threading.excepthook = lambda failure: _die(failure.exc_value)
    sys.meta_path.insert(0, _NoPandas())
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        serve(os.fdopen(0, "rb"), replies, is_own_process=True)
    except BaseException as error:  # noqa: BLE001
        _die(error)
    os._exit(0)  # an orderly exit would wait for the listener's hold on its pipe


class _NoPandas:
    """Keeps Arrow from loading pandas, which takes a third of a second and 40 MB, and is never used here."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("The analysis process does without pandas.", name=name)


def _die(error: BaseException | None) -> None:
    """End the process, which is of no use without either thread. The trainer quotes the last line printed."""
    traceback.print_exception(error)
    sys.stderr.flush()
    os._exit(1)


def serve(requests: IO[bytes], replies: IO[bytes], *, is_own_process: bool = False) -> None:
    """Do one run's tasks until the requests end."""
    messages = received(requests)
    opening = next(messages, None)
    if not isinstance(opening, Opening):
        return
    replies.write(b"\n" + GREETING)
    outbox = Outbox(replies)
    faults = FaultLog(is_quiet=True)
    inbox = _Inbox()
    dispatcher = Dispatcher(outbox)
    listener = _Listener(opening, inbox, outbox, dispatcher, faults)
    threading.Thread(target=listener.listen, args=(messages,), name="grpo-guard-listener", daemon=True).start()
    if is_own_process:
        threading.Thread(target=_watch, args=(inbox, outbox), daemon=True).start()
    outbox.send()

    from grpo_guard.run.analysis.text_recorder import TextRecorder  # only now, so that the first round need not wait

    def report_progress(*, done: bool = False, result: object = None) -> None:
        marks, study_findings = recorder.take_marks(), recorder.take_study_findings()
        outbox.send(
            Progress(done, result, faults.take_new(), faults.take_losses(), recorder.text_weight, marks, study_findings)
        )

    recorder = TextRecorder(opening, dispatcher.dispatch, faults)
    report_progress()
    while not inbox.is_over:
        task = inbox.take(TICK_SECONDS)
        if not recorder.has_folder:
            recorder.release()
            recorder = TextRecorder(opening, dispatcher.dispatch, faults)
        if task is not None:
            report_progress(done=True, result=recorder.do(task, hurry=inbox.calls_for_hurry()))
        recorder.refresh(is_idle=task is None)
        if faults.has_new():
            report_progress()
    recorder.close()


class _Inbox:
    """The tasks that wait. The trainer bounds them, as it holds each until it is done."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tasks: deque[object] = deque()
        self._rounds = 0
        self._size = 0
        self._run_ended_at: float | None = None
        self.closed_at: float | None = None

    @property
    def is_over(self) -> bool:
        return self.closed_at is not None and not self._tasks

    def put(self, task: object) -> None:
        with self._changed:
            self._tasks.append(task)
            self._count(task, 1)
            if isinstance(task, Finish):
                self._run_ended_at = time.monotonic()
            self._changed.notify()

    def take(self, seconds: float) -> object:
        """The oldest task, or None if none comes in this time."""
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self.closed_at is not None, seconds)
            task = self._tasks.popleft() if self._tasks else None
            self._count(task, -1)
            return task

    def close(self) -> None:
        with self._changed:
            self.closed_at = self.closed_at or time.monotonic()
            self._changed.notify()

    def calls_for_hurry(self) -> bool:
        ended_at = self._run_ended_at or self.closed_at
        if ended_at is not None and time.monotonic() - ended_at > HURRY_SECONDS:
            return True
        return self._rounds > 1 and self._size > HURRY_BYTES

    def _count(self, task: object, sign: int) -> None:
        if isinstance(task, Parcel):
            self._rounds += sign
            self._size += sign * task.size


class _Listener:
    """Sorts what the trainer sends, and answers its ReadRequests."""

    def __init__(
        self, opening: Opening, inbox: _Inbox, outbox: Outbox, dispatcher: Dispatcher, faults: FaultLog
    ) -> None:
        self._setup = opening.setup
        self._inbox = inbox
        self._outbox = outbox
        self._dispatcher = dispatcher
        self._faults = faults
        self._requests: dict[int, ReadRequest] = {}  # by round
        self._judge: RolloutJudge | None = None
        self._last: Reading | None = None

    def listen(self, messages: Iterator[object]) -> None:
        for message in messages:
            if isinstance(message, ReadRequest):
                self._requests[message.round_index] = message
                self._answer(message.parcel)
            elif isinstance(message, JobResult):
                self._dispatcher.take(message)
            else:
                self._answer(message)
                self._inbox.put(message)
        self._inbox.close()

    def _answer(self, parcel: object) -> None:
        if not isinstance(parcel, Parcel) or parcel.split != "train" or parcel.index not in self._requests:
            return
        with self._faults.shield("judging a round"):
            self._judge_round(parcel, self._requests.pop(parcel.index))

    def _judge_round(self, parcel: Parcel, request: ReadRequest) -> None:
        judge, last = self._judge, self._last
        self._judge = None  # if this round fails, the next cannot go on from it
        if request.detectors is None:
            if judge is None or last is None or last.round_index != parcel.index - 1:
                return
        elif judge is not None and last is not None and request.detectors == last.detectors:
            judge.end_step()
        else:
            judge = RolloutJudge(pickle.loads(request.detectors), self._setup, self._faults)
        judge.on_round(parcel.masked())
        self._last = Reading(parcel.index, judge.reading(parcel.step), pickle.dumps(judge.detectors()))
        self._judge = judge
        self._outbox.send(self._last)


def _watch(inbox: _Inbox, outbox: Outbox) -> None:
    """Tells the trainer that a long task moves, and ends an orphan whatever it is stuck on."""
    parent = os.getppid()
    used = time.process_time()
    while inbox.closed_at is None or time.monotonic() - inbox.closed_at < ORPHAN_SECONDS:
        time.sleep(_WATCH_SECONDS)
        if os.getppid() != parent:  # a child that native code has forked may hold the pipe open
            inbox.close()
        used, before = time.process_time(), used
        if inbox.closed_at is None and used - before > _BUSY_SHARE * _WATCH_SECONDS:
            outbox.send(Progress(is_open=False))
    os._exit(1)
