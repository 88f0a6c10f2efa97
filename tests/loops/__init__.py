"""Whole training loops, against plain torch in float64."""
