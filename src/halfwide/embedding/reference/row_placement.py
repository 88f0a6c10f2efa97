"""Row placement on the `torch` route: is a key's row in a table on the device, in host memory, or in a cache line?"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.embedding.host.settings import CacheTensors
from halfwide.embedding.layout import FIELD, LOCATIONS, Layout
from halfwide.embedding.reference import formulas
from halfwide.embedding.reference.masked_gather import Journal, Selection, read, select, write


class Rows(NamedTuple):
    """For each key."""

    table: Tensor
    start: Tensor  # in its table's storage
    width: Tensor  # 0 for a lookup that reads no row
    on_host: Tensor
    number: Tensor  # among the rows of the cached tables, or -1
    line: Tensor  # or -1


class Stores(NamedTuple):
    """The tensors that may hold rows of the weights, or of a moment."""

    on_device: Tensor | None
    on_host: Tensor | None
    lines: Tensor | None = None


def set_of(number: Tensor, sets: int) -> Tensor:
    """`_set_of` in `kernels/cache_admission.py` says why."""
    return (number + formulas.mix(number // sets)) % sets


def find(layout: Layout, metadata: Tensor, keys: Tensor, cache: CacheTensors | None) -> Rows:
    tables = metadata[:, len(layout.features) :]
    keys = keys.long()
    table = (torch.searchsorted(tables[FIELD["first_key"]].contiguous(), keys, right=True) - 1).clamp(min=0)
    first_key, base, width, location, first_cached = (
        tables[FIELD[name]][table] for name in ("first_key", "base", "width", "location", "first_cached")
    )
    live = (keys >= 0) & (keys < layout.no_key)
    row = keys - first_key
    number = torch.where(live & (location == LOCATIONS.index("cached")), first_cached + row, -1)
    line = torch.full_like(number, -1)
    if cache is not None:
        own = set_of(number, len(cache.tags))
        found, way = (cache.tags[own] == keys[:, None]).byte().max(1)
        line = torch.where((found > 0) & (number >= 0), own * cache.tags.shape[1] + way, -1)
    return Rows(table, base + row * width, torch.where(live, width, 0), location > 0, number, line)


def _placements(rows: Rows, stores: Stores, width: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each store, with where the rows would start in it, and which of them it holds."""
    on_device, on_host, lines = stores
    cached = rows.line >= 0 if lines is not None else torch.zeros_like(rows.on_host)
    for flat, starts, holds in (
        (on_device, rows.start, ~rows.on_host),
        (on_host, rows.start, rows.on_host & ~cached),
        (lines, rows.line * (0 if lines is None else lines.shape[1]), cached),
    ):
        if flat is not None and flat.numel() >= width:
            yield flat, starts, holds


def gather(rows: Rows, stores: Stores, own: Selection, width: int) -> Tensor:
    found = torch.zeros((), device=rows.start.device)
    for flat, starts, holds in _placements(rows, stores, width):
        there = read(flat, own.of(torch.where(holds, starts, 0)), width)
        found = torch.where(holds[own.at, None], there, found)
    return found


def scatter(
    rows: Rows,
    stores: Stores,
    own: Selection,
    new: Tensor,
    rounded: Callable[[Tensor, torch.dtype], Tensor],
    wanted: Tensor,
    journal: Journal,
) -> None:
    for flat, starts, holds in _placements(rows, stores, new.shape[1]):
        there = select(holds[own.at] & own.real)
        narrow = rounded(new, flat.dtype)
        selected = (narrow.view(torch.uint8) if narrow.element_size() == 1 else narrow)[there.at]
        write(flat, there.of(starts[own.at]), selected, there.real.any() & wanted, journal)
