"""The `torch` route: `steps.Steps` in plain PyTorch, on tiles of FP32 logits from the device's fastest `mm`."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.options import Options, encode
from halfwide.gemm import ops as gemm
from halfwide.gemm.problem import Request as GemmRequest
from halfwide.head import losses, reference_selection, statistics
from halfwide.head.arguments import check_values
from halfwide.head.blocking import align_up, slices
from halfwide.head.problem import ALIGN, SAVED_EXP_SCALE, Request
from halfwide.head.statistics import MIN_EXPONENT, MIN_ROW_MAX, Coefficients, Sums
from halfwide.head.steps import Panel, Saved, Stored, Tokens, Visit

_TILE_ROWS, _TILE_COLUMNS = 512, 8192  # 16 MiB of logits, of which a step holds a handful
_NO_KERNELS = encode(Options(avoid=(("mm", "triton"),)))
_PLAIN_MM = GemmRequest(torch.float32, transpose_b=False, precise=False, batch_invariant=False, options=_NO_KERNELS)

works_in_place = False
workspace_size = 0
selector = reference_selection


def _mm(a: Tensor, b: Tensor, out: Tensor | None = None, invariant: bool = False) -> Tensor:
    """a @ b in FP32, added to `out` if there is one."""
    request = _PLAIN_MM._replace(batch_invariant=invariant, beta=float(out is not None))
    return gemm.run(a, b, None, out, request, traced=False)


def _live_rows(live_count: Tensor, rows: int) -> int:
    """Only on the CPU can the ignored tokens be left out with no wait."""
    return int(live_count) if live_count.is_cpu else rows


def pack(targets: Tensor, temperatures: Tensor, request: Request, check: bool, fill: float = 0) -> Tokens:
    if fill:
        temperatures.fill_(fill)
    exp2_scales = statistics.exp2_scales(temperatures)
    if check:
        check_values(targets, temperatures, request, exp2_scales)
    ignored, order = (targets == request.ignore_index).to(torch.uint8).sort(stable=True)
    live_count = (ignored == 0).sum(0, keepdim=True, dtype=torch.int32)
    return Tokens(order, targets[order].int(), exp2_scales[order], live_count)


def gather(source: Tensor, tokens: Tokens, scales: Tensor | None, out: Tensor, cleared: Tensor | None = None) -> None:
    if cleared is not None:
        cleared.zero_()
    ignored = torch.arange(len(out), device=out.device) >= tokens.live_count
    torch.index_select(source, 0, tokens.order, out=out).masked_fill_(ignored[:, None], 0)
    if scales is not None:
        out.mul_(scales[:, None])


def scatter(source: Tensor, order: Tensor, scales: Tensor | None, out: Tensor, staging: Tensor) -> None:
    source = source if scales is None else source.mul_(scales[:, None])
    out.index_copy_(0, order, source if out.dtype == source.dtype else staging.copy_(source))


def _tile(panel: Panel, rows: slice, columns: slice) -> Panel:
    lora_xa = None if panel.lora_xa is None else panel.lora_xa[rows]
    return panel.with_rows(rows, panel.hidden[rows], lora_xa).cut(columns)


def _raw_logits(tile: Panel, request: Request) -> Tensor:
    logits = _mm(tile.hidden, tile.weight.t(), invariant=request.batch_invariant)
    if tile.lora_xa is not None and tile.lora_b is not None:
        logits += _mm(tile.lora_xa, tile.lora_b.t(), invariant=request.batch_invariant)
    return logits if tile.bias is None else logits.add_(tile.bias)


def _transform(logits: Tensor, tile: Panel, request: Request) -> Tensor:
    """The scale and the soft cap, in place. A class that the bias masks stays masked."""
    if request.softcap is not None:
        logits.mul_(request.scale / request.softcap).tanh_().mul_(request.softcap)
    elif request.scale != 1:
        logits.mul_(request.scale)
    if tile.bias is not None and (request.softcap is not None or request.scale <= 0):
        logits.masked_fill_(tile.bias.isneginf(), -math.inf)
    return logits


def _row_sums(logits: Tensor, exp2_scale: Tensor, target: Tensor, request: Request) -> Tensor:
    """[rows, Sums]. `target` counts from the first column of `logits`."""
    row_max = logits.amax(1).clamp_(min=MIN_ROW_MAX)
    t = (logits - row_max[:, None]).mul_(exp2_scale[:, None])
    exp = t.exp2()
    unused = torch.zeros_like(row_max)
    is_here = (target >= 0) & (target < logits.shape[1])
    sums = Sums(
        row_max=row_max,
        sum_exp=exp.sum(1),
        sum_t_exp=t.clamp(min=MIN_EXPONENT).mul_(exp).sum(1) if request.entropy else unused,
        sum_t=t.sum(1) if request.mean_logprob else unused,
        sum_exp_squared=exp.square().sum(1) if request.log_collision else unused,
        target_logit=torch.where(is_here, logits.gather(1, (target * is_here)[:, None])[:, 0], -math.inf),
    )
    return torch.stack(sums, 1)


def _tile_sums(logits: Tensor, tile: Panel, exp2_scale: Tensor, targets: Tensor, request: Request) -> Tensor:
    """It leaves the logits transformed."""
    target = (targets - tile.vocab_start).long()
    # How torch splits a sum or a vector's tail follows the shape. A row on its own always has the same shape.
    groups = slices(len(logits), 1 if request.batch_invariant else _TILE_ROWS)
    sums = [_row_sums(_transform(logits[own], tile, request), exp2_scale[own], target[own], request) for own in groups]
    return torch.cat(sums)


def _sum_tiles(
    tokens: Tokens, panel: Panel, request: Request, out: Tensor, keep: Callable[[Tensor, slice, slice], None]
) -> None:
    """`keep` is shown each tile of logits, with its rows and its columns."""
    sums = statistics.sums_of_nothing(len(panel.hidden), out.device)
    chunks = slices(len(panel.weight), _TILE_COLUMNS)
    for rows in slices(_live_rows(tokens.live_count, len(sums)), _TILE_ROWS):
        exp2_scale, parts = tokens.row_params[rows], []
        for chunk in chunks:
            tile = _tile(panel, rows, chunk)
            logits = _raw_logits(tile, request)
            parts.append(_tile_sums(logits, tile, exp2_scale, tokens.targets[rows], request))
            keep(logits, rows, chunk)
            del logits  # or two tiles would be alive at once
        sums[rows] = statistics.merge(torch.stack(parts), [chunk.stop - chunk.start for chunk in chunks], exp2_scale)
    out.index_copy_(0, tokens.order, sums)


def _save_exp(logits: Tensor, exp2_scale: Tensor, saved_exp: Tensor, saved_max: Tensor) -> None:
    padded = F.pad(logits, (0, -logits.shape[1] % ALIGN), value=-math.inf).unflatten(1, (-1, ALIGN))
    saved_max.copy_(padded.amax(2).clamp_(min=MIN_ROW_MAX))
    exp = (padded - saved_max[:, :, None]).mul_(exp2_scale[:, None, None]).exp2_()
    saved_exp.copy_(exp.mul_(SAVED_EXP_SCALE[saved_exp.dtype]).flatten(1))


def logit_sums(tokens: Tokens, panel: Panel, request: Request, out: Tensor, cuts: Sequence[Panel]) -> None:
    def keep(logits: Tensor, rows: slice, columns: slice) -> None:
        for cut in cuts:
            # The classes that the tile shares with the cut, counted from the cut's first.
            offset = cut.vocab_start - panel.vocab_start - columns.start
            start, stop = max(-offset, 0), min(logits.shape[1] - offset, len(cut.weight))
            if start < stop and cut.saved_exp is not None and cut.saved_max is not None:
                saved_exp = cut.saved_exp[rows, start : align_up(stop)]
                saved_max = cut.saved_max[rows, start // ALIGN : align_up(stop) // ALIGN]
                _save_exp(logits[:, offset + start : offset + stop], tokens.row_params[rows], saved_exp, saved_max)

    _sum_tiles(tokens, panel, request, out, keep)


def store_logits(tokens: Tokens, panel: Panel, request: Request, out: Tensor, logits: Tensor) -> Stored:
    def keep(tile: Tensor, rows: slice, columns: slice) -> None:
        logits[rows, columns] = tile

    _sum_tiles(tokens, panel, request, out, keep)
    return Stored(logits, tile_sums=None, tile_width=0, classes=len(panel.weight))


def scan_logits(
    tokens: Tokens, panel: Panel, request: Request, out: Tensor, width: int, floors: Tensor, visit: Visit
) -> None:
    def keep(tile: Tensor, rows: slice, columns: slice) -> None:
        visit(rows, columns.start, Stored(tile, tile_sums=None, tile_width=0, classes=tile.shape[1]))

    _sum_tiles(tokens, panel, request, out, keep)


def outputs(sums: Tensor, targets: Tensor, temperatures: Tensor, request: Request) -> list[Tensor]:
    is_live = targets != request.ignore_index
    found = statistics.outputs(sums, temperatures, is_live, request.vocab_size, request.optional_outputs)
    return losses.results(statistics.named(found, request.optional_outputs), targets, request)


def coefficients(saved: Saved, grads: dict[str, Tensor], tokens: Tokens, request: Request) -> Tensor:
    grads = losses.statistics_gradients(grads, saved.sums, saved.temperatures, tokens.live_count, request)
    table = statistics.coefficients(saved.sums, saved.temperatures, request.vocab_size, request.scale, grads)
    gather(table, tokens, None, packed := torch.empty_like(table))
    return packed


def _logits_and_t(tile: Panel, coeffs: Coefficients, is_target: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """From saved exponentials the logits are rough, but good enough for the soft cap's derivative."""
    if tile.saved_exp is None or tile.saved_max is None:
        logits = _transform(_raw_logits(tile, request), tile, request)
        return logits, (logits - coeffs.row_max).mul_(coeffs.exp2_scale)
    t = (tile.saved_exp[:, : len(tile.weight)].float() / SAVED_EXP_SCALE[tile.saved_exp.dtype]).log2_()
    saved_max = tile.saved_max.repeat_interleave(ALIGN, 1)[:, : len(tile.weight)]
    logits = torch.where(is_target, coeffs.target_logit, saved_max + t.clamp(min=MIN_EXPONENT) / coeffs.exp2_scale)
    return logits, t.add_((saved_max - coeffs.row_max) * coeffs.exp2_scale)


def logit_gradient(tokens: Tokens, panel: Panel, request: Request, out: Tensor) -> None:
    out[:, len(panel.weight) :].zero_()
    for rows in slices(_live_rows(tokens.live_count, len(out)), _TILE_ROWS):
        coeffs = Coefficients(*tokens.row_params[rows, :, None].unbind(1))
        ignored = torch.arange(rows.start, rows.stop, device=out.device)[:, None] >= tokens.live_count
        for columns in slices(len(panel.weight), _TILE_COLUMNS):
            tile = _tile(panel, rows, columns)
            ids = torch.arange(tile.vocab_start, tile.vocab_start + len(tile.weight), device=out.device)
            is_target = tokens.targets[rows, None] == ids
            logits, t = _logits_and_t(tile, coeffs, is_target, request)
            log2_p = t.sub_(coeffs.log2_sum_exp)
            p = log2_p.exp2()
            factor = coeffs.per_p
            if request.entropy:
                factor = factor + coeffs.per_p_log_p * log2_p.clamp_(min=MIN_EXPONENT)
            if request.log_collision:
                factor = factor + coeffs.per_p_squared * p
            dlogits = p.mul_(factor).add_(torch.where(is_target, coeffs.at_target, 0)).add_(coeffs.constant)
            if request.softcap is not None:
                dlogits *= (1 - (logits / request.softcap).square_()).clamp_(min=0)
            out[rows, columns] = dlogits.masked_fill_(ignored, 0)


def dgrad(dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, workspace: Tensor) -> None:
    count = _live_rows(live_count, len(out))
    _mm(dlogits[:count, : len(b)], b, out[:count])


def wgrad(dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, inv_scale: Tensor | None) -> None:
    count = _live_rows(live_count, len(b))
    a, b = dlogits[:count, : len(out)].t(), b[:count]
    if inv_scale is None and out.dtype == torch.float32:  # the vendor may sum a 16-bit result in 16 bits
        _mm(a, b, out)
        return
    for classes in slices(len(out), _TILE_ROWS * _TILE_COLUMNS // max(b.shape[1], 1) or 1):
        result = _mm(a[classes], b).mul_(1.0 if inv_scale is None else inv_scale)
        out[classes] = result.add_(out[classes]) if out.dtype == torch.float32 else result
        del result  # or the second slice would need more memory than the first, which is already written
