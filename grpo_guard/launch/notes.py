"""A file in which the command's processes note what they guarded, and the message at the end if that was nothing.

Run as a script, this waits for the command's end. It is for a command that cannot speak for itself, such as a shell
script or one that is killed.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

VARIABLE = "GRPO_GUARD_NOTES"

# Any other line of the file is a sentence that says why a trainer was not guarded.
GUARDED = "guarded"
TRAINER_IMPORTED = "imported"

_NEVER_TRAINED = "The command imported transformers' Trainer, but never called train() on one."
_NEVER_IMPORTED = (
    "No process on this machine was seen to import transformers' Trainer. The guard cannot reach a Python that "
    "starts with -I, -E or -S, or in a container, or after PYTHONPATH was overwritten. "
    "For any other trainer, use `grpo-guard watch` on its log."
)


def say(text: str) -> None:
    """Write to stderr, which may be closed."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            sys.stderr.write(f"{text}\n")
            sys.stderr.flush()


def leave(note: str) -> None:
    """Add a line. On another machine, or after the command's end, there is no file and nothing happens."""
    with suppress(OSError):
        descriptor = os.open(os.environ.get(VARIABLE, ""), os.O_WRONLY | os.O_APPEND)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(" ".join(note.split()) + "\n")


def left_alone(trainer: object) -> str:
    """The note for a trainer that has no need of the guard, such as SFT's."""
    return f"{type(trainer).__name__} was left alone, as it does not train on rewards."


def tell_if_unguarded() -> None:
    """Say so if nothing was guarded, and why. This removes the file, so it is said once."""
    path = Path(os.environ.get(VARIABLE, ""))
    try:
        notes = path.read_text(encoding="utf-8").splitlines()
        path.unlink()
    except OSError:
        return
    if GUARDED in notes:
        return
    reasons = [note for note in dict.fromkeys(notes) if note != TRAINER_IMPORTED]
    if not reasons:
        reasons = [_NEVER_TRAINED if notes else _NEVER_IMPORTED]
    say("\n".join(["grpo-guard: nothing was guarded.", *reasons]))


def _wait_and_tell(lock: int) -> None:
    """The command holds a lock, which its children do not inherit, and which the system frees however it ends."""
    import fcntl
    import signal

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # a scheduler signals the whole job
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that the command has no child that it did not start
        return
    fcntl.lockf(lock, fcntl.LOCK_EX)
    tell_if_unguarded()


if __name__ == "__main__":
    _wait_and_tell(int(sys.argv[1]))
