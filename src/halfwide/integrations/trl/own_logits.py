"""The results of TRL's kernel for a head that is more than a GEMM with its weight, such as a quantised one.

Only its own forward knows its logits. They are made for a block of tokens at a time, and again in the backward pass.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from halfwide.integrations.trl.statistics import NO_PROBABILITY, OUTPUTS, KernelCall, Results, with_target

_BLOCK_TOKENS = 256


def _block(forward: Callable[[Tensor], Tensor], call: KernelCall, tokens: slice, hidden: Tensor) -> Results:
    logits = forward(hidden)[:, : call.vocab_size].float() * call.logit_scale
    if (cap := call.final_logit_softcapping) is not None:
        logits = cap * (logits / cap).tanh()
    logits = logits / call.temperature
    targets = call.targets[tokens].to(logits.device)
    logprobs = truncated = logits.log_softmax(1)
    if call.support_ids is not None:
        support = with_target(call.support_ids[tokens], targets)
        support = torch.where(support < 0, targets[:, None], support)
        is_outside = torch.ones_like(logits, dtype=torch.bool).scatter_(1, support, False)
        truncated = logits.masked_fill(is_outside, -math.inf).log_softmax(1)
    scores = None
    if call.score_ids is not None:
        ids = call.score_ids[tokens].to(targets)
        scores = truncated.gather(1, ids.clamp(min=0)).clamp(min=NO_PROBABILITY).masked_fill(ids < 0, 0)
    found = Results(
        log_probs=truncated.gather(1, targets[:, None])[:, 0],
        entropy=-(logprobs.exp() * logprobs.clamp(min=NO_PROBABILITY)).sum(1),
        log_sum_sq_probs=(2 * logprobs.detach()).logsumexp(1),
        mean_logits=logits.detach().mean(1),
        is_top1=logits.argmax(1) == targets,
        score_log_probs=scores,
    )
    unasked: dict[str, Any] = {name: None for name in OUTPUTS if name not in call.outputs}
    return found._replace(**unasked)


def compute(forward: Callable[[Tensor], Tensor], call: KernelCall, hidden: Tensor) -> Results:
    """`forward` gives the logits of [tokens, features]."""
    blocks = []
    for start in range(0, max(len(hidden), 1), _BLOCK_TOKENS):
        tokens = slice(start, start + _BLOCK_TOKENS)
        block = functools.partial(_block, forward, call, tokens)
        blocks.append(checkpoint(block, hidden[tokens], use_reentrant=False))
    return Results._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*blocks, strict=True))
