"""Recognises the log of a trainer that takes its KL term off the reward, as RLOO does, and what misleads in it.

Such a log has the names of a GRPO log. But the share of zero-variance groups is counted after the KL term, which is
never the same for two rollouts, so it reads 0 even where every rollout gets the same reward.

ms-swift's KL is then a sum over each completion. A live run divides that by the step's mean length. From a log it is
left out, since a log need not have the length, and a curve that grows with the completions would read as a drift.
"""

from collections.abc import Mapping

import numpy as np

from grpo_guard.ingest.meanings import MAPPED, Meaning
from grpo_guard.ingest.row_store import Rows

# GRPO's estimate of KL is never negative, but for rounding. The plain log-ratio that goes into a reward can be.
_NEGATIVE_KL = -1e-4

NOTES = {
    "tied_share": "Left out: the share of tied groups, which this trainer counts after taking KL off the reward.",
    "kl": "Left out: KL, which ms-swift logs as a sum over each completion when it is part of the reward.",
}


def has_kl_in_reward(rows: Rows, sources: Mapping[str, Meaning], settings: Mapping[str, object]) -> bool:
    """Whether the settings or the numbers show it, in a log of TRL's or ms-swift's with these chosen names."""
    columns: dict[str, list[np.ndarray]] = {}
    for name, sense in sources.items():
        if sense.field in ("kl", "tied_share", "reward_stds"):
            columns.setdefault(sense.field, []).append(rows.values(name))
    if "kl" not in columns or not np.nan_to_num(columns["kl"]).any():
        return False
    if settings.get("kl_in_reward") is True or ("normalize_advantages" in settings and "scale_rewards" not in settings):
        return True
    if (columns["kl"][0] < _NEGATIVE_KL).any():
        return True
    if "tied_share" not in columns or "reward_stds" not in columns:
        return False
    all_scores_equal = (np.array(columns["reward_stds"]) == 0).all(axis=0)
    return bool((all_scores_equal & (columns["tied_share"][0] < 1)).any())


def misleading_names(sources: Mapping[str, Meaning], framework: str) -> list[str]:
    """The chosen names that do not mean in such a log what they mean elsewhere. The user's own choice stands."""
    fields = ("tied_share", "kl") if framework == "ms-swift" else ("tied_share",)
    return [name for name, sense in sources.items() if sense.field in fields and sense.rank != MAPPED]
