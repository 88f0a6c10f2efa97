"""Workloads, peers, timers, whole models and plots: all that `halfwide bench` and `halfwide tune` measure."""
