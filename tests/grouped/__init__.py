"""Grouped GEMMs: the two ops, and the module that is built on them."""
