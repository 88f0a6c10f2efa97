"""Device code that the kernels of several ops share. Importing any of it imports Triton."""
