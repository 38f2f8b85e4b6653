"""The local web app of `grpo-guard view`."""
