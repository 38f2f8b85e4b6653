"""Checkpoint folders on disk: finding, saving, pinning and removing them.

A checkpoint gets its name only when it is whole, and loses it before its first file goes. So a kill at any moment
leaves each one whole or out of sight.
"""

import errno
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard.store.files import read_json, write_json

TRAINER_STATE = "trainer_state.json"  # written last, so a checkpoint without it is unfinished
GUARD_STATE = "grpo_guard_state.json"
_PREFIX = "checkpoint-"
CHECKPOINT_PATTERN = f"{_PREFIX}*"

# The folders for pins. The trainer's rotation looks only at the top of its own folder.
PROTECTED = "guard-protected"  # the guard's, with a folder for each run
KEPT = "kept"  # BestCheckpointKeeper's

# Of a folder that is being written or removed. Earlier versions used the second one too.
_HIDDEN_SUFFIXES = (".tmp", ".keeper")


def checkpoint_path(folder: Path, step: int) -> Path:
    """Where a trainer that saves into `folder` puts the checkpoint of a step."""
    return folder / f"{_PREFIX}{step}"


def step_of(checkpoint: Path) -> int | None:
    """The step in a checkpoint's name, or None if that is not the name of a checkpoint."""
    number = checkpoint.name.removeprefix(_PREFIX)
    if number == checkpoint.name or not number.isdecimal():
        return None
    return int(number)


def _is_finished(checkpoint: Path) -> bool:
    """Whether the trainer has written all of a checkpoint."""
    return (checkpoint / TRAINER_STATE).is_file()


def finished_checkpoints(folder: Path) -> dict[int, Path]:
    """The whole checkpoints in a folder, by step. A symbolic link to one is not counted."""
    found = {}
    for path in folder.glob(CHECKPOINT_PATTERN):
        step = step_of(path)
        if step is not None and _is_finished(path) and not path.is_symlink():
            found[step] = path
    return found


def ancestor_state(checkpoint: Path, log_history: Sequence[Mapping[str, object]]) -> dict[str, Any] | None:
    """The trainer's state in a checkpoint, if the run with this log history passed through it."""
    try:
        state: dict[str, Any] = read_json(checkpoint / TRAINER_STATE)
        theirs = state["log_history"]
    except (InputError, KeyError, TypeError):
        return None
    ours = log_history[: len(theirs)]
    # As text, since NaN differs from itself.
    if json.dumps(theirs, sort_keys=True) != json.dumps(ours, sort_keys=True):
        return None
    return state


class CheckpointStore:
    """The checkpoints in a trainer's output folder, and pins that keep some of them from its rotation.

    A pin is a hard-linked copy in a folder of its own. It takes no space while the original exists, and outlives it.

    Attributes:
        folder: Where the trainer saves.
        pin_folder: Where the pins are.
    """

    def __init__(self, folder: Path, pin_folder: Path | None = None) -> None:
        self.folder = folder
        self.pin_folder = pin_folder or folder / KEPT
        self._elsewhere: dict[int, Path] = {}
        self._foreign: set[int] = set()
        self._saved: list[Path] = []  # by `save`, oldest first

    @classmethod
    def for_run(cls, output_dir: Path, run_id: str) -> "CheckpointStore":
        """The store in which a guarded run pins what it may roll back to, or resume from."""
        return cls(output_dir, output_dir / PROTECTED / run_id)

    def note_resumed(self, step: int, checkpoint: Path) -> None:
        """Remember the checkpoint that the run resumed from, which may lie outside the output folder."""
        self._elsewhere[step] = checkpoint

    def note_foreign(self, step: int) -> None:
        """Remember that the trainer's checkpoint of this step is another run's, so that it is never used."""
        self._foreign.add(step)

    def original(self, step: int) -> Path:
        """Where the trainer's own checkpoint of a step is, or would be."""
        return self._elsewhere.get(step, checkpoint_path(self.folder, step))

    def copies(self, step: int) -> list[Path]:
        """The whole copies of a step's checkpoint: its pin, then the original."""
        paths = [checkpoint_path(self.pin_folder, step)]
        if step not in self._foreign:
            paths.append(self.original(step))
        return [path for path in paths if _is_finished(path)]

    def find(self, step: int) -> Path | None:
        """The copy of a step's checkpoint that will last longest, if there is any."""
        return next(iter(self.copies(step)), None)

    def pin(self, step: int) -> Path | None:
        """Keep a step's checkpoint from the rotation. Returns the pin, or None if the checkpoint is gone."""
        source = self.find(step)
        pin = checkpoint_path(self.pin_folder, step)
        if source is None or source == pin:
            return source
        with _draft_of(pin) as draft:
            for path in _files_in(source):
                copy = draft / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                _link_or_copy(path, copy)
            draft.rename(pin)
        return pin

    def unpin_all_but(self, steps: Collection[int]) -> None:
        """Remove every other pin, and the folders that this leaves empty."""
        for path in list(self.pin_folder.glob(CHECKPOINT_PATTERN)):
            if step_of(path) not in steps:
                self.remove(path)
        with suppress(OSError):  # they are not empty, or not there
            self.pin_folder.rmdir()
            if self.pin_folder.parent.name == PROTECTED:
                self.pin_folder.parent.rmdir()

    def is_pin(self, checkpoint: Path) -> bool:
        """Whether this copy is one of the store's pins, and not the trainer's own."""
        return checkpoint.parent == self.pin_folder

    def make_independent(self, checkpoint: Path) -> None:
        """Turn a pin's links into copies, since a later run in the same folder overwrites the original in place."""
        if not self.is_pin(checkpoint):
            return
        for path in _files_in(checkpoint):
            if path.stat().st_nlink > 1:
                _replace_with_copy(path)

    def set_aside(self, pins: Sequence[Path]) -> None:
        """Move another run's pins to `earlier-<time>/`, where nothing will rank or remove them."""
        earlier = self.pin_folder / datetime.now().strftime("earlier-%Y%m%d-%H%M%S-%f")
        for pin in pins:
            self.make_independent(pin)
            earlier.mkdir(exist_ok=True)
            pin.rename(earlier / pin.name)

    def save(self, step: int, write: Callable[[Path], None], *, limit: int) -> Path:
        """Write a checkpoint, for a training loop that has no saving and rotating of its own.

        Args:
            step: The step that names it.
            write: Fills the empty folder that it is given.
            limit: How many to leave. Only checkpoints that this store saved are counted, or ever removed.
        """
        checkpoint = checkpoint_path(self.folder, step)
        with _draft_of(checkpoint) as draft:
            write(draft)
            if not _is_finished(draft):
                write_json(draft / TRAINER_STATE, {"global_step": step})
            if checkpoint.exists():  # an earlier attempt's
                checkpoint.rename(_unused_earlier_name(checkpoint))
            draft.rename(checkpoint)
        for old in self.due_at_next_save(limit):
            with suppress(OSError):  # the user may have moved it
                self.remove(old)
        self._saved = [*self._saved, checkpoint][-limit:]
        return checkpoint

    def due_at_next_save(self, limit: int) -> list[Path]:
        """The checkpoints that the next `save` with this limit will remove."""
        return _all_but_last(self._saved, limit - 1)

    def due_for_rotation(self, spared: int) -> list[Path]:
        """The checkpoints that transformers may delete at its next save, if it leaves `spared` of those there now."""
        steps = {}
        for path in self.folder.glob(CHECKPOINT_PATTERN):
            step = step_of(path)
            if step is not None:
                steps[path] = step
        # It rotates by time, or by number where times are too close, so both orders count.
        by_time = sorted(steps, key=lambda path: path.stat().st_mtime)
        by_step = sorted(steps, key=lambda path: steps[path])
        return _all_but_last(by_time, spared) + _all_but_last(by_step, spared)

    def remove(self, checkpoint: Path) -> None:
        """Delete one copy of a checkpoint."""
        hidden = _hidden(checkpoint)
        shutil.rmtree(hidden, ignore_errors=True)
        checkpoint.rename(hidden)
        shutil.rmtree(hidden)

    def clear_leftovers(self) -> None:
        """Delete what a killed process left half written or half removed."""
        for folder in (self.folder, self.pin_folder):
            for suffix in _HIDDEN_SUFFIXES:
                for path in folder.glob(f".{CHECKPOINT_PATTERN}{suffix}"):
                    shutil.rmtree(path)

    def require_room(self, size: int) -> None:
        """Raise the error of a full disk, unless the output folder can take this many more bytes."""
        if shutil.disk_usage(self.folder).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def point(link: Path, target: Path | None) -> None:
    """Make a symbolic link lead to `target`, or remove it for None.

    It is relative, so that the folder can be moved, and replaced in one step, so that it always leads somewhere.
    """
    if target is None:
        link.unlink(missing_ok=True)
        return
    draft = link.with_name(f".{link.name}.tmp")
    draft.unlink(missing_ok=True)
    draft.symlink_to(os.path.relpath(target, link.parent), target_is_directory=True)
    draft.replace(link)


def require_symbolic_links(folder: Path) -> None:
    """Raise unless `point` works in this folder."""
    probe = folder / ".link-probe"
    try:
        point(probe, folder)
        probe.unlink()
    except OSError as error:
        raise OSError(f"{folder} cannot hold symbolic links ({error.strerror}). Choose another out_dir.") from error


@contextmanager
def _draft_of(checkpoint: Path) -> Iterator[Path]:
    """An empty, hidden folder beside a checkpoint. What is left of it afterwards is deleted."""
    draft = _hidden(checkpoint)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _hidden(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}{_HIDDEN_SUFFIXES[0]}")


def _unused_earlier_name(checkpoint: Path) -> Path:
    attempt = 1
    while True:
        path = checkpoint.with_name(f"earlier-{attempt}-{checkpoint.name}")
        if not path.exists():
            return path
        attempt += 1


def _all_but_last(paths: list[Path], count: int) -> list[Path]:
    return paths[: max(len(paths) - count, 0)]


def _files_in(checkpoint: Path) -> list[Path]:
    return [path for path in checkpoint.rglob("*") if path.is_file()]


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except OSError:  # another disk, or one without hard links
        shutil.copy2(source, destination)


def _replace_with_copy(path: Path) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    try:
        shutil.copy2(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
