"""What the route refuses, and a plan's launcher."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.dispatch.toolchain import probe_triton, refuse_triton
from halfwide.gemm.problem import Matrix, matrix_of, rounded_rows
from halfwide.gemm.tiles import Config
from halfwide.head import configs, statistics
from halfwide.head.launch import hopper, portable
from halfwide.head.problem import KEPT_LIFT, LINE, Block, Chunk, Kept, Problem, Request, Steps

_THREADS, _JOIN_BLOCK, _RECALL_ROWS = 128, 256, 32  # of the two kernels that multiply nothing


@dataclass(frozen=True)
class Form:
    """What the kernels know at compile time of how logits are made, and of what is wanted of them."""

    backward: bool
    biased: bool
    scaled: bool
    capped: bool
    low_cap: bool
    entropy: int
    mean_logprob: bool
    log_collision: bool
    keeps: bool
    lift: int
    fields: int  # sums for each token and tile


def refuse(problem: Problem) -> str | None:
    return refuse_triton(problem.hardware, problem.device)


def probe(problem: Problem) -> str | None:
    return probe_triton(problem.hardware, problem.device.type)


def _form(problem: Problem) -> Form:
    asked = problem.entropy, problem.mean_logprob, problem.log_collision
    made = problem.backward, problem.biased, problem.scaled and not problem.capped, problem.capped, problem.low_cap
    lift = int(KEPT_LIFT[problem.weight.dtype])
    return Form(*made, int(asked[0]), *asked[1:], problem.keeps, lift, 2 + sum(asked))


def _layout(tensor: Tensor) -> Matrix:
    """For all pieces that are cut from the same matrix, and are about as long."""
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    return Matrix(rounded_rows(rows), columns, row_stride, column_stride, tensor.dtype, matrix_of(tensor).aligned)


def _products(problem: Problem) -> Callable[..., None]:
    """Which products a pass needs, and into what, shows only as it runs. Each kind is bound when it first comes."""
    bound: dict[Hashable, Callable[..., None]] = {}

    def multiply(
        to_classes: bool,
        gradient: Tensor,
        b: Tensor,
        out: Tensor,
        live: Tensor,
        gain: Any = None,
        accumulate: bool = True,
    ) -> None:
        kind = _layout(b), _layout(out), to_classes, accumulate
        if (key := (kind, gain is None)) not in bound:
            config = configs.for_product(problem.hardware, kind[1].rows, *kind[:2])
            bind = hopper.bind_product if config.kernel == "hopper" else portable.bind_product
            bound[key] = bind(problem, config, *kind)
        bound[key](gradient, b, out, live, gain)

    return multiply


def build(problem: Problem, config: Config) -> Steps:
    from halfwide.head.kernels.portable import join_tiles, recall_gradient

    form, device, multiply = _form(problem), problem.device, _products(problem)
    options = {"num_warps": _THREADS // problem.hardware.wave_size, "enable_fp_fusion": False}
    fixed = {"WIDTH": config.block_n, "BLOCK": _JOIN_BLOCK, "BLOCK_M": _RECALL_ROWS, "FORM": form}
    join = make_launcher(join_tiles, device, fixed, options)
    recall = make_launcher(recall_gradient, device, fixed, options)

    @functools.cache
    def bind_logits(rank: int) -> Callable[..., None]:
        bind = hopper.bind_logits if config.kernel == "hopper" else portable.bind_logits
        return bind(problem, config, form, rank)

    def make_logits(block: Block, chunk: Chunk, request: Request, out: Tensor | None, *results: Tensor | None) -> None:
        operands = block.hidden, chunk.weight, block.low, chunk.up, out, chunk.bias, block.targets, block.table
        numbers = request.scale, request.softcap, len(block.hidden), len(chunk.weight), chunk.first
        bind_logits(0 if block.low is None else block.low.shape[1])(*operands, block.live, *results, *numbers)

    def sums(block: Block, chunk: Chunk, request: Request, kept: Kept | None) -> Tensor:
        tokens, classes = len(block.hidden), len(chunk.weight)
        found = statistics.of_nothing(tokens, device)
        partial = torch.empty(
            tokens, ceil_div(classes, config.block_n), form.fields, dtype=torch.float32, device=device
        )
        make_logits(block, chunk, request, kept and kept.exponentials, partial, found, kept and kept.tops)
        join(tokens, partial, block.table, block.live, found, classes)
        return found

    def gradient(block: Block, chunk: Chunk, request: Request, kept: Kept | None, out: Tensor) -> None:
        if kept is None:
            return make_logits(block, chunk, request, out, None, None, None)
        tokens, classes = len(block.hidden), len(chunk.weight)
        numbers = request.softcap, tokens, classes, chunk.first, out.stride(0), kept.exponentials.stride(0)
        programs = ceil_div(tokens, _RECALL_ROWS) * ceil_div(classes, LINE)
        return recall(programs, *kept, out, block.targets, block.table, block.live, *numbers)

    return Steps(
        sums, gradient, functools.partial(multiply, False), functools.partial(multiply, True), overwrites_kept=True
    )
