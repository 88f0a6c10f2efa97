"""What a plan is made for, and the tensors that its launcher gets."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator, Part
from halfwide.dispatch.records import type_name
from halfwide.embedding.host.settings import CacheTensors
from halfwide.embedding.layout import STATE_TYPES, TABLE_TYPES, Layout
from halfwide.embedding.optimizers import ELEMENT, MOMENTS
from halfwide.hardware import Hardware


@dataclass(frozen=True)
class Problem:
    """The count of lookups changes with every batch, so a plan serves all counts between two powers of two."""

    layout: Layout
    dtype: torch.dtype
    most_lookups: int
    hardware: Hardware
    device: torch.device
    length: int = 0  # of a bag: see `Batch.length`
    training: bool = False  # the forward pass must leave `Lookups`
    rule: str | None = None  # the optimizer's name in `MOMENTS`
    clips: bool = False  # there is a `max_gradient`
    stochastic: bool = False  # rounding

    def __str__(self) -> str:
        table_type, out_type = (type_name(dtype) for dtype in (self.dtype, self.layout.out_dtype))
        parts = f"{self.layout}, {table_type} -> {out_type}", f"pooling {self.layout.pooling}", self.rule
        return f"{', '.join(filter(None, parts))}, up to {self.most_lookups} lookups, on {self.hardware.arch}"


class HostTables(NamedTuple):
    """The tables in host memory, their element-wise moments, and the cache with the seed of its rounding."""

    weights: Tensor
    first_moment: Tensor | None
    second_moment: Tensor | None
    cache: CacheTensors | None
    seed: Tensor


def cache_of(host: HostTables | None) -> CacheTensors:
    cache = host and host.cache
    assert cache is not None
    return cache


class Inputs(NamedTuple):
    """Of a forward pass."""

    weights: Tensor  # the tables on the device, end to end
    metadata: Tensor  # from `layout.metadata`
    indices: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    learning_rate: Tensor | None
    host: HostTables | None = None
    held: int | None = None  # if the batch's rows are to be brought in: how many earlier batches keep their lines
    private: bool = False  # only `prepare_update` will see what the forward pass leaves, so that need not be tensors


class Lookups(NamedTuple):
    """What the forward pass leaves for the update. Either route reads what the other wrote.

    The first four are [lookups]. A lookup's *position* is its place in the call's indices.
    """

    sorted_keys: Tensor
    order: Tensor  # the position of each sorted key; equal keys keep their order
    sources: Tensor  # by position: where the lookup's row of the output, and so of its gradient, starts
    scales: Tensor | None  # by position: the per-sample weight, over the bag's length under mean pooling
    learning_rate: Tensor | None  # as it was during the forward pass
    halt: Tensor | None = None  # if its first entry is not zero, the batch must change nothing

    def as_tensors(self) -> "Lookups":
        """A pass with `private` inputs may leave `Part`s of one tensor, or sorted `sources` and no `order`."""
        own = Lookups._make(field.as_tensor() if isinstance(field, Part) else field for field in self)
        if own.order is None:
            return own._replace(order=torch.arange(len(own.sources), device=own.sources.device))
        return own


class Result(NamedTuple):
    """Of a forward pass. The gradient of per-sample weights needs `keys` and `offsets`."""

    out: Tensor
    lookups: Lookups | None = None
    keys: Tensor | None = None  # by position
    offsets: Tensor | None = None  # repaired
    scratch: Allocator | None = None  # of `private` inputs, with room left for the update's


class State(NamedTuple):
    """What an update changes, and the seed of its rounding."""

    weights: Tensor
    first_moment: Tensor | None = None
    second_moment: Tensor | None = None
    steps: Tensor | None = None
    seed: Tensor | None = None
    host: HostTables | None = None


class Gradient(NamedTuple):
    """The output's gradient, with the lookups that carry it to rows."""

    values: Tensor
    lookups: Lookups


class SampleInputs(NamedTuple):
    """What the gradient of the per-sample weights is made from."""

    weights: Tensor
    host: HostTables | None
    metadata: Tensor
    values: Tensor  # the output's gradient
    keys: Tensor  # this and the next as in `Result`
    offsets: Tensor


def _check_tensor(name: str, tensor: Tensor | None, size: int | None, dtype: torch.dtype, device: torch.device) -> None:
    wanted = None if size is None else ((size,), dtype, device, True)
    found = None if tensor is None else (tuple(tensor.shape), tensor.dtype, tensor.device, tensor.is_contiguous())
    if found != wanted:
        raise ValueError(f"{name} whose shape, type, device and contiguity are {wanted}, got {found}")


def check_tables(layout: Layout, weights: Tensor, metadata: Tensor) -> None:
    """A caller may replace the module's tensors, and kernels trust the layout."""
    if weights.numel() != layout.elements.device or not weights.is_contiguous() or weights.dtype not in TABLE_TYPES:
        raise ValueError(
            f"the tables need {layout.elements.device} contiguous elements of one of {TABLE_TYPES}, but the weights "
            f"are {weights.dtype} with shape {tuple(weights.shape)} and strides {weights.stride()}"
        )
    if metadata.device != weights.device:
        raise ValueError(f"the weights are on {weights.device}, but the module is on {metadata.device}")


def check_host(layout: Layout, host: HostTables | None, dtype: torch.dtype, device: torch.device) -> None:
    if host is not None:
        _check_tensor("tables in host memory need host_weights", host.weights, layout.elements.host, dtype, device)
    elif any(layout.on_host):
        raise ValueError("an exported graph can't hold tables in host memory; export a module with device tables")


def moment_sizes(layout: Layout, kind: str | None) -> tuple[int | None, int | None]:
    """A moment's elements on the device and in host memory. Row-wise moments are small, and all stay on the device."""
    if kind != ELEMENT:
        return None if kind is None else layout.no_key, None
    return layout.elements.device, layout.elements.host if any(layout.on_host) else None


def check_moments(layout: Layout, rule: str, state: State) -> None:
    device = state.weights.device
    for name, kind in zip(("first_moment", "second_moment"), MOMENTS[rule], strict=True):
        on_device, on_host = moment_sizes(layout, kind)
        moment = getattr(state, name)
        dtype = moment.dtype if moment is not None and moment.dtype in STATE_TYPES else torch.float32
        _check_tensor(f"{rule} needs a {name}", moment, on_device, dtype, device)
        _check_tensor(f"{rule} needs a host_{name}", getattr(state.host, name, None), on_host, dtype, device)
