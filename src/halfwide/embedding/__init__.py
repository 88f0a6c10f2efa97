"""Table-batched embeddings with fused optimizers."""
