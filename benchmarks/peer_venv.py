"""The peers' own environments, so that they need not share the project's."""

import subprocess
import venv
from collections.abc import Mapping
from pathlib import Path


def require_peers(folder: Path, versions: Mapping[str, str]) -> None:
    """Make a venv with these packages, unless the folder is there."""
    if not folder.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/pip", "install", *map("==".join, versions.items())], check=True)
