"""Tiny GRPO tasks that learn on a CPU with no download, shared by the demo, the tests and the benchmarks."""
