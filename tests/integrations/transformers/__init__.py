"""Tests of the adapter to transformers."""
