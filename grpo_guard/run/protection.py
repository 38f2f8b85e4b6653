"""Keeps the checkpoints that a rollback, or a resume after a stop, may need out of reach of the trainer's rotation.

Trouble is confirmed some steps after it starts, and by then `save_total_limit` may have deleted the last good
checkpoint. So one that `control/restore_points.py` finds worth keeping is first pinned: hard-linked into
`<output_dir>/guard-protected/<run>/`, or copied where the file system has no hard links. That usually takes the room of
two checkpoints, and more if the trainer saves often. The folder is removed when the run finishes, and kept when it does
not.
"""

from collections.abc import Collection
from pathlib import Path

from grpo_guard._core.faults import FaultLog
from grpo_guard.records import PostMortem, Status
from grpo_guard.run.state import RunStart
from grpo_guard.store.checkpoints import CheckpointStore, step_of


class CheckpointProtection:
    """Pins checkpoints for one run. A guard that does not intervene pins at most the one that its stop names.

    Attributes:
        intervenes: Whether the guard may stop a blow-up or roll back. A command can make it so.
    """

    def __init__(self, start: RunStart, run_id: str, faults: FaultLog, *, intervenes: bool) -> None:
        self._store = CheckpointStore.for_run(start.output_dir, run_id)
        self._faults = faults
        self.intervenes = intervenes
        if start.checkpoint:
            self._store.note_resumed(start.step, start.checkpoint)

    def locate(self, step: int) -> str | None:
        """The path of a step's checkpoint, or None if it is gone. A guard that intervenes also pins it."""
        path = self._store.find(step)
        if path and self.intervenes:
            with self._faults.shield("protecting a checkpoint"):
                path = self._store.pin(step)
        return str(path) if path else None

    def kept(self, checkpoint: str, due_for_deletion: Collection[Path]) -> str:
        """The path under which a checkpoint that `locate` has given will outlive the next save."""
        step = step_of(Path(checkpoint))
        if step is None or Path(checkpoint) not in due_for_deletion:
            return checkpoint
        return str(self._store.pin(step) or checkpoint)

    def before_rotation(self, needed_steps: Collection[int], due_for_deletion: Collection[Path]) -> None:
        """Pin the needed checkpoints that the trainer is about to delete, and let the others go."""
        if not self.intervenes:
            return
        self._store.unpin_all_but(needed_steps)
        for step in needed_steps:
            if self._store.original(step) in due_for_deletion:
                self._store.pin(step)

    def close(self, status: Status, postmortem: PostMortem | None) -> None:
        """Drop a finished run's pins. Make the checkpoint that a stop names a real copy, safe from a later run."""
        if status == "finished":
            self._store.unpin_all_but(())
        elif status == "stopped" and postmortem and postmortem.checkpoint:
            self._store.make_independent(Path(postmortem.checkpoint))
