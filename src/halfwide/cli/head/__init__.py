"""Cases, the float64 oracle and the benchmark of log-probs."""
