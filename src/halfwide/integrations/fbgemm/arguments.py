"""FBGEMM's constructor arguments, as `hw.nn.EmbeddingBags` takes them."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import halfwide as hw
from halfwide.integrations.fbgemm.enums import (
    FLOAT_DTYPES,
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    Member,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    member_of,
)

BOUNDS_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"
NO_CACHE = "halfwide keeps no tables in host memory for a GPU, and has no cache of them"

# NONE gets IGNORE's repairs: they are part of the kernels, and change nothing for valid input.
_BOUNDS = {"FATAL": "fatal", "WARNING": "warn", "IGNORE": "ignore", "NONE": "ignore"}
_LOCATION_FOR = {ComputeDevice.CPU: EmbeddingLocation.HOST, ComputeDevice.CUDA: EmbeddingLocation.DEVICE}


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
            raise NotImplementedError(f"extra_optimizer_config.{name} is not implemented")
    for name, precision in (state_dtypes or {}).items():
        implemented(SparseType, precision, f"optimizer_state_dtypes[{name!r}]", [SparseType.FP32])


def check_index_types(**dtypes: object) -> None:
    for name, dtype in dtypes.items():
        if dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be torch.int32 or torch.int64, got {dtype}")


def location_of(embedding_specs: Sequence[Sequence[Any]]) -> EmbeddingLocation:
    """The one place where all the tables live."""
    locations = set()
    for table, spec in enumerate(embedding_specs):
        name = f"embedding_specs[{table}]"
        if not isinstance(spec, Sequence) or len(spec) != 4:
            raise ValueError(f"{name} must be (rows, width, EmbeddingLocation, ComputeDevice), got {spec!r}")
        location = member_of(EmbeddingLocation, spec[2], f"{name}[2]")
        if location in (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING):
            raise NotImplementedError(f"{name}: EmbeddingLocation.{location.name} is not implemented: {NO_CACHE}")
        compute = implemented(ComputeDevice, spec[3], f"{name}[3]", _LOCATION_FOR)
        if location is not _LOCATION_FOR[compute]:
            needed = _LOCATION_FOR[compute].name
            raise ValueError(f"{name}: ComputeDevice.{compute.name} needs location {needed}, got {location.name}")
        locations.add(location)
    if not locations:
        raise ValueError("embedding_specs must hold at least one table")
    if len(locations) > 1:
        raise ValueError("embedding_specs mixes ComputeDevice.CPU and ComputeDevice.CUDA; make a module for each")
    return locations.pop()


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
    return implemented(SparseType, output_dtype, "output_dtype", [SparseType.FP32, SparseType.FP16, SparseType.BF16])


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
