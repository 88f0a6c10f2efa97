"""The benchmarks of `mm`."""
