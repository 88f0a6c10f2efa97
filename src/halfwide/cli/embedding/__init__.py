"""Cases, the float64 oracle and the benchmarks of embedding bags."""
