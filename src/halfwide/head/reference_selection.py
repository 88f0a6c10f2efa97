"""The `torch` route's `steps.Selector`. It takes the kernels' random numbers, and so draws the same tokens.

`kernels.sampling` describes the draw. Sums here are in float64, so that no shape of a batch changes their FP32 bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.head import keys, statistics
from halfwide.head.blocking import slices
from halfwide.head.problem import GROUP
from halfwide.head.settings import GREEDY_BELOW, GROUP_COUNTER, RAW, TRUNCATED, Draws, Reals, Settings, check_tensors
from halfwide.head.statistics import MIN_ROW_MAX, Sums
from halfwide.head.steps import Stored, Tokens

_TILE_ELEMENTS = 2**21  # logits that are worked on at a time
_WORD = 2**32 - 1


def _row_tiles(stored: Stored) -> list[slice]:
    return slices(len(stored.logits), max(1, _TILE_ELEMENTS // stored.classes))


def prepare(settings: Settings, count: int, device: torch.device, is_raw: bool) -> tuple[Tokens, Draws]:
    def column(value: Tensor | float, dtype: torch.dtype) -> Tensor:
        return value if isinstance(value, Tensor) else torch.full((count,), value, dtype=dtype, device=device)

    temperature, top_p, min_p = (
        column(own, torch.float32) for own in (settings.temperature, settings.top_p, settings.min_p)
    )
    top_k, seed, position = (column(own, torch.int64) for own in (settings.top_k, settings.seed, settings.position))
    is_greedy = temperature < GREEDY_BELOW
    temperature = temperature.masked_fill(is_greedy, 1)
    exp2_scales = statistics.exp2_scales(torch.ones_like(temperature) if is_raw else temperature)
    order = torch.arange(count, device=device)
    check_tensors(settings, exp2_scales)
    live_count = torch.full((1,), count, dtype=torch.int32, device=device)
    unwritten = torch.empty_like(temperature)
    reals = torch.stack(Reals(temperature, top_p, min_p, is_greedy.float(), unwritten, unwritten), 1)
    integers = torch.stack([top_k, seed, position, (order + 1) * settings.shares_seed], 1)
    return Tokens(order, torch.zeros_like(order, dtype=torch.int32), exp2_scales, live_count), Draws(reals, integers)


def philox(seed: Tensor, *counter: Tensor) -> Tensor:
    """The first word of Philox-4x32-10 (Salmon et al., 2011), for four words of counter. Words are held in int64."""
    key_low, key_high = seed & _WORD, seed >> 32 & _WORD
    a, b, c, d = counter
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # they wrap, and keep all 64 bits
        a, b = (second >> 32 ^ b ^ key_low) & _WORD, second & _WORD
        c, d = (first >> 32 ^ d ^ key_high) & _WORD, first & _WORD
        key_low, key_high = key_low + 0x9E3779B9 & _WORD, key_high + 0xBB67AE85 & _WORD
    return a


def _winners(weights: Tensor, numbers: Tensor, integers: Tensor, is_greedy: Tensor) -> Tensor:
    """[rows, 1]: the column that wins each row's race. In a greedy row that is the first with any weight."""
    _, seed, position, stream = integers[:, :, None].unbind(1)
    bits = philox(seed, numbers, stream, position & _WORD, position >> 32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    scores = torch.where(is_greedy, weights > 0, weights / -torch.log1p(-uniform.double()))
    return scores.nan_to_num_(0).argmax(1, keepdim=True)


def _edge(ranks: Tensor, weights: Tensor, goal: Tensor) -> Tensor:
    """[rows, 1]: the highest rank from which on the weights reach `goal`, found one bit at a time."""
    edge = torch.full_like(goal, -(2**31), dtype=torch.int64)
    for bit in reversed(range(32)):
        reaches = torch.where(ranks >= (edge + 2**bit).int(), weights, 0).sum(1, keepdim=True) >= goal
        edge += reaches * 2**bit
    return edge


def _may_hold(condition: Tensor) -> bool:
    """Only on the CPU can a step that no row needs be left out with no wait."""
    return not condition.is_cpu or bool(condition.any())


def _log_sum_exp(sums: Tensor) -> Tensor:
    return statistics.log(Sums(*sums.unbind(1)).sum_exp)[:, None]


def _draw_rows(logits: Tensor, sums: Tensor, reals: Tensor, integers: Tensor) -> list[Tensor]:
    classes, row_max = logits.shape[1], Sums(*sums[:, :, None].unbind(1)).row_max
    temperature, top_p, min_p, greedy, kept_floor, log_kept = reals[:, :, None].unbind(1)
    top_k, is_greedy, exp2_scale = integers[:, :1], greedy > 0, statistics.exp2_scales(temperature)
    floor = torch.where(is_greedy, row_max, row_max + min_p.double().log2().float() / exp2_scale)
    is_kept, ranks = logits >= floor.clamp(min=MIN_ROW_MAX), keys.ranks(logits)
    if _may_hold(top_k < classes):
        is_kept &= ranks >= _edge(ranks, is_kept.int(), top_k)
    weights = ((logits - row_max) * exp2_scale).double().exp2_().masked_fill_(~is_kept, 0)
    if _may_hold(top_p < 1):
        edge = _edge(ranks, weights, top_p * weights.sum(1, keepdim=True))
        is_kept &= (ranks >= edge) | (top_p >= 1)
        weights.masked_fill_(~is_kept, 0)

    groups = F.pad(weights, (0, -classes % GROUP)).unflatten(1, (-1, GROUP))
    masses, numbers = groups.sum(2), torch.arange(max(groups.shape[1:]), device=logits.device)
    group = _winners(masses, numbers[: masses.shape[1]] + GROUP_COUNTER, integers, is_greedy)
    members = groups.gather(1, group[:, :, None].expand(-1, 1, GROUP))[:, 0]
    token = group * GROUP + _winners(members, group * GROUP + numbers[:GROUP], integers, is_greedy)

    sums, logit = sums.clone(), logits.gather(1, token)
    Sums(*sums.unbind(1)).target_logit.copy_(logit[:, 0])
    logprob, *_ = statistics.outputs(sums, temperature[:, 0], token[:, 0] >= 0, classes, ())
    is_finite = logprob[:, None].isfinite()
    is_cut = ((top_k < classes) | (top_p < 1) | (min_p > 0)) & ~is_greedy & is_finite
    kept_floor.copy_(torch.where(is_cut, torch.where(is_kept, logits, row_max).amin(1, keepdim=True), MIN_ROW_MAX))
    log_kept.copy_(torch.where(is_cut, masses.sum(1, keepdim=True).log().float(), _log_sum_exp(sums)))
    truncated = ((logit - row_max) / temperature - log_kept).masked_fill_(is_greedy & is_finite, 0)
    return [token[:, 0], logprob, truncated[:, 0]]


def temper(stored: Stored, raw_sums: Tensor, draws: Draws) -> Tensor:
    table = raw_sums.clone()
    for rows in _row_tiles(stored):
        sums = Sums(*table[rows, :, None].unbind(1))
        temperature = Reals(*draws.reals[rows, :, None].unbind(1)).temperature
        exponents = (stored.logits[rows, : stored.classes] - sums.row_max) * statistics.exp2_scales(temperature)
        tempered = exponents.double().exp2_().sum(1, keepdim=True).float() + 0 * sums.sum_exp  # a NaN must stay
        sums.sum_exp.copy_(torch.where(temperature == 1, sums.sum_exp, tempered))
    return table


def draw(stored: Stored, sums: Tensor, draws: Draws, out: list[Tensor]) -> None:
    for rows in _row_tiles(stored):
        found = _draw_rows(stored.logits[rows, : stored.classes], sums[rows], draws.reals[rows], draws.integers[rows])
        for results, own in zip(out, found, strict=True):
            results[rows] = own


def rank(stored: Stored, sums: Tensor, draws: Draws, token: Tensor, mode: str, out: list[Tensor]) -> None:
    ranks, ids, logprobs = out
    k, reals = ids.shape[1] - 1, Reals(*draws.reals[:, :, None].unbind(1))
    logit = stored.logits.gather(1, token[:, None])
    for rows in _row_tiles(stored):
        ranks[rows] = (stored.logits[rows, : stored.classes] >= logit[rows].clamp(min=MIN_ROW_MAX)).sum(1)
    top_keys(stored, k, 0, found := ids.new_empty(len(ids), k))
    top_logits, top_ids = keys.unpack(found.sort(1, descending=True).values)
    torch.cat([token[:, None], top_ids], 1, out=ids)
    logits = torch.cat([logit, top_logits], 1)
    if mode == TRUNCATED:
        logits.masked_fill_(logits < reals.floor, -torch.inf)
    shifted = logits - Sums(*sums[:, :, None].unbind(1)).row_max
    log_mass = reals.log_kept if mode == TRUNCATED else _log_sum_exp(sums)
    torch.sub(shifted if mode == RAW else shifted / reals.temperature, log_mass, out=logprobs)


def top_keys(stored: Stored, k: int, vocab_start: int, out: Tensor) -> None:
    ids, count = torch.arange(vocab_start, vocab_start + stored.classes, device=out.device), min(k, stored.classes)
    out.fill_(keys.NOTHING)
    for rows in _row_tiles(stored):
        out[rows, :count] = keys.pack(stored.logits[rows, : stored.classes], ids).topk(count, 1, sorted=False).values


def update_top(chunk: Stored, vocab_start: int, top_keys: Tensor, floors: Tensor) -> None:
    ids = torch.arange(vocab_start, vocab_start + chunk.classes, device=top_keys.device)
    for rows in _row_tiles(chunk):
        both = torch.cat([top_keys[rows], keys.pack(chunk.logits[rows], ids)], 1)
        top_keys[rows] = both.topk(top_keys.shape[1], 1, sorted=False).values


def take_listed(chunk: Stored, first: int, columns: Tensor, out: Tensor) -> None:
    nearest = (columns - first).clamp_(0, chunk.classes - 1)
    out.copy_(torch.where(nearest + first == columns, chunk.logits.gather(1, nearest), out))
