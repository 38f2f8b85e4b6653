"""The `control` command: it leaves a command in a run's folder, and waits for the run's reply."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import distinct
from grpo_guard._core.text import duration, one_line
from grpo_guard.control.commands import new_command, require_known_functions
from grpo_guard.records import Command, CommandReply
from grpo_guard.store import inbox, streams
from grpo_guard.store.catalog import PACK_RECORDS, RunCatalog, find_run, is_run_folder
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import HEARTBEAT_SECONDS, SILENCE_SECONDS, RunInfo

# Unless told otherwise it waits for so many steps, and for at least so long.
DEFAULT_WAIT_STEPS = 3
DEFAULT_WAIT_SECONDS = 120.0
POLL_SECONDS = 0.05
# A run that already looks dead by this machine's clock gets so long to show that only the clocks differ.
LAST_CHANCE_SECONDS = 2.5 * HEARTBEAT_SECONDS

_ACTIONS = "set NAME=VALUE, save, stop, rollback [STEP] or drop-prompts FILE"


def control(
    path: Annotated[Path, typer.Argument(help="A run folder, or a reports folder for the run that is training.")],
    action: Annotated[
        list[str],
        typer.Argument(
            metavar="ACTION",
            help="set NAME=VALUE (learning_rate, beta, target_kl or weight.FUNCTION), save, stop (which saves first), "
            "rollback, rollback STEP, or drop-prompts FILE.",
        ),
    ],
    wait: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="How long to wait for the reply. 0 returns at once. By default three steps, and at least 2 minutes.",
        ),
    ] = None,
) -> None:
    """Change a run while it trains: set a value, drop prompts, save, roll back, or save and stop.

    Exits with 0 if the run did it, 1 if it refused or did not reply, and 2 if nothing was sent.
    """
    command = _parsed(action)
    reader = RunReader(_run_to_control(path))
    info = reader.info()
    _require_listening(reader.folder, info)
    functions = info.settings.get("run", {}).get("reward_functions")
    if isinstance(functions, list):
        try:
            require_known_functions(command.values, distinct(list(map(str, functions))))
        except ValueError as error:
            raise InputError(str(error)) from None

    inbox.send(reader.folder, info, command)
    if wait == 0:
        typer.echo(one_line(f"Sent to {info.run_id}. Its reply will be in the report, under Commands."))
        if info.silent:
            typer.echo("The run has given no sign of life lately. If it is dead, the command does nothing.", err=True)
        return
    reply = _await_reply(reader, info, command, _default_wait(reader) if wait is None else wait)
    verb = "Applied" if reply.applied else "Refused"
    typer.echo(one_line(f"{verb} after step {reply.step:,}: {reply.label}. {reply.message}", 2000))
    if not reply.applied:
        raise typer.Exit(1)


def _parsed(words: Sequence[str]) -> Command:
    from grpo_guard.audit.dropped_prompts import read_prompt_file

    name, *arguments = words
    try:
        match name.lower().replace("_", "-"), arguments:
            case "set", _:
                return new_command("set", _assignments(arguments))
            case "save", []:
                return new_command("save")
            case "stop", []:
                return new_command("stop")
            case "rollback", []:
                return new_command("rollback")
            case "rollback", [step] if step.removeprefix("checkpoint-").isdecimal():
                return new_command("rollback", to_step=int(step.removeprefix("checkpoint-")))
            case "drop-prompts", [file]:
                return new_command("drop-prompts", prompts=read_prompt_file(Path(file)))
    except ValueError as error:
        raise InputError(str(error)) from None
    raise InputError(f"{' '.join(words)!r} is not a command. Give {_ACTIONS}.")


def _assignments(words: Sequence[str]) -> dict[str, float]:
    text = "\0".join(words).replace("\0=", "=").replace("=\0", "=")  # as in `beta = 0.1`
    values = {}
    for entry in filter(None, text.split("\0")):
        name, equals, value = (part.strip() for part in entry.rpartition("="))
        if not equals:
            raise ValueError(f"set takes NAME=VALUE, such as learning_rate=5e-7, not {entry!r}.")
        if name in values:
            raise ValueError(f"{name} is given twice.")
        try:
            values[name] = float(value)
        except ValueError:
            raise ValueError(f"{name} must be a number, such as 0.5 or 5e-7, not {value!r}.") from None
    return values


def _run_to_control(path: Path) -> Path:
    """The folder of the run that is meant. In a reports folder that is the one that trains, not the newest."""
    if is_run_folder(path / PACK_RECORDS):
        raise InputError(f"{path} is a proof pack. Give the folder of a run that is training.")
    newest = find_run(path)
    if newest == path:
        return path
    heartbeats = {}
    for entry in RunCatalog(path).runs():
        if entry.info and entry.info.status == "running" and not entry.info.imported:
            heartbeats[entry.folder] = entry.info.heartbeat
    if not heartbeats:
        return newest
    # By the newest heartbeat and not by this machine's clock, which may be off.
    last_beat = max(heartbeats.values())
    alive = [folder for folder, beat in heartbeats.items() if (last_beat - beat).total_seconds() < SILENCE_SECONDS]
    if len(alive) > 1:
        raise InputError(f"Several runs seem to be training. Give the folder of one: {', '.join(map(str, alive))}")
    return alive[0]


def _require_listening(folder: Path, info: RunInfo) -> None:
    if info.imported:
        raise InputError(f"{folder} holds another tool's log. Only a run that the guard is part of takes commands.")
    if info.status != "running":
        raise InputError(f"{info.run_id} has ended ({info.status} at step {info.step:,}), so nothing was sent.")
    if "commands" not in info.settings.get("run", {}):
        raise InputError(f"{info.run_id} trains under an older grpo-guard, which takes no commands.")


def _default_wait(reader: RunReader) -> float:
    slowest = 0.0
    try:
        for row in reader.read(streams.STEPS):
            slowest = max(slowest, sum(row.seconds.values()))
    except InputError:
        return DEFAULT_WAIT_SECONDS
    return max(DEFAULT_WAIT_STEPS * slowest, DEFAULT_WAIT_SECONDS)


def _await_reply(reader: RunReader, info: RunInfo, command: Command, seconds: float) -> CommandReply:
    """The run's reply. If none comes, this says why and exits with 1. A command that can get none is withdrawn."""
    began = last_sign = time.monotonic()
    patience = LAST_CHANCE_SECONDS if info.silent else SILENCE_SECONDS
    heartbeat = info.heartbeat
    while True:
        now = reader.info()  # first, as a run stores its last replies before it says that it has ended
        for reply in reader.read_new(streams.COMMANDS):
            if reply.id == command.id:
                return reply
        if now.heartbeat != heartbeat:
            heartbeat = now.heartbeat
            last_sign = time.monotonic()
            patience = SILENCE_SECONDS

        why = None
        if now.status != "running" or now.started_at != info.started_at:
            why = "The run ended before it answered"
        elif time.monotonic() - last_sign > patience:
            why = "The run gives no sign of life, and was probably killed"
        if why:
            inbox.remove(reader.folder, command.id)
            typer.echo(f"{why}. The command is withdrawn.", err=True)
            raise typer.Exit(1)
        if not time.monotonic() - began < seconds:
            typer.echo(_still_waiting(reader.folder, now, command, seconds), err=True)
            raise typer.Exit(1)
        time.sleep(POLL_SECONDS)


def _still_waiting(folder: Path, info: RunInfo, command: Command, seconds: float) -> str:
    when = "The run takes it when its step ends"
    if info.silent:
        when = "The run has given no sign of life lately. If it is alive, it takes the command when its step ends"
    file = folder / f"{command.id}{streams.COMMAND_SUFFIX}"
    return one_line(f"No reply within {duration(seconds)}. {when}. To withdraw it before then, delete {file}", 2000)
