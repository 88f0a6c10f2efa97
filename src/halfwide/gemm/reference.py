"""The float64 answer that every route is held to."""

import torch
from torch import Tensor

_PANEL_ELEMENTS = 2**25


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
