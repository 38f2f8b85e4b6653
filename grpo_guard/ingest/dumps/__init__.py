"""Reads other tools' dumps of rollouts into the same rounds as a live run has."""
