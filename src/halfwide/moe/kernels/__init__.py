"""The kernels of the `triton` route. Importing any of them imports Triton."""
