"""FBGEMM's table-batched embeddings on halfwide's kernels. Only `to_inference` imports FBGEMM itself."""

from halfwide.integrations.fbgemm import converter
from halfwide.integrations.fbgemm.arguments import MultiPassPrefetchConfig, RecordCacheMetrics
from halfwide.integrations.fbgemm.dense import DenseTableBatchedEmbeddingBagsCodegen
from halfwide.integrations.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    UVMCacheStatsIndex,
    WeightDecayMode,
)
from halfwide.integrations.fbgemm.inference import to_inference
from halfwide.integrations.fbgemm.provided import provide_fbgemm_gpu
from halfwide.integrations.fbgemm.split import SplitTableBatchedEmbeddingBagsCodegen

OptimType = EmbOptimType  # its name in FBGEMM's training module

converter.register()

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "EmbOptimType",
    "EmbeddingLocation",
    "MultiPassPrefetchConfig",
    "OptimType",
    "PoolingMode",
    "RecordCacheMetrics",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "UVMCacheStatsIndex",
    "WeightDecayMode",
    "provide_fbgemm_gpu",
    "to_inference",
]
