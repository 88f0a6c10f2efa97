"""Tests of routing, launching and the rules for backward passes."""
