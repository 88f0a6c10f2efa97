"""A logit and its id as one int64 key. A larger logit has the larger key, and among equal logits the lower id has.

No two classes share a key, so the k largest are the same however they are found, on any route and over any shards.
"""

import math

import torch
from torch import Tensor

from halfwide.head.problem import PADDING
from halfwide.head.statistics import MIN_ROW_MAX

NOTHING = -(2**63)  # below every key
LOW_BITS = 2**31 - 1


def _ordered(bits: Tensor) -> Tensor:
    """From a float's bits, an int32 that orders as the float does. It is its own inverse."""
    return torch.where(bits < 0, bits ^ LOW_BITS, bits)


def ranks(logits: Tensor) -> Tensor:
    """An int32 for each, in the logits' own order. Equal logits have equal ranks."""
    return _ordered((logits + 0.0).view(torch.int32))  # the sum turns -0 into 0


def pack(logits: Tensor, ids: Tensor) -> Tensor:
    """A masked class or a NaN gives NOTHING."""
    return torch.where(logits >= MIN_ROW_MAX, ranks(logits).long() << 32 | (ids ^ LOW_BITS), NOTHING)


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the ids. NOTHING gives -inf and padding."""
    logits, is_nothing = _ordered((keys >> 32).int()).view(torch.float32), keys == NOTHING
    return logits.masked_fill_(is_nothing, -math.inf), (~keys & LOW_BITS).masked_fill_(is_nothing, PADDING)
