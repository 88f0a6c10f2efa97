"""Choosing the fastest schedule that fits in `max_scratch`. A cost counts GEMMs of the size of the logits.

    recompute   Backward makes the logits again: 4 GEMMs, or 5 if the tokens need several blocks.
    keep all    The forward pass keeps every exponential in 16 bits: 3.
    keep some   It keeps those that fit, first in the weight's gradient, which is unwritten until backward: 3 to 4.
    early       It makes the gradients, a block of tokens at a time, and backward only scales them: 3 and a bit.

A frozen weight takes one fewer. The choice follows the call's arguments alone, never the memory that is free, so a
checkpoint's second run and every rank of a replica make the same one.
"""

import functools
from typing import NamedTuple

import torch

from halfwide import _compat
from halfwide.dispatch import plans
from halfwide.head import blocking
from halfwide.head.blocking import Sizes, align_up
from halfwide.head.problem import ALIGN, GROUP, STATISTICS, Operands, Request

_CONVERSION = 0.1  # the cost of turning all kept exponentials into dlogits
_LEAST_SHARE = 1 / 16  # of the exponentials, that is worth the extra launches
# With fewer tokens than this many times the features, few chunks in the gradient can turn into dlogits in place (see
# `passes.kept`). Then dlogits gets a roomy buffer, of this many columns, before any exponential is kept in scratch.
_GROWING_CHUNKS, _ROOMY_CHUNK = 1.5, 2**14
# An early block of this many tokens costs one more GEMM, in reading the weight or in adding to its FP32 gradient.
_ROWS_PER_READ, _ROWS_PER_SUM = 150, 900


class Freedom(NamedTuple):
    """What the call's surroundings allow."""

    keep_some: bool  # the sizes are plain numbers
    in_gradient: bool  # backward may write over what was saved, and hand it out as a gradient
    early: bool
    grows_chunks: bool = False


def _gradient_elements(sizes: Sizes, request: Request, with_weight: bool) -> int:
    """In the gradient of hidden, if that is trained, and perhaps in the weight's."""
    rows = sizes.tokens if "hidden" in request.trained else 0
    return (rows + sizes.classes if with_weight else rows) * sizes.features


def _early_sums_bytes(sizes: Sizes, request: Request) -> int:
    return 4 * _gradient_elements(sizes, request, request.trains_weight)


def _early_room(sizes: Sizes, request: Request) -> tuple[int, int]:
    """The bytes for an early block, and those for each of its tokens. It also has the gradients' own memory."""
    gradient_bytes = 2 * _gradient_elements(sizes, request, "weight" in request.trained)
    room = request.max_scratch + gradient_bytes - _early_sums_bytes(sizes, request)
    return room, blocking.exp_bytes(sizes.classes) + max(sizes.forward_bytes, sizes.state_bytes)


def early_blocks(sizes: Sizes, request: Request) -> list[slice]:
    room, token_bytes = _early_room(sizes, request)
    return blocking.even_blocks(sizes.tokens, room // token_bytes)


def _knows_direction(request: Request) -> bool:
    """Whether each gradient is a multiple of something that the forward pass can sum.

    A token's row of dgrad is that, if only one of its results has a gradient. A wgrad sums over the tokens, so there
    they must all have the same upstream gradient.
    """
    if not request.reduction or request.entropy:
        return False
    has_wgrad = request.trains_weight or "bias" in request.trained or "lora_b" in request.trained
    return request.is_reduced or not has_wgrad


def _early_is_faster(sizes: Sizes, request: Request, extra_gemms: float) -> bool:
    """Than a schedule that costs `extra_gemms` more than keeping all."""
    if extra_gemms <= 0 or _early_sums_bytes(sizes, request) > request.max_scratch:
        return False
    rows = int((_ROWS_PER_SUM if request.trains_weight else _ROWS_PER_READ) / extra_gemms)
    room, token_bytes = _early_room(sizes, request)
    return align_up(rows) * token_bytes <= room


def _keeping_some(sizes: Sizes, request: Request, freedom: Freedom) -> Request:
    """The request with as many classes kept as fit beside one block of all tokens, if that is worth it."""
    tokens, classes, features, _ = sizes
    first = 0
    if freedom.in_gradient and "weight" in request.trained:
        first = classes * features // max(tokens, features) // GROUP * GROUP
    kept = request._replace(kept_in_gradient=first)
    spare = request.max_scratch - blocking.held_bytes(tokens, kept) - tokens * sizes.backward_bytes
    if spare < 0:
        return request
    if not freedom.grows_chunks or (first and tokens < _GROWING_CHUNKS * features):
        spare -= 2 * tokens * min(_ROOMY_CHUNK, classes // 8)
    group_bytes = 2 * tokens * GROUP + 4 * align_up(tokens) * GROUP // ALIGN
    kept = kept._replace(kept_in_scratch=min(classes - first, max(spare, 0) // group_bytes * GROUP))
    return kept if kept.kept_classes >= _LEAST_SHARE * classes else request


def _fastest(sizes: Sizes, request: Request, freedom: Freedom) -> Request:
    working_bytes = max(sizes.forward_bytes, sizes.backward_bytes)
    if sizes.tokens * (blocking.exp_bytes(sizes.classes) + working_bytes) <= request.max_scratch:
        return request._replace(saves_exp=True)
    best = _keeping_some(sizes, request, freedom) if freedom.keep_some else request
    if not (freedom.early and _knows_direction(request)):
        return best
    extra_gemms = (1 - _CONVERSION) * (1 - best.kept_classes / sizes.classes if best.kept_classes else 1)
    if "hidden" in request.trained and "weight" in request.trained:
        extra_gemms += 1 if sizes.tokens * sizes.backward_bytes > request.max_scratch else 0
    return request._replace(early=True) if _early_is_faster(sizes, request, extra_gemms) else best


_fastest_cached = functools.lru_cache(maxsize=32)(_fastest)


def choose(operands: Operands, request: Request, recompute: bool | None, is_sharded: bool) -> Request:
    """The request with its schedule set. `recompute` is as the caller gave it."""
    if recompute or not request.trained:
        return request
    if recompute is not None:
        return request._replace(saves_exp=True)
    if _compat.in_export():  # an exported program has no backward pass, and must take any batch
        return request
    sizes = Sizes.of(operands, request)
    # An early block needs its tokens' sums over all ranks.
    if torch.compiler.is_compiling() or not all(isinstance(size, int) for size in sizes):
        return _fastest(sizes, request, Freedom(keep_some=False, in_gradient=False, early=not is_sharded))
    # Under hooks the saved memory is someone else's, and a checkpoint would make the early gradients twice.
    is_plain = not _compat.has_saved_tensor_hooks()
    grows = blocking.grows_chunks(plans.planned_hardware(operands.hidden.device, request.options_key))
    freedom = Freedom(keep_some=True, in_gradient=is_plain, early=is_plain and not is_sharded, grows_chunks=grows)
    return _fastest_cached(sizes, request, freedom)


def describe(sizes: Sizes, request: Request) -> tuple[str, str]:
    """The schedule's name and its reason, for the trace."""
    bound = f"max_scratch of {request.max_scratch / 2**20:.4g} MiB"
    if request.task != STATISTICS and blocking.scans(sizes, request):
        return (
            "scanned logits",
            f"of each chunk of the vocabulary that fits in {bound}, the tiles that matter are stored",
        )
    if request.task != STATISTICS:
        return "stored logits", f"FP32 logits are stored for as many tokens at a time as fit in {bound}"
    if not request.trained:
        return "forward only", "no gradient is recorded"
    needed = f"all exponentials take {sizes.tokens * blocking.exp_bytes(sizes.classes) / 2**20:.4g} MiB"
    if request.saves_exp:
        return "keep all", f"{needed}, and no logit is computed twice"
    if request.early:
        blocks = len(early_blocks(sizes, request))
        return "early", f"{needed}, so under {bound} the forward pass makes the gradients, in {blocks} blocks"
    if request.kept_classes:
        shares = [f"{kept / sizes.classes:.0%}" for kept in (request.kept_in_gradient, request.kept_in_scratch)]
        return "keep some", f"{needed}; {shares[0]} fit in the weight's gradient, and {shares[1]} in {bound}"
    return "recompute", f"{needed}, and the call's arguments or {bound} leave nothing faster"
