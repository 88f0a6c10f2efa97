"""Whole models, each beside the stock way: `halfwide bench models`, `prompt` and `curves`."""
