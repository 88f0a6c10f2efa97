"""FBGEMM's enums, with their methods.

Members that halfwide lacks are here too, so that using one gets a refusal and its reason.
"""

import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch

Member = TypeVar("Member", bound=enum.Enum)
StateTypes = Mapping[str, "SparseType"] | None  # by the name of an optimizer's state; FP32 where there is none


def is_twin(kind: type[enum.Enum], value: object) -> bool:
    """Whether `value` is a member of FBGEMM's enum of that name, or of ours. Four of them have a member NONE."""
    return isinstance(value, enum.Enum) and type(value).__name__ == kind.__name__


class _Twinned(enum.Enum):
    """Each member equals FBGEMM's of its name. Members of an IntEnum do so anyway, by their numbers."""

    def __eq__(self, other: Any) -> bool:
        return self is other or (is_twin(type(self), other) and self.name == other.name)

    __hash__ = enum.Enum.__hash__  # of the name

    @classmethod
    def _missing_(cls, value: Any) -> Self | None:
        return cls.__members__.get(value.name) if is_twin(cls, value) else None


def _from_lower_case(kind: type[Member], key: str) -> Member:
    members = {member.name.lower(): member for member in kind}
    if key not in members:
        raise ValueError(f"the name of a {kind.__name__} must be one of {list(members)}, got {key!r}")
    return members[key]


class EmbeddingLocation(enum.IntEnum):
    """Where a table lies: on the GPU, in pinned host memory with or without a cache, or with the CPU that computes."""

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def str_values(cls) -> list[str]:
        return [member.name.lower() for member in cls]

    @classmethod
    def from_str(cls, key: str) -> Self:
        return _from_lower_case(cls, key)

    @classmethod
    def from_device_and_clf(cls, device: torch.device, cache_load_factor: float) -> "EmbeddingLocation":
        """Where a table lies if this share of its rows is to be in the device's memory."""
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be a CPU or a GPU, got {device}")
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"cache_load_factor must be from 0 to 1, got {cache_load_factor}")
        if device.type == "cpu":
            return cls.HOST
        if 0 < cache_load_factor < 1:
            return cls.MANAGED_CACHING
        return cls.DEVICE if cache_load_factor else cls.MANAGED


class ComputeDevice(enum.IntEnum):
    """What runs the lookups. CUDA stands for any GPU."""

    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        if torch.cuda.is_available():
            return cls.CUDA
        return cls.MTIA if torch.mtia.is_available() else cls.CPU


class PoolingMode(enum.IntEnum):
    """How a bag's rows are combined. NONE returns each row."""

    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self != PoolingMode.NONE

    @classmethod
    def from_str(cls, key: str) -> Self:
        return _from_lower_case(cls, key)


class BoundsCheckMode(enum.IntEnum):
    """What a bad index or offset does. NONE acts as IGNORE, and each V2 mode as the plain one."""

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(enum.IntEnum):
    """The weight decay of rowwise Adagrad. NONE, L2 and DECOUPLE are implemented."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(_Twinned):
    """Which rows the cache keeps: the most recently or the most frequently used."""

    LRU = 0
    LFU = 1


class UVMCacheStatsIndex(enum.IntEnum):
    """The position of each count in `get_uvm_cache_stats()`."""

    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5


class SplitState(NamedTuple):
    """How many elements of a state lie in each kind of memory, and where each table's part starts."""

    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def _state_dtype(types: StateTypes, state: str) -> torch.dtype:
    return (types or {}).get(state, SparseType.FP32).as_dtype()


def _padded(size: int) -> int:
    """Rounded up to a multiple of 4."""
    return -(-size // 4) * 4


class EmbOptimType(_Twinned):
    """The fused optimizers. Those up to NONE are implemented.

    The methods describe FBGEMM's tables on an SSD, which have three of these optimizers. `D` is a table's width.
    """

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

    def state_size_table(self, D: int) -> dict[str, int]:
        """The elements that each state has for one row."""
        return {
            EmbOptimType.EXACT_ROWWISE_ADAGRAD: {"momentum1": 1},
            EmbOptimType.PARTIAL_ROWWISE_ADAM: {"momentum1": D, "momentum2": 1},
            EmbOptimType.ADAM: {"momentum1": D, "momentum2": D},
        }.get(self, {})

    def state_names(self) -> list[str]:
        return list(self.state_size_table(1))

    def byte_offsets_along_row(
        self, D: int, weights_precision: "SparseType", optimizer_state_dtypes: StateTypes = None
    ) -> dict[str, tuple[int, int]]:
        """The first byte and the end of each state, where the states follow the row's weights."""
        states = list(self.state_size_table(D).items())
        partial = self is EmbOptimType.PARTIAL_ROWWISE_ADAM  # its one number comes first, padded to four bytes
        start = _padded(D) * weights_precision.as_dtype().itemsize
        spans = {}
        for state, elements in reversed(states) if partial else states:
            size = elements * _state_dtype(optimizer_state_dtypes, state).itemsize
            spans[state] = start, start + size
            start += _padded(size) if partial else size
        return spans

    def state_size_nbytes(self, D: int, optimizer_state_dtypes: StateTypes = None) -> int:
        spans = self.byte_offsets_along_row(D, SparseType.FP32, optimizer_state_dtypes).values()
        return max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0

    def empty_states(
        self, rows: Sequence[int], dims: Sequence[int], optimizer_state_dtypes: StateTypes = None
    ) -> list[list[torch.Tensor]]:
        """For each table, an unwritten CPU tensor for each state."""

        def empty(state: str, count: int, elements: int) -> torch.Tensor:
            shape = (count, elements) if elements > 1 else (count,)
            return torch.empty(shape, dtype=_state_dtype(optimizer_state_dtypes, state), device="cpu")

        return [
            [empty(state, count, elements) for state, elements in self.state_size_table(width).items()]
            for count, width in zip(rows, dims, strict=True)
        ]

    def ssd_state_splits(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        optimizer_state_dtypes: StateTypes = None,
        enable_optimizer_offloading: bool = False,
    ) -> list[tuple[SplitState, str, torch.dtype]]:
        """The layout, name and type of each state of these (rows, width) tables."""
        splits = []
        for state in self.state_names() + (["row_counter"] if self is EmbOptimType.ADAM else []):
            sizes = [rows * self.state_size_table(width).get(state, 1) for rows, width in embedding_specs]
            *offsets, total = itertools.accumulate(sizes, initial=0)
            split = SplitState(
                dev_size=0 if enable_optimizer_offloading else total,
                host_size=0,
                uvm_size=0,
                placements=[EmbeddingLocation.DEVICE] * len(sizes),
                offsets=offsets,
            )
            splits.append((split, state, _state_dtype(optimizer_state_dtypes, state)))
        return splits


class QuantizationConfig(NamedTuple):
    """What FBGEMM's quantisers ask of a format. Only FP8 has settings, and the others answer -1."""

    config: dict[str, Any]

    def get(self, name: str) -> Any:
        if self.config and name not in self.config:
            raise RuntimeError(f"the format's settings are {list(self.config)}, and {name!r} is none of them")
        return self.config.get(name, -1)


class SparseType(_Twinned):
    """The number format of tables, cache lines or outputs."""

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

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        """As in FBGEMM, this skips 7, and so does not undo `as_int` for MX4 and NFP8."""
        for number, member in enumerate(SparseType):
            if ty == number + (number >= 7):
                return member
        raise ValueError(f"the number of a SparseType must be 0 to 6, 8 or 9, got {ty!r}")

    def as_dtype(self) -> torch.dtype:
        return (FLOAT_DTYPES | _PACKED_DTYPES).get(self, torch.uint8)

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        members = {known: member for member, known in (FLOAT_DTYPES | _PACKED_DTYPES).items()}
        members |= dict.fromkeys((torch.float8_e4m3fn, torch.float8_e4m3fnuz), SparseType.NFP8)
        members |= {torch.uint8: SparseType.MX4} if is_mx else dict.fromkeys((torch.int8, torch.uint8), SparseType.INT8)
        if dtype not in members:
            raise ValueError(f"dtype must be one of {list(members)}, got {dtype}")
        return members[dtype]

    def bit_rate(self) -> int:
        narrow = {SparseType.INT2: 2, SparseType.INT4: 4, SparseType.MX4: 4}
        return narrow.get(self, 8 * self.as_dtype().itemsize)

    def align_size(self) -> int:
        """The elements in a 32-bit word."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return self in FLOAT_DTYPES or self is SparseType.FP8

    def default_config(self) -> QuantizationConfig:
        e4m3 = {"exponent_bits": 4, "exponent_bias": 7, "max_position": 240.0}
        return QuantizationConfig(e4m3 if self is SparseType.FP8 else {})


FLOAT_DTYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
    # FBGEMM goes by the build of torch, not by the GPU, and its checkpoints follow.
    SparseType.NFP8: torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn,
}
_PACKED_DTYPES = {SparseType.INT4: torch.quint4x2, SparseType.INT2: torch.quint2x4}
