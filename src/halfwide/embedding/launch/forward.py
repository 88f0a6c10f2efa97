"""Launching the forward pass, and the gradient of the per-sample weights."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import streams
from halfwide.dispatch.buffers import make_allocator, make_scratch, recorders
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.batch import Batch, variable_batch
from halfwide.embedding.bounds import Faults
from halfwide.embedding.configs.forward import ForwardConfig
from halfwide.embedding.launch import update
from halfwide.embedding.launch.cache import make_line_finder
from halfwide.embedding.launch.common import Binder, Launch, side_filter
from halfwide.embedding.launch.listing import make_lister, make_repairer
from halfwide.embedding.launch.sorting import Unsorted, make_sort
from halfwide.embedding.optimizers import Rule
from halfwide.embedding.problem import HostTables, Inputs, Lookups, Problem, Result, SampleInputs

_LOOKUP_BYTES = 32  # of scratch: a key, a source and a scale, and the merge sort's pair, key and position
_BUFFERS = 16

Sides = tuple[tuple[Tensor | None, ...], ...]  # the kernels' first arguments, by `on_host`: weights, lines, line ids


def _sides(weights: Tensor, host: HostTables | None, line_ids: Tensor | None) -> Sides:
    if host is None:
        return ((weights, None, None),)
    return (weights, None, None), (host.weights, host.cache and host.cache.lines, line_ids)


def _bind_over_bags(kernel: Any, bind: Binder, config: ForwardConfig) -> Launch:
    """Launch a kernel that goes through every bag, once for each group of widths on each side."""
    import triton.language as tl

    layout = bind.problem.layout
    key = tl.int32 if layout.key_dtype == torch.int32 else tl.int64
    first_entry = 0
    launches: list[tuple[Launch, Any, bool]] = []
    for group in config.groups:
        # The kernel doesn't read the last tile's count of features, which would only multiply its binaries.
        *others, last = group.tiles
        tiles = *others, replace(last, features=0)
        after_sort = config.sort == "merge" and not (layout.cache or launches)
        constants = {"TILES": tiles, "VECTOR": layout.vector, "KEY": key, "AFTER_SORT": after_sort}
        launch = bind.for_group(kernel, group, first_entry=first_entry, **constants)
        launches.append((launch, group.tiles, group.on_host))
        first_entry += sum(tile.features for tile in group.tiles)

    @functools.lru_cache(maxsize=16)
    def grids(size: int) -> list[tuple[Launch, int, bool]]:
        return [
            (launch, sum(tile.features * tile.slices * ceil_div(size, tile.bags) for tile in tiles), on_host)
            for launch, tiles, on_host in launches
        ]

    def launch_groups(batch: Batch, sides: Sides, *arguments: Any) -> None:
        for launch, programs, on_host in grids(batch.size):
            launch(batch.ranks * programs, *sides[on_host], *arguments, batch.size, batch.ranks)

    return launch_groups


def _bind_copy(bind: Binder, config: ForwardConfig) -> Callable[[Batch, Sides, Tensor, Tensor, Tensor], None]:
    from halfwide.embedding.kernels.forward import copy_rows

    layout = bind.problem.layout
    launches = []
    for group in config.groups:
        (tile,) = group.tiles
        sizes: dict[str, Any] = {"WIDTH": layout.widths[0], "BLOCK_D": tile.block_d, "ROWS": tile.bags}
        launch = bind(
            copy_rows, group.threads, ON_HOST=side_filter(layout, group.on_host), VECTOR=layout.vector, **sizes
        )
        launches.append((launch, tile.bags, group.on_host))

    def copy(batch: Batch, sides: Sides, keys: Tensor, out: Tensor, metadata: Tensor) -> None:
        for launch, rows, on_host in launches:
            launch(ceil_div(batch.lookups, rows), *sides[on_host], keys, out, metadata, batch.lookups)

    return copy


def build_forward(problem: Problem, config: ForwardConfig) -> Callable[..., Result]:
    from halfwide.embedding.kernels.forward import pool_bags

    layout, training, pooled = problem.layout, problem.training, problem.layout.pooling != "none"
    bind = Binder(problem, config.backend)
    repair, list_lookups, sort = make_repairer(bind), make_lister(bind), make_sort(bind, config.sort, config.overlaps)
    pool_or_copy: Launch = _bind_over_bags(pool_bags, bind, config) if pooled else _bind_copy(bind, config)
    find_lines = make_line_finder(bind, counts=True)
    new_tensor = make_allocator(problem.device)
    scratch = make_scratch(problem.device) if config.sort == "merge" else None
    update_bytes, update_bytes_each = update.scratch_bytes(problem, config.backend)

    def forward(inputs: Inputs, batch: Batch, faults: Faults, bring_in: Callable[[Tensor], None] | None) -> Result:
        """`bring_in` takes the sorted keys, and brings their rows into the cache."""
        metadata, each = inputs.metadata, (batch.lookups,)
        indices = inputs.indices.contiguous()
        variable = variable_batch(layout, batch, problem.device)
        sample_weights = None if inputs.sample_weights is None else inputs.sample_weights.contiguous()
        lookups = line_ids = shared = sorting = None
        if scratch and inputs.private and not recorders:  # one allocation serves this pass and the update
            size = (_LOOKUP_BYTES + update_bytes_each) * batch.lookups + 4 * batch.bags + update_bytes
            shared = scratch(size, _BUFFERS + update.BUFFERS)
        new = shared or new_tensor
        offsets, rate, halt = repair(inputs, batch, faults, new)
        reports = faults.total, faults.alarm
        if training or not pooled or layout.cache:
            keys = new(each, (1,), layout.key_dtype)
            sources = new(each, (1,), batch.source_dtype) if training else None
            scaled = training and (sample_weights is not None or layout.pooling == "mean")
            scales = new(each, (1,), torch.float32) if scaled else None
            list_lookups(
                batch, indices, offsets, sample_weights, keys, sources, scales, *reports, halt, metadata, variable
            )
            reports = None, None  # the faults have been counted
            if training or bring_in is not None:
                # The update is spared a gather if the sort takes the sources along.
                carries = inputs.private and not scaled and batch.source_dtype == torch.int32
                sorting = sort(Unsorted(keys, batch, offsets, variable, metadata, sources if carries else None), new)
                if not config.overlaps:  # now, while the keys are in L2
                    sorting.run()
                if sources is not None:
                    lookups = Lookups(sorting.keys, sorting.order, sources, scales, rate, halt)  # type: ignore[arg-type]
                if bring_in is not None:
                    bring_in(sorting.keys)
            line_ids = find_lines(inputs.host, metadata, keys)
        out = new_tensor(batch.out_shape, (*batch.out_shape[1:], 1), layout.out_dtype)
        sides = _sides(inputs.weights, inputs.host, line_ids)
        read = (
            (indices, offsets, sample_weights, out, *reports, metadata, variable) if pooled else (keys, out, metadata)
        )
        if sorting and config.overlaps:
            streams.overlap(problem.device, sorting.run, functools.partial(pool_or_copy, batch, sides, *read))
        else:
            pool_or_copy(batch, sides, *read)
        return Result(out, lookups, keys, offsets, shared) if training else Result(out)

    return forward


def build_sample_grad(problem: Problem, config: ForwardConfig) -> Callable[..., Tensor]:
    from halfwide.embedding.kernels.forward import dot_bags

    bind = Binder(problem, config.backend)
    launch, find_lines = _bind_over_bags(dot_bags, bind, config), make_line_finder(bind)

    def sample_grad(inputs: SampleInputs, batch: Batch, rule: Rule) -> Tensor:
        weights, host, metadata, values, keys, offsets = inputs
        dots = torch.zeros(batch.lookups, dtype=torch.float32, device=problem.device)
        variable = variable_batch(problem.layout, batch, problem.device)
        sides = _sides(weights, host, find_lines(host, metadata, keys))
        launch(batch, sides, keys, offsets, values, dots, rule.max_gradient, metadata, variable)
        return dots

    return sample_grad
