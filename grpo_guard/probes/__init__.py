"""Preflight: tries reward functions on made-up answers before any training."""
