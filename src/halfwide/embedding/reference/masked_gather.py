"""Masked gather and scatter of rows in a flat tensor, for the `torch` route.

Off the CPU no shape depends on a tensor's values, so nothing waits for the device: a selection keeps the mask's length,
and repeats a selected index wherever the mask is false.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from halfwide import _compat

Journal = list[tuple[Tensor, Tensor, Tensor]]  # of each write: the `_row_view`, the starts, and the old rows


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def without_autocast(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Under autocast, torch refuses to join or index tensors of the other 16-bit type."""

    @functools.wraps(function)
    def plain(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with _compat.autocast_off():
            return function(*args, **kwargs)

    return plain


class Selection(NamedTuple):
    at: Tensor
    real: Tensor  # False where `at` only repeats another index, or where nothing was selected

    def of(self, values: Tensor) -> Tensor:
        """The selected values. If nothing was selected they are zeros, which are safe as offsets."""
        return torch.where(self.real.any(), values[self.at], 0)


def select(mask: Tensor) -> Selection:
    if not len(mask):  # `argmax` would refuse it
        return Selection(mask.long(), mask)
    if mask.is_cpu:
        at = mask.nonzero()[:, 0]
        return Selection(at, mask[at])
    return Selection(torch.where(mask, torch.arange(len(mask), device=mask.device), mask.byte().argmax()), mask)


def _row_view(flat: Tensor, width: int) -> Tensor:
    """A view whose row i starts at element i. Indexing has no FP8 kernels, so those go as bytes."""
    return (flat.view(torch.uint8) if flat.element_size() == 1 else flat).view(-1).unfold(0, width, 1)


def read(flat: Tensor, starts: Tensor, width: int) -> Tensor:
    return _row_view(flat, width)[starts].view(flat.dtype).float()


@contextlib.contextmanager
def all_or_nothing() -> Iterator[Journal]:
    """Should the block fail, as when memory runs out, undo the writes that were given this journal."""
    journal: Journal = []
    try:
        yield journal
    except BaseException:
        for view, starts, old in reversed(journal):
            view[starts] = old
        raise


def write(flat: Tensor, starts: Tensor, rows: Tensor, wanted: Tensor, journal: Journal | None = None) -> None:
    """Write the rows if `wanted`, a boolean on the device, is true. Rows with the same start must be equal."""
    view = _row_view(flat, rows.shape[1])
    old = view[starts]
    if journal is not None:
        journal.append((view, starts, old))
    view[starts] = torch.where(wanted, rows.view(view.dtype), old)


def put(flat: Tensor, places: Tensor, values: Tensor, mask: Tensor, journal: Journal | None = None) -> None:
    """`flat[places[mask]] = values[mask]`"""
    own = select(mask)
    if flat.numel():
        write(flat, own.of(places), values.expand(len(mask))[own.at, None].to(flat.dtype), own.real.any(), journal)
