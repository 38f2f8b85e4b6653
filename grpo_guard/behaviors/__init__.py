"""What the rollouts do, how that changes over a run, and which reward pays for it."""
