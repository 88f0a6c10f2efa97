"""Cases, the float64 oracle and the benchmark of matrix products."""
