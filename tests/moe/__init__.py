"""Whole expert layers: `moe` and `grouped_mlp`."""
