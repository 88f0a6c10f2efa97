"""Whole models, each beside its baselines: `halfwide bench models`, `prompt` and `curves`."""
