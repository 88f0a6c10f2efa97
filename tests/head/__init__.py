"""`logprobs`, `cross_entropy` and `token_statistics`."""
