"""Starts the user's command in place of this process, so that its signals, streams and exit status are its own."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from grpo_guard._core.errors import InputError
from grpo_guard.launch import notes

STARTUP_FOLDER = Path(__file__).absolute().with_name("startup")
# Shell scripts take low numbers and round ones for their own files, as in `exec 3>log`.
_LOCK_DESCRIPTOR = 173


def require_runnable(command: Sequence[str]) -> None:
    """Raise InputError unless the first word is a program."""
    program = command[0]
    if shutil.which(program):
        return
    if program.endswith(".py"):
        advice = f"Give the whole command, such as: grpo-guard run -- python {program}"
    elif Path(program).is_file():
        advice = "The file is not executable."
    elif "=" in program:
        program = program.partition("=")[0] + "=…"
        advice = "A variable goes before grpo-guard, and a setting after --set."
    elif " " in program:
        advice = "Give the command without quotes around it."
    else:
        advice = "There is no such program in PATH."
    raise InputError(f"Cannot run {program}. {advice}")


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Run the command, with the hook that guards its trainers added to this environment."""
    path = [str(STARTUP_FOLDER)]
    if environment.get("PYTHONPATH"):
        path += [entry for entry in environment["PYTHONPATH"].split(os.pathsep) if entry != str(STARTUP_FOLDER)]
    variables = {**environment, "PYTHONPATH": os.pathsep.join(path)}

    # Within another `run`, the outer one says whether anything was guarded.
    notes_file = None
    if not Path(variables.get(notes.VARIABLE, "")).is_file():
        descriptor, notes_file = tempfile.mkstemp(prefix="grpo-guard-run-")
        os.close(descriptor)
        variables |= {notes.VARIABLE: notes_file, "GRPO_GUARD_PID": str(os.getpid())}
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        if sys.platform == "win32":
            _run_as_a_child(command, variables)
        if notes_file:
            with suppress(OSError):  # without locks, only a command that is Python will say that nothing was guarded
                _start_waiter(notes_file)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], list(command), variables)
    except OSError as error:
        if notes_file:
            Path(notes_file).unlink()
        advice = " A script needs a first line such as #!/bin/bash." if error.errno == errno.ENOEXEC else ""
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.{advice}") from None


def _start_waiter(notes_file: str) -> None:
    """Take the lock that `notes.py` waits for. It stays with this process when that becomes the command."""
    import fcntl

    with tempfile.TemporaryFile() as file:
        lock = fcntl.fcntl(file, fcntl.F_DUPFD, _LOCK_DESCRIPTOR)
    fcntl.lockf(lock, fcntl.LOCK_EX)
    subprocess.run(
        [sys.executable, "-I", "-S", notes.__file__, str(lock)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env={**os.environ, notes.VARIABLE: notes_file},
        pass_fds=[lock],
        start_new_session=True,
        check=False,
    )


def _run_as_a_child(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Run the command and exit as it does, since Windows cannot replace a process. Ctrl-C reaches the child too."""
    child = subprocess.Popen([shutil.which(command[0]) or command[0], *command[1:]], env=variables)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    status = child.wait()
    os.environ[notes.VARIABLE] = variables[notes.VARIABLE]
    notes.tell_if_unguarded()
    sys.exit(status)
