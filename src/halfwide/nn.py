"""Modules."""

from halfwide.gemm.modules import Linear, convert
from halfwide.head.modules import LMHead

__all__ = ["LMHead", "Linear", "convert"]
