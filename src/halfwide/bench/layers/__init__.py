"""The benchmarks of a whole expert layer."""
