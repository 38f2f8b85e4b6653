"""Build and verify proof packs."""
