"""Launching the forward pass, and the gradient of the per-sample weights."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator, make_scratch
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.batch import Batch, blocks
from halfwide.embedding.bounds import Faults
from halfwide.embedding.configs import ForwardConfig
from halfwide.embedding.launch import update
from halfwide.embedding.launch.cache import make_finder
from halfwide.embedding.launch.common import Launch, launcher, side_filter
from halfwide.embedding.launch.listing import make_lister, make_repairer
from halfwide.embedding.launch.sorting import make_sort
from halfwide.embedding.optimizers import Rule
from halfwide.embedding.problem import Host, Inputs, Lookups, Problem, Result, SampleInputs

_LOOKUP_BYTES = 32  # a key, a source and a scale, and the merge sort's pair, key and position
_BUFFERS = 16

Sides = tuple[tuple[Tensor | None, ...], ...]  # for the device and for the host: the tables, the lines, the slots


def _sides(weights: Tensor, host: Host | None, slots: Tensor | None) -> Sides:
    if host is None:
        return ((weights, None, None),)
    return (weights, None, None), (host.weights, host.cache and host.cache.lines, slots)


def _bag_walker(kernel: Any, problem: Problem, config: ForwardConfig) -> Launch:
    """Launch a kernel that goes through every bag, once for each group of widths on each side."""
    import triton.language as tl

    layout, first_entry, launches = problem.layout, 0, []
    key = tl.int32 if layout.key_dtype == torch.int32 else tl.int64
    fixed: dict[str, Any] = {"VECTOR": layout.vector, "MEAN": layout.pooling == "mean", "KEY": key}
    for group in config.groups:
        # The kernel doesn't read the last count of features, which would only multiply its binaries.
        tiles = *group.tiles[:-1], replace(group.tiles[-1], features=0)
        own: dict[str, Any] = fixed | {"first_entry": first_entry, "TILES": tiles, "most_programs": group.most_programs}
        launch = launcher(kernel, problem, group.threads, registers=group.registers, **own)
        launches.append((launch, group.tiles, group.on_host))
        first_entry += sum(tile.features for tile in group.tiles)

    @functools.lru_cache(maxsize=16)
    def grids(size: int) -> list[tuple[Launch, int, bool]]:
        return [
            (launch, sum(tile.features * tile.slices * ceil_div(size, tile.bags) for tile in tiles), on_host)
            for launch, tiles, on_host in launches
        ]

    def walk(batch: Batch, sides: Sides, *arguments: Any) -> None:
        for launch, programs, on_host in grids(batch.size):
            launch(batch.ranks * programs, *sides[on_host], *arguments, batch.size, batch.ranks)

    return walk


def _copier(problem: Problem, config: ForwardConfig) -> Callable[[Sides, Tensor, Tensor, Tensor], None]:
    from halfwide.embedding.kernels.forward import copy_rows

    layout, launches = problem.layout, []
    for group in config.groups:
        tile = group.tiles[0]
        sizes: dict[str, Any] = {
            "WIDTH": layout.widths[0],
            "BLOCK": tile.block,
            "ROWS": tile.bags,
            "VECTOR": layout.vector,
        }
        launch = launcher(copy_rows, problem, group.threads, ON_HOST=side_filter(layout, group.on_host), **sizes)
        launches.append((launch, tile.bags, group.on_host))

    def copy(sides: Sides, keys: Tensor, out: Tensor, directory: Tensor) -> None:
        for launch, rows, on_host in launches:
            launch(ceil_div(keys.numel(), rows), *sides[on_host], keys, out, directory, keys.numel())

    return copy


def build_forward(problem: Problem, config: ForwardConfig) -> Callable[..., Result]:
    from halfwide.embedding.kernels.forward import pool_bags

    layout, training, pooled = problem.layout, problem.training, problem.layout.pooling != "none"
    repaired, list_all, sort = make_repairer(problem), make_lister(problem), make_sort(problem, config.sort)
    pool, copy = _bag_walker(pool_bags, problem, config), _copier(problem, config)
    find, new_tensor = make_finder(problem, counts=True), make_allocator(problem.device)
    scratch = make_scratch(problem.device) if config.sort == "merge" else None
    update_bytes, update_bytes_each = update.scratch_bytes(problem)

    def forward(inputs: Inputs, batch: Batch, faults: Faults, bring_in: Callable[[Tensor], None] | None) -> Result:
        directory, each = inputs.directory, (batch.lookups,)
        indices, variable = inputs.indices.contiguous(), blocks(layout, batch, problem.device)
        sample_weights = None if inputs.sample_weights is None else inputs.sample_weights.contiguous()
        lookups = slots = None
        shared = None
        if scratch and inputs.private:
            size = (_LOOKUP_BYTES + update_bytes_each) * batch.lookups + 4 * batch.bags + update_bytes
            shared = scratch(size, _BUFFERS + update.BUFFERS)
        new = shared or new_tensor
        offsets, rate, halt = repaired(inputs, batch, faults, new)
        reports = faults.total, faults.alarm
        if training or not pooled or layout.cache:
            keys = new(each, (1,), layout.key_dtype)
            sources = new(each, (1,), batch.source_dtype) if training else None
            scaled = training and (sample_weights is not None or layout.pooling == "mean")
            scales = new(each, (1,), torch.float32) if scaled else None
            list_all(
                batch, indices, offsets, sample_weights, keys, sources, scales, *reports, halt, directory, variable
            )
            reports = None, None  # the faults have been counted
            if sources is not None:  # now, while the keys are in L2
                lookups = Lookups(*sort(keys, new), sources, scales, rate, halt)
            if bring_in is not None:
                bring_in(lookups.sorted_keys if lookups else sort(keys, new)[0])
            slots = find(inputs.host, directory, keys)
        out = new_tensor(batch.out_shape, (*batch.out_shape[1:], 1), layout.out_dtype)
        sides = _sides(inputs.weights, inputs.host, slots)
        if pooled:
            pool(batch, sides, indices, offsets, sample_weights, out, *reports, directory, variable)
        else:
            copy(sides, keys, out, directory)
        return Result(out, lookups, keys, offsets, shared) if training else Result(out)

    return forward


def build_sample_grad(problem: Problem, config: ForwardConfig) -> Callable[..., Tensor]:
    from halfwide.embedding.kernels.forward import dot_bags

    walk, find = _bag_walker(dot_bags, problem, config), make_finder(problem)

    def sample_grad(inputs: SampleInputs, batch: Batch, rule: Rule) -> Tensor:
        weights, host, directory, values, keys, offsets = inputs
        dots = torch.zeros(batch.lookups, dtype=torch.float32, device=problem.device)
        variable, sides = (
            blocks(problem.layout, batch, problem.device),
            _sides(weights, host, find(host, directory, keys)),
        )
        walk(batch, sides, keys, offsets, values, dots, rule.max_gradient, directory, variable)
        return dots

    return sample_grad
