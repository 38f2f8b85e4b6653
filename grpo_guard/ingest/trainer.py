"""Which trainer wrote a log, and the settings that its metrics give away."""

from typing import Any

import numpy as np

from grpo_guard.ingest.aliases import plain_name
from grpo_guard.ingest.choice import Choice
from grpo_guard.ingest.metadata import LogMetadata
from grpo_guard.ingest.plan import share_logged
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.ingest.runs import Run
from grpo_guard.records import Setup

# In these, a row is all that the trainer logged. An export may have only some of the columns.
_COMPLETE_FORMATS = ("trainer state", "console output", "TensorBoard events", "W&B run", "trackio database")
# How names begin up to verl 0.3, on which TinyZero and Search-R1 are built.
_OF_EARLY_VERL = ("critic_kl", "val_test_score")
_SAMPLE_ROWS = 2000


def setup_of(store: RowStore, run: Run, choice: Choice, metadata: LogMetadata) -> Setup:
    """What a log shows of its trainer. A setting that it states wins over one that its metrics imply."""
    framework = metadata.framework or choice.framework.name
    if not framework and metadata.format == "trainer state":
        framework = "trl"
    names = set(map(plain_name, choice.sources))
    implied: dict[str, Any] = {}
    if framework == "verl":
        kl = store.table(run.indices[:_SAMPLE_ROWS]).values("kl")
        if not store.has("kl") or np.nan_to_num(kl).any():  # some releases log 0 for a KL loss that they do not have
            implied = _verl_settings(store, names, metadata)
        if any(name.startswith(_OF_EARLY_VERL) for name in names):
            implied["predates_dapo"] = True
    elif framework in ("trl", "ms-swift"):
        implied = _trl_settings(store, names, metadata)
    if choice.has_kl_in_reward:
        implied.pop("beta", None)  # its KL may have been left out
        implied["kl_in_reward"] = True  # as ms-swift and a guarded run name it. verl's settings keep verl's names.
        if framework == "trl":
            implied["trainer"] = "RLOOTrainer"
    if store.has("clip_ratio"):
        clip_ratios = store.table(run.indices[:_SAMPLE_ROWS]).values("clip_ratio")
        implied["clips_updates"] = bool((clip_ratios > 0).any())
    if not run.numbered and share_logged(store, run) < 1:
        implied["begins_midway"] = True
    return Setup(
        framework, metadata.versions.get(framework), implied | {**choice.framework.settings, **metadata.settings}
    )


def _verl_settings(store: RowStore, names: set[str], metadata: LogMetadata) -> dict[str, Any]:
    if "actor_kl_loss" in names:
        return {"actor_rollout_ref.actor.use_kl_loss": True}
    if store.has("kl"):
        return {"algorithm.use_kl_in_reward": True}
    if metadata.format in _COMPLETE_FORMATS:
        return {"actor_rollout_ref.actor.use_kl_loss": False, "algorithm.use_kl_in_reward": False}
    return {}


def _trl_settings(store: RowStore, names: set[str], metadata: LogMetadata) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if store.has("sampler_gap") or store.has("importance_ratio"):
        settings["use_vllm"] = True
    if "sampling_importance_sampling_ratio_mean" in names:
        settings["vllm_importance_sampling_correction"] = True
    if metadata.format in _COMPLETE_FORMATS and store.has("loss") and not store.has("kl"):
        settings["beta"] = 0.0
    return settings
