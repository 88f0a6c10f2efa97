"""Launching the kernels that are no GEMM. Every backend has the same ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.grouped.launch.portable import Flags, lanes_for
from halfwide.moe.launch.common import layer_of
from halfwide.moe.problem import Problem, routing_length
from halfwide.tiling.operands import rounded_rows

THREADS = 128
_SHORT_CHUNK, _LONG_CHUNK = 128, 512  # slots that a program sorts at once
_MAX_SPANS = 256  # each reads the histograms of all
_WIDEST_BLOCK = 1024  # columns of a token for one program: 16 bytes for each thread
_GRADIENT_BLOCK_M, _GRADIENT_BLOCK_N = 64, 64


def _bind(kernel: Any, problem: Problem, threads: int, **fixed: Any) -> Callable[..., None]:
    layer = layer_of(problem)
    fixed |= {"LAYER": layer, "FLAGS": Flags(layer.experts, lanes_for(layer.experts), sizes_stride=1)}
    options = {"num_warps": max(threads // problem.hardware.wave_size, 1)}
    return make_launcher(kernel, problem.device, fixed, options)


def bind_routing(problem: Problem) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Gives a function from the ids and their weights to a new routing."""
    from halfwide.moe.kernels.routing import count_slots, place_slots

    experts = problem.gate_up.count
    chunk = _SHORT_CHUNK if problem.rows <= _SHORT_CHUNK else _LONG_CHUNK
    threads = THREADS if chunk == _SHORT_CHUNK else 2 * THREADS
    bins = max(lanes_for(experts), problem.hardware.wave_size)
    count = _bind(count_slots, problem, threads, CHUNK=chunk, BINS=bins)
    place = _bind(place_slots, problem, threads, CHUNK=chunk, BINS=bins)
    has_one_chunk = problem.rows <= chunk
    new = make_allocator(problem.device)

    def route(ids: Tensor, weights: Tensor | None) -> Tensor:
        slots = ids.numel()
        routing = new((routing_length(slots, experts),), (1,), torch.int32)
        if has_one_chunk:
            place(1, ids, weights, None, routing, slots, 1)
            return routing
        chunks = ceil_div(slots, chunk * _MAX_SPANS)  # of one span
        spans = ceil_div(slots, chunk * chunks)
        histograms = new((spans * bins,), (1,), torch.int32)
        count(spans, ids, histograms, slots, chunks)
        place(spans, ids, weights, histograms, routing, slots, chunks)
        return routing

    return route


def token_blocks(width: int) -> tuple[int, int]:
    """How many programs share a token, and the columns of each."""
    block_n = min(rounded_rows(width) or 1, _WIDEST_BLOCK)
    return ceil_div(width, block_n), block_n


def bind_by_token(kernel: Any, problem: Problem, width: int) -> Callable[[int, Tensor, Tensor, Tensor, int], None]:
    """For `spread_tokens` and `sum_slots`. Gives a function of the count of tokens, and the kernel's arguments."""
    blocks, block_n = token_blocks(width)
    launch = _bind(kernel, problem, block_n // 8, WIDTH=width, BLOCK_N=block_n)
    return lambda tokens, source, out, routing, slots: launch(tokens * blocks, source, out, routing, slots)


def bind_router_gradient(problem: Problem, dots: int) -> Callable[..., None]:
    """Gives a function of the kernel's arguments up to `slots`."""
    from halfwide.moe.kernels.rows import router_gradient

    blocks = {"BLOCK_M": _GRADIENT_BLOCK_M, "BLOCK_N": _GRADIENT_BLOCK_N}
    launch = _bind(router_gradient, problem, THREADS, WIDTH=problem.down.matrix.rows, DOTS=dots, **blocks)
    experts = problem.gate_up.count
    return lambda *arguments: launch(ceil_div(arguments[-1], _GRADIENT_BLOCK_M) + experts, *arguments)


def bind_bias_gradient(problem: Problem, width: int, by_token: bool) -> Callable[..., None]:
    """Gives a function of the kernel's arguments up to `slots`."""
    from halfwide.moe.kernels.rows import bias_gradient

    blocks = {"BLOCK_M": _GRADIENT_BLOCK_M, "BLOCK_N": _GRADIENT_BLOCK_N}
    launch = _bind(bias_gradient, problem, THREADS, WIDTH=width, BY_TOKEN=by_token, **blocks)
    programs = problem.gate_up.count * ceil_div(width, _GRADIENT_BLOCK_N)
    return lambda *arguments: launch(programs, *arguments)
