"""Modules."""

from halfwide.embedding.drop_ins.modules import Embedding, EmbeddingBag
from halfwide.embedding.modules import EmbeddingBags
from halfwide.embedding.storage import StorageNames
from halfwide.gemm.modules import Linear, convert
from halfwide.grouped.modules import GroupedLinear
from halfwide.head.modules import LMHead

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBags", "GroupedLinear", "LMHead", "Linear", "StorageNames", "convert"]
