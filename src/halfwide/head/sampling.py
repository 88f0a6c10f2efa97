"""`sample`: from hidden states to drawn tokens and their log-probs."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_float, as_integer
from halfwide.head import arguments, calls, ops, repeats
from halfwide.head.lora import LoRA
from halfwide.head.problem import DEFAULT_SCRATCH, MAX_SIZE, PADDING, SAMPLE
from halfwide.head.settings import LOGPROBS_MODES, MAX_TOP_LOGPROBS, RULES, Settings, holds


class Sample(NamedTuple):
    """What `sample` returns. Each has the shape of the hidden states, less their last dimension.

    Attributes:
        token: The drawn id, in int64.
        logprob: Its log-prob over the whole vocabulary, at the row's temperature, or at 1 if the row is greedy.
        truncated_logprob: Its log-prob over the ids that could be drawn. That of a greedy row is 0.
    """

    token: Tensor
    logprob: Tensor
    truncated_logprob: Tensor


class RankedSample(NamedTuple):
    """What `sample` returns with `top_logprobs=k`.

    Attributes:
        token, logprob, truncated_logprob: As in a `Sample`.
        rank: How many logits are at least as large as the token's, in int64.
        ids: [..., 1 + k] in int64: the token, and then the k likeliest classes, as `top_logprobs` orders and pads them.
        logprobs: [..., 1 + k] in FP32: the log-probs of those, as `logprobs_mode` says.
    """

    token: Tensor
    logprob: Tensor
    truncated_logprob: Tensor
    rank: Tensor
    ids: Tensor
    logprobs: Tensor


class Keywords(TypedDict, total=False):
    """The keywords of `sample` that leave its return type alone, for the overloads."""

    position: int | Tensor
    temperature: float | Tensor
    top_k: int | Tensor | None
    top_p: float | Tensor | None
    min_p: float | Tensor | None
    logprobs_mode: Literal["raw", "tempered", "truncated"]
    scale: float
    softcap: float | None
    group: Any
    batch_invariant: bool
    max_scratch: int
    lora: LoRA | None
    vocab_size: int | None
    shard_sizes: Sequence[int] | None


def _as_listing(top_logprobs: int | None, mode: str) -> dict[str, Any]:
    """The fields of a Request."""
    if mode not in LOGPROBS_MODES:
        raise ValueError(f'logprobs_mode must be "raw", "tempered" or "truncated", got {mode!r}')
    if top_logprobs is None:
        if mode != "tempered":
            raise ValueError(f"logprobs_mode={mode!r} needs top_logprobs, which may be 0")
        return {}
    if (k := as_integer("top_logprobs", top_logprobs, least=0)) > MAX_TOP_LOGPROBS:
        raise ValueError(f"top_logprobs must be at most {MAX_TOP_LOGPROBS}, got {k}; hw.top_logprobs takes more")
    return {"top": k, "logprobs_mode": mode}


def _as_setting(name: str, value: Any, dtype: torch.dtype, hidden: Tensor) -> Any:
    """A number that is in range, or a dense vector of `dtype`, whose values the pass checks."""
    if isinstance(value, Tensor):
        dtypes = arguments.REAL_TYPES if dtype.is_floating_point else arguments.INDEX_TYPES
        return arguments.as_per_token(name, value, dtypes, hidden).to(dtype).contiguous()
    if name == "seed" and isinstance(value, numbers.Integral) and 2**63 <= int(value) < 2**64:
        value = int(value) - 2**64  # `torch.seed()` may give such a number
    number = as_float(name, value) if dtype.is_floating_point else as_integer(name, value)
    if name in RULES and not holds(name, number):
        raise ValueError(f"{RULES[name]}, got {number}")
    return max(number, torch.finfo(dtype).tiny) if name == "top_p" else number  # in FP32 it must not round to 0


def _draw(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seed: int | Tensor,
    position: int | Tensor,
    top_k: int | Tensor | None,
    top_p: float | Tensor | None,
    min_p: float | Tensor | None,
    top_logprobs: int | None,
    logprobs_mode: str,
    *shared: Any,
) -> list[Tensor]:
    """The fields of `sample`'s result. `shared` are the fields of `calls.Keywords`."""
    keywords = calls.Keywords(*shared)
    head = calls.check(hidden, weight, bias, keywords)
    listing = _as_listing(top_logprobs, logprobs_mode)
    hidden, shape = head.hidden, hidden.shape[:-1]
    settings = Settings(
        temperature=_as_setting("temperature", keywords.temperature, torch.float32, hidden),
        top_p=1.0 if top_p is None else _as_setting("top_p", top_p, torch.float32, hidden),
        min_p=0.0 if min_p is None else _as_setting("min_p", min_p, torch.float32, hidden),
        top_k=MAX_SIZE if top_k is None else _as_setting("top_k", top_k, torch.int64, hidden),
        seed=_as_setting("seed", seed, torch.int64, hidden),
        position=_as_setting("position", position, torch.int64, hidden),
        shares_seed=not (isinstance(seed, Tensor) and seed.dim() > 0),
    )
    # Only a LoRA reads the targets, to find the live tokens.
    targets = (hidden.new_empty if keywords.lora is None else hidden.new_zeros)(math.prod(shape), dtype=torch.int32)
    operands, request, shards = calls.prepare(head, targets, PADDING, task=SAMPLE, **listing)
    results = ops.sample(operands, request, settings, shards)
    return results if len(shape) == 1 else [own.view(shape + own.shape[1:]) for own in results]


# fmt: off
@overload
def sample(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, *, seed: int | Tensor,
           top_logprobs: None = None, **keywords: Unpack[Keywords]) -> Sample: ...
@overload
def sample(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, *, seed: int | Tensor,
           top_logprobs: int, **keywords: Unpack[Keywords]) -> RankedSample: ...
# fmt: on
@torch.no_grad()
def sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    seed: int | Tensor,
    position: int | Tensor = 0,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    top_logprobs: int | None = None,
    logprobs_mode: Literal["raw", "tempered", "truncated"] = "tempered",
    scale: float = 1.0,
    softcap: float | None = None,
    group: Any = None,
    batch_invariant: bool = False,
    max_scratch: int = DEFAULT_SCRATCH,
    lora: LoRA | None = None,
    vocab_size: int | None = None,
    shard_sizes: Sequence[int] | None = None,
) -> Sample | RankedSample:
    """Draw a token for each row from `softmax(z)`. z and the arguments that are not listed are as in `logprobs`.

    Each setting from `seed` to `min_p` is a number, or a tensor with one for each row, or one for all. The filters come
    after the temperature, in the order min-p, top-k, top-p. Classes that tie with the last one that a filter keeps are
    kept too. A draw follows only its row's logits, settings, seed and position.

    Args:
        hidden: [..., features].
        weight: [vocabulary, features].
        seed: 64 bits. Rows that share one seed for all draw independently. With a seed for each row, a row's draw does
            not depend on its place in the batch.
        position: Which of a seed's draws this is. Give each step of decoding its own. As a tensor, it lets a call that
            comes again be replayed, in half the host's time.
        temperature: 0 is greedy, and takes the lowest id among equal logits.
        top_k: Keep the k likeliest classes. A k of the vocabulary's size or more keeps all.
        top_p: Keep the fewest likeliest classes that hold this share of the mass that is left. 1 keeps all.
        min_p: Keep the classes that are at least this many times as likely as the likeliest. 0 keeps all.
        top_logprobs: Also return the token's rank, and the log-probs of this many likeliest classes, from 0 to 1024.
        logprobs_mode: What those are over. "tempered" is as `logprob`, "truncated" as `truncated_logprob`, and "raw"
            the whole vocabulary at a temperature of 1. A greedy row's are always raw.
        batch_invariant: Give the log-prob the bits that `logprobs` gives that token, in any batch.

    Returns:
        A `Sample`, or with `top_logprobs` a `RankedSample`. It has no gradient. A row whose logits hold a NaN, or are
        all masked, gets some id of the vocabulary and log-probs of NaN.

    Raises:
        TypeError, ValueError: As `logprobs` does, or a setting is out of range.
    """
    keywords = calls.Keywords(
        scale, softcap, temperature, batch_invariant, max_scratch, lora, main_grad=None,
        vocab_size=vocab_size, group=group, shard_sizes=shard_sizes, reduce_hidden_grad=False,
    )  # fmt: skip
    given = hidden, weight, bias, seed, position, top_k, top_p, min_p, top_logprobs, logprobs_mode, *keywords
    # A tape holds a number as a constant, and each step of decoding has another position.
    may_repeat = isinstance(position, Tensor) and not torch.compiler.is_compiling()
    results = repeats.replay_draw(_draw, given, max_scratch) if may_repeat else _draw(*given)
    return Sample(*results) if top_logprobs is None else RankedSample(*results)
