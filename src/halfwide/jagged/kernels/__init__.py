"""The Triton kernels of the jagged ops. All are portable."""
