"""Tests of the tools, other than the simulator."""
