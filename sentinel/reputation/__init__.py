"""Which workers can be trusted, and how sure that is."""

from sentinel.reputation.file import ReputationError
from sentinel.reputation.tracker import WorkerReputationTracker

__all__ = ["ReputationError", "WorkerReputationTracker"]
