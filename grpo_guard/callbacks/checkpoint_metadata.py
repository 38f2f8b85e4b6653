"""metadata.json: what a checkpoint is, readable without torch.

Its keys:
    format_version, version: 1, and the version of grpo-guard.
    model_type, step, epoch: The model's architecture, and where training stood.
    time: Of the save, in UTC.
    config: The training and model settings, with secrets masked.
    config_hash: Their SHA-256, without the output paths and the run's name.
    metrics: All that was logged at that step.
    verdict: The guard's when the checkpoint was saved, or null.
    undone: Whether a rollback has undone the step, or the guard's stop blames it.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import Masker
from grpo_guard._core.version import __version__
from grpo_guard.adapters.trl.protocols import Trainer
from grpo_guard.records import Verdict
from grpo_guard.store.checkpoints import TRAINER_STATE
from grpo_guard.store.files import read_json, strict, write_json

METADATA = "metadata.json"
FORMAT_VERSION = 1
# Where a run writes, and on which rank, is not part of what it is.
_PLACES = ("output_dir", "logging_dir", "run_name", "resume_from_checkpoint", "local_rank", "_name_or_path")


def write(checkpoint: Path, metadata: Mapping[str, object]) -> None:
    """Put the metadata into a checkpoint. The trainer rotates checkpoints by their folder's time, so that is kept."""
    times = checkpoint.stat()
    try:
        write_json(checkpoint / METADATA, metadata)
    finally:
        os.utime(checkpoint, ns=(times.st_atime_ns, times.st_mtime_ns))


def read(checkpoint: Path) -> dict[str, object] | None:
    """A checkpoint's metadata, or None if it is missing or damaged."""
    try:
        return dict(read_json(checkpoint / METADATA))
    except (ValueError, TypeError):
        return None


def describe(
    trainer: Trainer, checkpoint: Path, state: Mapping[str, Any], verdict: Verdict | None
) -> dict[str, object]:
    """The metadata of a checkpoint. `state` is the trainer's, and `verdict` the guard's, as of that checkpoint."""
    model_config = getattr(trainer.model, "config", None)
    settings = {"training": trainer.args.to_dict(), "model": {}}
    if model_config is not None and hasattr(model_config, "to_dict"):
        settings["model"] = model_config.to_dict()
    config = strict(Masker(any_field_value=True).mask(to_plain(settings)))

    step = state["global_step"]
    metrics = {}
    for row in state["log_history"]:
        if row.get("step") == step:
            metrics.update(row)
    saved_at = datetime.fromtimestamp((checkpoint / TRAINER_STATE).stat().st_mtime, timezone.utc)
    return {
        "format_version": FORMAT_VERSION,
        "model_type": getattr(model_config, "model_type", None) or type(trainer.model).__name__,
        "version": __version__,
        "epoch": state["epoch"],
        "step": step,
        "time": saved_at.isoformat(timespec="seconds"),
        "config_hash": _config_hash(config["training"], config["model"]),
        "metrics": _without(metrics, ("step", "epoch")),
        "verdict": verdict,
        "undone": False,
        "config": config,
    }


def _config_hash(training: Mapping[str, object], model: Mapping[str, object]) -> str:
    identity = {"training": _without(training, _PLACES), "model": _without(model, _PLACES)}
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _without(fields: Mapping[str, object], names: tuple[str, ...]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in names}
