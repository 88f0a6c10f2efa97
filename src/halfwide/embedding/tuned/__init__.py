"""The `triton` route: which kernels each op launches, in what order, and with what scratch."""
