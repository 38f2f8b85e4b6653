"""What a user chose about the detectors."""

from collections.abc import Collection, Mapping
from typing import Any


def require_valid(detectors: Mapping[str, Any], stop_on: Collection[str]) -> None:
    if not isinstance(detectors, Mapping):
        raise ValueError(f"detectors must be a dict, not {type(detectors).__name__}.")
