"""Checking FBGEMM's arguments, and turning them into those of `hw.nn.EmbeddingBags`."""

import enum
import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import FBGEMM
from halfwide.integrations.fbgemm import enums
from halfwide.integrations.fbgemm.enums import ComputeDevice, EmbeddingLocation, EmbOptimType, Member, SparseType
from halfwide.integrations.fbgemm.layout import Layout

BOUNDS_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"

TableRows = tuple[int, Tensor]  # a table, and rows of it

# NONE gets IGNORE's repairs: they are part of the kernels, and change nothing for valid input.
BOUNDS_NAMES = {"FATAL": "fatal", "WARNING": "warn", "IGNORE": "ignore", "NONE": "ignore"}
_LOCATION_FOR = {ComputeDevice.CPU: EmbeddingLocation.HOST, ComputeDevice.CUDA: EmbeddingLocation.DEVICE}
_MANAGED = {EmbeddingLocation.MANAGED: "host", EmbeddingLocation.MANAGED_CACHING: "cached"}
KERNEL_TYPES = [SparseType.FP32, SparseType.FP16, SparseType.BF16]
_STATE_TYPES = [SparseType.FP32, SparseType.BF16]
MOMENTA = "momentum1", "momentum2"


class RecordCacheMetrics(NamedTuple):
    """Whether `get_cache_miss_counter` and `get_table_wise_cache_miss` give counts."""

    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class MultiPassPrefetchConfig(NamedTuple):
    """FBGEMM's settings for a prefetch in several passes. They are accepted, and have no effect."""

    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 1024 * 1024


class Locations(NamedTuple):
    home: EmbeddingLocation  # the compute device's own memory: DEVICE, or HOST for a CPU
    by_table: list[EmbeddingLocation]
    names: list[str]  # the same, as `hw.nn.EmbeddingBags` calls them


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


def member_of(kind: type[Member], value: Any, argument: str) -> Member:
    """Our member for `value`: FBGEMM's own, or for an IntEnum also a Python or NumPy integer."""
    if enums.is_twin(kind, value):
        if value.name not in kind.__members__:
            raise NotImplementedError(f"{argument}={kind.__name__}.{value.name} is not implemented {FBGEMM.versions()}")
        return kind[value.name]
    is_number = isinstance(value, numbers.Integral) and not isinstance(value, bool | enum.Enum)
    if is_number and issubclass(kind, int) and int(value) in list(kind):
        return kind(int(value))
    raise TypeError(f"{argument} must be a member of {kind.__name__}, got {value!r}")


def implemented(kind: type[Member], value: object, argument: str, choices: Collection[Member]) -> Member:
    """Our member for `value`, which must be one of `choices`."""
    member = member_of(kind, value, argument)
    if member not in choices:
        names = ", ".join(choice.name for choice in choices)
        raise NotImplementedError(f"{argument}={kind.__name__}.{member.name} is not implemented; use one of {names}")
    return member


def refuse_if_given(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value:
            raise NotImplementedError(f"{name} is not implemented: {reason}")


def check_optimizer_extras(config: object) -> None:
    """The record is accepted as long as it asks for what happens anyway."""
    for name, value in ({} if config is None else vars(config)).items():
        if value:
            raise NotImplementedError(f"extra_optimizer_config.{name} is not implemented {FBGEMM.versions()}")


def state_dtypes(given: object, momenta: Collection[str]) -> dict[str, torch.dtype]:
    """The type of each of `MOMENTA`. As in FBGEMM, an entry has no effect unless the optimizer has that momentum."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"optimizer_state_dtypes must be a dict from a momentum's name to a SparseType, got {given!r}")
    dtypes = dict.fromkeys(MOMENTA, torch.float32)
    for name, precision in (given or {}).items():
        if name not in MOMENTA:
            raise ValueError(f"the keys of optimizer_state_dtypes must be among {MOMENTA}, got {name!r}")
        member = implemented(SparseType, precision, f"optimizer_state_dtypes[{name!r}]", _STATE_TYPES)
        if name in momenta:
            dtypes[name] = member.as_dtype()
    return dtypes


def check_index_type(argument: str, dtype: object) -> None:
    if dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{argument} must be torch.int32 or torch.int64, got {dtype}")


def locations_of(embedding_specs: Sequence[Sequence[Any]]) -> Locations:
    devices = set()
    locations = []
    for table, spec in enumerate(embedding_specs):
        name = f"embedding_specs[{table}]"
        if not isinstance(spec, Collection) or len(spec) != 4:
            raise ValueError(f"{name} must be (rows, width, EmbeddingLocation, ComputeDevice), got {spec!r}")
        _rows, _width, location, compute = spec
        location = member_of(EmbeddingLocation, location, f"{name}[2]")
        compute = implemented(ComputeDevice, compute, f"{name}[3]", _LOCATION_FOR)
        home = _LOCATION_FOR[compute]
        if location is not home and location not in _MANAGED:
            needed = f"{home.name}, MANAGED or MANAGED_CACHING"
            raise ValueError(f"{name}: ComputeDevice.{compute.name} needs location {needed}, got {location.name}")
        devices.add(home)
        locations.append(location)
    if not locations:
        raise ValueError("embedding_specs must hold at least one table")
    if len(devices) > 1:
        raise ValueError("embedding_specs mixes ComputeDevice.CPU and ComputeDevice.CUDA; make a module for each")
    return Locations(devices.pop(), locations, names=[_MANAGED.get(location, "device") for location in locations])


def cache_metrics(metrics: Any) -> RecordCacheMetrics:
    if metrics is None:
        return RecordCacheMetrics(record_cache_miss_counter=False, record_tablewise_cache_miss=False)
    if not all(hasattr(metrics, field) for field in RecordCacheMetrics._fields):
        raise TypeError(f"record_cache_metrics must be a RecordCacheMetrics, got {metrics!r}")
    return RecordCacheMetrics(*(bool(getattr(metrics, field)) for field in RecordCacheMetrics._fields))


def cache_type(cache_precision: object, tables: torch.dtype) -> torch.dtype | None:
    """None follows the tables. As in FBGEMM, FP8 rows are cached in FP16."""
    if cache_precision is None:
        return torch.float16 if tables.itemsize == 1 else None
    precision = implemented(SparseType, cache_precision, "cache_precision", enums.FLOAT_DTYPES)
    return precision.as_dtype() if precision in KERNEL_TYPES else torch.float16


def room_for_cache(device: torch.device, cache_reserved_memory: float, tables: int) -> int | None:
    """The bytes that a GPU has left, by FBGEMM's reckoning, once `tables` bytes of weights and momenta are there."""
    if device.type != "cuda":
        return None
    free = int(torch.cuda.get_device_properties(device).total_memory) - torch.cuda.memory_reserved(device) - tables
    if free <= cache_reserved_memory:
        sizes = f"{free} bytes are free beside the tables, and cache_reserved_memory is {int(cache_reserved_memory)}"
        raise ValueError(f"{device} has no room for a cache: {sizes}")
    return free - int(cache_reserved_memory)


def cache_of(algorithm: str, load_factor: float, sets: int, dtype: torch.dtype | None, room: int | None) -> hw.Cache:
    if sets > 0:
        return hw.Cache(algorithm=algorithm, dtype=dtype, sets=sets)
    if not load_factor > 0:
        raise ValueError(f"cache_load_factor must be positive, got {load_factor!r}")
    return hw.Cache(load_factor=load_factor, algorithm=algorithm, dtype=dtype, max_bytes=room)


def device_for(use_cpu: bool, device: str | int | torch.device | None = None) -> torch.device:
    if device is not None or use_cpu:
        return torch.device("cpu" if device is None else device)
    if not torch.cuda.is_available():
        raise ValueError("the tables are meant for a GPU, and torch finds none; use ComputeDevice.CPU or use_cpu=True")
    return torch.device("cuda", torch.cuda.current_device())


def table_dtype(weights_precision: object) -> torch.dtype:
    return implemented(SparseType, weights_precision, "weights_precision", enums.FLOAT_DTYPES).as_dtype()


def bounds_mode(bounds_check_mode: object) -> enums.BoundsCheckMode:
    """The environment overrides the argument. A V2 mode only picks another of FBGEMM's kernels."""
    mode = member_of(enums.BoundsCheckMode, bounds_check_mode, "bounds_check_mode")
    if (override := os.environ.get(BOUNDS_VARIABLE)) is not None:
        try:
            mode = enums.BoundsCheckMode(int(override))
        except ValueError:
            raise ValueError(f"{BOUNDS_VARIABLE} must be a BoundsCheckMode's number, got {override!r}") from None
    return enums.BoundsCheckMode[mode.name.removeprefix("V2_")]


def decay_mode(weight_decay_mode: object) -> enums.WeightDecayMode:
    choices = [enums.WeightDecayMode.NONE, enums.WeightDecayMode.L2, enums.WeightDecayMode.DECOUPLE]
    return implemented(enums.WeightDecayMode, weight_decay_mode, "weight_decay_mode", choices)


def fused_optimizer(
    optimizer: object, lr: float, args: OptimizerArgs, initial_accumulator_value: float
) -> hw.optim.Optimizer | None:
    """The `hw.optim` record, or None for NONE. Each reads just the settings that FBGEMM's optimizer reads."""

    def rowwise_adagrad() -> hw.optim.Optimizer:
        weight_decay = 0.0 if args.weight_decay_mode == enums.WeightDecayMode.NONE else args.weight_decay
        decoupled = args.weight_decay_mode == enums.WeightDecayMode.DECOUPLE
        max_norm = args.max_norm if args.max_norm > 0 else None
        return hw.optim.RowwiseAdagrad(lr, args.eps, weight_decay, decoupled, max_norm, initial_accumulator_value)

    adam = (lr, args.beta1, args.beta2, args.eps, args.weight_decay)
    makers: dict[EmbOptimType, Callable[[], hw.optim.Optimizer | None]] = {
        EmbOptimType.EXACT_SGD: lambda: hw.optim.SGD(lr),
        EmbOptimType.EXACT_ADAGRAD: lambda: hw.optim.Adagrad(lr, args.eps, initial_accumulator_value),
        EmbOptimType.EXACT_ROWWISE_ADAGRAD: rowwise_adagrad,
        EmbOptimType.ADAM: lambda: hw.optim.Adam(*adam),
        EmbOptimType.PARTIAL_ROWWISE_ADAM: lambda: hw.optim.Adam(*adam, rowwise=True),
        EmbOptimType.LAMB: lambda: hw.optim.LAMB(*adam),
        EmbOptimType.PARTIAL_ROWWISE_LAMB: lambda: hw.optim.LAMB(*adam, rowwise=True),
        EmbOptimType.LARS_SGD: lambda: hw.optim.LARS(lr, args.momentum, args.eta, args.weight_decay),
        EmbOptimType.NONE: lambda: None,
    }
    fused = makers[implemented(EmbOptimType, optimizer, "optimizer", makers)]()
    if initial_accumulator_value and not isinstance(fused, hw.optim.Adagrad | hw.optim.RowwiseAdagrad):
        raise ValueError(f"initial_accumulator_value needs EXACT_ADAGRAD or EXACT_ROWWISE_ADAGRAD, got {optimizer}")
    return fused


def pruned_rows(layout: Layout, indices: Tensor, offsets: Tensor, features: Tensor, spans: Tensor) -> list[TableRows]:
    """For `reset_embedding_weight_momentum`: span `spans[i]` of `indices` names rows of feature `features[i]`."""
    given = dict(pruned_indices=indices, pruned_indices_offsets=offsets, logical_table_ids=features, buffer_ids=spans)  # noqa: C408
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1:
            raise TypeError(f"{name} must be a flat tensor of int32 or int64, got {tensor!r}")
    if len(features) != len(spans):
        raise ValueError(f"logical_table_ids has {len(features)} entries, and buffer_ids {len(spans)}")
    ends = offsets.tolist()
    found = []
    for feature, span in zip(features.tolist(), spans.tolist(), strict=True):
        if not 0 <= feature < len(layout.features):
            raise IndexError(f"logical_table_ids names feature {feature}, and there are {len(layout.features)}")
        if not 0 <= span < len(ends) - 1 or not 0 <= ends[span] <= ends[span + 1] <= len(indices):
            raise IndexError(f"buffer_ids names span {span}, which pruned_indices_offsets {ends} does not give")
        table = layout.features[feature]
        rows = indices[ends[span] : ends[span + 1]]
        if len(outside := rows[(rows < 0) | (rows >= layout.rows[table])]):
            raise IndexError(f"pruned_indices names row {int(outside[0])}, and table {table} has {layout.rows[table]}")
        found.append((table, rows))
    return found
