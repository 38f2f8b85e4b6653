"""Care for a long run: held-out evals, best checkpoints and early stopping, as plain trainer callbacks."""
