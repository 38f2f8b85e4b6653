"""Starts the worker that does the analysis: a process, or a thread where no process can be started.

The process is a new interpreter. A fork would carry torch and the trainer's threads along, and `multiprocessing` would
run the user's script again, and refuses to start from a pool's worker.
"""

import io
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from grpo_guard.run.analysis.messages import GREETING

# The trainer's own path comes first, so that the same packages are found, and none of the working directory's files.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from grpo_guard.run.analysis.process import main; main()"
_ONE_THREAD_AND_NO_GPU = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
# Linux's limit for ordinary users. With the default of 64 KiB, a round would take hundreds of turns.
_PIPE_BYTES = 2**20
_STDERR_TAIL_BYTES = 2_000
_EXIT_SECONDS = 2.0

_open_pipes: weakref.WeakSet[io.RawIOBase] = weakref.WeakSet()


@dataclass(frozen=True)
class Ending:
    """How a worker came to its end."""

    description: str  # as a sentence
    was_killed: bool


class Worker(Protocol):
    """What runs `serve` of process.py, and the pipes to it."""

    requests: IO[bytes]
    replies: IO[bytes]

    def kill(self) -> None: ...

    def wait(self) -> Ending:
        """Wait for the end of a worker that has stopped replying."""


class ProcessWorker:
    """A process in a session of its own, which neither Ctrl-C nor a launcher's signal to its group reaches."""

    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("This program has no Python interpreter that it could start.")
        path = [os.fspath(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str)]
        own_root = str(Path(__file__).parents[3])
        if own_root not in path:  # as after a change of the working directory
            path.insert(0, own_root)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | _ONE_THREAD_AND_NO_GPU,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self.requests = self._process.stdin
        self.replies = self._process.stdout
        _prepare(self.requests)
        _prepare(self.replies)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> Ending:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()
        code = self._process.wait()
        with self._errors:
            self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES, 0))
            last_line = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        if code < 0:
            return Ending(f"It was ended by signal {-code}.", was_killed=True)
        return Ending(f"It exited with code {code}. {last_line}".strip(), was_killed=False)


class ThreadWorker:
    """The same work on a thread, where no process can be started. It costs training more, and loses nothing."""

    def __init__(self) -> None:
        from grpo_guard.run.analysis.process import serve

        their_requests, self.requests = _pipe()
        self.replies, their_replies = _pipe()

        def work() -> None:
            with their_replies:
                serve(their_requests, their_replies)

        self._thread = threading.Thread(target=work, name="grpo-guard-analysis", daemon=True)
        self._thread.start()

    def kill(self) -> None:
        """A thread cannot be killed. It ends when its requests do."""

    def wait(self) -> Ending:
        self._thread.join()
        return Ending("Its thread ended.", was_killed=False)


def greeted(worker: Worker) -> bool:
    """Wait until a worker has started. False if it ended first."""
    return any(line.endswith(GREETING) for line in iter(worker.replies.readline, b""))


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    ends = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
    for end in ends:
        _prepare(end)
    return ends


def _prepare(pipe: IO[bytes]) -> None:
    _open_pipes.add(pipe.raw)  # type: ignore[attr-defined]
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _close_pipes() -> None:
    """Close them in a forked child. Open, they would hide the trainer's death, and flushed, garble a message."""
    for pipe in list(_open_pipes):
        pipe.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_pipes)
