"""The trainer's checkpoint folders: whether one is whole, and sharing its files through hard links."""

import shutil
from pathlib import Path

TRAINER_STATE = "trainer_state.json"  # written last, so a checkpoint without it is unfinished


def is_finished(checkpoint: Path) -> bool:
    return (checkpoint / TRAINER_STATE).is_file()


def files_in(checkpoint: Path) -> list[Path]:
    return [path for path in checkpoint.rglob("*") if path.is_file()]


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    """A hard link takes no space while the original exists, and outlives it. Another disk gets a copy."""
    try:
        Path(destination).hardlink_to(source)
    except OSError:
        shutil.copy2(source, destination)


def break_links(checkpoint: Path) -> None:
    """Turn links into copies, since a later run in the same folder overwrites the original's files in place."""
    for path in files_in(checkpoint):
        if path.stat().st_nlink > 1:
            draft = path.with_name(f".{path.name}.tmp")
            try:
                shutil.copy2(path, draft)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
