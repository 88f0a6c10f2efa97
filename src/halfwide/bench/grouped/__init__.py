"""The benchmarks of grouped GEMMs."""
