"""Tests of the AMD simulator itself."""
