"""Batch metrics from rollouts."""
