"""The pass of `sample`: the logits of a block of tokens are stored in FP32, and a selector draws from them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from halfwide.dispatch.launcher import ceil_div
from halfwide.head import blocking, sharding, statistics
from halfwide.head.blocking import Sizes
from halfwide.head.passes.blocks import stored_logits
from halfwide.head.problem import GROUP, Operands, Problem, Request
from halfwide.head.settings import RAW, Draws, Reals, Settings
from halfwide.head.sharding import Shards
from halfwide.head.statistics import MIN_ROW_MAX, Sums
from halfwide.head.steps import Selector, Steps, Stored, part


def new_results(hidden: Tensor, request: Request) -> list[Tensor]:
    """The fields of a `Sample`, or of a `RankedSample`, unwritten."""
    count = hidden.shape[0]
    results = [hidden.new_empty(count, dtype=dtype) for dtype in (torch.int64, torch.float32, torch.float32)]
    if request.logprobs_mode:
        results.append(hidden.new_empty(count, dtype=torch.int64))
        results += [hidden.new_empty(count, 1 + request.top, dtype=dtype) for dtype in (torch.int64, torch.float32)]
    return results


def _copies(shards: Shards) -> int:
    """Of a row, at most: the whole, its exponentials, and twice the ranks' parts, each as long as the longest."""
    return 2 + ceil_div(2 * len(shards.counts) * max(shards.counts), sum(shards.counts))


def _gather(local: Tensor, exp2_scales: Tensor, shards: Shards) -> Stored:
    """Every rank's logits, with each group for a tile."""
    classes = sum(shards.counts)
    padded = local.new_zeros(len(local), max(shards.counts))
    padded[:, : local.shape[1]] = local
    logits = local.new_full((len(local), blocking.stored_width(classes)), -math.inf)
    parts = [
        own[:, :count] for own, count in zip(sharding.all_gather(padded, shards.group), shards.counts, strict=True)
    ]
    logits[:, :classes] = torch.cat(parts, 1)
    groups = logits[:, : ceil_div(classes, GROUP) * GROUP].unflatten(1, (-1, GROUP))
    group_max = groups.amax(2).clamp_(min=MIN_ROW_MAX)
    sum_exp = (groups - group_max[:, :, None]).mul_(exp2_scales[:, None, None]).exp2_().sum(2)
    return Stored(logits, torch.stack([group_max, sum_exp], 2), GROUP, classes)


def _select(selector: Selector, stored: Stored, sums: Tensor, draws: Draws, mode: str, out: list[Tensor]) -> None:
    token, logprob, truncated, *ranking = out
    tempered = selector.temper(stored, sums, draws) if mode == RAW else sums
    selector.draw(stored, tempered, draws, [token, logprob, truncated])
    if mode:
        selector.rank(stored, sums, draws, token, mode, ranking)


def _select_sharded(
    selector: Selector, local: Tensor, sums: Tensor, draws: Draws, mode: str, out: list[Tensor], shards: Shards
) -> None:
    """Each rank draws from all the logits, and so gets the same token."""
    token, logprob, truncated, *ranking = out
    temperatures = Reals(*draws.reals.unbind(1)).temperature
    summed_at = torch.ones_like(temperatures) if mode == RAW else temperatures
    exp2_scales, is_live = statistics.exp2_scales(summed_at), torch.ones_like(token, dtype=torch.bool)
    stored = _gather(local, exp2_scales, shards)
    sums = statistics.merge(sharding.all_gather(sums, shards.group), list(shards.counts), exp2_scales)
    _select(selector, stored, sums, draws, mode, out)
    # A sharded `logprobs` takes its logarithm in torch, and the token's log-prob must have the same bits.
    Sums(*sums.unbind(1)).target_logit.copy_(stored.logits.gather(1, token[:, None])[:, 0])
    exact, *_ = statistics.outputs(sums, summed_at, is_live, stored.classes, ())
    if mode:
        _, ids, listed = ranking
        is_same = (ids == token[:, None]) & ((listed == logprob[:, None]) | (mode == RAW))
        listed.copy_(torch.where(is_same, exact[:, None], listed))
    exact = torch.where(summed_at == temperatures, exact, logprob) if mode == RAW else exact
    truncated.copy_(torch.where(truncated == logprob, exact, truncated))
    logprob.copy_(exact)


def _no_logits(block_rows: list[slice], sums: Tensor) -> Iterator[tuple[slice, Stored]]:
    """For a rank that holds only padding."""
    sums.copy_(statistics.sums_of_nothing(len(sums), sums.device))
    return ((rows, Stored(sums.new_empty(rows.stop - rows.start, 0), None, 0, 0)) for rows in block_rows)


def run(
    problem: Problem, steps: Steps, operands: Operands, request: Request, settings: Settings, shards: Shards | None
) -> list[Tensor]:
    results = new_results(operands.hidden, request)
    # Ranks exchange each block, so all must cut the same ones.
    sizes = Sizes.of(operands, request)._replace(classes=request.vocab_size)
    if not sizes.tokens:
        return results
    block_rows = blocking.stored_blocks(sizes, request, 1 if shards is None else _copies(shards))
    mode = request.logprobs_mode
    tokens, draws = steps.selector.prepare(settings, sizes.tokens, problem.device, mode == RAW)
    sums = draws.reals.new_empty(sizes.tokens, len(Sums._fields))
    if request.classes:
        blocks = stored_logits(steps, operands, request, tokens, block_rows, sums)
    else:
        blocks = _no_logits(block_rows, sums)
    for rows, stored in blocks:
        own, out = Draws(part(draws.reals, rows), part(draws.integers, rows)), [part(each, rows) for each in results]
        if shards is None:
            _select(steps.selector, stored, part(sums, rows), own, mode, out)
        else:
            _select_sharded(steps.selector, stored.logits[:, : stored.classes], sums[rows], own, mode, out, shards)
    return results
