"""Which saved states are worth keeping, in case trouble that has already begun is confirmed later."""

from collections.abc import Iterable

from grpo_guard.stability.postmortem import LOOKBACK

# A step's metrics describe the weights before its update, so the update before the onset is suspect too.
ONSET_MARGIN = 2
HORIZON = LOOKBACK + ONSET_MARGIN


def last_before(steps: Iterable[int], onset: int) -> int | None:
    """The newest of `steps` that trouble from `onset` on cannot have touched."""
    return max((step for step in steps if step <= max(onset - ONSET_MARGIN, 0)), default=None)


def worth_keeping(steps: Iterable[int], now: int, suspect_since: int | None) -> set[int]:
    """Those too new to be known good, the newest that is, and the newest from before an open suspicion."""
    steps = list(steps)
    onsets = [now - LOOKBACK] if suspect_since is None else [now - LOOKBACK, suspect_since]
    known_good = (last_before(steps, onset) for onset in onsets)
    return {step for step in steps if step > now - HORIZON} | {step for step in known_good if step is not None}
