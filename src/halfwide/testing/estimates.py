"""Float64 values that carry a bound on how far a right FP32 computation of them can stray.

A formula written with these gives its own tolerance, element by element, so that none is chosen to fit a result.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

ULP = 2.0**-23  # twice one rounding: that leaves room for another order of the same operations
GRID = 2.0**-6  # FP32 adds multiples of this without error, in any order, until they total 2^24 of them

Operand: TypeAlias = "Estimate | float"


@dataclass(frozen=True)
class Estimate:
    """A right result lies within `value` +- `error`. Each operation passes the errors on, and adds its rounding."""

    value: Tensor
    error: Tensor

    def __add__(self, other: Operand) -> "Estimate":
        other = _as_estimate(other)
        return _rounded(self.value + other.value, self.error + other.error)

    def __sub__(self, other: Operand) -> "Estimate":
        other = _as_estimate(other)
        return _rounded(self.value - other.value, self.error + other.error)

    def __mul__(self, other: Operand) -> "Estimate":
        other = _as_estimate(other)
        carried = self.value.abs() * other.error + self.error * (other.value.abs() + other.error)
        return _rounded(self.value * other.value, carried)

    def __truediv__(self, other: Operand) -> "Estimate":
        """A zero denominator gives zero. One that may or may not be zero allows any finite result."""
        other = _as_estimate(other)
        quotient = torch.where(other.value == 0, 0, self.value / other.value)
        least = other.value.abs() - other.error
        carried = (self.error + quotient.abs() * other.error) / least
        carried = torch.where(least > 0, carried, torch.where(other.error == 0, 0, math.inf))
        return _rounded(quotient, carried, ulps=2)  # GPUs approximate division and roots

    def sqrt(self) -> "Estimate":
        root = self.value.sqrt()
        above, below = (self.value + self.error).sqrt() - root, root - (self.value - self.error).clamp(min=0).sqrt()
        return _rounded(root, torch.maximum(above, below), ulps=2)

    def at_most(self, limit: float) -> "Estimate":
        return Estimate(self.value.clamp(max=limit), self.error)

    def row_sums(self) -> "Estimate":
        """[rows, 1]. Whatever the order, each addition errs by at most half a place of the terms' total size."""
        own = self.value.shape[1] * ULP / 2 * self.value.abs().sum(1, keepdim=True)
        return Estimate(self.value.sum(1, keepdim=True), self.error.sum(1, keepdim=True) + own)

    def row_norms(self) -> "Estimate":
        return (self * self).row_sums().sqrt()

    def group_sums(self, group: Tensor, groups: int) -> "Estimate":
        """Add up the rows that have the same number in `group`."""

        def total(terms: Tensor) -> Tensor:
            return terms.new_zeros(groups, terms.shape[1]).index_add_(0, group, terms)

        size, count = total(self.value.abs()), total(torch.ones_like(self.value[:, :1]))
        # The bound on a long sum would hide a lost term, so tests of hot rows use terms whose sums are exact.
        exact = (total(self.value % GRID + self.error) == 0) & (size < 2**24 * GRID)
        return Estimate(total(self.value), total(self.error) + torch.where(exact, 0, count * ULP / 2 * size))

    def stored(self, dtype: torch.dtype, stochastic: bool = False) -> "Estimate":
        """Rounding to the nearest `dtype` adds half of its last place, and stochastic rounding a whole one."""
        if dtype == torch.float32:
            return self
        place = last_place(self.value.abs() + self.error, dtype)
        return Estimate(self.value, self.error + (place if stochastic else place / 2))

    def share_used(self, result: Tensor) -> Tensor:
        """Each element's error as a share of its bound: over 1 is wrong, and so is NaN or infinity."""
        distance = (result.double() - self.value).abs()
        share = torch.where(distance == 0, 0, distance / self.error.nan_to_num(math.inf, math.inf))
        return share.nan_to_num(math.inf, math.inf)


def last_place(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring values of `dtype` at this size."""
    _, exponent = torch.frexp(size.clamp(min=torch.finfo(dtype).smallest_normal))
    return torch.finfo(dtype).eps * torch.exp2(exponent.double() - 1)


def exactly(tensor: Tensor) -> Estimate:
    """An input, which has no error."""
    return Estimate(tensor.double(), torch.zeros_like(tensor, dtype=torch.float64))


def constant(number: float, ulps: float = 0.5) -> Estimate:
    """A Python number, which reaches a kernel rounded to FP32."""
    return _rounded(torch.tensor(number, dtype=torch.float64), torch.zeros((), dtype=torch.float64), ulps)


def _as_estimate(operand: Operand) -> Estimate:
    return operand if isinstance(operand, Estimate) else constant(operand)


def _rounded(value: Tensor, carried: Tensor, ulps: float = 1) -> Estimate:
    return Estimate(value, carried + ulps * ULP * (value.abs() + carried))
