"""Reading a checkpoint in FBGEMM's format, wherever its tables lay. Nothing here changes the checkpoint."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from halfwide.integrations.dependencies import FBGEMM
from halfwide.integrations.fbgemm.enums import EmbeddingLocation
from halfwide.integrations.fbgemm.layout import PLACES, SUFFIXES, Layout, Placement

Checkpoint = Mapping[str, Tensor]

ANCHOR = "placeholder_autograd_tensor"
# What a module with a cache, or with cache statistics, saves beside its tables.
CACHE_KEYS = (
    "cache_hash_size_cumsum",
    "cache_index_table_map",
    "cache_miss_counter",
    "local_uvm_cache_stats",
    "lxu_cache_locking_counter",
    "lxu_cache_state",
    "lxu_cache_weights",
    "lxu_state",
    "uvm_cache_stats",
)
# FBGEMM 1.6 also saves its scratch for raw embedding streaming, even when that is off.
STREAMING_KEYS = ("res_copy_done", "res_count", "res_identities", "res_indices", "res_runtime_meta", "res_weights")
# A copy that changes both type and device goes through a temporary as large as itself.
_COPIED_AT_ONCE = 2**24
_LOCATION_AT = {place: location for location, place in SUFFIXES.items()}


class Mismatch(ValueError):
    """The checkpoint does not fit the module."""


def check_tensors(saved: Mapping[str, object]) -> None:
    for name, value in saved.items():
        if not isinstance(value, Tensor):
            raise Mismatch(f"{name} is a {type(value).__name__} in the checkpoint, not a tensor")


def check_keys(saved: Iterable[str], own: Iterable[str], module: str) -> None:
    """Refuse a checkpoint that lacks a state, or has one too many: that of another optimizer, or another module."""
    given, wanted = ({re.sub(r"_(dev|host|uvm|offsets|placements)$", "", key) for key in keys} for keys in (saved, own))
    required = {"weights", "momentum1", "momentum2", ANCHOR, *(["iter"] if "momentum2" in wanted else [])}
    missing = (wanted & required) - given
    unexpected = given - wanted - {*CACHE_KEYS, *STREAMING_KEYS}
    if missing or unexpected:
        fault = f"nothing was loaded into {module}: missing {sorted(missing)}, unexpected {sorted(unexpected)}"
        raise RuntimeError(f"{fault}; strict=False loads what fits {FBGEMM.versions()}")


def check_shapes(saved: Checkpoint, expected: Checkpoint) -> None:
    """Flat storage of the right size can still hold other tables, so their description must match too."""
    for name, ours in expected.items():
        if name in saved and not saved[name].is_meta and saved[name].tolist() != ours.tolist():
            raise Mismatch(f"{name} is {saved[name].tolist()} in the checkpoint and {ours.tolist()} here")


def check_storage(name: str, tensor: Tensor, size: int) -> None:
    if not tensor.is_floating_point():
        raise Mismatch(f"{name} is {tensor.dtype} in the checkpoint; only floating-point tables can be loaded")
    if tensor.numel() != size:
        raise Mismatch(f"{name} has {tensor.numel()} elements in the checkpoint and {size} here")


def _of_each_table(saved: Checkpoint, name: str, layout: Layout) -> list[int]:
    if name not in saved or saved[name].dim() != 1 or len(saved[name]) < len(layout.features):
        raise Mismatch(f"the checkpoint needs {name}, with an entry for each of {len(layout.features)} features")
    return layout.by_table(saved[name].tolist()[: len(layout.features)])


class Saved(NamedTuple):
    """One state of a checkpoint, as views of it."""

    stores: dict[str, Tensor]  # by place; only those that hold something
    places: list[str]
    tables: list[Tensor]  # flat

    def store_for(self, place: str, wanted: Placement) -> Tensor | None:
        """The store that holds just the tables that `wanted` has in this place, if there is one."""
        pairs = zip(self.places, wanted.places, wanted.sizes, strict=True)
        sources = {theirs for theirs, ours, size in pairs if size and ours == place}
        store = self.stores[sources.pop()] if len(sources) == 1 else None
        return store if store is not None and len(store) == wanted.size_of(place) else None


def find(saved: Checkpoint, state: str, own: Placement, layout: Layout) -> Saved | None:
    """The tables of one state in a checkpoint, or None if it has no such state. `own` is where they lie here."""
    stores = {place: saved[f"{state}_{place}"].detach().flatten() for place in PLACES if f"{state}_{place}" in saved}
    if not stores:
        return None
    filled = {place: store for place, store in stores.items() if len(store)}
    name = f"{state}_placements"
    if len(filled) <= 1:  # all tables lay in one store, whatever the placements say
        locations = [_LOCATION_AT[next(iter(filled or stores))]] * len(own.sizes)
    elif name in saved and saved[name].is_meta:
        locations = own.locations
    elif set(numbers := _of_each_table(saved, name, layout)) <= set(SUFFIXES):
        locations = [EmbeddingLocation(number) for number in numbers]
    else:
        raise Mismatch(f"{name} names a location that is not implemented: {numbers}")
    theirs = Placement(own.sizes, locations)
    nothing = next(iter((filled or stores).values()))[:0]
    for place in PLACES:
        check_storage(f"{state}_{place}", filled.get(place, nothing), theirs.size_of(place))
    spans = zip(theirs.places, theirs.offsets, theirs.sizes, strict=True)
    tables = [filled.get(place, nothing)[start : start + size] for place, start, size in spans]
    return Saved(filled, theirs.places, tables)


def copy_tables(tables: Sequence[Tensor], source: Saved) -> None:
    for table, flat in zip(tables, source.tables, strict=True):
        for part, values in zip(table.view(-1).split(_COPIED_AT_ONCE), flat.split(_COPIED_AT_ONCE), strict=True):
            part.copy_(values)


class Lines(NamedTuple):
    """FBGEMM's cache. A row in it is newer than the table's own, unless the cache was flushed before saving."""

    rows: Tensor
    held: Tensor  # each line's row, numbered across the cached tables; -1 for a free line
    first_rows: list[int]  # of each table; -1 for a table without a cache


def find_lines(saved: Checkpoint, layout: Layout) -> Lines | None:
    rows = saved.get("lxu_cache_weights")
    if rows is None or not rows.numel() or rows.is_meta:
        return None
    if "lxu_cache_state" not in saved or saved["lxu_cache_state"].numel() != len(rows):
        raise Mismatch("the checkpoint has rows in lxu_cache_weights, and no lxu_cache_state that says which")
    first_rows = _of_each_table(saved, "cache_hash_size_cumsum", layout)
    widest = max((width for width, first in zip(layout.widths, first_rows, strict=True) if first >= 0), default=0)
    if rows.dim() != 2 or rows.shape[1] < widest:
        raise Mismatch(f"lxu_cache_weights has shape {list(rows.shape)}, and a cached table is {widest} wide")
    return Lines(rows.detach(), saved["lxu_cache_state"].flatten().to(rows.device), first_rows)


def copy_lines(tables: Sequence[Tensor], lines: Lines) -> None:
    for table, first in zip(tables, lines.first_rows, strict=True):
        if first >= 0:
            rows, width = table.shape
            (ours,) = ((lines.held >= first) & (lines.held < first + rows)).nonzero(as_tuple=True)
            for part in ours.split(_COPIED_AT_ONCE // width):
                table[(lines.held[part] - first).to(table.device)] = lines.rows[part, :width].to(table)
