"""The two passes, over blocks of tokens and chunks of the vocabulary. A route supplies the steps.

Tokens that count are packed to the front, and their number stays on the device for the kernels to read. The
backward pass allocates before it writes, so that running out of memory leaves `main_grad` and what was kept whole.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.gemm.autograd import lift_for_fp16
from halfwide.head import blocking, lora, statistics
from halfwide.head.problem import LINE, Block, Chunk, Kept, MainGrad, Operands, Problem, Request, Steps, Wanted

_FACTORS = slice(statistics.Slopes._fields.index("per_p"), statistics.Slopes._fields.index("chosen"))


class Packing(NamedTuple):
    tokens: Block  # all of them, not yet packed
    order: Tensor  # each packed row's token
    sources: Tensor  # the same, but the rows of ignored tokens repeat the first: a NaN of theirs must meet no zero


class Rider(NamedTuple):
    """A product with the logits' gradient: a 16-bit factor, and where its result goes."""

    factor: Tensor | None  # None is the weight on the way to the tokens, and the hidden states on that to the classes
    out: Tensor


def _pack(operands: Operands, low: Tensor | None, table: Tensor, ignore_index: int) -> Packing:
    ignored, order = (operands.targets == ignore_index).to(torch.uint8).sort(stable=True)
    counted = ignored == 0
    tokens = Block(operands.hidden, low, operands.targets.int(), table, counted.sum(0, True, dtype=torch.int32))
    return Packing(tokens, order, torch.where(counted, order, order[:1]))


def _new_block(packing: Packing, height: int) -> Block:
    parts = [None if part is None else part.new_empty(height, *part.shape[1:]) for part in packing.tokens[:-1]]
    return Block._make([*parts, torch.empty_like(packing.tokens.live)])


def _block(packing: Packing, rows: slice, room: Block) -> Block:
    """Pack these rows into `room`, which may be higher."""
    sources, height = packing.sources[rows], rows.stop - rows.start
    parts = [
        None if part is None or out is None else torch.index_select(part, 0, sources, out=out[:height])
        for part, out in zip(packing.tokens[:-1], room, strict=False)
    ]
    return Block._make([*parts, torch.sub(packing.tokens.live, rows.start, out=room.live).clamp_(0, height)])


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
    if tokens and request.columns:
        (head, low), blocks = _head(operands, request), blocking.forward_blocks(problem, tokens, scratch)
        packing = _pack(operands, low, rates, request.ignore_index)
        room = _new_block(packing, blocks[0].stop)
        for rows in blocks:
            own = _kept_part(kept, rows, slice(0, request.columns)) if request.keeps else None
            sums.index_copy_(0, packing.order[rows], steps.sums(_block(packing, rows, room), head, request, own))
    return sums, kept


class _Backward(NamedTuple):
    """What all sweeps of one backward pass share."""

    steps: Steps
    request: Request
    head: Chunk
    gain: Tensor | None  # undoes the lift on the slopes
    packing: Packing
    kept: Kept
    chunks: list[slice]
    # For one block: its tokens, a chunk of its logits' gradient, and FP32 sums for each product that goes to tokens.
    room: Block
    buffer: Tensor
    totals: list[Tensor]


class _Sweep(NamedTuple):
    blocks: Sequence[slice]
    only_block: Block | None  # packed once for all chunks, where there is just one
    to_tokens: Sequence[Rider]  # into FP32 sums, for the first block alone
    to_classes: Sequence[Rider]


def _add_block(work: _Backward, sweep: _Sweep, rows: slice, columns: slice, outs: Sequence[Tensor]) -> None:
    steps, request, chunk = work.steps, work.request, _chunk(work.head, columns)
    block = sweep.only_block or _block(work.packing, rows, work.room)
    gradient = work.buffer[: len(block.hidden), : blocking.whole_lines(len(chunk.weight))]
    steps.gradient(block, chunk, request, _kept_part(work.kept, rows, columns) if request.keeps else None, gradient)
    for factor, total in sweep.to_tokens if rows == sweep.blocks[0] else ():
        steps.add_to_tokens(gradient, (work.head.weight if factor is None else factor)[columns], total, block.live)
    for (factor, _), out in zip(sweep.to_classes, outs, strict=True):
        own = block.hidden if factor is None else factor[rows]
        steps.add_to_classes(gradient, own, out, block.live, work.gain, out.dtype == torch.float32)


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
    height = blocks[0].stop - blocks[0].start
    totals = [Rider(factor, total[:height].zero_()) for (factor, _), total in zip(to_tokens, work.totals, strict=True)]
    only_block = _block(work.packing, blocks[0], work.room) if len(blocks) == 1 else None
    for columns in work.chunks:
        _add_chunk(work, _Sweep(blocks, only_block, totals, to_classes), columns)
    for (_, out), (_, total) in zip(to_tokens, totals, strict=True):
        total = total if work.gain is None else total.mul_(work.gain)
        rounded = total if out.dtype == total.dtype else work.room.hidden[:height].copy_(total)
        out.index_copy_(0, work.packing.order[blocks[0]], rounded)


@contextlib.contextmanager
def _writing(main_grad: MainGrad | None) -> Iterator[None]:
    """Only the `torch` route allocates in this block: temporaries, of which its first chunk needs the most."""
    if main_grad is not None:
        torch.autograd.graph.increment_version(main_grad.buffer)  # autograd can't see a kernel's writes
        if main_grad.overwritten:
            main_grad.buffer.zero_()
    try:
        yield
    except torch.OutOfMemoryError as error:
        if main_grad is not None:
            error.add_note("main_grad may hold a part of this pass's gradient")
        raise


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
    main_grad: MainGrad | None,
    wanted: Wanted,
    request: Request,
) -> list[Tensor]:
    """The wanted gradients. That of the weight is added to `main_grad` in its place, if there is one."""
    hidden, weight, _, low, up, _ = operands
    tokens, dtype, device = len(hidden), hidden.dtype, hidden.device
    found = grad_hidden, grad_weight, grad_bias, grad_low, grad_up = new_gradients(operands, wanted)
    if not (tokens and request.columns):
        with _writing(main_grad):
            return [gradient.zero_() for gradient in found]
    (head, low_terms), (slopes, gain) = _head(operands, request), _lifted(slopes, dtype)
    packing = _pack(operands, low_terms, slopes, request.ignore_index)

    def new_sums(rows: int, factor: Tensor) -> Tensor:
        return torch.zeros(rows, factor.shape[1], dtype=torch.float32, device=device)

    to_tokens: dict[str, Rider] = {"hidden": Rider(None, grad_hidden)} if wanted.hidden else {}
    to_classes: dict[str, Rider] = {}
    if wanted.bias:
        ones = torch.ones(tokens, lora.STEP, dtype=dtype, device=device)
        to_classes["bias"] = Rider(ones, new_sums(len(weight), ones))
    if wanted.low and up is not None:
        factor, up_lift = lora.narrowed(up[: request.columns], dtype)
        to_tokens["low"] = Rider(factor, new_sums(tokens, factor))
    if wanted.up and low is not None:
        factor, low_lift = lora.narrowed(low.index_select(0, packing.sources), dtype)
        to_classes["up"] = Rider(factor, new_sums(len(weight), factor))
    if wanted.weight or main_grad is not None:
        to_classes["weight"] = Rider(None, grad_weight if main_grad is None else main_grad.buffer)
        grad_weight[request.columns :].zero_()

    blocks = blocking.backward_blocks(problem, tokens, scratch)
    stages_weight = wanted.weight and len(blocks) > 1
    in_place = request.keeps and spends_kept and steps.overwrites_kept and len(blocks) == 1
    chunks = blocking.backward_chunks(problem, blocks[0].stop, request.columns, stages_weight, scratch)
    chunks = [slice(0, request.columns)] if in_place else chunks
    tokenwise, classwise, height = list(to_tokens.values()), list(to_classes.values()), blocks[0].stop
    buffer = kept.exponentials if in_place else hidden.new_empty(height, blocking.whole_lines(chunks[0].stop))
    totals = [slopes.new_empty(height, rider.out.shape[1]) for rider in tokenwise]
    work = _Backward(steps, request, head, gain, packing, kept, chunks, _new_block(packing, height), buffer, totals)
    if in_place:  # should the pass be interrupted, autograd then refuses to run it again
        torch.autograd.graph.increment_version(buffer)
    with _writing(main_grad):
        # Neither all tokens' nor all classes' FP32 sums fit. To round each gradient once, later blocks are made twice.
        if stages_weight:
            _sweep(work, blocks, tokenwise, classwise)
            blocks, classwise = blocks[1:], []
        for rows in blocks if tokenwise or classwise else ():
            _sweep(work, [rows], tokenwise, classwise)

    if wanted.bias:
        grad_bias.copy_(to_classes["bias"].out[:, 0])
    if wanted.low:
        grad_low.copy_(to_tokens["low"].out[:, : problem.rank].div_(up_lift))
    if wanted.up:
        grad_up.copy_(to_classes["up"].out[:, : problem.rank].div_(low_lift))
    return list(found)
