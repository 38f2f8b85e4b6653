"""The peers' own environments, so that they need not share the project's."""

import argparse
import subprocess
import venv
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

LOG_PEERS = {"rldoctor": "0.2.0", "rlwatch": "0.5.1", "rlprobe": "0.1.0"}
REWARD_PEERS = {"rewardlint": "0.1.0", "rewardprobe": "0.1.0"}


@dataclass(frozen=True)
class Peers:
    """The tools to compare with, by name and version, and the folder of their venv."""

    versions: Mapping[str, str]
    folder: Path

    @cached_property
    def python(self) -> str:
        """The venv's Python. The tools are installed when it is first asked for."""
        python = self.folder / "bin/python"
        if not python.exists():
            venv.create(self.folder, with_pip=True)
        pins = [f"{name}=={version}" for name, version in self.versions.items()]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *pins], check=True)
        return str(python)

    def log_command(self, tool: str, mode: str, *logs: Path) -> list[str]:
        """The command that runs one of LOG_PEERS. peers.py lists the modes."""
        return [self.python, str(Path(__file__).with_name("peers.py")), tool, mode, *map(str, logs)]


def add_peer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peers", type=Path, default=Path("outputs/peers"), help="their venv, made if it is missing")
    parser.add_argument("--no-peers", action="store_true", help="measure only grpo-guard, and install nothing")


def chosen_peers(options: argparse.Namespace, versions: Mapping[str, str]) -> Peers:
    return Peers({} if options.no_peers else versions, options.peers)
