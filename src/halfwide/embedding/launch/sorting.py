"""Three stable sorts of a batch's keys, which give the same result: the sorted keys, and their positions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import Allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.configs import MOST_SMALL
from halfwide.embedding.launch.common import launcher
from halfwide.embedding.problem import Problem

TILE_LEVELS = 9  # the merge sort's tiles hold 2^9 keys
MERGED_PAIRS = 64
RADIX_ITEMS = 16  # for each thread; the tile then fills most of the 48 KiB of shared memory that needs no opting in
SCANNED_DIGITS = 4

Sort = Callable[[Tensor, Allocator], tuple[Tensor, Tensor]]


def _merge_sort(problem: Problem) -> Sort:
    from halfwide.embedding.kernels.merge import merge_tiles, sort_tiles

    tile = 2**TILE_LEVELS
    order_tiles = launcher(sort_tiles, problem, 256, TILE=tile)
    sizes: dict[str, Any] = {"LEVELS": TILE_LEVELS, "MOST_TILES": MOST_SMALL // tile, "PAIRS": MERGED_PAIRS, "FAN": 16}
    merge = launcher(merge_tiles, problem, 256, **sizes)

    def sort(keys: Tensor, new: Allocator) -> tuple[Tensor, Tensor]:
        count = keys.numel()
        padded = ceil_div(count, tile) * tile
        tiles = new((padded,), (1,), torch.int64)
        sorted_keys, order = new((count,), (1,), keys.dtype), new((count,), (1,), torch.int64)
        order_tiles(padded // tile, keys, tiles, count)
        merge(padded // MERGED_PAIRS, keys, tiles, sorted_keys, order, count)
        return sorted_keys, order

    return sort


def _radix_sort(problem: Problem) -> Sort:
    from halfwide.embedding.kernels import radix

    bits, digits, threads = radix.BITS.value, radix.DIGITS.value, radix.THREADS.value
    scan = launcher(radix.scan_counts, problem, 512, brief=True, TILES=512, COLUMNS=SCANNED_DIGITS)
    by_tile = functools.partial(launcher, problem=problem, threads=threads, brief=True, ITEMS=RADIX_ITEMS)
    passes = [
        (by_tile(radix.count_digits, shift=shift), by_tile(radix.scatter_digits, shift=shift))
        for shift in range(0, max(1, problem.layout.no_key.bit_length()), bits)
    ]

    def sort(keys: Tensor, new: Allocator) -> tuple[Tensor, Tensor]:
        count, tiles = keys.numel(), ceil_div(keys.numel(), RADIX_ITEMS * threads)
        counts, sorted_keys = new(((tiles + 1) * digits,), (1,), torch.int32), new((count,), (1,), keys.dtype)
        pairs, out, spare = keys, new((count,), (1,), torch.int64), new((count,), (1,), torch.int64)
        for number, (count_digits, scatter) in enumerate(passes, 1):
            count_digits(tiles, pairs, counts, count)
            scan(digits // SCANNED_DIGITS, counts, tiles)
            scatter(tiles, pairs, counts, out, sorted_keys if number == len(passes) else None, count)
            pairs, out, spare = out, spare, out
        return sorted_keys, pairs

    return sort


def make_sort(problem: Problem, kind: str | None) -> Sort:
    if kind == "merge":
        return _merge_sort(problem)
    if kind == "radix":
        return _radix_sort(problem)
    return lambda keys, new: torch.sort(keys, stable=True)
