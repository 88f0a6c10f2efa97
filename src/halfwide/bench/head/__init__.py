"""The benchmarks of the fused head."""
