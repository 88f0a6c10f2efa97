"""Binding the jagged kernels to a problem. The host sets the pace of these ops, so a call does little but launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.jagged import configs
from halfwide.jagged.configs import LEVEL_BITS, Config
from halfwide.jagged.problem import Problem

Permuted = tuple[Tensor, Tensor, Tensor | None]  # lengths, values and weights
Bucketized = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]  # those, positions and places

_DENSE = (1,)


def _bind(kernel: Any, problem: Problem, **constants: int) -> Callable[..., None]:
    wave_size = problem.hardware.wave_size if problem.hardware.is_gpu else configs.THREADS
    return make_launcher(kernel, problem.device, constants, {"num_warps": configs.THREADS // wave_size})


def _build_scan(problem: Problem, config: Config, dtype: torch.dtype) -> Callable[..., Tensor]:
    """`scan(lengths, count)` gives `count + 1` offsets of `dtype`. Its other arguments are the kernel's."""
    from halfwide.jagged.kernels import offsets as kernels

    new = make_allocator(problem.device)
    tile = config.lengths
    most_spans = configs.MOST_SPANS
    most_reread = configs.MOST_REREAD
    sum_spans = _bind(kernels.sum_spans, problem, TILE=tile)
    scan_lengths = _bind(kernels.scan_lengths, problem, TILE=tile, MOST_SPANS=most_spans)

    def scan(
        lengths: Tensor, count: int, permute: Tensor | None = None, new_lengths: Tensor | None = None, chosen: int = 0
    ) -> Tensor:
        offsets = new((count + 1,), _DENSE, dtype)
        span = (count // (tile * most_spans) + 1) * tile
        spans = count // span + 1
        if count <= most_reread:
            scan_lengths(spans, lengths, permute, offsets, offsets, new_lengths, count, chosen, span, 0)
        else:
            span_sums = new((spans,), _DENSE, dtype)
            sum_spans(spans - 1, lengths, permute, span_sums, count, chosen, span)
            scan_lengths(spans, lengths, permute, span_sums, offsets, new_lengths, count, chosen, span, 1)
        return offsets

    return scan


def build_offsets(problem: Problem, config: Config) -> Callable[..., Tensor]:
    return _build_scan(problem, config, problem.operand("lengths").dtype)


def build_permute(problem: Problem, config: Config) -> Callable[..., Permuted]:
    from halfwide.jagged.kernels import permute as kernels

    new = make_allocator(problem.device)
    by_feature = problem.operand("lengths").dims == 2
    length_type = problem.operand("lengths").dtype
    value_type = problem.operand("values").dtype
    span = configs.COPIED_BYTES // value_type.itemsize
    scan = _build_scan(problem, config, torch.int32)
    sum_features = _bind(kernels.sum_features, problem, TILE=config.lengths)
    copy_segments = _bind(kernels.copy_segments, problem, SPAN=span, TILE=config.values)

    def run(permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None, new_size: int) -> Permuted:
        chosen = permute.numel()
        if by_feature:
            segments, batch = lengths.shape
            new_lengths = new((chosen, batch), (batch, 1), length_type)
            sizes = new((chosen + segments,), _DENSE, torch.int32)
            sum_features(chosen + segments, lengths, permute, new_lengths, sizes, segments, chosen, batch)
            offsets = scan(sizes, chosen + segments)
        else:
            segments = lengths.numel()
            new_lengths = new((chosen,), _DENSE, length_type)
            offsets = scan(lengths, chosen + segments, permute, new_lengths, chosen)
        new_values = new((new_size,), _DENSE, value_type)
        new_weights = None if weights is None else new((new_size,), _DENSE, weights.dtype)
        levels = ceil_div(chosen.bit_length(), LEVEL_BITS)
        counts = segments, chosen, levels, values.numel(), new_size
        copy_segments(ceil_div(new_size, span), permute, offsets, values, weights, new_values, new_weights, *counts)
        return new_lengths, new_values, new_weights

    return run


def build_bucketize(problem: Problem, config: Config) -> Callable[..., Bucketized]:
    from halfwide.jagged.kernels import bucketize as kernels

    buckets = problem.buckets
    assert buckets is not None
    new = make_allocator(problem.device)
    length_type = problem.operand("lengths").dtype
    index_type = problem.operand("indices").dtype
    tile = config.values
    bins = max(4, 1 << (buckets.ranks - 1).bit_length())
    constants = {"KEEPS_INDICES": buckets.keeps_indices, "BUCKETS": buckets.ranks, "BINS": bins, "TILE": tile}
    scan = _build_scan(problem, config, torch.int32)
    count_buckets = _bind(kernels.count_buckets, problem, **constants)
    place_indices = _bind(kernels.place_indices, problem, **constants)

    def run(lengths: Tensor, indices: Tensor, block_sizes: Tensor, weights: Tensor | None) -> Bucketized:
        bags = lengths.numel()
        lookups = indices.numel()
        offsets = scan(lengths, bags)
        # Where most bags are empty, the work is in clearing their lengths.
        spans = min(ceil_div(max(lookups, bags), tile), configs.MOST_SPANS)
        span = ceil_div(lookups, spans * tile) * tile
        levels = ceil_div(bags.bit_length(), LEVEL_BITS)
        sizes = lookups, bags, bags // block_sizes.numel(), levels, span, spans

        counts = new((spans * bins,), _DENSE, torch.int32)
        new_lengths = new((buckets.ranks * bags,), _DENSE, length_type)
        count_buckets(spans, indices, offsets, block_sizes, counts, new_lengths, *sizes)

        new_indices = new((lookups,), _DENSE, index_type)
        new_weights = None if weights is None else new((lookups,), _DENSE, weights.dtype)
        positions = new((lookups,), _DENSE, index_type) if buckets.with_positions else None
        places = new((lookups,), _DENSE, index_type) if buckets.with_places else None
        results = new_lengths, new_indices, new_weights, positions, places
        place_indices(spans, indices, offsets, block_sizes, counts, weights, *results, *sizes)
        return results

    return run


def build_invert(problem: Problem, config: Config) -> Callable[..., Tensor]:
    from halfwide.jagged.kernels import permute as kernels

    new = make_allocator(problem.device)
    invert_order = _bind(kernels.invert_order, problem, TILE=config.values)

    def run(permute: Tensor, count: int) -> Tensor:
        inverse = new((count,), _DENSE, permute.dtype)
        invert_order(ceil_div(count, config.values), permute, inverse, count)
        return inverse

    return run


def build_columns(problem: Problem, config: Config) -> Callable[..., Tensor]:
    from halfwide.jagged.kernels import columns as kernels

    new = make_allocator(problem.device)
    gather_columns = _bind(kernels.gather_columns, problem, ROWS=configs.GATHERED_ROWS, TILE=config.columns)

    def run(matrix: Tensor, columns: Tensor) -> Tensor:
        rows, width = matrix.shape
        out = new((rows, width), (width, 1), matrix.dtype)
        programs = ceil_div(rows, configs.GATHERED_ROWS) * ceil_div(width, config.columns)
        gather_columns(programs, matrix, columns, out, rows, width)
        return out

    return run
