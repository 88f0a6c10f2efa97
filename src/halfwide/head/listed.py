"""`logprobs_at` and `top_logprobs`: log-probs at several ids for each token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_integer
from halfwide.head import arguments, calls
from halfwide.head import support as supports
from halfwide.head.autograd import evaluate
from halfwide.head.lora import LoRA
from halfwide.head.problem import AT_IDS, DEFAULT_SCRATCH, PADDING, TOP


class TopLogprobs(NamedTuple):
    """What `top_logprobs` returns.

    Attributes:
        logprobs: [..., k] in FP32, the largest first.
        ids: [..., k] in int64. Among equal logits the lower id comes first.
    """

    logprobs: Tensor
    ids: Tensor


def logprobs_at(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    support: Tensor | None = None,
    group: Any = None,
    batch_invariant: bool = False,
    max_scratch: int = DEFAULT_SCRATCH,
    lora: LoRA | None = None,
    main_grad: Tensor | bool | None = None,
    vocab_size: int | None = None,
    shard_sizes: Sequence[int] | None = None,
    reduce_hidden_grad: bool | None = None,
) -> Tensor:
    """Compute `log_softmax(z).gather(-1, ids)` in FP32. z and the arguments that are not listed are as in `logprobs`.

    Args:
        hidden: [..., features].
        weight: [vocabulary, features].
        ids: [..., K], int32 or int64. An id may repeat, and -1 is padding. A token with only padding is ignored.
        support: [..., S]. The softmax is over these ids alone, and any other gets -inf.

    Returns:
        [..., K] in FP32, with 0 at padding. Without a support, each has the bits that `logprobs` gives that target.

    Raises:
        TypeError, ValueError: As `logprobs` does.
    """
    keywords = calls.Keywords(
        scale, softcap, temperature, batch_invariant, max_scratch, lora, main_grad,
        vocab_size, group, shard_sizes, reduce_hidden_grad,
    )  # fmt: skip
    head = calls.check(hidden, weight, bias, keywords)
    lists = arguments.as_id_lists("ids", ids, head.hidden)
    if support is not None:
        return supports.logprobs_at(head, lists, arguments.as_id_lists("support", support, head.hidden)).view(ids.shape)
    temperatures = arguments.as_temperatures(temperature, head.hidden)
    is_ignored = (lists == PADDING).all(1).int()
    operands, request, shards = calls.prepare(head, is_ignored, ignore_index=1, task=AT_IDS)
    (found,) = evaluate(operands, request, temperatures, lists, shards, head.into)
    return found.view(ids.shape)


def top_logprobs(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    group: Any = None,
    batch_invariant: bool = False,
    max_scratch: int = DEFAULT_SCRATCH,
    lora: LoRA | None = None,
    main_grad: Tensor | bool | None = None,
    vocab_size: int | None = None,
    shard_sizes: Sequence[int] | None = None,
    reduce_hidden_grad: bool | None = None,
) -> TopLogprobs:
    """Compute `log_softmax(z).topk(k)` in FP32. z and the arguments that are not listed are as in `logprobs`.

    Args:
        hidden: [..., features].
        weight: [vocabulary, features].
        k: From 1 to the size of the vocabulary.

    Returns:
        The log-probs, which have a gradient, and their ids. Where the bias leaves fewer than k classes unmasked, the
        rest are -inf, with an id of -1.

    Raises:
        TypeError, ValueError: As `logprobs` does, or k is out of range.
    """
    keywords = calls.Keywords(
        scale, softcap, temperature, batch_invariant, max_scratch, lora, main_grad,
        vocab_size, group, shard_sizes, reduce_hidden_grad,
    )  # fmt: skip
    head, k = calls.check(hidden, weight, bias, keywords), as_integer("k", k, least=1)
    temperatures = arguments.as_temperatures(temperature, head.hidden)
    targets = torch.zeros_like(temperatures, dtype=torch.int32)
    operands, request, shards = calls.prepare(head, targets, PADDING, task=TOP, top=k)
    if k > request.vocab_size:
        raise ValueError(f"k must be at most the vocabulary's {request.vocab_size} classes, got {k}")
    found = evaluate(operands, request, temperatures, None, shards, head.into)
    return TopLogprobs(*[own.view(*hidden.shape[:-1], k) for own in found])
