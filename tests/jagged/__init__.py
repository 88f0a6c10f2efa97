"""The kernels behind the provided FBGEMM operators."""
