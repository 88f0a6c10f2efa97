"""The results of TRL's kernel, from the head's ops.

Over a truncated support only the log-probs are renormalised, those of the target and of the scored ids. The entropy and
the other statistics stay those of the whole vocabulary.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw

# TRL's optional outputs in the order of its kernel's results, each with the one of ours that it needs.
OUTPUTS = {"entropy": "entropy", "log_sum_sq_probs": "log_collision", "mean_logits": "mean_logprob", "is_top1": None}

# For a scored id outside its support. TRL's losses multiply that by 0, so it can't be -inf.
NO_PROBABILITY = torch.finfo(torch.float32).min

_STOCK_TILE_TOKENS = 4096
_LEAST_SCRATCH = 32 * 2**20


class KernelCall(NamedTuple):
    """The arguments of TRL's kernel, in its order."""

    hidden: Tensor
    weight: Any
    bias: Any
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: Sequence[str]
    support_ids: Tensor | None = None  # from 1.17
    score_ids: Tensor | None = None  # from 1.17, when the kernel also has one more result
    vocab_size: int | None = None  # from 1.21


class Results(NamedTuple):
    """Those of TRL's kernel, in its order."""

    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None  # TRL promises this and the next without a gradient
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    score_log_probs: Tensor | None = None  # from 1.17


def scratch_under_stock(call: KernelCall) -> int:
    """A `max_scratch` under what TRL's own backward takes: a tile of 16-bit logits, and each gradient in FP32."""
    tokens = _STOCK_TILE_TOKENS if torch.compiler.is_compiling() else len(call.hidden)  # one graph serves any count
    classes, features = call.weight.shape
    tile_bytes = 2 * min(tokens, _STOCK_TILE_TOKENS) * call.chunk_size
    gradient_rows = tokens + (classes if call.weight.requires_grad else 0)
    # Half of the tile is left for what our kernels take beside the bound.
    scratch: int = tile_bytes // 2 + 4 * gradient_rows * features
    return min(max(scratch, _LEAST_SCRATCH), hw.DEFAULT_SCRATCH)


def with_target(ids: Tensor, targets: Tensor) -> Tensor:
    """[tokens, 1 + K], with each token's target first. TRL counts the target as part of any support."""
    return torch.cat([targets[:, None], ids.to(targets)], 1)


def _over_vocabulary(call: KernelCall, keywords: dict[str, Any], recompute: bool | None) -> Results:
    outputs = tuple([ours for theirs, ours in OUTPUTS.items() if ours is not None and theirs in call.outputs])
    operands = call.hidden, call.weight, call.targets, call.bias
    found = hw.token_statistics(*operands, outputs=outputs, recompute=recompute, **keywords)
    return Results(
        log_probs=found.logprob,
        entropy=found.entropy,
        log_sum_sq_probs=None if found.log_collision is None else found.log_collision.detach(),
        mean_logits=None if found.mean_logprob is None else (found.mean_logprob + found.logsumexp).detach(),
        is_top1=found.is_top if "is_top1" in call.outputs else None,
    )


def compute(call: KernelCall, keywords: dict[str, Any], recompute: bool | None) -> Results:
    """`call` holds the head's real operands, and `keywords` are those that all of the head's ops take."""
    if call.support_ids is None and call.score_ids is None:
        return _over_vocabulary(call, keywords, recompute)
    support = None if call.support_ids is None else with_target(call.support_ids, call.targets)
    ids = call.targets[:, None] if call.score_ids is None else with_target(call.score_ids, call.targets)
    listed = hw.logprobs_at(call.hidden, call.weight, ids, call.bias, support=support, **keywords)
    found = Results(listed[:, 0])
    if set(call.outputs) & set(OUTPUTS):
        # The entropy is mostly only logged, so this pass keeps nothing for a backward pass that may never come.
        found = _over_vocabulary(call, keywords, recompute=True)._replace(log_probs=found.log_probs)
    if call.score_ids is None:
        return found
    return found._replace(score_log_probs=listed[:, 1:].clamp(min=NO_PROBABILITY))
