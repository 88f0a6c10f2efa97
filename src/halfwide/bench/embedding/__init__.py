"""The benchmarks of embedding bags."""
