"""The epilogue for routes that end in a vendor's GEMM, done in place."""

import math

from torch import Tensor

from halfwide.gemm.problem import Request


def inner_scale(request: Request) -> float:
    """The factor on everything inside the soft cap. The GEMM applies it to `a @ b` and the old value."""
    return request.scale if request.softcap is None else request.scale / request.softcap


def finish(wide: Tensor, bias: Tensor | None, request: Request) -> None:
    """Add the bias to an FP32 result that has `inner_scale` in it, and apply the soft cap. A bias of -inf masks."""
    if bias is not None:
        wide.add_(bias, alpha=inner_scale(request))
    if request.softcap is not None:
        wide.tanh_().mul_(request.softcap)
        if bias is not None:
            wide.masked_fill_(bias == -math.inf, -math.inf)
