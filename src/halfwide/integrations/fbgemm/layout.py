"""The tensors in which FBGEMM describes its tables. No kernel here reads them; checkpoints and users' code do."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.enums import EmbeddingLocation

# FBGEMM keeps each state in three flat stores, one for each place, and names them by these suffixes.
SUFFIXES = {
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.MANAGED: "uvm",
    EmbeddingLocation.MANAGED_CACHING: "uvm",
    EmbeddingLocation.HOST: "host",
}
PLACES = ("dev", "host", "uvm")


class Layout(NamedTuple):
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    features: tuple[int, ...]  # the table of each

    @property
    def elements(self) -> list[int]:
        return [rows * width for rows, width in zip(self.rows, self.widths, strict=True)]

    def by_feature(self, by_table: Sequence[int]) -> list[int]:
        return [by_table[table] for table in self.features]

    def by_table(self, by_feature: Sequence[int]) -> list[int]:
        found = dict(zip(self.features, by_feature, strict=True))
        return [found[table] for table in range(len(self.rows))]


def starts(sizes: Sequence[int]) -> list[int]:
    """Where each part starts when they lie end to end, and then the total."""
    return list(accumulate(sizes, initial=0))


def integers(values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _shapes(layout: Layout) -> dict[str, Tensor]:
    first_rows = starts(layout.rows)
    widths = layout.by_feature(layout.widths)
    return {
        "D_offsets": integers(starts(widths), torch.int32),
        "feature_dims": integers(widths),
        "hash_size_cumsum": integers([*layout.by_feature(first_rows), first_rows[-1]]),
    }


def dense_shapes(layout: Layout) -> dict[str, Tensor]:
    return _shapes(layout) | {"weights_offsets": integers(layout.by_feature(starts(layout.elements)))}


def split_shapes(layout: Layout) -> dict[str, Tensor]:
    return _shapes(layout) | {"rows_per_table": integers(layout.by_feature(layout.rows))}


class Placement(NamedTuple):
    """Where each table's part of one state lies. A state is the weights or a momentum."""

    sizes: list[int]  # in elements
    locations: list[EmbeddingLocation]

    @property
    def places(self) -> list[str]:
        return [SUFFIXES[location] for location in self.locations]

    @property
    def offsets(self) -> list[int]:
        """The tables of each place lie end to end."""
        ends = dict.fromkeys(PLACES, 0)
        found = []
        for place, size in zip(self.places, self.sizes, strict=True):
            found.append(ends[place])
            ends[place] += size
        return found

    def size_of(self, place: str) -> int:
        return sum(size for size, own in zip(self.sizes, self.places, strict=True) if own == place)
