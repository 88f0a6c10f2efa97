"""What the route refuses, and a plan's launcher."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.toolchain import probe_triton, refuse_triton
from halfwide.head import configs
from halfwide.head.launch import portable, sm90, tokens
from halfwide.head.problem import KEPT_LIFT, LINE, Block, Chunk, Kept, Problem, Request, Steps
from halfwide.tiling.configs import Config
from halfwide.tiling.operands import Matrix, matrix_of, rounded_rows

_JOIN_BLOCK, _RECALL_ROWS = 256, 32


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
        gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, gain: Any, accumulate: bool = True, spare: Any = None
    ) -> None:
        to_classes = spare is None
        kind = _layout(b), _layout(out), to_classes, accumulate
        if (key := (kind, gain is None)) not in bound:
            config = configs.for_product(problem.hardware, *kind[:3])
            bind = sm90.bind_product if config.backend == "sm90" else portable.bind_product
            bound[key] = bind(problem, config, *kind)
        bound[key](gradient, b, out, live, gain, spare)

    return multiply


def build(problem: Problem, config: Config) -> Steps:
    from halfwide.head.kernels.portable import join_tiles, recall_gradient

    form, multiply, new = _form(problem), _products(problem), make_allocator(problem.device)
    fixed: dict[str, Any] = {"WIDTH": config.block_n, "BLOCK": _JOIN_BLOCK, "BLOCK_M": _RECALL_ROWS, "FORM": form}
    join, recall = (tokens.small_launcher(kernel, problem, **fixed) for kernel in (join_tiles, recall_gradient))

    @functools.cache
    def bind_logits(rank: int) -> Callable[..., None]:
        bind = sm90.bind_logits if config.backend == "sm90" else portable.bind_logits
        return bind(problem, config, form, rank)

    def make_logits(block: Block, chunk: Chunk, request: Request, out: Tensor | None, *results: Tensor | None) -> None:
        operands = block.hidden, chunk.weight, block.low, chunk.up, out, chunk.bias, block.targets, block.table
        numbers = request.scale, request.softcap, block.hidden.shape[0], chunk.weight.shape[0], chunk.first
        bind_logits(0 if block.low is None else block.low.shape[1])(*operands, block.live, *results, *numbers)

    def sums(block: Block, chunk: Chunk, request: Request, kept: Kept | None, out: Tensor) -> None:
        rows, classes = block.hidden.shape[0], chunk.weight.shape[0]
        partial = new((rows * ceil_div(classes, config.block_n) * form.fields,), (1,), torch.float32)
        chosen = new((rows,), (1,), torch.float32)
        make_logits(block, chunk, request, kept and kept.exponentials, partial, chosen, kept and kept.tops)
        join(rows, partial, chosen, block.order, block.targets, block.table, block.live, out, classes, chunk.first)

    def gradient(block: Block, chunk: Chunk, request: Request, kept: Kept | None, out: Tensor) -> None:
        if kept is None:
            return make_logits(block, chunk, request, out, None, None, None)
        rows, classes = block.hidden.shape[0], chunk.weight.shape[0]
        numbers = request.softcap, rows, classes, chunk.first, out.stride(0), kept.exponentials.stride(0)
        programs = ceil_div(rows, _RECALL_ROWS) * ceil_div(classes, LINE)
        return recall(programs, *kept, out, block.targets, block.table, block.live, *numbers)

    def add_to_tokens(gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, spare: Tensor) -> None:
        multiply(gradient, b, out, live, None, spare=spare)

    spare = configs.spare_elements(problem.hardware)
    return Steps(tokens.build(problem), sums, gradient, add_to_tokens, multiply, overwrites_kept=True, spare=spare)
