"""The two passes, over blocks of tokens and chunks of the vocabulary. A route supplies the steps.

Tokens that count are packed to the front, and their number stays on the device for the kernels to read. The
backward pass allocates before it writes, so that running out of memory leaves `main_grad` and what was kept whole.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.head import blocking, lifts, lora, statistics
from halfwide.head.problem import (
    LINE,
    Block,
    Chunk,
    Kept,
    MainGrad,
    Operands,
    Packing,
    Problem,
    Request,
    Saved,
    Steps,
    Wanted,
)


class _Source(NamedTuple):
    """All tokens, and room to pack a block of them in."""

    packing: Packing
    states: Sequence[Tensor | None]  # as a Block begins: hidden, low and scaled_hidden
    rooms: Sequence[Tensor | None]
    scales: Tensor | None  # of each packed row of scaled_hidden
    live: Tensor


class Rider(NamedTuple):
    """A product with the logits' gradient: a 16-bit factor, and where its result goes."""

    factor: Tensor | None  # None is the weight on the way to the tokens, and the hidden states on that to the classes
    out: Tensor
    gain: Tensor | None = None  # undoes FP16's lifts: one for each row on the way to the tokens, or else one in all


def _source(packing: Packing, hidden: Tensor, low: Tensor | None, height: int, scales: Tensor | None = None) -> _Source:
    states = hidden, low, None if scales is None else hidden
    rooms = [None if state is None else state.new_empty(height, state.shape[1]) for state in states]
    return _Source(packing, states, rooms, scales, torch.empty_like(packing.live))


def _block(steps: Steps, source: _Source, rows: slice) -> Block:
    packing, rooms, height = source.packing, source.rooms, rows.stop - rows.start
    if height < packing.order.numel():
        live = torch.sub(packing.live, rows.start, out=source.live).clamp_(0, height)
        packing = Packing._make([*(part[rows] for part in packing[:-1]), live])
        rooms = [None if room is None else room[:height] for room in rooms]
    gains = None, None, None if source.scales is None else source.scales[rows]
    for state, gain, room in zip(source.states, gains, rooms, strict=True):
        if state is not None and room is not None:
            steps.tokens.gather(state, packing.order, packing.live, gain, room)
    return Block._make([*rooms, *packing])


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
    problem: Problem, steps: Steps, scratch: int, operands: Operands, temperatures: Tensor, request: Request
) -> list[Tensor]:
    """Each token's Sums over this rank's rows, what is Kept, and the outputs as if there were no other rank."""
    hidden, targets, tokens = operands.hidden, operands.targets, operands.targets.numel()
    packing, kept = steps.tokens.pack(targets, temperatures, request, True), new_kept(hidden, request)
    if tokens and request.columns:
        (head, low), blocks = _head(operands, request), blocking.forward_blocks(problem, tokens, scratch)
        sums, source = statistics.new_sums(hidden), _source(packing, hidden, low, blocks[0].stop)
        for rows in blocks:
            own = _kept_part(kept, rows, slice(0, request.columns)) if request.keeps else None
            steps.sums(_block(steps, source, rows), head, request, own, sums)
    else:
        sums = statistics.of_nothing(tokens, problem.device)
    return [sums, *kept, *steps.tokens.outputs(sums, targets, temperatures, request)]


class _Backward(NamedTuple):
    """What all sweeps of one backward pass share."""

    steps: Steps
    request: Request
    head: Chunk
    source: _Source
    kept: Kept
    chunks: list[slice]
    # For one block: a chunk of its logits' gradient, and FP32 sums for each product that goes to tokens.
    buffer: Tensor
    totals: list[Tensor]
    spare: Tensor


class _Sweep(NamedTuple):
    blocks: Sequence[slice]
    only_block: Block | None  # packed once for all chunks, where there is just one
    to_tokens: Sequence[Rider]  # into FP32 sums, for the first block alone
    to_classes: Sequence[Rider]


def _add_block(work: _Backward, sweep: _Sweep, rows: slice, columns: slice, outs: Sequence[Tensor]) -> None:
    steps, request, chunk = work.steps, work.request, _chunk(work.head, columns)
    block = sweep.only_block or _block(steps, work.source, rows)
    gradient = work.buffer[: len(block.hidden), : blocking.whole_lines(len(chunk.weight))]
    steps.gradient(block, chunk, request, _kept_part(work.kept, rows, columns) if request.keeps else None, gradient)
    for factor, total, _ in sweep.to_tokens if rows == sweep.blocks[0] else ():
        steps.add_to_tokens(
            gradient, chunk.weight if factor is None else factor[columns], total, block.live, work.spare
        )
    hidden = block.hidden if block.scaled_hidden is None else block.scaled_hidden
    for (factor, _, gain), out in zip(sweep.to_classes, outs, strict=True):
        own = hidden if factor is None else factor[rows]
        steps.add_to_classes(gradient, own, out, block.live, gain, out.dtype == torch.float32)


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
    totals = [Rider(own.factor, total[:height].zero_()) for own, total in zip(to_tokens, work.totals, strict=True)]
    only_block = _block(work.steps, work.source, blocks[0]) if len(blocks) == 1 else None
    for columns in work.chunks:
        _add_chunk(work, _Sweep(blocks, only_block, totals, to_classes), columns)
    order, room = work.source.packing.order[blocks[0]], work.source.rooms[0]
    assert room is not None
    for rider, total in zip(to_tokens, totals, strict=True):
        gains = None if rider.gain is None else rider.gain[blocks[0]]
        work.steps.tokens.scatter(total.out, order, gains, rider.out, room[:height])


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
    saved: Saved,
    upstream: list[Tensor],
    spends_kept: bool,
    main_grad: MainGrad | None,
    wanted: Wanted,
    request: Request,
) -> list[Tensor]:
    """The wanted gradients. That of the weight is added to `main_grad` in its place, if there is one."""
    (hidden, weight, _, low, up, targets), kept = operands, Kept(saved.exponentials, saved.tops)
    tokens, dtype, device = len(hidden), hidden.dtype, hidden.device
    found = grad_hidden, grad_weight, grad_bias, grad_low, grad_up = new_gradients(operands, wanted)
    if not (tokens and request.columns):
        with _writing(main_grad):
            return [gradient.zero_() for gradient in found]
    packing = steps.tokens.pack(targets, saved.temperatures, request, False)
    packing = packing._replace(table=steps.tokens.slopes(saved.sums, saved.temperatures, upstream, packing, request))
    head, low_terms = _head(operands, request)
    lifted = lifts.lift_slopes(packing.table) if dtype == torch.float16 else None
    gains, largest, shares = lifted or (None, None, None)

    def new_sums(rows: int, factor: Tensor) -> Tensor:
        return torch.zeros(rows, factor.shape[1], dtype=torch.float32, device=device)

    to_tokens: dict[str, Rider] = {"hidden": Rider(None, grad_hidden, gains)} if wanted.hidden else {}
    to_classes: dict[str, Rider] = {}
    if wanted.bias:
        ones = torch.ones(tokens, lora.STEP, dtype=dtype, device=device)
        gain = None if lifted is None else lifts.scale_ones(lifted, ones)
        to_classes["bias"] = Rider(ones, new_sums(len(weight), ones), gain)
    if wanted.low and up is not None:
        factor, up_lift = lora.narrowed(up[: request.columns], dtype)
        to_tokens["low"] = Rider(factor, new_sums(tokens, factor), gains)
    if wanted.up and low is not None:
        steps.tokens.gather(low, packing.order, packing.live, shares, packed := low.new_empty(low.shape))
        factor, low_lift = lora.narrowed(packed, dtype)
        to_classes["up"] = Rider(factor, new_sums(len(weight), factor), largest)
    scales = None
    if wanted.weight or main_grad is not None:
        scales, gain = (None, None) if lifted is None else lifts.for_hidden(lifted, hidden, packing.order)
        to_classes["weight"] = Rider(None, grad_weight if main_grad is None else main_grad.buffer, gain)
        grad_weight[request.columns :].zero_()

    state_bytes = blocking.state_bytes(problem, is_scaled=scales is not None)
    blocks = blocking.backward_blocks(state_bytes, tokens, scratch)
    stages_weight = wanted.weight and len(blocks) > 1
    in_place = request.keeps and spends_kept and steps.overwrites_kept and len(blocks) == 1
    chunks = blocking.backward_chunks(problem, state_bytes, blocks[0].stop, request.columns, stages_weight, scratch)
    chunks = [slice(0, request.columns)] if in_place else chunks
    tokenwise, classwise, height = list(to_tokens.values()), list(to_classes.values()), blocks[0].stop
    buffer = kept.exponentials if in_place else hidden.new_empty(height, blocking.whole_lines(chunks[0].stop))
    totals = [packing.table.new_empty(height, rider.out.shape[1]) for rider in tokenwise]
    source = _source(packing, hidden, low_terms, height, scales)
    spare = packing.table.new_empty(steps.spare * bool(tokenwise))
    work = _Backward(steps, request, head, source, kept, chunks, buffer, totals, spare)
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
