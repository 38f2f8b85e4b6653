"""Incident response on a simulated service graph. A change to its behaviour needs a new environment name."""
