"""`logits`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_float, check_tensors
from halfwide.dispatch.options import active
from halfwide.gemm.api import project
from halfwide.gemm.problem import Request
from halfwide.head import sharding


def as_positive(name: str, value: float, otherwise: str = "") -> float:
    value = as_float(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite{otherwise}, got {value}")
    return value


def as_softcap(softcap: float | None) -> float | None:
    return None if softcap is None else as_positive("softcap", softcap, ", or None")


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, request: Request) -> Tensor:
    result = project(hidden, weight, bias, request)
    if bias is None or request.scale > 0:
        return result
    return result.masked_fill(bias == -math.inf, -math.inf)  # such a scale would turn the mask into NaN or +inf


def logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    group: Any = None,
    precise: bool = False,
    batch_invariant: bool = False,
    shard_sizes: Sequence[int] | None = None,
    reduce_hidden_grad: bool | None = None,
) -> Tensor:
    """Return `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)` in FP32, from 16-bit operands.

    hidden, weight: [..., features] and [vocabulary, features].
    bias: [vocabulary]. A class whose bias is -inf stays at -inf, whatever the scale and the cap.
    group: a process group whose ranks each hold consecutive rows of weight and bias, and the same hidden states.
        Every rank gets the whole vocabulary's logits, and must take the same gradient of them.
    shard_sizes: each rank's number of rows. Giving it spares an exchange that waits for the device.
    reduce_hidden_grad: whether to sum the gradient of hidden over the group. By default it is summed, unless hidden
        comes from a collective whose backward pass does that, such as Megatron's sequence-parallel gather.
    precise, batch_invariant: as in `mm`.
    """
    check_tensors(("hidden", "weight"), hidden, weight, bias)
    scale, softcap = as_float("scale", scale), as_softcap(softcap)
    request = Request(torch.float32, True, precise, batch_invariant, active.key, 1.0, 0.0, scale, softcap)
    if group is None and shard_sizes is None:
        return _project(hidden, weight, bias, request)
    shard_sizes = sharding.as_shard_sizes(shard_sizes, group)
    shared = sharding.share(hidden, group, reduce_hidden_grad)
    return sharding.gather(_project(shared, weight, bias, request), group, shard_sizes)
