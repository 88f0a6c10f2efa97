"""What the oracles of all ops share: float64 matmuls, errors, and the verdict on a case."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.testing.estimates import Estimate

_PANEL_ELEMENTS = 2**25


class Verdict(NamedTuple):
    """What came of running one case."""

    calls: list[hw.Call]  # its trace
    error: float  # the worst element's, as a share of its bound
    fault: str | None  # what is wrong, or None if all is right


class Finding(NamedTuple):
    """A part of a `Verdict`, on one result or one property."""

    error: float
    fault: str | None


def combined(findings: Sequence[Finding]) -> Finding:
    """The worst error, and the first fault."""
    fault = next((finding.fault for finding in findings if finding.fault), None)
    return Finding(max((finding.error for finding in findings), default=0.0), fault)


def compared(name: str, result: Tensor, wanted: Estimate, labels: Tensor | None = None) -> Finding:
    """Hold each element to its own bound. `labels` are the numbers by which a reader knows the rows of `result`."""
    shares = wanted.share_used(result)
    largest = float(shares.max()) if shares.numel() else 0.0
    if largest <= 1:
        return Finding(largest, None)
    place = [int(index) for index in torch.unravel_index(shares.argmax(), shares.shape)]
    got, value, bound = (float(tensor[tuple(place)]) for tensor in (result, wanted.value, wanted.error))
    if labels is not None:
        place[0] = int(labels[place[0]])
    extent = f"{int((shares > 1).sum())} of {shares.numel()} elements are wrong"
    return Finding(largest, f"{name} {place} is {got:.9g}, where float64 gives {value:.9g} +- {bound:.1e}; {extent}")


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, whose equality is that of the bits: a NaN equals itself, and -0 differs from 0."""
    return tensor.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float64, a panel of `b` at a time: a whole head in float64 would take 5 GB."""
    wide = a.double()
    panels = b.split(max(1, _PANEL_ELEMENTS // max(1, len(b))), 1)
    return torch.cat([wide @ panel.double() for panel in panels], 1)


def relative_error(result: Tensor, exact: Tensor) -> float:
    """Relative L2 error. NaN in the result gives NaN, which passes no bound."""
    size = exact.detach().norm().clamp(min=torch.finfo(torch.float64).tiny)
    return float((result.double() - exact).detach().norm() / size)


def worst(errors: Iterable[float]) -> float:
    """The largest. Unlike `max`, it never passes over a NaN."""
    return float(torch.tensor([*errors]).max())


def spread(count: int, wanted: int) -> slice:
    """About `wanted` of `count` rows, evenly spaced, where checking them all would take too long."""
    return slice(None, None, max(1, count // wanted))
