"""The epilogue for routes that end in a vendor's GEMM, done in place."""

import math

from torch import Tensor

from halfwide.gemm.problem import Request


def gain(request: Request) -> float:
    """The factor on everything inside the soft cap. The GEMM applies it to the product and the old value."""
    return request.scale if request.softcap is None else request.scale / request.softcap


def finish(wide: Tensor, bias: Tensor | None, request: Request) -> None:
    """Add the bias to an FP32 result that already carries `gain`, and apply the soft cap. A bias of -inf masks."""
    if bias is not None:
        wide.add_(bias, alpha=gain(request))
    if request.softcap is not None:
        wide.tanh_().mul_(request.softcap)
        if bias is not None:
            wide.masked_fill_(bias == -math.inf, -math.inf)
