"""What every caller of a user's function needs: it may be async, may call `exit()`, and may print."""

import asyncio
import os
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path

# Long for a judge model, and short of the ten minutes after which NCCL gives up on a rank.
ASYNC_SECONDS = 300.0

_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = f"{Path(asyncio.__file__).parents[1]}{os.sep}"
_STDOUT, _STDERR = 1, 2


def ignore(*args: object, **kwargs: object) -> None:
    """Stands in for TRL's `log_extra` and `log_metric`."""


async def in_time(scores: Awaitable[object]) -> object:
    """What an async function returns, or TimeoutError."""
    try:
        return await asyncio.wait_for(_awaited(scores), ASYNC_SECONDS)
    except asyncio.TimeoutError as error:
        raise TimeoutError(str(error) or f"It timed out; the guard waits {ASYNC_SECONDS:g} s at most.") from None


async def _awaited(scores: Awaitable[object]) -> object:
    with exit_as_error():  # or it would end the event loop
        return await scores


@contextmanager
def exit_as_error() -> Iterator[None]:
    """A verifier that runs a completion's code will meet `exit()`. That of a signal handler must still end the run."""
    try:
        yield
    except SystemExit as error:
        if _came_from_signal_handler(error):
            raise
        ended = RuntimeError(f"It tried to end the process, with exit({error.code!r}).")
        raise ended.with_traceback(error.__traceback__) from None


def _came_from_signal_handler(error: BaseException) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


@cache
def own_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, on its own thread, as a notebook's main thread already runs a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpo-guard-checks", daemon=True).start()
    return loop


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Keeps a command's own output clear of what a user's code prints, and of what the programs that it starts do."""
    own = sys.stdout
    own.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        own.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def describe_error(error: BaseException) -> str:
    """An error of a user's code, with the last line that it passed in the file where it entered that code."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_plumbing(frame.filename)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    if not own:
        return text
    return f"{text} ({Path(own[-1].filename).name}, line {own[-1].lineno})"


def _is_plumbing(file: str) -> bool:
    """Whether a file is ours or Python's own."""
    is_standard = file.startswith(("<frozen", _STANDARD_LIBRARY)) and "site-packages" not in file
    return is_standard or file.startswith(_OUR_FOLDER)
