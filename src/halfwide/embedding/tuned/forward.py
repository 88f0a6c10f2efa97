"""Launching the forward pass, and the gradient of the per-sample weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.batch import Batch, blocks
from halfwide.embedding.optimizers import Rule
from halfwide.embedding.problem import Inputs, Lookups, Problem, Result
from halfwide.embedding.tuned import configs
from halfwide.embedding.tuned.configs import ForwardConfig
from halfwide.embedding.tuned.launching import Launch, launcher
from halfwide.embedding.tuned.sorting import make_sort

SPAN = 2048  # offsets that one program repairs
FEW_SPANS = 4  # up to here each program reads all earlier offsets, which saves a launch
LISTED = 256  # lookups that a program lists at a time


def _bag_walker(kernel: Any, problem: Problem, config: ForwardConfig) -> Launch:
    """Launch a kernel that goes through every bag, once for each group of widths."""
    import triton.language as tl

    layout, first_entry, launches = problem.layout, 0, []
    key = tl.int32 if layout.key_dtype == torch.int32 else tl.int64
    fixed: dict[str, Any] = {"VECTOR": layout.vector, "MEAN": layout.pooling == "mean", "KEY": key}
    for group in config.groups:
        # The kernel doesn't read the last count of features, which would only multiply its binaries.
        tiles = *group.tiles[:-1], replace(group.tiles[-1], features=0)
        own: dict[str, Any] = fixed | {"first_entry": first_entry, "TILES": tiles}
        launch = launcher(kernel, problem, group.threads, registers=config.registers, **own)
        launches.append((launch, group.tiles))
        first_entry += sum(tile.features for tile in group.tiles)

    def walk(batch: Batch, *arguments: Any) -> None:
        for launch, tiles in launches:
            programs = batch.ranks * sum(tile.features * ceil_div(batch.size, tile.bags) for tile in tiles)
            launch(programs, *arguments, batch.size, batch.ranks)

    return walk


def _offset_repairer(problem: Problem) -> Callable[[Inputs, Batch, Tensor | None], tuple[Tensor, Tensor | None]]:
    from halfwide.embedding.kernels.offsets import repair_offsets, span_maxima

    find_maxima, repair = (launcher(kernel, problem, 512, SPAN=SPAN) for kernel in (span_maxima, repair_offsets))
    new = make_allocator(problem.device)

    def repaired(inputs: Inputs, batch: Batch, faults: Tensor | None) -> tuple[Tensor, Tensor | None]:
        given, spans = inputs.offsets.contiguous(), batch.bags // SPAN + 1
        offsets, maxima, per_span = new((batch.bags + 1,), (1,), torch.int32), given, SPAN
        if spans > FEW_SPANS:
            maxima, per_span = new((spans,), (1,), given.dtype), 1
            find_maxima(spans - 1, given, maxima, batch.lookups)
        rate = None if inputs.learning_rate is None else new((), (), torch.float32)
        repair(spans, given, offsets, maxima, faults, inputs.learning_rate, rate, per_span, batch.bags, batch.lookups)
        return offsets, rate

    return repaired


def _lister(problem: Problem) -> Launch:
    from halfwide.embedding.kernels.lookups import list_lookups

    launch = launcher(list_lookups, problem, 128, POOLING=problem.layout.pooling, CHUNK=LISTED)
    features, share = len(problem.layout.features), LISTED if configs.is_small(problem) else 4 * LISTED

    def list_all(batch: Batch, *arguments: Any) -> None:
        # A program takes 2^levels bags, which hold about its share of lookups.
        levels = min(8, (share * batch.bags // (batch.lookups + 1) | 1).bit_length() - 1)
        launch(
            features * batch.ranks * ceil_div(batch.size, 2**levels) + 1, *arguments, levels, batch.size, batch.ranks
        )

    return list_all


def build_forward(problem: Problem, config: ForwardConfig) -> Callable[..., Result]:
    from halfwide.embedding.kernels.forward import copy_rows, pool_bags

    layout, training, pooled = problem.layout, problem.training, problem.layout.pooling != "none"
    repaired, list_all, sort = _offset_repairer(problem), _lister(problem), make_sort(problem, config.sort)
    pool, new = _bag_walker(pool_bags, problem, config), make_allocator(problem.device)
    threads, tile = config.groups[0].threads, config.groups[0].tiles[0]
    copy = launcher(copy_rows, problem, threads, WIDTH=layout.widths[0], BLOCK=tile.block, ROWS=tile.bags)

    def forward(inputs: Inputs, batch: Batch, faults: Tensor | None) -> Result:
        weights, directory, each = inputs.weights, inputs.directory, (batch.lookups,)
        indices, variable = inputs.indices.contiguous(), blocks(layout, batch, problem.device)
        sample_weights = None if inputs.sample_weights is None else inputs.sample_weights.contiguous()
        out, lookups = new(batch.out_shape, (*batch.out_shape[1:], 1), layout.out_dtype), None
        offsets, rate = repaired(inputs, batch, faults)
        if training or not pooled:
            keys = new(each, (1,), layout.key_dtype)
            sources = new(each, (1,), batch.source_dtype) if training else None
            scales = new(each, (1,), torch.float32) if sample_weights is not None or layout.pooling == "mean" else None
            list_all(batch, indices, offsets, sample_weights, keys, sources, scales, faults, directory, variable)
            faults = None  # they have been counted
            if sources is not None:  # now, while the keys are in L2
                lookups = Lookups(*sort(keys), sources, scales, rate)
        if pooled:
            pool(batch, weights, indices, offsets, sample_weights, out, faults, directory, variable)
        else:
            copy(ceil_div(batch.lookups, tile.bags), weights, keys, out, batch.lookups)
        return Result(out, lookups, keys, offsets) if training else Result(out)

    return forward


def build_sample_grad(problem: Problem, config: ForwardConfig) -> Callable[..., Tensor]:
    from halfwide.embedding.kernels.forward import dot_bags

    walk = _bag_walker(dot_bags, problem, config)

    def sample_grad(
        weights: Tensor, directory: Tensor, values: Tensor, keys: Tensor, offsets: Tensor, batch: Batch, rule: Rule
    ) -> Tensor:
        dots = torch.zeros(batch.lookups, dtype=torch.float32, device=problem.device)
        variable = blocks(problem.layout, batch, problem.device)
        walk(batch, weights, keys, offsets, values, dots, rule.max_gradient, directory, variable)
        return dots

    return sample_grad
