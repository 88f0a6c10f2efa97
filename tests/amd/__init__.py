"""halfwide's kernels, compiled for each AMD target and run in `tools.simulator`."""
