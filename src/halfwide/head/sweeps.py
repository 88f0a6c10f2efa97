"""The two passes, over blocks of tokens and chunks of the vocabulary. A route supplies the steps.

Tokens that count are packed to the front, and their number stays on the device for the kernels to read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.gemm.autograd import lift_for_fp16
from halfwide.head import blocking, lora, statistics
from halfwide.head.problem import LINE, Block, Chunk, Kept, Operands, Problem, Request, Steps, Wanted

_FACTORS = slice(statistics.Slopes._fields.index("per_p"), statistics.Slopes._fields.index("chosen"))


class Packing(NamedTuple):
    order: Tensor  # each packed row's token
    sources: Tensor  # the same, but the rows of ignored tokens repeat the first: a NaN of theirs must meet no zero
    live: Tensor


class Rider(NamedTuple):
    """A product with the logits' gradient: a 16-bit factor, and where its result goes."""

    factor: Tensor | None  # None is the weight on the way to the tokens, and the hidden states on that to the classes
    out: Tensor


def _pack(targets: Tensor, ignore_index: int) -> Packing:
    ignored, order = (targets == ignore_index).to(torch.uint8).sort(stable=True)
    return Packing(order, torch.where(ignored == 0, order, order[:1]), (ignored == 0).sum(0, True, dtype=torch.int32))


def _block(operands: Operands, low: Tensor | None, table: Tensor, packing: Packing, rows: slice) -> Block:
    sources = packing.sources[rows]
    return Block(
        hidden=operands.hidden.index_select(0, sources).contiguous(),
        low=None if low is None else low.index_select(0, sources),
        targets=operands.targets.index_select(0, sources).int(),
        table=table.index_select(0, sources),
        live=(packing.live - rows.start).clamp_(0, rows.stop - rows.start),
    )


def _head(operands: Operands, request: Request) -> tuple[Chunk, Tensor | None]:
    """All of the head, and the tokens' side of its adapter."""
    hidden, weight, bias, low, up, _ = operands
    if low is not None and up is not None:
        low, up = lora.terms(low, up, hidden.dtype)
    bias = None if bias is None else bias.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return _chunk(Chunk(request.first, weight, bias, up), slice(0, request.columns)), low


def _chunk(head: Chunk, columns: slice) -> Chunk:
    bias, up = (None if tensor is None else tensor[columns] for tensor in (head.bias, head.up))
    return Chunk(head.first + columns.start, head.weight[columns], bias, up)


def new_kept(hidden: Tensor, request: Request) -> Kept:
    tokens, width = hidden.shape[0], blocking.whole_lines(request.columns) if request.keeps else 0
    return Kept(hidden.new_empty(tokens, width), hidden.new_empty(tokens, width // LINE, dtype=torch.float32))


def _kept_part(kept: Kept, rows: slice, columns: slice) -> Kept:
    first, end = columns.start // LINE, blocking.whole_lines(columns.stop) // LINE
    return Kept(kept.exponentials[rows, first * LINE : end * LINE], kept.tops[rows, first:end])


def forward(
    problem: Problem, steps: Steps, scratch: int, operands: Operands, rates: Tensor, request: Request
) -> tuple[Tensor, Kept]:
    """Each token's Sums over this rank's rows. Those of an ignored token mean nothing."""
    tokens = len(operands.hidden)
    sums, kept = statistics.of_nothing(tokens, problem.device), new_kept(operands.hidden, request)
    if request.columns:
        packing, (head, low) = _pack(operands.targets, request.ignore_index), _head(operands, request)
        for rows in blocking.forward_blocks(problem, tokens, scratch):
            own = _kept_part(kept, rows, slice(0, request.columns)) if request.keeps else None
            found = steps.sums(_block(operands, low, rates, packing, rows), head, request, own)
            sums.index_copy_(0, packing.order[rows], found)
    return sums, kept


class _Backward(NamedTuple):
    """What all sweeps of one backward pass share."""

    steps: Steps
    operands: Operands
    request: Request
    head: Chunk
    low: Tensor | None
    slopes: Tensor
    gain: Tensor | None  # undoes the lift on the slopes
    packing: Packing
    kept: Kept
    chunks: list[slice]
    in_place: bool  # the logits' gradient replaces the kept exponentials


class _Sweep(NamedTuple):
    blocks: Sequence[slice]
    only_block: Block | None  # packed once for all chunks, where there is just one
    to_tokens: Sequence[Rider]  # into FP32 sums, for the first block alone
    to_classes: Sequence[Rider]
    buffer: Tensor


def _add_block(work: _Backward, sweep: _Sweep, rows: slice, columns: slice, outs: Sequence[Tensor]) -> None:
    steps, request, chunk = work.steps, work.request, _chunk(work.head, columns)
    block = sweep.only_block or _block(work.operands, work.low, work.slopes, work.packing, rows)
    gradient = sweep.buffer[: len(block.hidden), : blocking.whole_lines(len(chunk.weight))]
    steps.gradient(block, chunk, request, _kept_part(work.kept, rows, columns) if request.keeps else None, gradient)
    for (factor, _), out in zip(sweep.to_classes, outs, strict=True):
        own = block.hidden if factor is None else factor[rows]
        steps.add_to_classes(gradient, own, out, block.live, work.gain, out.dtype == torch.float32)
    for factor, total in sweep.to_tokens if rows == sweep.blocks[0] else ():
        steps.add_to_tokens(gradient, (work.head.weight if factor is None else factor)[columns], total, block.live)


def _add_chunk(work: _Backward, sweep: _Sweep, columns: slice) -> None:
    """An FP32 result is added to. One of 16 bits is written once, so over several blocks it is summed beside it."""
    outs = [rider.out[columns] for rider in sweep.to_classes]
    direct = [out.dtype == torch.float32 or len(sweep.blocks) == 1 for out in outs]
    sums = [out if own else torch.zeros_like(out, dtype=torch.float32) for out, own in zip(outs, direct, strict=True)]
    for rows in sweep.blocks:
        _add_block(work, sweep, rows, columns, sums)
    for out, total in zip(outs, sums, strict=True):
        if total is not out:
            out.copy_(total)


def _sweep(work: _Backward, blocks: Sequence[slice], to_tokens: Sequence[Rider], to_classes: Sequence[Rider]) -> None:
    """Make the logits' gradient of `blocks`, a chunk at a time. `to_tokens` get that of the first block alone."""
    height, width = blocks[0].stop - blocks[0].start, blocking.whole_lines(work.chunks[0].stop)
    totals = [Rider(factor, work.slopes.new_zeros(height, out.shape[1])) for factor, out in to_tokens]
    only_block = _block(work.operands, work.low, work.slopes, work.packing, blocks[0]) if len(blocks) == 1 else None
    buffer = work.kept.exponentials if work.in_place else work.operands.hidden.new_empty(height, width)
    sweep = _Sweep(blocks, only_block, totals, to_classes, buffer)
    for columns in work.chunks:
        _add_chunk(work, sweep, columns)
    del sweep, only_block, buffer  # their memory serves for the rounded sums
    for (_, out), (_, total) in zip(to_tokens, totals, strict=True):
        total = total if work.gain is None else total.mul_(work.gain)
        out.index_copy_(0, work.packing.order[blocks[0]], total.to(out.dtype))


def _lifted(slopes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """One power of two for the whole call: the weight's gradient sums over tokens, so they must share it."""
    if dtype == torch.bfloat16 or not len(slopes):
        return slopes, None
    lift = lift_for_fp16(slopes[:, _FACTORS].abs().sum(1).nan_to_num(0, 0, 0), 0)
    slopes = slopes.clone()
    slopes[:, _FACTORS] *= lift
    return slopes, 1 / lift


def new_gradients(operands: Operands, wanted: Wanted) -> list[Tensor]:
    """Of hidden, weight, bias, low and up, unwritten. One that is not wanted has no elements."""
    hidden, weight, bias, low, up, _ = operands
    return [
        tensor.new_empty(tensor.shape) if wants and tensor is not None else hidden.new_empty(0)
        for tensor, wants in zip((hidden, weight, bias, low, up), wanted, strict=True)
    ]


def backward(
    problem: Problem,
    steps: Steps,
    scratch: int,
    operands: Operands,
    slopes: Tensor,
    kept: Kept,
    spends_kept: bool,
    main_grad: Tensor | None,
    wanted: Wanted,
    request: Request,
) -> list[Tensor]:
    """The wanted gradients. That of the weight is added to `main_grad` in its place, if there is one."""
    hidden, weight, _, low, up, targets = operands
    tokens, dtype, device = len(hidden), hidden.dtype, hidden.device
    found = grad_hidden, grad_weight, grad_bias, grad_low, grad_up = new_gradients(operands, wanted)
    if not (tokens and request.columns):
        return [gradient.zero_() for gradient in found]
    packing = _pack(targets, request.ignore_index)

    def new_sums(rows: int, factor: Tensor) -> Tensor:
        return torch.zeros(rows, factor.shape[1], dtype=torch.float32, device=device)

    to_tokens: dict[str, Rider] = {"hidden": Rider(None, grad_hidden)} if wanted.hidden else {}
    to_classes: dict[str, Rider] = {}
    if wanted.weight or main_grad is not None:
        to_classes["weight"] = Rider(None, grad_weight if main_grad is None else main_grad)
        grad_weight[request.columns :].zero_()
    if wanted.bias:
        ones = torch.ones(tokens, lora.STEP, dtype=dtype, device=device)
        to_classes["bias"] = Rider(ones, new_sums(len(weight), ones))
    if wanted.low and up is not None:
        factor, up_lift = lora.narrowed(up[: request.columns], dtype)
        to_tokens["low"] = Rider(factor, new_sums(tokens, factor))
    if wanted.up and low is not None:
        factor, low_lift = lora.narrowed(low.index_select(0, packing.sources), dtype)
        to_classes["up"] = Rider(factor, new_sums(len(weight), factor))

    blocks = blocking.backward_blocks(problem, tokens, scratch)
    stages_weight = wanted.weight and len(blocks) > 1
    in_place = request.keeps and spends_kept and steps.overwrites_kept and len(blocks) == 1
    chunks = blocking.backward_chunks(problem, blocks[0].stop, request.columns, stages_weight, scratch)
    chunks = [slice(0, request.columns)] if in_place else chunks
    work = _Backward(
        steps, operands, request, *_head(operands, request), *_lifted(slopes, dtype), packing, kept, chunks, in_place
    )
    tokenwise, classwise = list(to_tokens.values()), list(to_classes.values())
    # Neither all tokens' nor all classes' FP32 sums fit. To round each gradient once, later blocks are made twice.
    if stages_weight:
        _sweep(work, blocks, tokenwise, classwise)
        blocks, classwise = blocks[1:], []
    for rows in blocks if tokenwise or classwise else ():
        _sweep(work, [rows], tokenwise, classwise)

    if wanted.bias:
        grad_bias.copy_(to_classes["bias"].out[:, 0])
    if wanted.low:
        grad_low.copy_(to_tokens["low"].out[:, : problem.rank] / up_lift)
    if wanted.up:
        grad_up.copy_(to_classes["up"].out[:, : problem.rank] / low_lift)
    return list(found)
