"""Where each table lies in the flat storage, and each feature in the output.

A row's *key* is its number when all tables are laid end to end.
"""

import functools
import itertools
import json
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_WIDTH = 4096
POOLINGS = ("sum", "mean", "none")
KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
TABLE_TYPES = (*KERNEL_TYPES, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)


class Entry(NamedTuple):
    """One column of the directory: a feature with its table, or a table alone."""

    number: int
    column: int  # of the pooled output
    first_key: int
    rows: int
    base: int  # in elements
    width: int


def block_of(width: int) -> int:
    """The power of two that a kernel pads a row to."""
    return 1 << (width - 1).bit_length()


def _starts(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(sizes, initial=0))


@dataclass(frozen=True)
class Layout:
    tables: tuple[tuple[int, int], ...]  # rows and width
    features: tuple[int, ...]  # the table of each
    pooling: str
    out_dtype: torch.dtype

    @functools.cached_property
    def first_keys(self) -> tuple[int, ...]:
        return _starts(rows for rows, _ in self.tables)

    @functools.cached_property
    def bases(self) -> tuple[int, ...]:
        return _starts(rows * width for rows, width in self.tables)

    @functools.cached_property
    def feature_widths(self) -> tuple[int, ...]:
        return tuple(self.tables[table][1] for table in self.features)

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
        return f"{len(self.features)} features of {len(self.tables)} tables, {self.no_key} rows of width {widths}"


def _integers(what: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{what} must hold integers, got {values!r}") from None


def _table(number: int, table: Sequence[int]) -> tuple[int, int]:
    shape = _integers(f"tables[{number}]", table)
    if len(shape) != 2 or shape[0] < 0 or not 1 <= shape[1] <= MAX_WIDTH:
        raise ValueError(
            f"tables[{number}] must be (rows, width) with rows >= 0 and a width from 1 to {MAX_WIDTH}, got {table!r}"
        )
    return shape[0], shape[1]


def make(
    tables: Iterable[Sequence[int]], features: Iterable[int] | None, pooling: str, out_dtype: torch.dtype
) -> Layout:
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
    layout = Layout(shapes, owners, pooling, out_dtype)
    if pooling == "none" and len(layout.widths) > 1:
        raise ValueError(f"without pooling all tables must have one width, got {layout.widths}")
    return layout


def encode(layout: Layout) -> str:
    """A layout travels as a string, as options do."""
    return json.dumps([layout.tables, layout.features, layout.pooling, str(layout.out_dtype).removeprefix("torch.")])


@functools.lru_cache(maxsize=1024)
def decode(token: str) -> Layout:
    tables, features, pooling, out_dtype = json.loads(token)
    return make(tables, features, pooling, getattr(torch, out_dtype))


def directory(layout: Layout, device: torch.device) -> Tensor:
    """The layout as the device reads it: a row for each field of `Entry`.

    Features come first, from narrow to wide so that those which share a tile are together. Then come the tables.
    """
    tables = [
        Entry(number, 0, layout.first_keys[number], rows, layout.bases[number], width)
        for number, (rows, width) in enumerate(layout.tables)
    ]
    features = [
        tables[table]._replace(number=number, column=layout.columns[number])
        for number, table in enumerate(layout.features)
    ]
    features.sort(key=lambda feature: block_of(feature.width))
    return torch.tensor(list(zip(*features, *tables, strict=True)), dtype=torch.int64, device=device)
