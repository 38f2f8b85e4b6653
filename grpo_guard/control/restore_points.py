"""Which saved states are worth keeping, in case trouble that has already begun is confirmed later."""

from collections.abc import Collection, Iterable

from grpo_guard.detect.assessment import Suspicion
from grpo_guard.detect.onset import ONSET_MARGIN


def known_good_until(suspicion: Suspicion) -> int:
    """The last step whose weights no trouble that is yet to be confirmed can have touched."""
    return suspicion.unconfirmed_since - ONSET_MARGIN


def last_before(steps: Iterable[int], onset: int) -> int | None:
    """The newest of `steps` that trouble from `onset` on cannot have touched."""
    untouched = max(onset - ONSET_MARGIN, 0)
    return max((step for step in steps if step <= untouched), default=None)


def worth_keeping(steps: Collection[int], suspicion: Suspicion) -> set[int]:
    """The steps to keep: all too new to be known good, the newest that is, and the newest before each suspicion."""
    keep = {step for step in steps if step > known_good_until(suspicion)}
    for onset in (suspicion.unconfirmed_since, *suspicion.open_since):
        step = last_before(steps, onset)
        if step is not None:
            keep.add(step)
    return keep
