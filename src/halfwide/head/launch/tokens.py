"""Launching the kernels that go token by token."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.head import tokens as plain
from halfwide.head.problem import Packing, Problem, Request, TokenSteps
from halfwide.head.statistics import OPTIONAL, Slopes

THREADS = 128
_PACKED, _PACKING_THREADS = 1024, 256  # tokens at a time, in the one program
_MOVED_ROWS, _MOVED_COLUMNS = 8, 256


def small_launcher(kernel: Any, problem: Problem, threads: int = THREADS, **fixed: Any) -> Callable[..., None]:
    """For a kernel that multiplies no matrices."""
    options = {"num_warps": threads // problem.hardware.wave_size, "enable_fp_fusion": False}
    return make_launcher(kernel, problem.device, fixed, options)


def _optional(given: Sequence[Tensor], request: Request) -> list[Tensor | None]:
    by_name = dict(zip(request.asked, given, strict=True))
    return [by_name.get(name) for name in OPTIONAL]


def _mover(problem: Problem) -> Callable[..., None]:
    from halfwide.head.kernels.tokens import move_rows

    bound: dict[Hashable, Callable[..., None]] = {}

    def move(source: Tensor, out: Tensor, order: Tensor, live: Tensor | None, gains: Tensor | None) -> None:
        (row_stride, column_stride), rows, width = source.stride(), order.numel(), source.shape[1]
        aligned = source.data_ptr() % 16 == 0, out.data_ptr() % 16 == 0
        vector = 8 if column_stride == 1 and row_stride % 8 == width % 8 == 0 else 1
        if (key := (width, vector, aligned, source.dtype, out.dtype, live is None, gains is None)) not in bound:
            sizes: dict[str, Any] = {"width": width, "ROWS": _MOVED_ROWS, "COLUMNS": _MOVED_COLUMNS, "VECTOR": vector}
            bound[key] = small_launcher(move_rows, problem, **sizes)
        programs = ceil_div(rows, _MOVED_ROWS) * ceil_div(width, _MOVED_COLUMNS)
        bound[key](programs, source, out, order, live, gains, rows, row_stride, column_stride)

    return move


def build(problem: Problem) -> TokenSteps:
    from halfwide.head.kernels.tokens import pack_tokens, write_outputs, write_slopes

    new, move = make_allocator(problem.device), _mover(problem)
    find_slopes = small_launcher(write_slopes, problem, BLOCK=THREADS)

    @functools.cache
    def for_targets(dtype: torch.dtype) -> tuple[Callable[..., None], ...]:
        packer = small_launcher(pack_tokens, problem, _PACKING_THREADS, BLOCK=_PACKED)
        return packer, small_launcher(write_outputs, problem, BLOCK=THREADS)

    def vectors(length: int, *dtypes: torch.dtype) -> list[Tensor]:
        return [new((length,), (1,), dtype) for dtype in dtypes]

    def pack(targets: Tensor, temperatures: Tensor, request: Request, checks: bool) -> Packing:
        tokens, (live, *sound) = targets.numel(), vectors(1, torch.int32, torch.int32, torch.int32)
        packing = Packing._make([*vectors(tokens, torch.int64, torch.int32, torch.float32), live])
        numbers = tokens, request.ignore_index, request.vocabulary
        for_targets(targets.dtype)[0](1, targets.contiguous(), temperatures.contiguous(), *packing, *sound, *numbers)
        if checks and not targets.is_cpu:
            _compat.assert_async(sound[0], plain.target_rule(request))
            _compat.assert_async(sound[1], plain.TEMPERATURE_RULE)
        elif checks and not all(sound):
            plain.check(targets, temperatures, request)  # it names the token
        return packing

    def outputs(sums: Tensor, targets: Tensor, temperatures: Tensor, request: Request) -> list[Tensor]:
        tokens, given = targets.numel(), (sums, targets.contiguous(), temperatures.contiguous())
        found = vectors(tokens, torch.float32, torch.float32, torch.bool, *[torch.float32] * len(request.asked))
        written, numbers = (*found[:3], *_optional(found[3:], request)), (tokens, request.ignore_index)
        for_targets(targets.dtype)[1](ceil_div(tokens, THREADS), *given, *written, 1 / request.vocabulary, *numbers)
        return found

    def slopes(
        sums: Tensor, temperatures: Tensor, upstream: list[Tensor], packing: Packing, request: Request
    ) -> Tensor:
        tokens, fields = temperatures.numel(), len(Slopes._fields)
        table, dense = new((tokens, fields), (fields, 1), torch.float32), [own.contiguous() for own in upstream]
        given = sums.contiguous(), temperatures.contiguous(), packing.order, packing.live, table
        numbers = request.scale, 1 / request.vocabulary, tokens
        find_slopes(ceil_div(tokens, THREADS), *given, *dense[:2], *_optional(dense[2:], request), *numbers)
        return table

    return TokenSteps(
        pack,
        lambda matrix, order, live, gains, out: move(matrix, out, order, live, gains),
        lambda total, order, gains, out, room: move(total, out, order, None, gains),
        outputs,
        slopes,
    )
