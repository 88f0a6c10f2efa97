"""The `triton` route of the grouped GEMMs: its table of backends, and a plan's launcher."""

import functools

import torch
from torch import Tensor

from halfwide.dispatch.backends import triton_route
from halfwide.dispatch.buffers import upload
from halfwide.dispatch.routes import Backend
from halfwide.grouped import alternatives, configs
from halfwide.grouped.configs import SplitKConfig
from halfwide.grouped.launch import portable, sm90, split_k
from halfwide.grouped.problem import Bind, Launch, Matrices, Problem
from halfwide.grouped.sizes import Sizes
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import refuse_grid, refuse_size

MAX_DIMENSION = 2**30  # sizes and loop counters are 32-bit, with room to round up to a tile


def _refuse_tiles(problem: Problem, config: Config) -> str | None:
    """A persistent kernel has a small grid, but counts its tiles in 32 bits too."""
    return refuse_grid(problem.hardware, configs.most_tiles(configs.oriented(problem), config, problem.x.rows), config)


def _build(bind: Bind, problem: Problem, config: Config, dynamic_wgrad: bool = False) -> Launch:
    """`dynamic_wgrad` says that the backend's weight gradient draws its tiles from a counter."""
    oriented = configs.oriented(problem)
    needs_counter = dynamic_wgrad and problem.wgrad
    is_mixed = problem.experts.mixed
    stride_order = -1 if oriented.transposed else 1
    kernel = split_k.bind(oriented, config, bind) if isinstance(config, SplitKConfig) else bind(oriented, config)

    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        # What the host knows goes over in one copy: the matrices' addresses, the sizes, and the tile counter's zero.
        values: list[int] = []
        if isinstance(matrices, Tensor):
            base = matrices
        else:
            values += map(Tensor.data_ptr, matrices)
            base = matrices[values.index(min(values))]
            if is_mixed:
                values += [stride for member in matrices for stride in member.stride()[::stride_order]]
        sizes_start = len(values)
        values += () if isinstance(sizes, Tensor) else sizes
        addresses = tile_counter = None
        if values:
            uploaded = upload(values + [0] * needs_counter, problem.device)
            addresses = uploaded if sizes_start else None
            sizes = sizes if isinstance(sizes, Tensor) else uploaded[sizes_start:]
            tile_counter = uploaded[-1:] if needs_counter else None
        elif needs_counter:
            tile_counter = torch.zeros(1, dtype=torch.int64, device=problem.device)
        kernel(*((x, y) if oriented is problem else (y, x)), base, addresses, sizes, bias, tile_counter)

    return launch


TRITON = triton_route(
    Backend(
        name="sm90",
        refuse=lambda p: configs.refuse_sm90_kernels(p) or _refuse_tiles(p, configs.configure_sm90(p)),
        configure=configs.configure_sm90,
        alternatives=alternatives.for_sm90,
        build=functools.partial(_build, sm90.bind, dynamic_wgrad=True),
    ),
    Backend(
        name="portable",
        refuse=lambda p: _refuse_tiles(p, configs.configure_portable(p)),
        configure=configs.configure_portable,
        alternatives=alternatives.for_portable,
        build=functools.partial(_build, portable.bind),
    ),
    refuse=lambda problem: refuse_size(MAX_DIMENSION, problem.x.rows, problem.x.columns, problem.y.columns),
)
