"""Cases, the float64 oracle and the benchmark of grouped products."""
