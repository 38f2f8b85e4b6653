"""Lets the report say that a run was ended by SIGTERM, as schedulers and torchrun end them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_callbacks: list[Callable[[], None]] = []


@contextmanager
def on_sigterm(callback: Callable[[], None]) -> Iterator[None]:
    """Run `callback` and then die of the signal as usual. A handler of the user's own is left in charge."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    _callbacks.append(callback)
    signal.signal(signal.SIGTERM, _report_and_die)
    try:
        yield
    finally:
        _restore_default()


def _report_and_die(signal_number: int, frame: FrameType | None) -> None:
    callbacks = list(_callbacks)
    _restore_default()
    try:
        for callback in callbacks:
            callback()
    finally:
        signal.raise_signal(signal_number)


def _restore_default() -> None:
    _callbacks.clear()
    if signal.getsignal(signal.SIGTERM) is _report_and_die:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


# Reward functions fork workers and end them with SIGTERM. Those must die at once, and close no run.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_default)
