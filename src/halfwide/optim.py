"""The optimizers that `hw.nn.EmbeddingBags` fuses into its update, and a `torch.optim.Optimizer` that steps them."""

from halfwide.embedding.optimizers import LAMB, LARS, SGD, Adagrad, Adam, Optimizer, RowwiseAdagrad
from halfwide.embedding.table_optimizer import TableOptimizer

__all__ = ["LAMB", "LARS", "SGD", "Adagrad", "Adam", "Optimizer", "RowwiseAdagrad", "TableOptimizer"]
