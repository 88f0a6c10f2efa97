"""`mm` and `linear`."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_float, check_no_gradient, check_tensor, check_tensors
from halfwide.dispatch.options import active
from halfwide.gemm import ops
from halfwide.gemm.autograd import product
from halfwide.gemm.problem import OUTPUT_TYPES, Request

Weight = TypeVar("Weight", bound=Tensor | Sequence[Tensor])

_any_autocast = torch._C._is_any_autocast_enabled


def autocasting(tensor: Tensor) -> bool:
    return _any_autocast() and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The type that autocast gives a product's operands, or None where it leaves them alone.

    A 16-bit weight sets the type, so that it is not copied or rounded again. But under BF16 autocast, FP16 may be too
    narrow for the input and for its unscaled gradient. So there an FP16 weight sets it only for an FP16 input.
    """
    if not (autocasting(x) and x.dtype in OUTPUT_TYPES and weight.dtype in OUTPUT_TYPES):
        return None
    if weight.dtype == torch.bfloat16 or weight.dtype == x.dtype == torch.float16:
        return weight.dtype
    return torch.get_autocast_dtype(x.device.type)


def autocast(x: Tensor, weight: Weight) -> tuple[Tensor, Weight]:
    """Both in their `autocast_dtype`. The weight may be a list, with one for each expert."""
    first = weight if isinstance(weight, Tensor) else weight[0]
    dtype = autocast_dtype(x, first)
    if dtype is None:
        return x, weight
    if dtype == first.dtype:
        return x.to(dtype), weight
    cast: Any = weight.to(dtype) if isinstance(weight, Tensor) else [member.to(dtype) for member in weight]
    return x.to(dtype), cast


def mm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: torch.dtype = torch.float32,
    precise: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `alpha * a @ b + beta * out + bias`, accumulated in FP32 and rounded once.

    a, b: [m, k] and [k, n], both float16 or both bfloat16, with any strides.
    bias: [n], in FP32 or a 16-bit type.
    out: [m, n], written in place; its dtype is the result's. With beta = 0 it is never read. It takes no gradient.
    precise: hold FP32 accuracy however long k is.
    batch_invariant: give a row the same bits whatever the other rows are, and however many.
    """
    check_tensors(("a", "b"), a, b, bias)
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = as_float("alpha", alpha), as_float("beta", beta)
    if _any_autocast():
        a, b = autocast(a, b)
    if out is None:
        return product(a, b, bias, Request(out_dtype, False, precise, batch_invariant, active.token, alpha, beta))

    check_tensor("out", out)
    if out_dtype not in (torch.float32, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    check_no_gradient("out=", (a, b, bias, out))
    return ops.multiply(a, b, bias, out, Request(out.dtype, False, precise, batch_invariant, active.token, alpha, beta))


def project(x: Tensor, weight: Tensor, bias: Tensor | None, request: Request) -> Tensor:
    """Apply a weight to the last dimension of `x`."""
    if _any_autocast():
        x, weight = autocast(x, weight)
    if x.dim() == 2:
        return product(x, weight, bias, request)
    if x.dim() == 0:
        raise ValueError("the input must have at least 1 dimension, got a scalar")
    if x.is_nested:
        raise TypeError("the input must be a dense tensor, got a nested one; pad it, or join its rows")
    *batch, features = x.shape
    result = product(x.reshape(math.prod(batch), features), weight, bias, request)
    return result.view(*batch, result.shape[1])


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float32,
    precise: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `x @ weight.T + bias` for x of shape [..., in] and weight of shape [out, in]. See `mm`."""
    check_tensors(("x", "weight"), x, weight, bias)
    return project(x, weight, bias, Request(out_dtype, True, precise, batch_invariant, active.token))
