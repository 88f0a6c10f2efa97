"""How the `torch` route reads and writes some rows of a flat tensor.

Off the CPU no shape depends on a tensor's values, so nothing waits for the device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from halfwide import _compat

Journal = list[tuple[Tensor, Tensor, Tensor]]  # of each write: the windows, the starts, and the old rows


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def without_autocast(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Under autocast, torch refuses to join or index tensors of the other 16-bit type."""

    @functools.wraps(function)
    def plain(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with _compat.autocast_off():
            return function(*args, **kwargs)

    return plain


class Picked(NamedTuple):
    at: Tensor
    real: Tensor  # False where `at` only repeats another pick, or where there was nothing to pick

    def of(self, values: Tensor) -> Tensor:
        """The picked values. If nothing was picked they are zeros, which are safe as offsets."""
        return torch.where(self.real.any(), values[self.at], 0)


def pick(mask: Tensor) -> Picked:
    if not len(mask):  # `argmax` would refuse it
        return Picked(mask.long(), mask)
    if mask.is_cpu:
        at = mask.nonzero()[:, 0]
        return Picked(at, mask[at])
    return Picked(torch.where(mask, torch.arange(len(mask), device=mask.device), mask.byte().argmax()), mask)


def _windows(flat: Tensor, width: int) -> Tensor:
    """A view whose row i starts at element i. Indexing has no FP8 kernels, so those go as bytes."""
    return (flat.view(torch.uint8) if flat.element_size() == 1 else flat).view(-1).unfold(0, width, 1)


def read(flat: Tensor, starts: Tensor, width: int) -> Tensor:
    return _windows(flat, width)[starts].view(flat.dtype).float()


@contextlib.contextmanager
def all_or_nothing() -> Iterator[Journal]:
    """Should the block fail, as when memory runs out, undo the writes that were given this journal."""
    journal: Journal = []
    try:
        yield journal
    except BaseException:
        for windows, starts, old in reversed(journal):
            windows[starts] = old
        raise


def write(flat: Tensor, starts: Tensor, rows: Tensor, wanted: Tensor, journal: Journal | None = None) -> None:
    """Rows with the same start must be equal."""
    windows = _windows(flat, rows.shape[1])
    old = windows[starts]
    if journal is not None:
        journal.append((windows, starts, old))
    windows[starts] = torch.where(wanted, rows.view(windows.dtype), old)


def put(flat: Tensor, places: Tensor, values: Tensor, mask: Tensor, journal: Journal | None = None) -> None:
    """`flat[places[mask]] = values[mask]`"""
    own = pick(mask)
    if flat.numel():
        write(flat, own.of(places), values.expand(len(mask))[own.at, None].to(flat.dtype), own.real.any(), journal)
