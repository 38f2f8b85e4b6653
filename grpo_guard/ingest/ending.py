"""Follows a console's errors, to tell whether the run crashed with one, and with which.

A console holds errors that training survives, and one crash prints many: each rank's, its peers', and the launcher's.

A crash is a traceback, a CUDA or NCCL error, a segmentation fault or SLURM's `oom_kill`, after which training does not
go on. These are none: an error of a type that the run has survived before, one in another thread or at exit, and all
that follows Ctrl-C, SIGTERM, SIGKILL, a time limit or a preemption.

Two cases cannot be told. The first error that a reward function catches and logs looks like a crash if it is the last
thing in the file. And the kernel ends a process that is out of memory with a bare SIGKILL, like a person's.
"""

import re
from dataclasses import dataclass
from enum import IntEnum

from grpo_guard._core.masking import mask_users_text

# Enough to name the cause. An error may quote a whole batch.
MAX_ERROR_CHARACTERS = 1000
# Of a longer line only the start is read. It is well past the above, so that no secret is cut before it is masked.
_LONGEST_LINE = 20_000
_LONGEST_TRACEBACK = 2000  # lines
# An error without a traceback may be a print of the user's. It counts if the log ends within this many lines.
_LINES_AFTER_A_PRINT = 3
_MAX_SURVIVED = 100

# Most lines have none of these, and are not looked at any further.
_CUE = re.compile(
    r"[Ee]rror|Traceback|Exception|Interrupt|[Ss]ignal|SIG|CANCELLED|Terminated|Killed|exitcode"
    r"|[Oo]ut [Oo]f [Mm]emory|Assertion|Watchdog|Segmentation|core dumped"
)
# What Ray, torch.distributed and srun put before each line of a worker.
_PREFIX = re.compile(r"(?:\(\w+ pid=\d+[^)]{0,80}\) ?|\[(?:rank|default)\d+\]: ?| {0,3}\d{1,4}: ){0,4}")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DIGIT = re.compile(r"\d")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)[:\s─╮]*$")
_HARMLESS_TRACEBACK = re.compile(r"Exception ignored|Exception in thread|--- Logging error")
_SCRIPT_FRAME = re.compile(r'File "(?!<string>|<stdin>|/tmp/tmp)[^"]*", line \d+, in (?:<module>|_run_module_as_main)')
_TRAINER_FRAME = re.compile(r"\bin (?:\w+\.)?(?:train|fit|_inner_training_loop|training_step)\b")
_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,10}(?P<type>_?[A-Z]\w{1,80})(?:\(\w+\))?(?::(?:\s|$)|$)")
_EXCEPTION_ENDINGS = ("Error", "Exception", "Interrupt", "Exit")
# Another error's traceback follows these, as their message.
_CARRIERS = ("RayTaskError", "PapermillExecutionError", "CellExecutionError", "ProcessRaisedException")

# Failures that end a process, and that native code or the scheduler reports without a traceback.
_NATIVE_FAILURE = re.compile(
    r"^(?:CUDA|HIP) (?:out of memory|error:).*|(?<=what\(\):  )CUDA.*|Assertion [`'].*failed.*"
    r"|Detected \d+ oom[-_]kill.*|task \d+: Out Of Memory.*"
)
_DEVICE_FAILURE = re.compile(r"OutOfMemoryError|(?:CUDA|HIP) (?:out of memory|error)|probability tensor contains")
# What shows that a process died or hung, and not why.
_DEATH = re.compile(
    r"Watchdog caught collective operation timeout.*|Fatal Python error: .*|NCCL error.*"
    r"|(?:^|(?<=\d ))(?:Segmentation fault|Bus error|Aborted +\(core dumped\)).*"
)
_PEERS_ERROR = re.compile(
    r"ChildFailedError|CalledProcessError|ProcessExitedException|Dist\w+Error|NCCL|Actor\w+Error|EngineDeadError"
    r"|Connection (?:closed|reset) by peer|BrokenPipeError"
)
_WORKER_EXIT = re.compile(r"failed \(exitcode: (-?\d{1,3})\)")
_EXITS_BY_SIGNAL = (-1, -2, -9, -15, 130, 137, 143)  # of SIGHUP, SIGINT, SIGKILL and SIGTERM
_OUTSIDE_SIGNAL = re.compile(
    r"^(?:\^C)*(?:[\w.]*\.)?(?:KeyboardInterrupt|SignalException)\b|Received \S+ death signal|\*\*\* SIGTERM received"
    r"|\*\*\* (?:JOB|STEP) .{0,200} CANCELLED|(?:^|\d )(?:Terminated|Killed)(?:$|  )"
    r"|died with <Signals\.SIG(?:TERM|INT|HUP|KILL)|(?:killed by|terminated with) signal:? (?:Terminated|SIGTERM)"
)


def without_colours(line: str) -> str:
    """A console's line without a terminal's codes."""
    return _ESCAPES.sub("", line)


def is_outside_signal(error: str) -> bool:
    """Whether an error, as Python prints it, only reports that a person or a scheduler ended the run."""
    return _OUTSIDE_SIGNAL.search(error) is not None


class _Weight(IntEnum):
    """How surely an error is what ended the run. Of several, the weightiest is the root."""

    PRINTED = 0  # an exception's name and message, without a traceback
    AFTERMATH = 1  # of a peer or a launcher, which saw another process die
    TRACEBACK = 2  # which may have been caught and logged
    UNCAUGHT = 3  # it went up through the training loop, or to the script's top
    DEVICE = 4  # nothing trains on after this


@dataclass(frozen=True)
class _Error:
    text: str
    weight: _Weight
    type_name: str = ""


@dataclass
class _Traceback:
    """A traceback that has not come to its exception yet."""

    margin: str  # what stood before its first line, such as a time, with 0 for each digit
    is_harmless: bool
    is_uncaught: bool = False
    frames: int = 0
    lines: int = 0
    follows_a_frame: bool = False


class EndingWatch:
    """Takes the lines that are no metrics, and is told whenever training goes on.

    Attributes:
        was_signalled: Whether a signal from outside has come since then, and before any crash.
    """

    def __init__(self) -> None:
        self.was_signalled = False
        self._error: _Error | None = None
        self._lines_since_error = 0
        self._traceback: _Traceback | None = None
        self._next_is_harmless = False
        self._survived: set[str] = set()  # types of exception

    @property
    def in_traceback(self) -> bool:
        return self._traceback is not None

    @property
    def error(self) -> str | None:
        """What the run crashed with, if the log ends here. Its secrets are masked."""
        error = self._error
        if error is None or (error.weight == _Weight.PRINTED and self._lines_since_error > _LINES_AFTER_A_PRINT):
            return None
        return str(mask_users_text(error.text))[:MAX_ERROR_CHARACTERS]

    def training_went_on(self) -> str | None:
        """Forget what has been seen. Returns the error so far, since what goes on may be another run."""
        self.was_signalled = False
        self._next_is_harmless = False
        if self._error is None:
            return None
        error = self.error
        if len(self._survived) < _MAX_SURVIVED:
            self._survived.add(self._error.type_name)
        self._error = None
        return error

    def step_was_taken(self) -> None:
        """A progress bar has moved on. It may be drawn late, so that outweighs only a doubtful error."""
        if self._error is not None and self._error.weight in (_Weight.PRINTED, _Weight.TRACEBACK):
            self.training_went_on()

    def feed(self, line: str) -> bool:
        """Take a line without colour codes. Returns whether it states an exception."""
        if self._error is not None and line.strip():
            self._lines_since_error += 1
        line = line[:_LONGEST_LINE]
        if self._traceback is None and not _CUE.search(line):
            return False
        line = self._without_margin(line.rstrip())
        if _HARMLESS_TRACEBACK.search(line):
            self._next_is_harmless = True
            return False
        start = _TRACEBACK.search(line)
        if start:
            self._begin_traceback(line[: start.start()])
            return False
        exception = _EXCEPTION.match(line)
        if exception and self._is_exception(exception["type"]):
            self._take_exception(line, exception["type"])
            return True
        if self._traceback is not None:
            self._follow(self._traceback, line)
        if self._traceback is None or not self._traceback.follows_a_frame:
            self._take_other(line.strip())
        return False

    def _without_margin(self, line: str) -> str:
        line = _PREFIX.sub("", line, count=1)
        margin = self._traceback.margin if self._traceback else ""
        if margin and _DIGIT.sub("0", line[: len(margin)]) == margin:
            return line[len(margin) :]
        return line

    def _begin_traceback(self, margin: str) -> None:
        is_in_a_table = "│" in margin  # of completions
        self._traceback = _Traceback(_DIGIT.sub("0", margin), self._next_is_harmless or is_in_a_table)
        self._next_is_harmless = False

    def _follow(self, traceback: _Traceback, line: str) -> None:
        traceback.lines += 1
        traceback.follows_a_frame = line.startswith("  ")
        is_outermost = traceback.frames == 0
        if _TRAINER_FRAME.search(line) or (is_outermost and _SCRIPT_FRAME.search(line)):
            traceback.is_uncaught = True
        if line.lstrip().startswith("File "):
            traceback.frames += 1
        if traceback.lines > _LONGEST_TRACEBACK:
            self._traceback = None

    def _is_exception(self, name: str) -> bool:
        """An exception may have any name, but other output gets between a traceback's lines, such as `INFO:`."""
        if self._traceback is None:
            return name.endswith(_EXCEPTION_ENDINGS) and name != "Error"
        return name.endswith(_EXCEPTION_ENDINGS) or (self._traceback.follows_a_frame and not name.isupper())

    def _take_exception(self, line: str, type_name: str) -> None:
        traceback, self._traceback = self._traceback, None
        if traceback is not None and traceback.is_harmless:
            return
        if type_name in _CARRIERS:
            self._traceback = _Traceback("", is_harmless=False, is_uncaught=True)
            weight = _Weight.AFTERMATH
        elif is_outside_signal(line):
            self._take_signal()
            return
        elif _DEVICE_FAILURE.search(line) and not _PEERS_ERROR.search(line):
            weight = _Weight.DEVICE
        elif _PEERS_ERROR.search(line) and (traceback is None or traceback.is_uncaught):
            weight = _Weight.AFTERMATH
        elif traceback is not None and traceback.is_uncaught:
            weight = _Weight.UNCAUGHT
        elif type_name in self._survived:  # such as a reward function's, which logs one for each bad answer
            return
        else:
            weight = _Weight.PRINTED if traceback is None else _Weight.TRACEBACK
        self._take(_Error(line, weight, type_name))

    def _take_other(self, line: str) -> None:
        worker_exit = _WORKER_EXIT.search(line)
        failure = _NATIVE_FAILURE.search(line)
        death = _DEATH.search(line)
        if is_outside_signal(line) or (worker_exit and int(worker_exit[1]) in _EXITS_BY_SIGNAL):
            self._take_signal()
        elif worker_exit:
            self._take(_Error(f"A worker failed with exit code {worker_exit[1]}", _Weight.AFTERMATH))
        elif failure:
            self._take(_Error(failure[0], _Weight.DEVICE))
        elif death:
            self._take(_Error(death[0], _Weight.AFTERMATH))

    def _take(self, error: _Error) -> None:
        # A signal breaks connections and workers on its way. Only a want of memory explains the signal itself.
        if self.was_signalled and not re.search(r"oom[-_]kill|Out Of Memory", error.text):
            return
        self.was_signalled = False
        known = self._error
        if known is not None and error.weight < known.weight:
            return
        # Of errors that may have been survived the last counts, and of the others the first.
        may_be_survived = error.weight in (_Weight.PRINTED, _Weight.TRACEBACK)
        if known is None or error.weight > known.weight or may_be_survived:
            self._error = error
            self._lines_since_error = 0

    def _take_signal(self) -> None:
        """After a crash, launchers and people end what is left of the job. That does not undo the crash."""
        known = self._error
        if known is None or not (known.weight >= _Weight.UNCAUGHT or _DEATH.search(known.text)):
            self._error = None
            self.was_signalled = True
