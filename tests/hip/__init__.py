"""Our launches through Triton's own HIP driver, over a mock of the HIP runtime."""
