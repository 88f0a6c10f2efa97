"""Three stable sorts of a batch's keys, which give the same result: the sorted keys, and their positions."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.configs.common import MOST_SMALL
from halfwide.embedding.launch.common import Binder

TILE_LEVELS = 9  # the merge sort's tiles hold 2^9 keys
MERGED_PAIRS = 64
RADIX_ITEMS = 16  # for each thread; the tile then fills most of the 48 KiB of shared memory that needs no opting in
SCANNED_DIGITS = 4

Sort = Callable[[Tensor, Allocator], tuple[Tensor, Tensor]]


def _merge_sort(bind: Binder) -> Sort:
    from halfwide.embedding.kernels.merge import merge_tiles, sort_tiles

    tile = 2**TILE_LEVELS
    order_tiles = bind(sort_tiles, 256, LEVELS=TILE_LEVELS)
    merge = bind(merge_tiles, 256, LEVELS=TILE_LEVELS, MOST_TILES=MOST_SMALL // tile, PAIRS=MERGED_PAIRS, FAN=16)

    def sort(keys: Tensor, new: Allocator) -> tuple[Tensor, Tensor]:
        count = keys.shape[0]
        padded = ceil_div(count, tile) * tile
        tiles = new((padded,), (1,), torch.int64)
        sorted_keys, order = new((count,), (1,), keys.dtype), new((count,), (1,), torch.int64)
        order_tiles(padded // tile, keys, tiles, count)
        merge(padded // MERGED_PAIRS, keys, tiles, sorted_keys, order, count)
        return sorted_keys, order

    return sort


def _radix_sort(bind: Binder) -> Sort:
    from halfwide.embedding.kernels import radix

    bits, digits, threads = radix.BITS.value, radix.DIGITS.value, radix.THREADS.value
    scan = bind(radix.scan_counts, 512, brief=True, TILES=512, COLUMNS=SCANNED_DIGITS)
    kernels = radix.count_digits, radix.scatter_digits
    passes = [
        [bind(kernel, threads, brief=True, ITEMS=RADIX_ITEMS, shift=shift) for kernel in kernels]
        for shift in range(0, max(1, bind.problem.layout.no_key.bit_length()), bits)
    ]

    def sort(keys: Tensor, new: Allocator) -> tuple[Tensor, Tensor]:
        count = keys.shape[0]
        tiles = ceil_div(count, RADIX_ITEMS * threads)
        counts = new(((tiles + 1) * digits,), (1,), torch.int32)
        sorted_keys = new((count,), (1,), keys.dtype)
        pairs, out, spare = keys, new((count,), (1,), torch.int64), new((count,), (1,), torch.int64)
        for number, (count_digits, scatter) in enumerate(passes, 1):
            count_digits(tiles, pairs, counts, count)
            scan(digits // SCANNED_DIGITS, counts, tiles)
            scatter(tiles, pairs, counts, out, sorted_keys if number == len(passes) else None, count)
            pairs, out, spare = out, spare, out
        return sorted_keys, pairs

    return sort


def make_sort(bind: Binder, kind: str | None) -> Sort:
    if kind == "merge":
        return _merge_sort(bind)
    if kind == "radix":
        return _radix_sort(bind)
    return lambda keys, new: torch.sort(keys, stable=True)
