"""FBGEMM's constructor arguments, as `hw.nn.EmbeddingBags` takes them."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import halfwide as hw
from halfwide.integrations.fbgemm.enums import (
    FLOAT_DTYPES,
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    Member,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    member_of,
)
from halfwide.integrations.hosts import FBGEMM

BOUNDS_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"

# NONE gets IGNORE's repairs: they are part of the kernels, and change nothing for valid input.
_BOUNDS = {"FATAL": "fatal", "WARNING": "warn", "IGNORE": "ignore", "NONE": "ignore"}
_LOCATION_FOR = {ComputeDevice.CPU: EmbeddingLocation.HOST, ComputeDevice.CUDA: EmbeddingLocation.DEVICE}
_MANAGED = {EmbeddingLocation.MANAGED: "host", EmbeddingLocation.MANAGED_CACHING: "cached"}
_KERNEL_TYPES = [SparseType.FP32, SparseType.FP16, SparseType.BF16]


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 1024 * 1024


class Locations(NamedTuple):
    home: EmbeddingLocation  # the compute device's own memory: DEVICE, or HOST for a CPU
    by_table: list[EmbeddingLocation]

    @property
    def names(self) -> list[str]:
        return [_MANAGED.get(location, "device") for location in self.by_table]


class OptimizerArgs(NamedTuple):
    """The settings that FBGEMM shows as `optimizer_args`."""

    stochastic_rounding: bool
    gradient_clipping: bool
    max_gradient: float
    max_norm: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    weight_decay_mode: int
    eta: float
    momentum: float


def implemented(kind: type[Member], value: object, argument: str, choices: Collection[Member]) -> Member:
    member = member_of(kind, value, argument)
    if member not in choices:
        names = ", ".join(choice.name for choice in choices)
        raise NotImplementedError(f"{argument}={kind.__name__}.{member.name} is not implemented; use one of {names}")
    return member


def refuse_if_given(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value:
            raise NotImplementedError(f"{name} is not implemented: {reason}")


def check_optimizer_extras(config: object, state_dtypes: Mapping[str, object] | None) -> None:
    """Both arguments are accepted as long as they ask for what happens anyway."""
    for name, value in ({} if config is None else vars(config)).items():
        if value:
            raise NotImplementedError(f"extra_optimizer_config.{name} is not implemented {FBGEMM.versions()}")
    for name, precision in (state_dtypes or {}).items():
        implemented(SparseType, precision, f"optimizer_state_dtypes[{name!r}]", [SparseType.FP32])


def check_index_types(**dtypes: object) -> None:
    for name, dtype in dtypes.items():
        if dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be torch.int32 or torch.int64, got {dtype}")


def locations_of(embedding_specs: Sequence[Sequence[Any]]) -> Locations:
    homes, locations = set(), []
    for table, spec in enumerate(embedding_specs):
        name = f"embedding_specs[{table}]"
        if not isinstance(spec, Collection) or len(spec) != 4:
            raise ValueError(f"{name} must be (rows, width, EmbeddingLocation, ComputeDevice), got {spec!r}")
        location = member_of(EmbeddingLocation, spec[2], f"{name}[2]")
        compute = implemented(ComputeDevice, spec[3], f"{name}[3]", _LOCATION_FOR)
        home = _LOCATION_FOR[compute]
        if location is not home and location not in _MANAGED:
            needed = f"{home.name}, MANAGED or MANAGED_CACHING"
            raise ValueError(f"{name}: ComputeDevice.{compute.name} needs location {needed}, got {location.name}")
        homes.add(home)
        locations.append(location)
    if not locations:
        raise ValueError("embedding_specs must hold at least one table")
    if len(homes) > 1:
        raise ValueError("embedding_specs mixes ComputeDevice.CPU and ComputeDevice.CUDA; make a module for each")
    return Locations(homes.pop(), locations)


def cache_metrics(metrics: Any) -> RecordCacheMetrics:
    if metrics is None:
        return RecordCacheMetrics(False, False)
    if not all(hasattr(metrics, field) for field in RecordCacheMetrics._fields):
        raise TypeError(f"record_cache_metrics must be a RecordCacheMetrics, got {metrics!r}")
    return RecordCacheMetrics(*(bool(getattr(metrics, field)) for field in RecordCacheMetrics._fields))


def cache_type(cache_precision: object, tables: torch.dtype) -> torch.dtype | None:
    """None follows the tables. As in FBGEMM, FP8 rows are cached in FP16."""
    if cache_precision is None:
        return torch.float16 if tables.itemsize == 1 else None
    precision = implemented(SparseType, cache_precision, "cache_precision", FLOAT_DTYPES)
    return precision.as_dtype() if precision in _KERNEL_TYPES else torch.float16


def room_for_cache(device: torch.device, cache_reserved_memory: float, tables: int) -> int | None:
    """The bytes that a GPU has left, by FBGEMM's reckoning, once `tables` bytes of weights and momenta are there."""
    if device.type != "cuda":
        return None
    free = int(torch.cuda.get_device_properties(device).total_memory) - torch.cuda.memory_reserved(device) - tables
    if free <= cache_reserved_memory:
        sizes = f"{free} bytes are free beside the tables, and cache_reserved_memory is {int(cache_reserved_memory)}"
        raise ValueError(f"{device} has no room for a cache: {sizes}")
    return free - int(cache_reserved_memory)


def cache_of(algorithm: object, load_factor: float, sets: int, dtype: torch.dtype | None, room: int | None) -> hw.Cache:
    name = member_of(CacheAlgorithm, algorithm, "cache_algorithm").name.lower()
    if sets > 0:
        return hw.Cache(algorithm=name, dtype=dtype, sets=sets)
    if not load_factor > 0:
        raise ValueError(f"cache_load_factor must be positive, got {load_factor!r}")
    return hw.Cache(load_factor, name, dtype, max_bytes=room)


def device_for(use_cpu: bool, device: str | int | torch.device | None = None) -> torch.device:
    if device is not None:
        return torch.device(device)
    if use_cpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("the tables are meant for a GPU, and torch finds none; use ComputeDevice.CPU or use_cpu=True")
    return torch.device("cuda", torch.cuda.current_device())


def table_dtype(weights_precision: object) -> torch.dtype:
    return implemented(SparseType, weights_precision, "weights_precision", FLOAT_DTYPES).as_dtype()


def output_type(output_dtype: object) -> SparseType:
    return implemented(SparseType, output_dtype, "output_dtype", _KERNEL_TYPES)


def pooling_name(pooling_mode: object) -> str:
    return member_of(PoolingMode, pooling_mode, "pooling_mode").name.lower()


def bounds_mode(bounds_check_mode: object) -> BoundsCheckMode:
    """The environment overrides the argument. A V2 mode only picks another of FBGEMM's kernels."""
    mode = member_of(BoundsCheckMode, bounds_check_mode, "bounds_check_mode")
    if (override := os.environ.get(BOUNDS_VARIABLE)) is not None:
        try:
            mode = BoundsCheckMode(int(override))
        except ValueError:
            raise ValueError(f"{BOUNDS_VARIABLE} must be a BoundsCheckMode's number, got {override!r}") from None
    return BoundsCheckMode[mode.name.removeprefix("V2_")]


def bounds_name(mode: BoundsCheckMode) -> str:
    return _BOUNDS[mode.name]


def decay_mode(weight_decay_mode: object) -> WeightDecayMode:
    choices = [WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE]
    return implemented(WeightDecayMode, weight_decay_mode, "weight_decay_mode", choices)


def fused_optimizer(optimizer: object, lr: float, args: OptimizerArgs) -> hw.optim.Optimizer | None:
    """The `hw.optim` record, or None for NONE. Each reads just the settings that FBGEMM's optimizer reads."""

    def rowwise_adagrad() -> hw.optim.Optimizer:
        weight_decay = 0.0 if args.weight_decay_mode == WeightDecayMode.NONE else args.weight_decay
        decoupled = args.weight_decay_mode == WeightDecayMode.DECOUPLE
        max_norm = args.max_norm if args.max_norm > 0 else None
        return hw.optim.RowwiseAdagrad(lr, args.eps, weight_decay, decoupled, max_norm)

    adam = (lr, args.beta1, args.beta2, args.eps, args.weight_decay)
    makers: dict[EmbOptimType, Callable[[], hw.optim.Optimizer | None]] = {
        EmbOptimType.EXACT_SGD: lambda: hw.optim.SGD(lr),
        EmbOptimType.EXACT_ADAGRAD: lambda: hw.optim.Adagrad(lr, args.eps),
        EmbOptimType.EXACT_ROWWISE_ADAGRAD: rowwise_adagrad,
        EmbOptimType.ADAM: lambda: hw.optim.Adam(*adam),
        EmbOptimType.PARTIAL_ROWWISE_ADAM: lambda: hw.optim.Adam(*adam, rowwise=True),
        EmbOptimType.LAMB: lambda: hw.optim.LAMB(*adam),
        EmbOptimType.PARTIAL_ROWWISE_LAMB: lambda: hw.optim.LAMB(*adam, rowwise=True),
        EmbOptimType.LARS_SGD: lambda: hw.optim.LARS(lr, args.momentum, args.eta, args.weight_decay),
        EmbOptimType.NONE: lambda: None,
    }
    return makers[implemented(EmbOptimType, optimizer, "optimizer", makers)]()
