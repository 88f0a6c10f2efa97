"""Where the `torch` route finds a key's row: in the device's tables, in the host's, or in a line of the cache."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.embedding import formulas
from halfwide.embedding.host.settings import CacheTensors
from halfwide.embedding.layout import FIELD, LOCATIONS, Layout
from halfwide.embedding.picking import Journal, Picked, pick, read, write


class Rows(NamedTuple):
    """For each key."""

    table: Tensor
    start: Tensor  # in its table's storage
    width: Tensor  # 0 for a lookup that reads no row
    on_host: Tensor
    number: Tensor  # among the rows of the cached tables, or -1
    line: Tensor  # or -1


class Home(NamedTuple):
    flat: Tensor
    starts: Tensor
    holds: Tensor


def set_of(number: Tensor, sets: int) -> Tensor:
    """`kernels.common.set_of` says why."""
    return (number + formulas.mix(number // sets)) % sets


def find(layout: Layout, directory: Tensor, keys: Tensor, cache: CacheTensors | None) -> Rows:
    tables, keys = directory[:, len(layout.features) :], keys.long()
    table = (torch.searchsorted(tables[FIELD["first_key"]].contiguous(), keys, right=True) - 1).clamp(min=0)
    first_key, base, width, location, first_cached = (
        tables[FIELD[name]][table] for name in ("first_key", "base", "width", "location", "first_cached")
    )
    live, row = (keys >= 0) & (keys < layout.no_key), keys - first_key
    number = torch.where(live & (location == LOCATIONS.index("cached")), first_cached + row, -1)
    line = torch.full_like(number, -1)
    if cache is not None:
        own = set_of(number, len(cache.tags))
        found, way = (cache.tags[own] == keys[:, None]).byte().max(1)
        line = torch.where((found > 0) & (number >= 0), own * cache.tags.shape[1] + way, -1)
    return Rows(table, base + row * width, torch.where(live, width, 0), location > 0, number, line)


def _homes(rows: Rows, stores: tuple[Tensor | None, ...], width: int) -> Iterator[Home]:
    """`stores` are the device's tables, the host's and the lines, as far as there are any."""
    on_device, on_host, lines = stores
    cached = rows.line >= 0 if lines is not None else torch.zeros_like(rows.on_host)
    for flat, starts, holds in (
        (on_device, rows.start, ~rows.on_host),
        (on_host, rows.start, rows.on_host & ~cached),
        (lines, rows.line * (0 if lines is None else lines.shape[1]), cached),
    ):
        if flat is not None and flat.numel() >= width:
            yield Home(flat, starts, holds)


def gather(rows: Rows, stores: tuple[Tensor | None, ...], own: Picked, width: int) -> Tensor:
    found = torch.zeros((), device=rows.start.device)
    for home in _homes(rows, stores, width):
        there = read(home.flat, own.of(torch.where(home.holds, home.starts, 0)), width)
        found = torch.where(home.holds[own.at, None], there, found)
    return found


def scatter(
    rows: Rows,
    stores: tuple[Tensor | None, ...],
    own: Picked,
    new: Tensor,
    rounded: Callable[[Tensor, torch.dtype], Tensor],
    wanted: Tensor,
    journal: Journal,
) -> None:
    for home in _homes(rows, stores, new.shape[1]):
        there = pick(home.holds[own.at] & own.real)
        narrow = rounded(new, home.flat.dtype)
        picked = (narrow.view(torch.uint8) if narrow.element_size() == 1 else narrow)[there.at]
        write(home.flat, there.of(home.starts[own.at]), picked, there.real.any() & wanted, journal)
