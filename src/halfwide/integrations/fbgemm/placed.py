"""The Split module's weights and momenta in FBGEMM's three flat stores, and loading them from any other arrangement."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.fbgemm import checkpoint, layout
from halfwide.integrations.fbgemm.arguments import Locations
from halfwide.integrations.fbgemm.enums import EmbeddingLocation
from halfwide.integrations.fbgemm.layout import Layout, Placement
from halfwide.integrations.fbgemm.tables import Contents, TableBatched

Momenta = Mapping[str, bool]  # by FBGEMM's name, such as "momentum1": whether it is rowwise

_NATIVE_NAMES = {"weights": "weights", "momentum1": "first_moment", "momentum2": "second_moment"}


def momenta_of(optimizer: hw.optim.Optimizer | None) -> Momenta:
    (moments,) = hw.nn.EmbeddingBags([(1, 1)], optimizer, device="meta").table_states()
    return {f"momentum{number}": moment.dim() == 1 for number, moment in enumerate(moments, start=1)}


def check(locations: Locations, momenta: Momenta, fused: bool, uvm_non_rowwise_momentum: bool) -> None:
    if not fused and set(locations.by_table) != {locations.home}:
        raise ValueError("MANAGED and MANAGED_CACHING tables need a fused optimizer, got EmbOptimType.NONE")
    if uvm_non_rowwise_momentum and locations.home in locations.by_table and not all(momenta.values()):
        raise NotImplementedError(
            f"uvm_non_rowwise_momentum is not implemented for {locations.home.name} tables: such a momentum lies with "
            "its table, so make the table MANAGED_CACHING"
        )


def bytes_at_home(
    tables: Sequence[Sequence[Any]], locations: Locations, momenta: Momenta, dtypes: Mapping[str, torch.dtype]
) -> int:
    """What the weights and momenta take of the compute device's own memory. `dtypes` has the type of each."""
    if not all(isinstance(size, numbers.Integral) for table in tables for size in table):
        return 0  # the module itself says what is wrong with them
    shapes = Layout(tuple(int(rows) for rows, _ in tables), tuple(int(width) for _, width in tables), features=())
    home = layout.SUFFIXES[locations.home]
    placements = _placements(shapes, locations, momenta)
    return sum(placement.size_of(home) * dtypes[state].itemsize for state, placement in placements.items())


def storage_names(locations: Locations, momenta: Momenta) -> dict[str, str]:
    """A store that no table uses keeps its native name, which leaves FBGEMM's for an empty tensor."""
    names = {native: f"{state}_{layout.SUFFIXES[locations.home]}" for state, native in _NATIVE_NAMES.items()}
    if set(locations.by_table) != {locations.home}:
        elementwise = ["weights", *(state for state, rowwise in momenta.items() if not rowwise)]
        names |= {f"host_{_NATIVE_NAMES[state]}": f"{state}_uvm" for state in elementwise}
    return names | {"anchor": checkpoint.ANCHOR}


def _placements(shapes: Layout, locations: Locations, momenta: Momenta) -> dict[str, Placement]:
    uncached = [where if where is locations.home else EmbeddingLocation.MANAGED for where in locations.by_table]
    by_row = Placement(list(shapes.rows), [locations.home] * len(shapes.rows))
    return {"weights": Placement(shapes.elements, locations.by_table)} | {
        state: by_row if rowwise else Placement(shapes.elements, uncached) for state, rowwise in momenta.items()
    }


class PlacedTables(TableBatched):
    def _adopt_placements(self, locations: Locations, momenta: Momenta) -> None:
        self._home = layout.SUFFIXES[locations.home]
        self._placements = _placements(self._described, locations, momenta)
        for state, placement in self._placements.items():
            setattr(self, f"{state}_physical_offsets", placement.offsets)
            setattr(self, f"{state}_physical_placements", list(placement.locations))

    def _stores(self) -> dict[str, Tensor]:
        """The flat tensors that the kernels use, by name."""
        names = [name for field, name in self.storage_names._asdict().items() if field != "anchor"]
        return {name: store for name in names if (store := getattr(self, name, None)) is not None}

    def _descriptions(self) -> dict[str, Tensor]:
        described = {}
        by_feature = self._described.by_feature
        stores = self._stores()
        for state, placement in self._placements.items():
            described[f"{state}_offsets"] = layout.integers(by_feature(placement.offsets))
            described[f"{state}_placements"] = layout.integers(by_feature(placement.locations), torch.int32)
            unused = [f"{state}_{place}" for place in layout.PLACES if f"{state}_{place}" not in stores]
            described |= {name: stores[f"{state}_{self._home}"].detach().new_empty(0) for name in unused}
        return described

    def _contents(self, saved: dict[str, Tensor], assign: bool) -> Contents:
        """Tables that can't be taken as they lie are copied one by one, straight to where they will stay."""
        found = {
            state: source
            for state, placement in self._placements.items()
            if (source := checkpoint.find(saved, state, placement, self._described)) is not None
        }
        lines = checkpoint.find_lines(saved, self._described) if "weights" in found else None
        stores = self._stores()
        tensors = {}
        remaining = {}  # the states to copy in table by table, after torch's load
        for state, source in found.items():
            # An empty store counts too: beside host tables, it is what tells the device of the module that was saved.
            device = saved.get(f"{state}_{self._home}", source.tables[0]).device
            for place in layout.PLACES:
                if (own := stores.get(f"{state}_{place}")) is None:
                    continue
                store = source.store_for(place, self._placements[state])
                has_newer_rows = state == "weights" and lines is not None
                if store is None or has_newer_rows or not (assign or own.is_meta or store.dtype == own.dtype):
                    # Host tables never pass through a GPU. Pages that are not written cost the host nothing.
                    staging = "cpu" if place == "uvm" and device.type != "meta" else device
                    store = source.tables[0].new_empty(own.shape, device=staging) if assign else own
                    if own.numel():
                        remaining[state] = source
                elif assign and place != "uvm":
                    store = store.to(device)
                tensors[f"{state}_{place}"] = store.detach().view(own.shape)
        return Contents(tensors, functools.partial(self._copy_in, remaining, lines))

    def _copy_in(self, states: Mapping[str, checkpoint.Saved], lines: checkpoint.Lines | None) -> None:
        if states and not self._storage.is_meta:
            tables = [self.table_weights(), *zip(*self.table_states(), strict=True)]
            by_state = dict(zip(self._placements, tables, strict=True))
            for state, source in states.items():
                checkpoint.copy_tables(by_state[state], source)
            if lines is not None:
                checkpoint.copy_lines(by_state["weights"], lines)
