"""Keeps checkpoints out of reach of the trainer's rotation."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from grpo_guard.store.checkpoints import break_links, is_finished, link_or_copy

PROTECTED = "guard-protected"


class ProtectedCheckpoints:
    """Holds hard-linked copies, which take no space while the originals exist."""

    def __init__(self, output_dir: Path, run_id: str) -> None:
        self._output_dir = output_dir
        self._folder = output_dir / PROTECTED / run_id
        self._elsewhere: dict[int, Path] = {}

    def note(self, step: int, path: Path) -> None:
        """Remember a checkpoint that the run resumed from, which may lie outside the output folder."""
        self._elsewhere[step] = path

    def original(self, step: int) -> Path:
        return self._elsewhere.get(step, self._output_dir / f"checkpoint-{step}")

    def find(self, step: int) -> Path | None:
        candidates = (self._held(step), self.original(step))
        return next(filter(is_finished, candidates), None)

    def protect(self, step: int) -> Path | None:
        source, held = self.find(step), self._held(step)
        if source is None or source == held:
            return source
        draft = held.with_name(f".{held.name}.tmp")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            shutil.copytree(source, draft, copy_function=link_or_copy)
            draft.rename(held)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return held

    def make_independent(self, held: Path) -> None:
        if held.parent == self._folder:
            break_links(held)

    def release_all_but(self, steps: Collection[int]) -> None:
        keep = {self._held(step) for step in steps}
        for path in set(self._folder.glob("checkpoint-*")) - keep:
            shutil.rmtree(path)
        with suppress(OSError):  # unless they are empty
            self._folder.rmdir()
            self._folder.parent.rmdir()

    def _held(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"
