"""The `triton` route of `logprobs`: its table of backends, and which kernels each step launches."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import assertions
from halfwide.dispatch.backends import triton_route
from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.routes import Backend
from halfwide.head import arguments, configs, schedule
from halfwide.head.launch import portable, sm90
from halfwide.head.launch.portable import THREADS, bind_small
from halfwide.head.problem import ALIGN, Problem, Request
from halfwide.head.statistics import DIFFERENTIABLE, OPTIONAL, Coefficients
from halfwide.head.steps import Panel, Saved, Tokens
from halfwide.tiling.configs import Config
from halfwide.tiling.operands import Matrix, is_aligned, rounded_rows

_LAUNCHERS = {"sm90": sm90, "portable": portable}  # by backend: a module with `bind_logits` and `bind_gemm`
_MOVE_M, _MOVE_N = 8, 256  # the tile of `move_rows`
_SAVED_M = 32  # the rows in a tile of `gradient_from_saved`


def _layout(tensor: Tensor) -> Matrix:
    """The same for all slices of one matrix that have about as many rows."""
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    return Matrix(rounded_rows(rows), columns, row_stride, column_stride, tensor.dtype, is_aligned(tensor))


class TritonSteps:
    """`steps.Steps` for one plan, which documents each method.

    A launcher holds one binary. Where a step meets types and layouts that the plan's key leaves open, it keeps a
    launcher for each.
    """

    works_in_place = True

    def __init__(self, problem: Problem, config: Config) -> None:
        from halfwide.head.kernels import per_token
        from halfwide.head.kernels.portable import gradient_from_saved

        self.problem, self.config = problem, config
        self.workspace_size = configs.workspace_size(problem)
        self.new = make_allocator(problem.device)
        self.logit_tiles = functools.cache(functools.partial(_LAUNCHERS[config.backend].bind_logits, problem, config))
        self.pack_tokens = functools.cache(lambda dtype: bind_small(per_token.pack_tokens, problem, 256, BLOCK=1024))
        self.write_outputs = functools.cache(lambda dtype: bind_small(per_token.write_outputs, problem, BLOCK=THREADS))
        self.write_coefficients = bind_small(per_token.write_coefficients, problem, BLOCK=THREADS)
        flags = problem.flags
        self.merge = bind_small(per_token.merge_tile_sums, problem, TILE_N=config.block_n, BLOCK=256, FLAGS=flags)
        self.gradient_from_saved = bind_small(gradient_from_saved, problem, BLOCK_M=_SAVED_M, FLAGS=flags)
        self.bind_move = functools.partial(bind_small, per_token.move_rows, problem, BLOCK_M=_MOVE_M, BLOCK_N=_MOVE_N)
        self.bound: dict[Hashable, Callable[..., None]] = {}

    def _vectors(self, length: int, *dtypes: torch.dtype) -> list[Tensor]:
        return [self.new((length,), (1,), dtype) for dtype in dtypes]

    def pack(self, targets: Tensor, temperatures: Tensor, request: Request, check: bool) -> Tokens:
        count = targets.numel()
        live_count, *valid = self._vectors(
            1, torch.int32, torch.int32, torch.int32
        )  # the targets, and the temperatures
        order, packed_targets, exp2_scales = self._vectors(count, torch.int64, torch.int32, torch.float32)
        tokens = Tokens(order, packed_targets, exp2_scales, live_count)
        dense = targets.contiguous(), temperatures.contiguous()
        self.pack_tokens(targets.dtype)(1, *dense, *tokens, *valid, count, request.ignore_index, request.vocab_size)
        if check and not targets.is_cpu:
            for is_valid, rule in zip(valid, arguments.value_rules(request), strict=True):
                if assertions.DEFERRED:
                    assertions.defer(is_valid, rule, exp2_scales)
                else:
                    _compat.assert_async(is_valid, rule)
        elif check and not all(valid):
            arguments.check_values(targets, temperatures, request, exp2_scales)  # it names the token
        return tokens

    def _move(
        self, source: Tensor, out: Tensor, order: Tensor, live_count: Tensor | None, scales: Tensor | None
    ) -> None:
        rows, width = order.numel(), source.shape[1]
        row_stride, column_stride = source.stride()
        aligned = source.data_ptr() % 16 == 0, out.data_ptr() % 16 == 0
        vector = 8 if column_stride == 1 and row_stride % 8 == width % 8 == 0 else 1
        if (
            key := (width, vector, aligned, source.dtype, out.dtype, live_count is None, scales is None)
        ) not in self.bound:
            self.bound[key] = self.bind_move(width=width, VECTOR=vector)
        programs = ceil_div(rows, _MOVE_M) * ceil_div(width, _MOVE_N)
        self.bound[key](programs, source, out, order, live_count, scales, rows, row_stride, column_stride)

    def gather(self, source: Tensor, tokens: Tokens, scales: Tensor | None, out: Tensor) -> None:
        self._move(source, out, tokens.order, tokens.live_count, scales)

    def scatter(self, source: Tensor, order: Tensor, scales: Tensor | None, out: Tensor, staging: Tensor) -> None:
        self._move(source, out, order, None, scales)

    def _logit_tiles(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor | None, *results: Any) -> None:
        """`results` are the kernel's tile_sums, target_logits and saved_max."""
        launch = self.logit_tiles(0 if panel.lora_xa is None else panel.lora_xa.shape[1])
        scalars = request.scale, request.softcap, panel.hidden.shape[0], panel.weight.shape[0], panel.vocab_start
        launch(panel, out, tokens.targets, tokens.row_params, tokens.live_count, *results, *scalars)

    def logit_sums(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor) -> None:
        rows, classes = panel.hidden.shape[0], panel.weight.shape[0]
        tiles = rows * ceil_div(classes, self.config.block_n)
        tile_sums = self.new((tiles * self.problem.flags.num_sums,), (1,), torch.float32)
        target_logits = self.new((rows,), (1,), torch.float32)
        self._logit_tiles(tokens, panel, request, panel.saved_exp, tile_sums, target_logits, panel.saved_max)
        self.merge(rows, tile_sums, target_logits, *tokens, out, classes, panel.vocab_start)

    def outputs(self, sums: Tensor, targets: Tensor, temperatures: Tensor, request: Request) -> list[Tensor]:
        count = targets.numel()
        always = self._vectors(count, torch.float32, torch.float32, torch.bool)  # logprob, logsumexp, is_top
        optional = {name: self.new((count,), (1,), torch.float32) for name in request.optional_outputs}
        tensors = sums, targets.contiguous(), temperatures.contiguous(), *always, *map(optional.get, OPTIONAL)
        scalars = 1 / request.vocab_size, count, request.ignore_index
        self.write_outputs(targets.dtype)(ceil_div(count, THREADS), *tensors, *scalars)
        return [*always, *optional.values()]

    def coefficients(self, saved: Saved, grads: dict[str, Tensor], tokens: Tokens, request: Request) -> Tensor:
        count, fields = tokens.order.numel(), len(Coefficients._fields)
        out = self.new((count, fields), (fields, 1), torch.float32)
        upstream = [grads[name].contiguous() if name in grads else None for name in DIFFERENTIABLE]
        tensors = (
            saved.sums.contiguous(),
            saved.temperatures.contiguous(),
            tokens.order,
            tokens.live_count,
            out,
            *upstream,
        )
        self.write_coefficients(ceil_div(count, THREADS), *tensors, request.scale, 1 / request.vocab_size, count)
        return out

    def logit_gradient(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor) -> None:
        if panel.saved_exp is None:
            return self._logit_tiles(tokens, panel, request, out, None, None, None)
        rows, classes = panel.hidden.shape[0], panel.weight.shape[0]
        tensors = panel.saved_exp, panel.saved_max, out, tokens.targets, tokens.row_params, tokens.live_count
        scalars = request.softcap, rows, classes, panel.vocab_start, out.stride(0), panel.saved_exp.stride(0)
        return self.gradient_from_saved(ceil_div(rows, _SAVED_M) * ceil_div(classes, ALIGN), *tensors, *scalars)

    def _gemm(self, b: Tensor, out: Tensor, is_wgrad: bool, is_scaled: bool) -> Callable[..., None]:
        """Which gradient GEMMs a pass needs, and into what, shows only as it runs. Each is bound on first use."""
        gemm = _layout(b), _layout(out), is_wgrad
        if (launch := self.bound.get((gemm, is_scaled))) is None:
            config = configs.configure_gemm(self.problem, *gemm)
            launch = self.bound[gemm, is_scaled] = _LAUNCHERS[config.backend].bind_gemm(self.problem, config, *gemm)
        return launch

    def dgrad(self, dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, workspace: Tensor) -> None:
        self._gemm(b, out, is_wgrad=False, is_scaled=False)(dlogits, b, out, live_count, None, workspace)

    def wgrad(self, dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, inv_scale: Tensor | None) -> None:
        self._gemm(b, out, is_wgrad=True, is_scaled=inv_scale is not None)(dlogits, b, out, live_count, inv_scale, None)


def _build(problem: Problem, config: Config) -> Callable[..., list[Tensor]]:
    return schedule.bind(problem, TritonSteps(problem, config))


TRITON = triton_route(
    Backend(name="sm90", refuse=configs.refuse_sm90_logits, configure=configs.configure_sm90, build=_build),
    Backend(name="portable", configure=configs.configure_portable, build=_build),
)
