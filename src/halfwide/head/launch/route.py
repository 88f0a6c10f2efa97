"""The `triton` route of `logprobs`: its table of backends, and which kernels each step launches."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch import assertions
from halfwide.dispatch.backends import triton_route
from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.recording import as_step
from halfwide.dispatch.routes import Backend
from halfwide.head import alternatives, arguments, configs, losses, passes
from halfwide.head.blocking import align_up, slices
from halfwide.head.launch import portable, sm90
from halfwide.head.launch.portable import THREADS, bind_small
from halfwide.head.launch.selection import TritonSelector
from halfwide.head.problem import ALIGN, GROUP, Problem, Request
from halfwide.head.statistics import DIFFERENTIABLE, OPTIONAL, Coefficients, TokenStatistics
from halfwide.head.steps import Panel, Saved, Stored, Tokens, Visit
from halfwide.tiling.configs import Config
from halfwide.tiling.operands import Matrix, is_aligned, rounded_rows

_LAUNCHERS = {"sm90": sm90, "portable": portable}  # by backend: a module with `bind_logits` and `bind_gemm`
_MOVE_M, _MOVE_N = 8, 256  # the tile of `move_rows`
_SAVED_M = 32  # the rows in a tile of `gradient_from_saved`


class _Sums(NamedTuple):
    """What a forward launch of `logit_tiles` writes its sums to."""

    by_tile: Tensor | None
    stride: int | None
    target_logits: Tensor | None


_NO_SUMS = _Sums(None, None, None)


def _layout(tensor: Tensor) -> Matrix:
    """The same for all slices of one matrix that have about as many rows."""
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    return Matrix(rounded_rows(rows), columns, row_stride, column_stride, tensor.dtype, is_aligned(tensor))


def _layout_key(tensor: Tensor) -> Hashable:
    """Stands for `_layout`, which takes longer to make and to hash."""
    rows, columns = tensor.shape
    return rounded_rows(rows), columns, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0


@as_step
def _assert_valid(
    valid: tuple[Tensor, Tensor], targets: Tensor, temperatures: Tensor, request: Request, exp2_scales: Tensor
) -> None:
    """`valid` is what `pack_tokens` found of the targets and of the temperatures."""
    if not targets.is_cpu:
        for is_valid, rule in zip(valid, arguments.value_rules(request), strict=True):
            arguments.assert_on_gpu(is_valid, rule, exp2_scales)
    elif not all(valid):
        arguments.check_values(targets, temperatures, request, exp2_scales)  # it names the token


class TritonSteps:
    """`steps.Steps` for one plan, which documents each method.

    A launcher holds one binary. Where a step meets types and layouts that the plan's key leaves open, it keeps a
    launcher for each.
    """

    works_in_place = True

    def __init__(self, problem: Problem, config: Config) -> None:
        from halfwide.head.kernels import packing, per_token
        from halfwide.head.kernels.portable import gradient_from_saved

        self.problem, self.config = problem, config
        self.workspace_size = configs.workspace_size(problem)
        self.new = make_allocator(problem.device)
        self.logit_tiles = functools.cache(self._bind_logits)
        self.asserts = problem.hardware.vendor == "nvidia"  # on AMD that would abort, and lose the message
        bind_scan = functools.partial(bind_small, problem=problem, threads=256, BLOCK=1024)  # one program, all tokens
        self.pack_tokens = functools.cache(lambda dtype: bind_scan(packing.pack_tokens, asserts=self.asserts))
        self.write_loss = functools.cache(lambda dtype: bind_scan(per_token.write_loss))
        self.write_outputs = functools.cache(lambda dtype: bind_small(per_token.write_outputs, problem, BLOCK=THREADS))
        self.write_coefficients = functools.cache(
            lambda *names: bind_small(per_token.write_coefficients, problem, BLOCK=THREADS)
        )
        flags = problem.flags
        self.merge = bind_small(per_token.merge_tile_sums, problem, TILE_N=config.block_n, BLOCK=256, FLAGS=flags)
        self.gradient_from_saved = bind_small(gradient_from_saved, problem, BLOCK_M=_SAVED_M, FLAGS=flags)
        self.bind_move = functools.partial(bind_small, packing.move_rows, problem, BLOCK_M=_MOVE_M, BLOCK_N=_MOVE_N)
        self.bound: dict[Hashable, Callable[..., None]] = {}

    @functools.cached_property
    def selector(self) -> TritonSelector:
        return TritonSelector(self.problem, self.config.block_n)

    def _bind_logits(self, rank: int, saves_exp: bool, stores_some: bool) -> Callable[..., None]:
        """A pass may keep the exponentials of only some classes, or store only some logits."""
        flags = replace(self.problem.flags, saves_exp=saves_exp)
        problem = replace(
            self.problem, flags=replace(flags, stores_logits=False, stores_some=True) if stores_some else flags
        )
        launch: Callable[..., None] = _LAUNCHERS[self.config.backend].bind_logits(problem, self.config, rank)
        return launch

    def _vectors(self, length: int, *dtypes: torch.dtype) -> list[Tensor]:
        return [self.new((length,), (1,), dtype) for dtype in dtypes]

    def pack(self, targets: Tensor, temperatures: Tensor, request: Request, check: bool, fill: float = 0) -> Tokens:
        count = targets.numel()
        live_count, targets_valid, temperatures_valid = self._vectors(1, torch.int32, torch.int32, torch.int32)
        valid = targets_valid, temperatures_valid
        order, packed_targets, exp2_scales = self._vectors(count, torch.int64, torch.int32, torch.float32)
        tokens = Tokens(order, packed_targets, exp2_scales, live_count)
        dense = targets.contiguous(), temperatures.contiguous()
        asserts = check and self.asserts and targets.is_cuda and not assertions.DEFERRED
        scalars = count, request.ignore_index, request.vocab_size, float(fill), int(asserts)
        self.pack_tokens(targets.dtype)(1, *dense, *tokens, *valid, *scalars)
        if check and not asserts:
            _assert_valid(valid, targets, temperatures, request, exp2_scales)
        return tokens

    def _move(
        self,
        source: Tensor,
        out: Tensor,
        order: Tensor,
        live_count: Tensor | None,
        scales: Tensor | None,
        cleared: Tensor | None,
    ) -> None:
        rows, width = order.numel(), source.shape[1]
        row_stride, column_stride = source.stride()
        aligned = source.data_ptr() % 16 == 0, out.data_ptr() % 16 == 0
        vector = 8 if column_stride == 1 and row_stride % 8 == width % 8 == 0 else 1
        key = width, vector, aligned, source.dtype, out.dtype, live_count is None, scales is None, cleared is None
        if key not in self.bound:
            self.bound[key] = self.bind_move(width=width, VECTOR=vector)
        programs = ceil_div(rows, _MOVE_M) * ceil_div(width, _MOVE_N)
        self.bound[key](programs, source, out, order, live_count, scales, cleared, rows, row_stride, column_stride)

    def gather(
        self, source: Tensor, tokens: Tokens, scales: Tensor | None, out: Tensor, cleared: Tensor | None = None
    ) -> None:
        self._move(source, out, tokens.order, tokens.live_count, scales, cleared)

    def scatter(self, source: Tensor, order: Tensor, scales: Tensor | None, out: Tensor, staging: Tensor) -> None:
        self._move(source, out, order, None, scales, None)

    def _logit_tiles(
        self,
        tokens: Tokens,
        panel: Panel,
        request: Request,
        out: Tensor | None,
        sums: _Sums = _NO_SUMS,
        floors: Tensor | None = None,
    ) -> None:
        """With `floors`, `out` takes only some logits."""
        rank = 0 if panel.lora_xa is None else panel.lora_xa.shape[1]
        launch = self.logit_tiles(rank, panel.saved_exp is not None, floors is not None)
        tensors = tokens.targets, tokens.row_params, tokens.live_count, *sums, panel.saved_max
        scalars = request.scale, request.softcap, panel.hidden.shape[0], panel.weight.shape[0], panel.vocab_start
        if floors is None:
            launch(panel, out, None, *tensors, *scalars, None, None)
        else:
            launch(panel, None, out, *tensors, *scalars, floors, floors.stride(0))

    def _summed(
        self, tokens: Tokens, panel: Panel, out: Tensor, cuts: Sequence[Panel]
    ) -> Iterator[tuple[Panel, _Sums]]:
        """Each cut, with the sums that the caller is to fill. Then one merge adds all tiles, as in an uncut pass."""
        rows, classes, width = panel.hidden.shape[0], panel.weight.shape[0], self.config.block_n
        tiles, sums = ceil_div(classes, width), self.problem.flags.num_sums
        tile_sums = self.new((rows, tiles, sums), (tiles * sums, sums, 1), torch.float32)
        target_logits = self.new((rows,), (1,), torch.float32)
        for cut in cuts:
            first = (cut.vocab_start - panel.vocab_start) // width
            yield cut, _Sums(tile_sums[:, first:] if first else tile_sums, tiles * sums, target_logits)
        self.merge(rows, tile_sums, target_logits, *tokens, out, classes, panel.vocab_start)

    def logit_sums(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor, cuts: Sequence[Panel]) -> None:
        for cut, sums in self._summed(tokens, panel, out, cuts):
            self._logit_tiles(tokens, cut, request, cut.saved_exp, sums)

    def store_logits(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor, logits: Tensor) -> Stored:
        classes = panel.weight.shape[0]
        for _, sums in self._summed(tokens, panel, out, [panel]):
            self._logit_tiles(tokens, panel, request, logits[:, : align_up(classes)], sums)
        return Stored(logits, sums.by_tile, self.config.block_n, classes)

    def scan_logits(
        self, tokens: Tokens, panel: Panel, request: Request, out: Tensor, width: int, floors: Tensor, visit: Visit
    ) -> None:
        rows = panel.hidden.shape[0]
        logits = self.new((rows, width), (width, 1), torch.float32)
        cuts = [panel.cut(classes) for classes in slices(panel.weight.shape[0], width)]
        for cut, sums in self._summed(tokens, panel, out, cuts):
            first = cut.vocab_start - panel.vocab_start
            self._logit_tiles(tokens, cut, request, logits, sums, floors[first // GROUP :])
            visit(slice(0, rows), first, Stored(logits, sums.by_tile, self.config.block_n, cut.weight.shape[0]))

    def _loss(self, sums: Tensor, targets: Tensor, temperatures: Tensor, request: Request) -> list[Tensor]:
        count = targets.numel()
        loss = self.new((), (), torch.float32) if request.is_reduced else self.new((count,), (1,), torch.float32)
        entropy = self.new((count,), (1,), torch.float32) if request.entropy else None
        tensors = sums, targets.contiguous(), temperatures.contiguous(), loss, entropy
        reduction = int(request.is_reduced), int(request.reduction == "mean")
        scalars = *losses.Terms.of(request), 1 / request.vocab_size, count, request.ignore_index, *reduction
        self.write_loss(targets.dtype)(1, *tensors, *scalars)
        return [loss] if entropy is None else [loss, entropy]

    def outputs(self, sums: Tensor, targets: Tensor, temperatures: Tensor, request: Request) -> list[Tensor]:
        if request.reduction in losses.REDUCTIONS:
            return self._loss(sums, targets, temperatures, request)
        count = targets.numel()
        logprob, logsumexp, is_top = always = self._vectors(count, torch.float32, torch.float32, torch.bool)
        optional = {name: self.new((count,), (1,), torch.float32) for name in request.optional_outputs}
        tensors = sums, targets.contiguous(), temperatures.contiguous(), *always, *map(optional.get, OPTIONAL)
        scalars = 1 / request.vocab_size, count, request.ignore_index
        self.write_outputs(targets.dtype)(ceil_div(count, THREADS), *tensors, *scalars)
        return losses.results(TokenStatistics(logprob, logsumexp, is_top, **optional), targets, request)

    def coefficients(self, saved: Saved, grads: dict[str, Tensor], tokens: Tokens, request: Request) -> Tensor:
        count, fields = tokens.order.numel(), len(Coefficients._fields)
        out = self.new((count, fields), (fields, 1), torch.float32)
        d_value = grads["logprob"]  # one for all tokens, if it has no dimension
        upstream = d_value, *[grads[name].contiguous() if name in grads else None for name in DIFFERENTIABLE[1:]]
        tensors = saved.sums.contiguous(), saved.temperatures.contiguous(), tokens.order, tokens.live_count, out
        stride, is_mean = d_value.stride(0) if d_value.dim() else 0, int(request.reduction == "mean")
        scalars = *losses.Terms.of(request), request.scale, 1 / request.vocab_size, count, stride, is_mean
        self.write_coefficients(*grads)(ceil_div(count, THREADS), *tensors, *upstream, *scalars)
        return out

    def logit_gradient(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor) -> None:
        if panel.saved_exp is None:
            return self._logit_tiles(tokens, panel, request, out)
        rows, classes = panel.hidden.shape[0], panel.weight.shape[0]
        tensors = panel.saved_exp, panel.saved_max, out, tokens.targets, tokens.row_params, tokens.live_count
        scalars = request.softcap, rows, classes, panel.vocab_start, out.stride(0), panel.saved_exp.stride(0)
        return self.gradient_from_saved(ceil_div(rows, _SAVED_M) * ceil_div(classes, ALIGN), *tensors, *scalars)

    def _gemm(self, b: Tensor, out: Tensor, is_wgrad: bool, is_scaled: bool) -> Callable[..., None]:
        """Which gradient GEMMs a pass needs, and into what, shows only as it runs. Each is bound on first use."""
        key = _layout_key(b), _layout_key(out), is_wgrad, is_scaled
        if (launch := self.bound.get(key)) is None:
            gemm = _layout(b), _layout(out), is_wgrad
            by_rule = configs.configure_gemm(self.problem, *gemm)
            config = alternatives.gradient_config(self.config, by_rule, _layout(out))
            launch = self.bound[key] = _LAUNCHERS[config.backend].bind_gemm(self.problem, config, *gemm)
        return launch

    def dgrad(self, dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, workspace: Tensor) -> None:
        self._gemm(b, out, is_wgrad=False, is_scaled=False)(dlogits, b, out, live_count, None, workspace)

    def wgrad(self, dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, inv_scale: Tensor | None) -> None:
        self._gemm(b, out, is_wgrad=True, is_scaled=inv_scale is not None)(dlogits, b, out, live_count, inv_scale, None)


def _build(problem: Problem, config: Config) -> Callable[..., list[Tensor]]:
    return passes.bind(problem, TritonSteps(problem, config))


TRITON = triton_route(
    Backend(
        name="sm90",
        refuse=configs.refuse_sm90_logits,
        configure=configs.configure_sm90,
        alternatives=alternatives.for_sm90,
        build=_build,
    ),
    Backend(
        name="portable", configure=configs.configure_portable, alternatives=alternatives.for_portable, build=_build
    ),
)
