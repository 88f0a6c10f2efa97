"""What the oracles of all ops share: float64 products, errors, and the verdict on a case."""

from typing import NamedTuple

import torch
from torch import Tensor

import halfwide as hw

_PANEL_ELEMENTS = 2**25


class Verdict(NamedTuple):
    calls: list[hw.Call]
    error: float  # the worst element's, as a share of its bound
    fault: str | None


def bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float64, a panel of `b` at a time: a whole head in float64 would take 5 GB."""
    wide = a.double()
    panels = b.split(max(1, _PANEL_ELEMENTS // max(1, len(b))), 1)
    return torch.cat([wide @ panel.double() for panel in panels], 1)


def relative_error(result: Tensor, exact: Tensor) -> float:
    """Relative L2 error. NaN in the result gives NaN, which passes no bound."""
    return float(
        (result.double() - exact).detach().norm() / exact.detach().norm().clamp(min=torch.finfo(torch.float64).tiny)
    )
