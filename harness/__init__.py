"""What the tests and the benchmarks share. It imports neither of them, and not pytest."""
