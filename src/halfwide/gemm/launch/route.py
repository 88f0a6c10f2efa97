"""The `triton` route of `mm`: its table of backends, and a plan's launcher."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.backends import triton_route
from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.dispatch.routes import Backend
from halfwide.dispatch.toolchain import interpreting
from halfwide.gemm import configs
from halfwide.gemm.launch import portable, sm90
from halfwide.gemm.problem import Launch, Problem, Request
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import refuse_grid, refuse_size, stride_arguments
from halfwide.tiling.operands import Matrix

MAX_DIMENSION = 2**31 - 2**12  # sizes and loop counters are 32-bit, with room to round up to a tile
REDUCE_BLOCK = 256  # small, so that a small result still spreads over the card

# A backend's `bind` gives a function of (a, b, out, bias, alpha, beta, scale, softcap).
Bind = Callable[[Problem, Config], Callable[..., None]]


def _refuse_portable(problem: Problem) -> str | None:
    config = configs.configure_portable(problem)
    return refuse_grid(problem.hardware, configs.tile_count(problem, config), config)


def _bind_split_k(bind: Bind, problem: Problem, config: Config) -> Callable[..., None]:
    """Multiply each chunk of K in its own program, then add the partial results in order."""
    from halfwide.gemm.kernels.portable import reduce_splits

    m, n = problem.m, problem.n
    splits = configs.split_count(problem, config)
    partials = Matrix(rows=splits * m, columns=n, row_stride=n, column_stride=1, dtype=torch.float32, aligned=True)
    new_partials = functools.partial(make_allocator(problem.device), (splits * m, n), (n, 1), torch.float32)
    multiply_splits = bind(replace(problem, out=partials, bias_stride=1), config)
    use_pdl = problem.hardware.has_wgmma and not interpreting()  # only Hopper has been timed with it
    fixed = {
        "M": m,
        "N": n,
        "splits": splits,
        **stride_arguments(out=problem.out),
        "bias_stride": problem.bias_stride,
        "BLOCK": REDUCE_BLOCK,
        "USE_PDL": use_pdl,
    }
    options = {"num_warps": 4, "enable_fp_fusion": False} | ({"launch_pdl": True} if use_pdl else {})
    reduce = make_launcher(reduce_splits, problem.device, fixed, options)
    programs = ceil_div(m * n, REDUCE_BLOCK)
    no_epilogue = None, 1.0, None, 1.0, None  # bias, alpha, beta, scale, softcap

    def multiply(a: Tensor, b: Tensor, *out_and_epilogue: Any) -> None:
        partials = new_partials()
        multiply_splits(a, b, partials, *no_epilogue)
        reduce(programs, partials, *out_and_epilogue)

    return multiply


def _build(bind: Bind, problem: Problem, config: Config) -> Launch:
    multiply = _bind_split_k(bind, problem, config) if config.split_k else bind(problem, config)
    m, n = problem.m, problem.n
    new_out = functools.partial(make_allocator(problem.device), (m, n), (max(n, 1), 1), problem.out.dtype)

    def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, request: Request) -> Tensor:
        if out is None:
            out = new_out()
        else:
            torch.autograd.graph.increment_version(out)  # autograd can't see a kernel's writes
        if m and n:
            multiply(a, b, out, bias, request.alpha, request.beta or None, request.scale, request.softcap)
        return out

    return launch


TRITON = triton_route(
    Backend(
        name="sm90",
        refuse=configs.refuse_sm90_kernel,
        loses=configs.sm90_loses,
        configure=configs.configure_sm90,
        alternatives=configs.sm90_alternatives,
        build=functools.partial(_build, sm90.bind),
    ),
    Backend(
        name="portable",
        refuse=_refuse_portable,
        configure=configs.configure_portable,
        alternatives=configs.portable_alternatives,
        build=functools.partial(_build, portable.bind),
    ),
    refuse=lambda problem: refuse_size(MAX_DIMENSION, problem.m, problem.n, problem.k),
)
