"""`mm` and `linear`."""

import math

import torch
from torch import Tensor

from halfwide._compat import any_autocast
from halfwide.dispatch.arguments import as_float, check_no_gradient, check_tensor, check_tensors
from halfwide.dispatch.options import active
from halfwide.gemm import ops
from halfwide.gemm.autograd import product
from halfwide.gemm.problem import Request
from halfwide.tiling.autocast import autocast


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
    if any_autocast():
        a, b = autocast(a, b)
    if out is None:
        return product(a, b, bias, Request(out_dtype, False, precise, batch_invariant, active.key, alpha, beta))

    check_tensor("out", out)
    if out_dtype not in (torch.float32, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    check_no_gradient("out=", (a, b, bias, out))
    return ops.multiply(a, b, bias, out, Request(out.dtype, False, precise, batch_invariant, active.key, alpha, beta))


def project(x: Tensor, weight: Tensor, bias: Tensor | None, request: Request) -> Tensor:
    """Apply a weight to the last dimension of `x`."""
    if any_autocast():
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
    return project(x, weight, bias, Request(out_dtype, True, precise, batch_invariant, active.key))
