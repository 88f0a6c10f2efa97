"""The log-probs under the real TRL."""
