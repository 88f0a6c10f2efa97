"""The `triton` route: which kernels run, and with what arguments. Building its first plan imports Triton."""
