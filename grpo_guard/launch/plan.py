"""The settings of `run` as plain values, and their way through the environment to every process of the command."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

VARIABLE = "GRPO_GUARD_SETTINGS"


@dataclass(frozen=True)
class Plan:
    """What the user has asked of `run`.

    Attributes:
        settings: Under the names of `guard()`'s keywords, as JSON values. Each path in them is absolute.
        folder: Where `run` was started. The command may leave it.
        secrets: The values of variables that the settings name as `${NAME}`. The guard masks them by those names.
    """

    settings: dict[str, Any]
    folder: str
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    def variables(self) -> dict[str, str]:
        """What the command's environment gains."""
        return {VARIABLE: json.dumps({"settings": self.settings, "folder": self.folder}), **self.secrets}

    @classmethod
    def from_environment(cls) -> "Plan | None":
        """In a process of the command. None if a launcher has passed on PYTHONPATH, but not the settings."""
        if VARIABLE not in os.environ:
            return None
        return cls(**json.loads(os.environ[VARIABLE]))
