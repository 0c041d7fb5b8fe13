"""Run from the repository's root, as in `python -m benchmarks.overhead`."""
