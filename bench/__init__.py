"""Benchmarks. Each of `speed`, `scaling`, `replay` and `shapes` runs with `python -m`."""
