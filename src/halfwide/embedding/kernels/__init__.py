"""Triton kernels. Importing one imports Triton, so only a plan that will launch it does."""
