"""The `torch` route: plain PyTorch on panels of FP32 logits, each made by the fastest `mm` that the device has."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.options import Options, encode
from halfwide.gemm import ops
from halfwide.gemm import problem as gemm
from halfwide.head import statistics, tokens
from halfwide.head.blocking import pieces, whole_lines
from halfwide.head.problem import KEPT_LIFT, LINE, Block, Chunk, Kept, Problem, Request, Steps
from halfwide.head.statistics import LEAST_EXPONENT, NO_TOP, Slopes, Sums

_PANEL_ROWS, _PANEL_COLUMNS = 512, 8192  # 16 MiB of logits, of which a step holds a handful
_WITHOUT_KERNELS = encode(Options(avoid=(("mm", "triton"),)))


def _multiply(a: Tensor, b: Tensor, out: Tensor | None = None, accumulate: bool = False, alone: bool = False) -> Tensor:
    dtype = torch.float32 if out is None else out.dtype
    request = gemm.Request(dtype, False, False, alone, _WITHOUT_KERNELS, beta=float(accumulate))
    return ops.run(a, b, None, out, request, traced=False)


def _live_rows(live: Tensor, rows: int) -> int:
    """Only on the CPU can the ignored tokens be left out with no wait."""
    return int(live) if live.is_cpu else rows


def _logits(block: Block, rows: slice, chunk: Chunk, columns: slice, request: Request) -> Tensor:
    logits = _multiply(block.hidden[rows], chunk.weight[columns].t(), alone=request.batch_invariant)
    if block.low is not None and chunk.up is not None:
        logits += _multiply(block.low[rows], chunk.up[columns].t(), alone=request.batch_invariant)
    if chunk.bias is not None:
        logits += chunk.bias[columns]
    return logits


def _capped(logits: Tensor, chunk: Chunk, columns: slice, request: Request) -> Tensor:
    """In place. A class that the bias masks stays masked."""
    if request.softcap is not None:
        logits.mul_(request.scale / request.softcap).tanh_().mul_(request.softcap)
    elif request.scale != 1:
        logits.mul_(request.scale)
    if chunk.bias is not None and (request.softcap is not None or request.scale <= 0):
        logits.masked_fill_(chunk.bias[columns].isneginf(), -math.inf)
    return logits


def _is_target(targets: Tensor, first: int, width: int) -> Tensor:
    return targets[:, None] == torch.arange(first, first + width, device=targets.device)


def _panel_sums(logits: Tensor, rates: Tensor, targets: Tensor, first: int, request: Request) -> Tensor:
    top = logits.amax(1).clamp_(min=NO_TOP)
    exponents = (logits - top[:, None]).mul_(rates[:, None])
    powers, nothing, column = exponents.exp2(), torch.zeros_like(top), (targets - first).long()
    here = (column >= 0) & (column < logits.shape[1])
    sums = Sums(
        top=top,
        total=powers.sum(1),
        weighted=exponents.clamp(min=LEAST_EXPONENT).mul_(powers).sum(1) if request.entropy else nothing,
        exponents=exponents.sum(1) if request.mean_logprob else nothing,
        squares=powers.square().sum(1) if request.log_collision else nothing,
        chosen=torch.where(here, logits.gather(1, (column * here)[:, None])[:, 0], -math.inf),
    )
    return torch.stack(sums, 1)


def _keep(logits: Tensor, rates: Tensor, kept: Kept, rows: slice, columns: slice) -> None:
    width = whole_lines(logits.shape[1])
    runs = F.pad(logits, (0, width - logits.shape[1]), value=-math.inf).unflatten(1, (-1, LINE))
    tops = runs.amax(2).clamp_(min=NO_TOP)
    powers = (runs - tops[:, :, None]).mul_(rates[:, None, None]).exp2_().mul_(KEPT_LIFT[kept.exponentials.dtype])
    kept.exponentials[rows, columns.start : columns.start + width] = powers.flatten(1)
    kept.tops[rows, columns.start // LINE : (columns.start + width) // LINE] = tops


def _row_groups(count: int, request: Request) -> list[slice]:
    """How torch splits a sum or a vector's tail follows the shape. A row on its own is always the same shape."""
    return pieces(count, 1 if request.batch_invariant else _PANEL_ROWS)


def _sums(block: Block, chunk: Chunk, request: Request, kept: Kept | None, out: Tensor) -> None:
    sums, panels = (
        statistics.of_nothing(len(block.hidden), block.live.device),
        pieces(len(chunk.weight), _PANEL_COLUMNS),
    )
    for rows in pieces(_live_rows(block.live, len(sums)), _PANEL_ROWS):
        rates, targets, parts = block.table[rows], block.targets[rows], []
        for columns in panels:
            logits, first = _logits(block, rows, chunk, columns, request), chunk.first + columns.start
            found = [
                _panel_sums(_capped(logits[own], chunk, columns, request), rates[own], targets[own], first, request)
                for own in _row_groups(len(logits), request)
            ]
            parts.append(torch.cat(found))
            if kept is not None:
                _keep(logits, rates, kept, rows, columns)
        sums[rows] = statistics.merged(torch.stack(parts), [panel.stop - panel.start for panel in panels], rates)
    out.index_copy_(0, block.order, sums)


def _recalled(kept: Kept, rows: slice, columns: slice, slopes: Slopes, is_target: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, as well as the soft cap's slope needs them, and their exponents."""
    own = (kept.exponentials[rows, columns].float() / KEPT_LIFT[kept.exponentials.dtype]).log2_()
    tops = kept.tops[rows, columns.start // LINE : whole_lines(columns.stop) // LINE]
    tops = tops.repeat_interleave(LINE, 1)[:, : own.shape[1]]
    logits = torch.where(is_target, slopes.chosen, tops + own.clamp(min=LEAST_EXPONENT) / slopes.rate)
    return logits, own.add_((tops - slopes.top) * slopes.rate)


def _gradient(block: Block, chunk: Chunk, request: Request, kept: Kept | None, out: Tensor) -> None:
    count = _live_rows(block.live, len(out))
    out[:, len(chunk.weight) :].zero_()
    for rows in pieces(count, _PANEL_ROWS):
        slopes = Slopes(*block.table[rows, :, None].unbind(1))
        dead = torch.arange(rows.start, rows.stop, device=out.device)[:, None] >= block.live
        for columns in pieces(len(chunk.weight), _PANEL_COLUMNS):
            is_target = _is_target(block.targets[rows], chunk.first + columns.start, columns.stop - columns.start)
            if kept is None:
                logits = _capped(_logits(block, rows, chunk, columns, request), chunk, columns, request)
                exponents = (logits - slopes.top).mul_(slopes.rate)
            else:
                logits, exponents = _recalled(kept, rows, columns, slopes, is_target)
            p, factor = exponents.sub_(slopes.log2_total).exp2(), slopes.per_p
            if request.entropy:
                factor = factor + slopes.per_p_log_p * exponents.clamp_(min=LEAST_EXPONENT)
            if request.log_collision:
                factor = factor + slopes.per_p_squared * p
            gradient = p.mul_(factor).add_(torch.where(is_target, slopes.at_target, 0)).add_(slopes.constant)
            if request.softcap is not None:
                gradient *= (1 - (logits / request.softcap).square_()).clamp_(min=0)
            out[rows, columns] = gradient.masked_fill_(dead, 0)


def _add_to_tokens(gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, spare: Tensor) -> None:
    count = _live_rows(live, len(out))
    _multiply(gradient[:count, : len(b)], b, out[:count], accumulate=True)


def _add_to_classes(
    gradient: Tensor, b: Tensor, out: Tensor, live: Tensor, gain: Tensor | None, accumulate: bool
) -> None:
    count = _live_rows(live, len(b))
    a, b = gradient[:count, : len(out)].t(), b[:count]
    if gain is None and out.dtype == torch.float32:  # the vendor may sum a 16-bit result in 16 bits
        _multiply(a, b, out, accumulate)
        return
    for classes in pieces(len(out), _PANEL_ROWS * _PANEL_COLUMNS // max(b.shape[1], 1) or 1):
        product = _multiply(a[classes], b).mul_(1.0 if gain is None else gain)
        out[classes] = product.add_(out[classes]) if accumulate else product
        del product  # or the second piece would need more memory than the first, which is already written


def build(problem: Problem, config: None) -> Steps:
    return Steps(tokens.STEPS, _sums, _gradient, _add_to_tokens, _add_to_classes)
