"""Where each table lies in the flat storage, and each feature in the output.

A row's *key* is its number when all tables are laid end to end. A table is on one of two *sides*, the device or host
memory, and the tables of a side share one storage.
"""

import functools
import itertools
import json
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.arguments import check_kind
from halfwide.dispatch.records import type_name

MAX_WIDTH = 4096
POOLINGS = ("sum", "mean", "none")
LOCATIONS = ("device", "host", "cached")
KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
STATE_TYPES = (torch.float32, torch.bfloat16)  # of an optimizer's moments
TABLE_TYPES = (*KERNEL_TYPES, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)


class Entry(NamedTuple):
    """One column of the table metadata: a feature with its table, or a table alone."""

    number: int  # of the feature, or else of the table
    column: int  # of the pooled output
    first_key: int
    rows: int
    base: int  # in elements of its storage
    width: int
    location: int  # in `LOCATIONS`
    first_cached: int  # the rows of the cached tables before it
    first_feature: int  # that has this table


FIELD = {name: row for row, name in enumerate(Entry._fields)}


class Elements(NamedTuple):
    """The size of each side's storage."""

    device: int
    host: int


class Geometry(NamedTuple):
    """Of a cache."""

    sets: int
    ways: int
    algorithm: str
    dtype: torch.dtype

    @property
    def lines(self) -> int:
        return self.sets * self.ways


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _starts(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(sizes, initial=0))


@dataclass(frozen=True)
class Layout:
    tables: tuple[tuple[int, int], ...]  # rows and width
    features: tuple[int, ...]  # the table of each
    pooling: str
    out_dtype: torch.dtype
    locations: tuple[str, ...]
    cache: Geometry | None = None

    @functools.cached_property
    def on_host(self) -> tuple[bool, ...]:
        return tuple(location != "device" for location in self.locations)

    def _bases(self, on_host: bool) -> tuple[int, ...]:
        sides = zip(self.tables, self.on_host, strict=True)
        return _starts(rows * width * (own == on_host) for (rows, width), own in sides)

    @functools.cached_property
    def elements(self) -> Elements:
        return Elements(device=self._bases(on_host=False)[-1], host=self._bases(on_host=True)[-1])

    @functools.cached_property
    def _cached_tables(self) -> list[tuple[int, int]]:
        return [table if own == "cached" else (0, 0) for table, own in zip(self.tables, self.locations, strict=True)]

    @functools.cached_property
    def first_cached(self) -> tuple[int, ...]:
        return _starts(rows for rows, _ in self._cached_tables)

    @functools.cached_property
    def line_width(self) -> int:
        return max(width for _, width in self._cached_tables)

    @functools.cached_property
    def first_keys(self) -> tuple[int, ...]:
        return _starts(rows for rows, _ in self.tables)

    @functools.cached_property
    def bases(self) -> tuple[int, ...]:
        by_side = self._bases(False), self._bases(True)
        return tuple(by_side[side][table] for table, side in enumerate(self.on_host))

    @functools.cached_property
    def feature_widths(self) -> tuple[int, ...]:
        return tuple(width for _, width in (self.tables[table] for table in self.features))

    @functools.cached_property
    def columns(self) -> tuple[int, ...]:
        return _starts(self.feature_widths)

    @functools.cached_property
    def widths(self) -> tuple[int, ...]:
        return tuple(sorted({width for _, width in self.tables}))

    @functools.cached_property
    def vector(self) -> int:
        """Every row starts at a multiple of this many elements, in the tables and in the output."""
        return math.gcd(8, *self.widths)

    @functools.cached_property
    def key_dtype(self) -> torch.dtype:
        """Narrow keys sort in half the passes."""
        return torch.int32 if self.first_keys[-1] < 2**31 else torch.int64

    @property
    def no_key(self) -> int:
        """The key of a lookup that reads no row. It sorts last."""
        return self.first_keys[-1]

    def __str__(self) -> str:
        widths = str(self.widths[0]) if len(self.widths) == 1 else f"{self.widths[0]} to {self.widths[-1]}"
        text = f"{len(self.features)} features of {len(self.tables)} tables, {self.no_key} rows of width {widths}"
        if any(self.on_host):
            text += f", {sum(self.on_host)} on the host"
        if cache := self.cache:
            text += f", {cache.algorithm.upper()} cache of {cache.sets} x {cache.ways} {type_name(cache.dtype)} lines"
        return text


def _integers(what: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{what} must hold integers, got {values!r}") from None


def _table(number: int, table: Sequence[int]) -> tuple[int, int]:
    match _integers(f"tables[{number}]", table):
        case rows, width if rows >= 0 and 1 <= width <= MAX_WIDTH:
            return rows, width
    raise ValueError(
        f"tables[{number}] must be (rows, width) with rows >= 0 and a width from 1 to {MAX_WIDTH}, got {table!r}"
    )


def _locations(locations: str | Iterable[str], tables: int) -> tuple[str, ...]:
    check_kind("locations", locations, Iterable, f"one of {LOCATIONS}, or one for each table")
    each = (locations,) * tables if isinstance(locations, str) else tuple(locations)
    if len(each) != tables or any(location not in LOCATIONS for location in each):
        raise ValueError(f"locations must be one of {LOCATIONS}, or one for each of {tables} tables; got {locations!r}")
    return each


def make(
    tables: Iterable[Sequence[int]],
    features: Iterable[int] | None,
    pooling: str,
    out_dtype: torch.dtype,
    locations: str | Iterable[str] = "device",
) -> Layout:
    check_kind("tables", tables, Iterable, "a list of (rows, width)")
    shapes = tuple(_table(number, table) for number, table in enumerate(tables))
    owners = tuple(range(len(shapes))) if features is None else _integers("features", features)
    if not shapes:
        raise ValueError("tables is empty; give at least one (rows, width)")
    if unknown := [table for table in owners if not 0 <= table < len(shapes)]:
        raise ValueError(f"features names table {unknown[0]}, but the tables are numbered 0 to {len(shapes) - 1}")
    if unused := set(range(len(shapes))) - set(owners):
        raise ValueError(f"features must name every table, and lacks table {min(unused)}")
    if pooling not in POOLINGS:
        raise ValueError(f"pooling must be one of {POOLINGS}, got {pooling!r}")
    if out_dtype not in KERNEL_TYPES:
        raise TypeError(f"out_dtype must be one of {KERNEL_TYPES}, got {out_dtype!r}")
    layout = Layout(shapes, owners, pooling, out_dtype, _locations(locations, len(shapes)))
    if pooling == "none" and len(layout.widths) > 1:
        raise ValueError(f"without pooling all tables must have one width, got {layout.widths}")
    return layout


def encode(layout: Layout) -> str:
    """A layout travels as a string, as options do."""
    fields = [layout.tables, layout.features, layout.pooling, layout.out_dtype]
    return json.dumps([*fields, layout.locations, layout.cache] if any(layout.on_host) else fields, default=type_name)


@functools.lru_cache(maxsize=1024)
def decode(encoded: str) -> Layout:
    tables, features, pooling, out_dtype, *host = json.loads(encoded)
    locations, cache = host or ("device", None)
    layout = make(tables, features, pooling, getattr(torch, out_dtype), locations)
    if cache:
        sets, ways, algorithm, dtype = cache
        return replace(layout, cache=Geometry(sets, ways, algorithm, getattr(torch, dtype)))
    return layout


def metadata(layout: Layout, device: torch.device) -> Tensor:
    """The table metadata, which is the layout as the device reads it: int64 [fields of `Entry`, features + tables].

    Features come first, by side and from narrow to wide, so that those which share a tile are together. Then come the
    tables.
    """
    by_table = zip(layout.tables, layout.first_keys, layout.bases, layout.locations, layout.first_cached, strict=False)
    first_features = {table: feature for feature, table in reversed(list(enumerate(layout.features)))}
    tables = [
        Entry(number, 0, first_key, rows, base, width, LOCATIONS.index(location), first_cached, first_features[number])
        for number, ((rows, width), first_key, base, location, first_cached) in enumerate(by_table)
    ]
    features = [
        tables[table]._replace(number=number, column=layout.columns[number])
        for number, table in enumerate(layout.features)
    ]
    features.sort(key=lambda feature: (feature.location > 0, next_power_of_2(feature.width)))
    fields = list(zip(*features, *tables, strict=True))
    return _compat.with_static_shape(torch.tensor(fields, dtype=torch.int64, device=device))
