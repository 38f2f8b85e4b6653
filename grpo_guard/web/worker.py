"""A process for what a reader's pattern or condition sets going. Unlike a thread, it can be ended when that is slow."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_guard._core.errors import InputError

if TYPE_CHECKING:
    from grpo_guard.store.search import Scratch

# Of CPU time, so that a busy machine ends no honest search. One slice of a run takes about a tenth of this.
LIMIT_SECONDS = 10.0
# Where CPU time cannot be limited, the wait for an answer is.
_PATIENCE_SECONDS = None if hasattr(signal, "setitimer") else 120.0
# Training comes first where both want the CPU.
_NICENESS = 5


class Worker:
    """Calls the functions of one module in a process of its own, one at a time. It starts again after a death.

    Args:
        module: Its name. Only the worker imports it, which keeps its libraries out of the server.
        scratch: The folder for its temporary files.
    """

    def __init__(self, module: str, scratch: Path) -> None:
        self._module = module
        self._scratch = scratch
        self._lock = threading.Lock()
        self._running: tuple[BaseProcess, Connection] | None = None

    def start(self) -> None:
        """Have it load its libraries, if it has not, before the first question comes."""
        if self._running is None:
            with self._lock:
                self._connection()

    def ask(self, function: str, *arguments: object) -> Any:
        """What the function returns. Its InputError is raised here, and so is one for a search that was too slow."""
        with self._lock:
            connection = self._connection()
            try:
                connection.send((function, arguments))
                if not connection.poll(_PATIENCE_SECONDS):
                    raise EOFError
                answer, error = connection.recv()
            except (EOFError, OSError):
                self.close()
                raise InputError(
                    "That took too long, and was stopped. Simplify the pattern or the condition, or choose fewer steps."
                ) from None
        if error is not None:
            raise InputError(error)
        return answer

    def close(self) -> None:
        """End the process, whatever it is doing."""
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].join()

    def _connection(self) -> Connection:
        if self._running is None or not self._running[0].is_alive():
            context = multiprocessing.get_context("spawn")  # a fork would copy the server's threads' locks
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._module, theirs, self._scratch), daemon=True)
            process.start()
            theirs.close()
            self._running = (process, ours)
        return self._running[1]


@contextmanager
def time_limit() -> Iterator[None]:
    """Within a worker: the system ends the process once this has used LIMIT_SECONDS, even inside a library."""
    if _PATIENCE_SECONDS is not None:
        yield
        return
    signal.setitimer(signal.ITIMER_PROF, LIMIT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@cache
def scratch() -> "Scratch":
    """Within a worker: where it keeps what it has converted."""
    from grpo_guard.store.search import Scratch

    return Scratch(Path(tempfile.mkdtemp()))


def _serve(module_name: str, connection: Connection, scratch_folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle
    tempfile.tempdir = str(scratch_folder)
    module = import_module(module_name)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    while True:
        try:
            name, arguments = connection.recv()
            connection.send(_outcome(getattr(module, name), arguments))
        except (EOFError, OSError):  # the server is gone
            return


def _outcome(function: Callable[..., object], arguments: tuple[object, ...]) -> tuple[object, str | None]:
    try:
        return function(*arguments), None
    except (InputError, OSError) as error:
        return None, str(error)
    except Exception as error:  # noqa: BLE001
        return None, f"The viewer failed: {type(error).__name__}: {error}"
