"""A run on a W&B server, by its path or its URL. It is the only input for which anything leaves the machine.

The request goes to the server that W&B's client is set up for (WANDB_BASE_URL), and needs `wandb login` or
WANDB_API_KEY. A local path of the same name wins. The client, in 0.22.2 and 0.32.0, has been tried only against a
stand-in server on the loopback interface, and never against W&B's own.
"""

import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.text import one_line
from grpo_guard.ingest.metadata import MAX_PIECE_CHARACTERS, LogError, LogMetadata, Row
from grpo_guard.ingest.tracker_history import COUNTER, History, note_config
from grpo_guard.ingest.wandb_ending import WandbEnding
from grpo_guard.ingest.wandb_files import FORMAT

# The client's own requests give up sooner, with a better message. A long history is fetched before its first row.
SILENCE_SECONDS = 120.0

_NAME = r"[\w-][\w.%-]*"
# `Path` has made one slash of the two after the scheme. A page of the run, or a query, may follow its id.
_URL = re.compile(rf"(?:https?:/+[^/]+|wandb\.ai)/({_NAME})/({_NAME})/runs/([\w.%-]+)(?:[/?#].*)?")
_PATH = re.compile(rf"([\w-]+)/({_NAME})/(?:runs/)?([\w-]+)")
# What trainers and the guard call their folders, and W&B never its runs.
_LOCAL_NAME = re.compile(r"checkpoint-\d+|global_step_\d+|(?:offline-)?run-\d{8}.*|latest-run|completions|wandb|files")
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from grpo_guard.ingest.wandb_client import main; main()"
_QUIET = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
# As the exit codes that W&B makes these states of.
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255, "preempted": 255, "preempting": 255}
_NO_HEARTBEAT = "W&B lost contact with the run, as when a job is killed or its machine goes down."


@dataclass
class _Place:
    """How far a run has been read."""

    history: History
    next_counter: int = 0


def run_path(path: Path) -> str | None:
    """`entity/project/run_id`, if that is what the user gave, or the URL of a run.

    None for a path that exists, and for one that looks like a mistyped local path. The host of a URL is never asked:
    the user's key goes only to the server that W&B's client is set up for.
    """
    text = path.as_posix()
    if os.path.lexists(path):
        return None
    url = _URL.fullmatch(text)
    if url:
        return "/".join(url.groups())
    named = _PATH.fullmatch(text)
    if named is None or os.path.lexists(path.parts[0]) or any(map(_LOCAL_NAME.fullmatch, path.parts[1:])):
        return None
    return "/".join(named.groups())


def read(run_path: str, metadata: LogMetadata) -> Iterator[Row]:
    """The rows of a run's whole history that are new since the last call with this metadata."""
    metadata.format = FORMAT
    key = f"{FORMAT} {run_path}"
    place = metadata.places.get(key)
    if not isinstance(place, _Place):
        place = metadata.places[key] = _Place(History(metadata.names))
    history = place.history
    ending = WandbEnding()
    facts: dict[str, Any] = {}
    for kind, value in _answers({"run": run_path, "first_step": place.next_counter}):
        if kind == "run":
            facts = value
            metadata.run_name = facts["name"]
            history.script_passes_steps |= facts["script_passes_steps"]
            note_config(facts["config"], metadata)
        elif kind == "row":
            place.next_counter = int(value.get(COUNTER, place.next_counter)) + 1
            yield from history.add(value)
        elif kind == "console":
            ending.printed(value)
    if not place.next_counter:
        raise LogError(f"W&B has no metrics of this run, whose state is {facts['state']}.")
    yield from history.flush()

    state = facts["state"]
    fell_short = history.falls_short_of(metadata.planned_steps)
    ending.note(_EXIT_CODES.get(state), metadata, fell_short=fell_short, failure="W&B says that the run failed")
    if state == "crashed" and _NO_HEARTBEAT not in metadata.notes:
        metadata.notes.append(_NO_HEARTBEAT)
    if (state == "finished" and not metadata.error) or (facts["trainer_has_ended"] and not fell_short):
        yield from history.end()


def download_tables(run_path: str, folder: Path) -> list[Path]:
    """Fetch a run's tables of completions into a folder. Returns their paths, in the order of the run's steps."""
    answers = _answers({"run": run_path, "folder": str(folder.absolute())})
    return [folder / name for _, name in answers]


def _answers(request: dict[str, object]) -> Iterator[tuple[str, Any]]:
    """What W&B's client says, each with its kind. Its error, or its silence, raises LogError."""
    # The working directory is left out, since a file of the user's there must not be imported.
    path = [entry for entry in sys.path if entry and Path(entry).absolute() != Path.cwd()]
    command = [sys.executable, "-c", _PROGRAM, json.dumps(request), *path, str(Path(__file__).parents[2])]
    client = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | _QUIET
    )
    assert client.stdout
    lines: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_pass_on, args=(client.stdout, lines), daemon=True).start()
    try:
        while line := lines.get(timeout=SILENCE_SECONDS):
            if len(line) == MAX_PIECE_CHARACTERS:
                raise LogError(f"a record is longer than the limit of {MAX_PIECE_CHARACTERS:,} characters.")
            kind, value = json.loads(line)
            if kind == "error":
                raise LogError(one_line(mask_users_text(value)))
            if kind == "done":
                return
            yield kind, value
        raise LogError(f"W&B's client ended without an answer, with exit code {client.wait()}.")
    except Empty:
        raise LogError(f"W&B did not answer for {SILENCE_SECONDS:g} seconds. Check the network.") from None
    finally:
        client.kill()  # its service ends with it
        client.wait()


def _pass_on(output: IO[bytes], lines: "SimpleQueue[bytes]") -> None:
    """Each line, and then an empty one."""
    with output:
        while line := output.readline(MAX_PIECE_CHARACTERS):
            lines.put(line)
    lines.put(b"")
