"""Modules."""

from halfwide.embedding.modules import EmbeddingBags, StorageNames
from halfwide.gemm.modules import Linear, convert
from halfwide.head.modules import LMHead

__all__ = ["EmbeddingBags", "LMHead", "Linear", "StorageNames", "convert"]
