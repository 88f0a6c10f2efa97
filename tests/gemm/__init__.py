"""Tests of `mm` and `linear`."""
