"""Both passes at listed ids: `logprobs_at`, `top_logprobs`, and the logits of a `support`.

The forward pass scans the vocabulary in chunks, and stores the FP32 logits of only those tiles that it will read. They
come from the kernel of `logprobs`, and so have its bits. Backward is that of `logprobs`, but that the entries of
dlogits at the listed ids are made here, in FP32: a likely id's two terms nearly cancel, and must do so before they are
rounded.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from halfwide.dispatch import assertions
from halfwide.dispatch.launcher import ceil_div
from halfwide.head import arguments, blocking, keys, sharding, statistics
from halfwide.head.blocking import Sizes
from halfwide.head.passes.backward import Outlet, from_coefficients, zeros
from halfwide.head.passes.blocks import Blocks, stored_logits
from halfwide.head.passes.sweeps import Listed
from halfwide.head.problem import GROUP, PADDING, SUPPORT, Operands, Problem, Request, Wanted
from halfwide.head.sharding import Shards
from halfwide.head.statistics import Coefficients, Sums
from halfwide.head.steps import Panel, Saved, Steps, Stored, Tokens, part


def _check_values(ids: Tensor, targets: Tensor, temperatures: Tensor, request: Request, tokens: Tokens) -> None:
    """The ids come first, since the targets may have been made from them."""
    rule = f"listed ids must be in [0, {request.vocab_size}), or be {PADDING} for padding"
    arguments.require(ids.clamp(PADDING, request.vocab_size - 1) == ids, ids, rule, tokens.row_params)
    arguments.check_values(targets, temperatures, request, tokens.row_params)
    if request.task == SUPPORT:
        is_valid = (ids == targets[:, None]).any(1) | (targets == request.ignore_index)
        arguments.require(is_valid, targets, "a target must be among its token's support", tokens.row_params)


def _scanned_panels(
    problem: Problem, steps: Steps, operands: Operands, request: Request, tokens: Tokens, in_order: bool
) -> Iterator[tuple[slice, Tokens, Panel, int]]:
    """Each block's packed rows, and its tokens, panel and width for `Steps.scan_logits`."""
    sizes = Sizes.of(operands, request)
    if sizes.tokens and sizes.classes:
        block_rows, width = blocking.scanned_blocks(sizes, request, problem.hardware.compute_units)
        blocks = Blocks(steps, operands, request, tokens, block_rows[0].stop, in_order=in_order)
        for rows in block_rows:
            block_tokens, block = blocks.load(rows)
            yield rows, block_tokens, block.cut(slice(0, request.classes)), width


def _take(steps: Steps, columns: Tensor, out: Tensor, rows: slice, first: int, chunk: Stored) -> None:
    steps.selector.take_listed(chunk, first, part(columns, rows), part(out, rows))


def _logits_at(
    problem: Problem, steps: Steps, operands: Operands, request: Request, tokens: Tokens, ids: Tensor, sums: Tensor
) -> Tensor:
    """[tokens, K], with -inf at padding and at the ids of other ranks."""
    columns = ids.long() - request.vocab_start
    is_elsewhere = (columns < 0) | (columns >= request.classes)
    columns = columns.masked_fill_(is_elsewhere, 0).index_select(0, tokens.order)
    packed = sums.new_empty(ids.shape)
    for rows, block_tokens, panel, width in _scanned_panels(problem, steps, operands, request, tokens, in_order=False):
        floors = sums.new_full((ceil_div(request.classes, GROUP), rows.stop - rows.start), math.inf)
        floors.scatter_(0, columns[rows].t() // GROUP, -math.inf)  # only the groups with a listed id are stored
        take = functools.partial(_take, steps, columns[rows], packed[rows])
        steps.scan_logits(block_tokens, panel, request, sums, width, floors, take)
        del floors  # or two blocks' would be alive at once
    if assertions.DEFERRED:  # a failed check has spoiled the scales, and the logits must follow
        packed += 0 * tokens.row_params[:1]
    return torch.empty_like(packed).index_copy_(0, tokens.order, packed).masked_fill_(is_elsewhere, -math.inf)


def _update(
    steps: Steps, vocab_start: int, top_keys: Tensor, floors: Tensor, rows: slice, first: int, chunk: Stored
) -> None:
    steps.selector.update_top(chunk, vocab_start + first, part(top_keys, rows), part(floors, rows))


def _top_keys(
    problem: Problem, steps: Steps, operands: Operands, request: Request, tokens: Tokens, sums: Tensor
) -> Tensor:
    """[tokens, k]: those of this rank's largest logits, in order."""
    sizes, found = Sizes.of(operands, request), tokens.order.new_full((len(sums), request.top), keys.NOTHING)
    if blocking.scans(sizes, request):
        floors = sums.new_full((sizes.tokens,), -math.inf)
        for rows, block_tokens, panel, width in _scanned_panels(
            problem, steps, operands, request, tokens, in_order=True
        ):
            update = functools.partial(_update, steps, request.vocab_start, found[rows], floors[rows])
            by_group = floors[rows].expand(ceil_div(request.classes, GROUP), -1)
            steps.scan_logits(block_tokens, panel, request, sums, width, by_group, update)
        return found.sort(1, descending=True).values
    if sizes.tokens and sizes.classes:
        block_rows = blocking.stored_blocks(sizes, request)
        buffer = found.new_empty(block_rows[0].stop, 3 * request.top)
        for rows, stored in stored_logits(steps, operands, request, tokens, block_rows, sums):
            steps.selector.top_keys(stored, request.top, request.vocab_start, own := buffer[: len(stored.logits)])
            found[rows] = own.topk(request.top, 1).values
    return found


def forward(
    problem: Problem,
    steps: Steps,
    operands: Operands,
    request: Request,
    temperatures: Tensor,
    ids: Tensor | None,
    shards: Shards | None,
) -> list[Tensor]:
    """The result, the ids if they were to be found, their logits, and the sums. All are over every rank's classes."""
    targets = operands.targets
    tokens = steps.pack(targets, temperatures, request, check=ids is None)
    sums = statistics.sums_of_nothing(len(targets), problem.device)
    found_ids = tokens.order.new_empty(0)
    if ids is None:
        top = _top_keys(problem, steps, operands, request, tokens, sums)
        if shards is not None:
            top = torch.cat(sharding.all_gather(top, shards.group).unbind(), 1).topk(request.top, 1).values
        logits, found_ids = keys.unpack(top)
    else:
        _check_values(ids, targets, temperatures, request, tokens)
        logits = _logits_at(problem, steps, operands, request, tokens, ids, sums)
        if shards is not None:
            logits = sharding.all_gather(logits, shards.group).amax(0)
    if request.task == SUPPORT:
        return [logits.clone(), found_ids, logits, sums]

    # Taking the largest logit for the target gives -log(sum_exp), with the bits that `logprobs` has for it.
    columns = Sums(*sums.unbind(1))
    columns.target_logit.copy_(columns.row_max)
    if shards is None:
        at_max, *_ = steps.outputs(sums, targets, temperatures, request)
    else:
        parts, is_live = sharding.all_gather(sums, shards.group), targets != request.ignore_index
        sums, at_max, *_ = statistics.merge_ranks(parts, list(shards.counts), temperatures, is_live, "")
    logprobs = (logits - Sums(*sums.unbind(1)).row_max[:, None]).div_(temperatures[:, None]).add_(at_max[:, None])
    return [logprobs if ids is None else logprobs.masked_fill_(ids == PADDING, 0), found_ids, logits, sums]


def _sum_repeats(ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """In rows that are sorted by id, the first of each run takes the run's gradients, and the others become padding.

    The sums go in doubling steps, so they need no atomics, and their bits repeat.
    """
    for step in (2**level for level in range((ids.shape[1] - 1).bit_length())):
        grads[:, :-step] += torch.where(ids[:, step:] == ids[:, :-step], grads[:, step:], 0)
    ids[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], PADDING)
    return ids, grads


def backward(
    problem: Problem,
    steps: Steps,
    operands: Operands,
    request: Request,
    saved: Saved,
    upstream: list[Tensor],
    wanted: Wanted,
    outlet: Outlet,
) -> list[Tensor | None]:
    if not (len(operands.hidden) and request.classes):
        return zeros(operands, wanted, outlet)
    (ids, logits), (grads,) = saved.more, upstream
    is_normalised = request.task != SUPPORT
    grads = torch.where(ids == PADDING, 0, grads)
    tokens = steps.pack(operands.targets, saved.temperatures, request, check=False)
    total = grads.sum(1) if is_normalised else grads.new_zeros(len(grads))
    table = steps.coefficients(saved, {"logprob": total}, tokens, request)
    coeffs = Coefficients(*table[:, :, None].unbind(1))

    ids, places = ids[tokens.order].long().sort(dim=1, stable=True)
    logits, grads = (values[tokens.order].gather(1, places) for values in (logits, grads))
    ids, dlogits = _sum_repeats(ids, grads)
    if is_normalised:
        p = (logits - coeffs.row_max).mul_(coeffs.exp2_scale).sub_(coeffs.log2_sum_exp).exp2_()
        dlogits.sub_(p.mul_(total[tokens.order, None])).div_(saved.temperatures[tokens.order, None])
    dlogits *= request.scale
    if request.softcap is not None:
        dlogits *= (1 - (logits / request.softcap).square_()).clamp_(min=0)
    listed = Listed(ids, dlogits.masked_fill_(ids == PADDING, 0), are_all=not is_normalised)

    coeffs.target_logit.copy_(logits.amax(1, keepdim=True))  # by which FP16's scaling knows a greedy token
    tokens = tokens._replace(targets=tokens.targets.fill_(PADDING), row_params=table)
    return from_coefficients(problem, steps, operands, request, saved, tokens, wanted, outlet, listed)
