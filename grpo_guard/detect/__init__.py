"""Detectors, one for each family of failure, and the verdict."""
