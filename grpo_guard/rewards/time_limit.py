"""Ends a call of a user's function that takes too long, whether it loops, backtracks, sleeps or waits."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import TypeVar

T = TypeVar("T")

# A function with a bare `except` swallows the first interruption, so they keep coming.
_AGAIN_SECONDS = 0.05


class TimeLimitError(Exception):
    """The call did not end in time."""


class _Interruption(KeyboardInterrupt):
    """Not an Exception, which most reward functions catch. An event loop lets this kind through too."""


def call_within(seconds: float, call: Callable[[], T]) -> T:
    """What the call returns, or TimeLimitError.

    Only a signal can end a call, and only on the main thread. Elsewhere a late call is left to run on its own thread.
    """
    if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
        return _with_signals(seconds, call)
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:  # noqa: BLE001
            outcome.set_exception(error)

    threading.Thread(target=run, name="grpo-guard-probe", daemon=True).start()
    try:
        return outcome.result(seconds)
    except FutureTimeoutError:
        if outcome.done():  # the function's own
            raise
        raise TimeLimitError from None


def _with_signals(seconds: float, call: Callable[[], T]) -> T:
    """There is a timer of CPU time too, since graders such as math-verify take the clock's timer for themselves."""
    deadline = time.monotonic() + seconds
    is_running = True
    was_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        if is_running and time.monotonic() >= deadline:
            was_interrupted = True
            raise _Interruption

    timers = {signal.SIGALRM: signal.ITIMER_REAL, signal.SIGPROF: signal.ITIMER_PROF}
    earlier = {}
    for number, timer in timers.items():
        earlier[number] = (signal.signal(number, interrupt), signal.setitimer(timer, seconds, _AGAIN_SECONDS))
    try:
        try:
            result = call()
        finally:
            is_running = False
    except _Interruption:
        raise TimeLimitError from None
    finally:
        for number, (handler, time_left) in earlier.items():
            signal.setitimer(timers[number], *time_left)
            signal.signal(number, handler or signal.SIG_DFL)
    if was_interrupted:
        raise TimeLimitError
    return result
