"""Grouped GEMMs, which have a weight for each group of rows: the experts of a mixture."""
