"""FBGEMM's enums. Members that halfwide lacks are here too, so that using one gets a refusal and its reason."""

import enum
from typing import TypeVar

import torch

from halfwide.integrations.hosts import FBGEMM

Member = TypeVar("Member", bound=enum.Enum)


class EmbeddingLocation(enum.IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(enum.IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(enum.IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(enum.Enum):
    LRU = 0
    LFU = 1


class UVMCacheStatsIndex(enum.IntEnum):
    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5


class EmbOptimType(enum.Enum):
    EXACT_SGD = "exact_sgd"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    ADAM = "adam"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    LAMB = "lamb"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    LARS_SGD = "lars_sgd"
    NONE = "none"

    SGD = "sgd"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    MADGRAD = "madgrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"

    def __str__(self) -> str:
        return self.value


class SparseType(enum.Enum):
    # In the order that `as_int` numbers them.
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    FP8 = "fp8"
    MX4 = "mx4"
    NFP8 = "nfp8"

    def __str__(self) -> str:
        return self.value

    def as_int(self) -> int:
        return list(SparseType).index(self)

    def as_dtype(self) -> torch.dtype:
        if self not in FLOAT_DTYPES:
            raise NotImplementedError(f"SparseType.{self.name} is a quantised format, which halfwide does not store")
        return FLOAT_DTYPES[self]

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> "SparseType":
        for member, known in FLOAT_DTYPES.items():
            if dtype == known:
                return member
        raise ValueError(f"dtype must be one of {list(FLOAT_DTYPES.values())}, got {dtype}")


FLOAT_DTYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
    # FBGEMM goes by the build of torch, not by the GPU, and its checkpoints follow.
    SparseType.NFP8: torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn,
}


def member_of(kind: type[Member], value: object, argument: str) -> Member:
    """Our member for `value`, which may be FBGEMM's own, or a plain number where FBGEMM's enum is an IntEnum."""
    # The class's name counts too: four of these enums have a member called NONE.
    if isinstance(value, enum.Enum) and type(value).__name__ == kind.__name__:
        if value.name not in kind.__members__:
            raise NotImplementedError(f"{argument}={kind.__name__}.{value.name} is not implemented {FBGEMM.versions()}")
        return kind[value.name]
    if type(value) is int and issubclass(kind, int) and value in list(kind):
        return kind(value)
    raise TypeError(f"{argument} must be a member of {kind.__name__}, got {value!r}")
