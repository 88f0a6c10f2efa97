"""What the routes see of a jagged op's call. It has no sizes, which change with each batch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from halfwide.dispatch.records import type_name
from halfwide.hardware import Hardware


class Operand(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    dims: int
    needs_gradient: bool


class Buckets(NamedTuple):
    """How to bucketize."""

    ranks: int
    with_positions: bool
    with_places: bool
    keeps_indices: bool


@dataclass(frozen=True)
class Problem:
    hardware: Hardware
    device: torch.device
    operands: tuple[tuple[str, Operand], ...]  # by name, without those that were not given
    buckets: Buckets | None
    obstacle: str | None  # what in its sizes or its options the kernels don't take

    def operand(self, name: str) -> Operand:
        return dict(self.operands)[name]

    def __str__(self) -> str:
        parts = [f"{own.dims}-D {type_name(own.dtype)} {name}" for name, own in self.operands]
        parts += [f"{self.buckets.ranks} buckets"] if self.buckets else []
        return f"{', '.join(parts)} on {self.hardware.arch}"
