"""What a plan is made for, and the tensors that its launcher gets."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.embedding.layout import TABLE_TYPES, Layout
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
    bags: str = "medium"  # their mean length: see `Batch.length`
    training: bool = False
    rule: str | None = None
    clips: bool = False
    stochastic: bool = False

    def __str__(self) -> str:
        table_type, out_type = (str(dtype).removeprefix("torch.") for dtype in (self.dtype, self.layout.out_dtype))
        parts = f"{self.layout}, {table_type} -> {out_type}", f"pooling {self.layout.pooling}", self.rule
        return f"{', '.join(filter(None, parts))}, up to {self.most_lookups} lookups, on {self.hardware.arch}"


class Inputs(NamedTuple):
    weights: Tensor
    directory: Tensor
    indices: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    learning_rate: Tensor | None


class Lookups(NamedTuple):
    """What the forward pass leaves for the update. Either route reads what the other wrote."""

    sorted_keys: Tensor
    order: Tensor  # the position of each sorted key; equal keys keep their order
    sources: Tensor  # by position: where the lookup's row of the output, and so of its gradient, starts
    scales: Tensor | None  # by position: the per-sample weight, over the bag's length under mean pooling
    learning_rate: Tensor | None  # as it was during the forward pass
    halt: Tensor | None = None  # if not zero, the batch had a fatal fault and must change nothing


class Result(NamedTuple):
    """Of a forward pass. The gradient of per-sample weights needs the last two."""

    out: Tensor
    lookups: Lookups | None = None
    keys: Tensor | None = None  # by position
    offsets: Tensor | None = None  # repaired


class State(NamedTuple):
    """What an update changes, and the seed of its rounding."""

    weights: Tensor
    first_moment: Tensor | None = None
    second_moment: Tensor | None = None
    steps: Tensor | None = None
    seed: Tensor | None = None


class Gradient(NamedTuple):
    """The output's gradient, with the lookups that carry it to rows."""

    values: Tensor
    lookups: Lookups


def check_tables(layout: Layout, weights: Tensor, directory: Tensor) -> None:
    """A caller may replace the module's tensors, and kernels trust the layout."""
    if weights.numel() != layout.bases[-1] or not weights.is_contiguous() or weights.dtype not in TABLE_TYPES:
        raise ValueError(
            f"the tables need {layout.bases[-1]} contiguous elements of one of {TABLE_TYPES}, but the weights "
            f"are {weights.dtype} with shape {tuple(weights.shape)} and strides {weights.stride()}"
        )
    if directory.device != weights.device:
        raise ValueError(f"the weights are on {weights.device}, but the module is on {directory.device}")


def moment_size(layout: Layout, kind: str) -> int:
    return layout.bases[-1] if kind == ELEMENT else layout.no_key


def check_moments(layout: Layout, rule: str, state: State) -> None:
    for name, moment, kind in zip(State._fields[1:3], state[1:3], MOMENTS[rule], strict=True):
        wanted = kind and ((moment_size(layout, kind),), torch.float32, state.weights.device, True)
        found = None if moment is None else (tuple(moment.shape), moment.dtype, moment.device, moment.is_contiguous())
        if found != wanted:
            raise ValueError(
                f"{rule} needs a {name} whose shape, type, device and contiguity are {wanted}, got {found}"
            )
