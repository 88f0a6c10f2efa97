"""The logits of a few ids for each token, from the head's rows for those ids alone. All sums are FP32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.transformers.deferred import LogitTransform
from halfwide.integrations.transformers.layers import low_rank_input

GATHERED_BYTES = 2**27  # of FP32 rows, at a time


def _blocks(ids: Tensor, features: int) -> Iterator[slice]:
    tokens = max(1, GATHERED_BYTES // max(1, 4 * ids.shape[1] * features))
    return (slice(start, start + tokens) for start in range(0, len(ids), tokens))


class _GatheredDot(torch.autograd.Function):
    """`out[t, k] = hidden[t] . weight[ids[t, k]]`. Backward gathers the rows again, so that they are never kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, ids)
        out = hidden.new_empty(ids.shape, dtype=torch.float32)
        for block in _blocks(ids, weight.shape[1]):
            out[block] = (weight[ids[block]].float() * hidden[block, None].float()).sum(-1)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        hidden, weight, ids = ctx.saved_tensors
        dgrad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        wgrad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for block in _blocks(ids, weight.shape[1]):
            grad_block = grad[block, :, None]
            if dgrad is not None:
                dgrad[block] = (weight[ids[block]].float() * grad_block).sum(1)
            if wgrad is not None:  # unlike index_add_, this sums in a fixed order on a GPU
                wgrad.index_put_((ids[block],), hidden[block, None].float() * grad_block, accumulate=True)
        return dgrad, None if wgrad is None else wgrad.to(weight.dtype), None


def logits_at(
    hidden: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None, lora: hw.LoRA | None, transform: LogitTransform
) -> Tensor:
    """Return [tokens, K] logits for hidden states of [tokens, features] and ids of [tokens, K]."""
    with torch.autocast(hidden.device.type, enabled=False):
        logits: Tensor = _GatheredDot.apply(hidden, weight.to(hidden.dtype), ids)
        if lora is not None:
            logits = logits + _GatheredDot.apply(low_rank_input(lora, hidden), lora.b, ids)
    if bias is not None:
        logits = logits + bias.float()[ids]
    logits = logits * (transform.multiplier / transform.divisor)
    return logits if transform.cap is None else transform.cap * logits.tanh()
