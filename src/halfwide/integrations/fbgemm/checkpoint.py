"""Reading a checkpoint in FBGEMM's format, wherever its tables lay. Nothing here changes its arguments."""

import re
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from halfwide.integrations.fbgemm.enums import EmbeddingLocation
from halfwide.integrations.fbgemm.layout import PLACES, SUFFIXES, Layout, starts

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
    "lxu_state",
    "uvm_cache_stats",
)


class Mismatch(ValueError):
    """The checkpoint does not fit the module."""


def check_tensors(saved: Mapping[str, object]) -> None:
    for name, value in saved.items():
        if not isinstance(value, Tensor):
            raise Mismatch(f"{name} is a {type(value).__name__} in the checkpoint, not a tensor")


def check_keys(saved: Iterable[str], own: Iterable[str], module: str) -> None:
    """Refuse a checkpoint that lacks a state, or has one too many: that of another optimizer, or another module."""

    def states(keys: Iterable[str]) -> set[str]:
        return {re.sub(r"_(dev|host|uvm|offsets|placements)$", "", key) for key in keys}

    given, wanted = states(saved), states(own)
    required = {"weights", "momentum1", "momentum2", ANCHOR, *(["iter"] if "momentum2" in wanted else [])}
    missing, unexpected = (wanted & required) - given, given - wanted - set(CACHE_KEYS)
    if missing or unexpected:
        keys = f"missing {sorted(missing)}, unexpected {sorted(unexpected)}"
        raise RuntimeError(f"nothing was loaded into {module}: {keys}; strict=False loads what fits")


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


def gathered(saved: Checkpoint, state: str, sizes: Sequence[int], layout: Layout) -> Tensor | None:
    """The tables of `state` end to end, or None if the checkpoint has no such state."""
    stores = {place: saved[f"{state}_{place}"].detach() for place in PLACES if f"{state}_{place}" in saved}
    if not stores:
        return None
    filled = {place: store.flatten() for place, store in stores.items() if store.numel()}
    if len(filled) <= 1:  # already in order, and copying it could double the memory that loading takes
        place, store = next(iter((filled or stores).items()))
        check_storage(f"{state}_{place}", store, sum(sizes))
        return store

    locations = _of_each_table(saved, f"{state}_placements", layout)
    if not set(locations) <= set(SUFFIXES):
        raise Mismatch(f"{state}_placements names a location that is not implemented: {locations}")
    places = [SUFFIXES[EmbeddingLocation(location)] for location in locations]
    pieces: dict[int, Tensor] = {}
    for place in PLACES:
        tables = [table for table, size in enumerate(sizes) if size and places[table] == place]
        store, lengths = filled.get(place, torch.zeros(0)), [sizes[table] for table in tables]
        check_storage(f"{state}_{place}", store, sum(lengths))
        pieces.update(zip(tables, store.split(lengths), strict=True))
    first = next(iter(filled.values()))
    return torch.cat([pieces[table].to(first) for table in sorted(pieces)])


def with_cached_rows(weights: Tensor, saved: Checkpoint, layout: Layout) -> Tensor:
    """A row in FBGEMM's cache is newer than the table's own, unless the cache was flushed before saving."""
    lines = saved.get("lxu_cache_weights")
    if lines is None or not lines.numel():
        return weights
    if "lxu_cache_state" not in saved or saved["lxu_cache_state"].numel() != len(lines):
        raise Mismatch("the checkpoint has rows in lxu_cache_weights, and no lxu_cache_state that says which")
    held = saved["lxu_cache_state"].flatten().to(lines.device)  # numbered across the cached tables; -1 is a free line
    first_rows = _of_each_table(saved, "cache_hash_size_cumsum", layout)  # -1 for a table without a cache
    weights = weights.clone()
    for first_row, start, rows, width in zip(
        first_rows, starts(layout.elements)[:-1], layout.rows, layout.widths, strict=True
    ):
        if first_row >= 0:
            ours = (held >= first_row) & (held < first_row + rows)
            table = weights[start : start + rows * width].view(rows, width)
            table[(held[ours] - first_row).to(table.device)] = lines[ours, :width].to(table)
    return weights
