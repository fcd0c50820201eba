"""Benchmarks, run from the repository root: python -m benchmarks.{compare,ours,soak}."""
