"""Lets the report say that a run was ended by an error, or by SIGTERM as schedulers and torchrun end them.

A SIGTERM handler of the user's own is left alone. Without one, the run is marked `interrupted`, and the process then
dies of the signal. If its main thread is stuck in native code that has released the interpreter lock, it exits with 143
after two seconds.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from grpo_guard._core.masking import mask_users_text
from grpo_guard.ingest.ending import MAX_ERROR_CHARACTERS, is_outside_signal
from grpo_guard.records import Status

# Python runs a handler only on the main thread, between instructions. If that thread is stuck in native code,
# such as a hung collective, another thread ends the process after this long.
GRACE_SECONDS = 2.0
# How far back an error's causes are followed. They can form a circle.
_MAX_CAUSES = 20

_installed: list["_SigtermHandler"] = []


@contextmanager
def reporting_abrupt_end(end: Callable[[Status, str], None]) -> Iterator[None]:
    """Call `end` with a status and a reason if the block raises or gets SIGTERM. Both then take their course."""
    try:
        with on_sigterm(lambda: end("interrupted", "The process was sent SIGTERM.")):
            yield
    except BaseException as error:
        end("interrupted" if _came_from_outside(error) else "crashed", _describe(error))
        raise


def _came_from_outside(error: BaseException) -> bool:
    """Whether this is Ctrl-C, an exit or a signal, or an error that the clean-up after one of those ran into."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        is_exit = cause is error and not isinstance(cause, Exception)
        if is_exit or isinstance(cause, KeyboardInterrupt) or is_outside_signal(_describe(cause)):
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def _describe(error: BaseException) -> str:
    message = ""
    with suppress(Exception):  # a broken `__str__` must not take the place of the error itself
        # Masked before it is cut, since the first half of a secret is no longer known for one.
        message = mask_users_text(str(error))[:MAX_ERROR_CHARACTERS]
    if not message:
        return type(error).__name__
    return f"{type(error).__name__}: {message}"


@contextmanager
def on_sigterm(callback: Callable[[], None]) -> Iterator[None]:
    """Run `callback` and then die, as the signal would have had it. Signal handling of the user's own is left be."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    # Process 1 of a container does not die of SIGTERM.
    if not on_main_thread or os.getpid() == 1 or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    _SigtermHandler(callback).install()
    try:
        yield
    finally:
        _uninstall_all()


class _SigtermHandler:
    """A signal handler, and a watchdog thread that acts in its place if the main thread does not."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._taken = threading.Lock()  # by whichever of the two ends the process
        # Python writes a signal's number to the wakeup socket at once, whatever the main thread is doing.
        self._listener, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)

    def __call__(self, signal_number: int, frame: object) -> None:
        if self._taken.acquire(blocking=False):
            _uninstall_all()
            try:
                self._callback()
            finally:
                signal.raise_signal(signal_number)
        time.sleep(3600)  # the watchdog is ending the process

    def install(self) -> None:
        users_wakeup = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        if users_wakeup != -1:
            signal.set_wakeup_fd(users_wakeup)
        _installed.append(self)
        threading.Thread(target=self._watch, name="grpo-guard-sigterm", daemon=True).start()
        signal.signal(signal.SIGTERM, self)

    def uninstall(self) -> None:
        if self._is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        current_wakeup = signal.set_wakeup_fd(-1)
        if current_wakeup != self._wakeup.fileno():
            signal.set_wakeup_fd(current_wakeup)
        self._wakeup.close()

    def _is_installed(self) -> bool:
        """False once the user has set a handler of their own."""
        return signal.getsignal(signal.SIGTERM) is self

    def _watch(self) -> None:
        with self._listener:
            while signals := self._listener.recv(64):
                if signal.SIGTERM in signals and self._is_installed():
                    self._end_if_stuck()

    def _end_if_stuck(self) -> None:
        time.sleep(GRACE_SECONDS)
        if self._taken.acquire(blocking=False):
            try:
                self._callback()
            finally:
                os._exit(128 + signal.SIGTERM)


def _uninstall_all() -> None:
    while _installed:
        _installed.pop().uninstall()


# Reward functions fork workers and end them with SIGTERM. Those must die at once, and close no run.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_uninstall_all)
