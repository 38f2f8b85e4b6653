"""Sends work that needs the user's own code back to the training process, which gives each job a thread."""

import pickle
from concurrent.futures import Future
from itertools import count
from typing import Any

from grpo_guard.rewards.errands import Job
from grpo_guard.run.analysis.messages import JobRequest, JobResult, Outbox


class Dispatcher:
    """Starts jobs, and hands out their results."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._numbers = count()
        self._awaited: dict[int, Future[Any]] = {}

    def dispatch(self, where: str, job: Job) -> Future[Any]:
        request = JobRequest(next(self._numbers), where, pickle.dumps(job))
        future = self._awaited[request.number] = Future()
        self._outbox.send(request)
        return future

    def take(self, answer: JobResult) -> None:
        self._awaited.pop(answer.number).set_result(answer.result)
