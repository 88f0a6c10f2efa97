"""Optimizers that `hw.nn.EmbeddingBags` fuses into its backward pass."""

from halfwide.embedding.optimizers import LAMB, LARS, SGD, Adagrad, Adam, Optimizer, RowwiseAdagrad

__all__ = ["LAMB", "LARS", "SGD", "Adagrad", "Adam", "Optimizer", "RowwiseAdagrad"]
