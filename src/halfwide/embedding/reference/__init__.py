"""The `torch` route: plain PyTorch, right on any device and for any type of table. The cache's is in `host/`."""
