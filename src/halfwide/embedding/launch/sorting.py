"""Three stable sorts of a batch's keys, which give the same result: the sorted keys, and their positions.

A sort takes its memory when it is made ready, and launches later. So it can run in a second stream.
"""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.batch import Batch
from halfwide.embedding.configs.common import MOST_SMALL
from halfwide.embedding.configs.sorting import REGISTERS, RadixSizes, radix_sizes, tables_in_a_partition
from halfwide.embedding.launch.common import Binder

TILE_LEVELS = 9  # the merge sort's tiles hold 2^9 keys
MERGED_PAIRS = 64
SCANNED_DIGITS = 8
SCANNED_TILES = 512


class Unsorted(NamedTuple):
    """A batch's keys, with what tells where each feature's lookups start."""

    keys: Tensor
    batch: Batch
    offsets: Tensor  # repaired
    variable: Tensor | None  # from `batch.variable_batch`
    metadata: Tensor
    carried: Tensor | None = None  # int32, by position. The radix sort reorders these in place of giving positions.


class Sorting(NamedTuple):
    """A sort that is ready. Its tensors are written by `run`."""

    keys: Tensor
    order: Tensor | None  # None if the sort took `carried` along
    run: Callable[[], object]


Sort = Callable[[Unsorted, Allocator], Sorting]


def _merge_sort(bind: Binder) -> Sort:
    from halfwide.embedding.kernels.merge import merge_tiles, sort_tiles

    tile = 2**TILE_LEVELS
    order_tiles = bind(sort_tiles, 256, LEVELS=TILE_LEVELS)
    merge = bind(merge_tiles, 256, LEVELS=TILE_LEVELS, MOST_TILES=MOST_SMALL // tile, PAIRS=MERGED_PAIRS, FAN=16)

    def prepare(unsorted: Unsorted, new: Allocator) -> Sorting:
        keys = unsorted.keys
        count = keys.shape[0]
        padded = ceil_div(count, tile) * tile
        tiles = new((padded,), (1,), torch.int64)
        sorted_keys, order = new((count,), (1,), keys.dtype), new((count,), (1,), torch.int64)

        def run() -> None:
            order_tiles(padded // tile, keys, tiles, count)
            merge(padded // MERGED_PAIRS, keys, tiles, sorted_keys, order, count)

        return Sorting(sorted_keys, order, run)

    return prepare


def _radix_sort(bind: Binder, is_alone: bool) -> Sort:
    """Under PDL a kernel's programs hold registers while they wait, which pays only if no other stream wants them."""
    import triton.language as tl

    from halfwide.embedding.kernels import partitions, radix

    sizes, tables_each = radix_sizes(bind.problem), tables_in_a_partition(bind.problem)
    constants = RadixSizes(*map(tl.constexpr, astuple(sizes)))
    spare_tiles = ceil_div(len(bind.problem.layout.tables), tables_each)
    scan = bind(
        radix.scan_counts, 512, brief=is_alone, DIGITS=sizes.digits, TILES=SCANNED_TILES, COLUMNS=SCANNED_DIGITS
    )
    shared: dict[str, Any] = {"brief": is_alone, "tables_each": tables_each, "SIZES": constants}
    passes = [
        (
            bind(radix.count_digits, sizes.threads, number=number, **shared),
            bind(radix.scatter_digits, sizes.threads, registers=REGISTERS, number=number, **shared),
        )
        for number in range(sizes.passes)
    ]

    def prepare(unsorted: Unsorted, new: Allocator) -> Sorting:
        keys, batch, offsets, variable, metadata, carried = unsorted
        count = keys.shape[0]
        each, tiles = (count,), count // sizes.tile + spare_tiles
        counts = new(((tiles + 1) * sizes.digits,), (1,), torch.int32)
        records = new((tiles * partitions.RECORD.value,), (1,), torch.int32)
        sorted_keys = new(each, (1,), keys.dtype)
        if sizes.passes == 1:  # which would read and write `carried` at once
            carried = None
        order = new(each, (1,), torch.int64) if carried is None else None
        # Passes write to two buffers in turn. Positions have the size of pairs, so their buffer is one of the two.
        outs = [carried if order is None else order]
        for _ in passes[1:]:
            reused = len(outs) > 1 and outs[1].dtype == torch.int64  # type: ignore[union-attr]
            outs.insert(0, outs[1] if reused else new(each, (1,), torch.int64))

        def run() -> None:
            pairs, values = keys, carried
            for number, ((count_digits, scatter), out) in enumerate(zip(passes, outs, strict=True), 1):
                count_digits(tiles, pairs, counts, records, metadata, offsets, variable, count, batch.size, batch.ranks)
                scan(sizes.digits // SCANNED_DIGITS, counts, tiles)
                scatter(
                    tiles, pairs, values, counts, records, out, sorted_keys if number == len(passes) else None, count
                )
                pairs, values = out, None  # type: ignore[assignment]

        return Sorting(sorted_keys, order, run)

    return prepare


def _torch_sort(unsorted: Unsorted, new: Allocator) -> Sorting:
    keys = unsorted.keys
    each = (len(keys),)
    sorted_keys, order = new(each, (1,), keys.dtype), new(each, (1,), torch.int64)
    return Sorting(sorted_keys, order, lambda: torch.sort(keys, stable=True, out=(sorted_keys, order)))


def make_sort(bind: Binder, kind: str | None, overlaps: bool = False) -> Sort:
    if kind == "merge":
        return _merge_sort(bind)
    return _radix_sort(bind, not overlaps) if kind == "radix" else _torch_sort
