"""`mm` and `linear`."""

import math

import torch
from torch import Tensor

from halfwide._compat import any_autocast
from halfwide.dispatch.arguments import as_float, check_no_gradient, check_tensor, check_tensors
from halfwide.dispatch.options import active
from halfwide.gemm import ops
from halfwide.gemm.autograd import matmul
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

    Args:
        a: [m, k], float16 or bfloat16, with any strides. Under autocast it may be float32.
        b: [k, n], of the same type.
        bias: [n], in FP32 or a 16-bit type.
        out: [m, n], written in place. Its dtype is the result's, and with `beta=0` it is never read.
        alpha: The factor on `a @ b`.
        beta: The factor on the old values of `out`.
        out_dtype: float32, float16 or bfloat16.
        precise: Hold FP32 accuracy however long k is.
        batch_invariant: Give a row the same bits whatever the other rows are, and however many.

    Returns:
        [m, n]: `out`, or else a new tensor, which is differentiable.

    Raises:
        TypeError: A dtype is not one of these, or `a` and `b` differ in theirs.
        ValueError: The shapes or devices don't match, `beta` is given without `out`, or `out` is given and an argument
            requires a gradient.
        RouteError: A forced route or backend refuses the call.
    """
    check_tensors(("a", "b"), a, b, bias)
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = as_float("alpha", alpha), as_float("beta", beta)
    if any_autocast():
        a, b = autocast(a, b)
    transpose_b = False
    if out is None:
        return matmul(a, b, bias, Request(out_dtype, transpose_b, precise, batch_invariant, active.key, alpha, beta))

    check_tensor("out", out)
    if out_dtype not in (torch.float32, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    check_no_gradient("out=", (a, b, bias, out))
    request = Request(out.dtype, transpose_b, precise, batch_invariant, active.key, alpha, beta)
    return ops.multiply(a, b, bias, out, request)


def project(x: Tensor, weight: Tensor, bias: Tensor | None, request: Request) -> Tensor:
    """Apply a weight to the last dimension of `x`."""
    if any_autocast():
        x, weight = autocast(x, weight)
    if x.dim() == 2:
        return matmul(x, weight, bias, request)
    if x.dim() == 0:
        raise ValueError("the input must have at least 1 dimension, got a scalar")
    if x.is_nested:
        raise TypeError("the input must be a dense tensor, got a nested one; pad it, or join its rows")
    *batch, features = x.shape
    result = matmul(x.reshape(math.prod(batch), features), weight, bias, request)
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
    """Return `x @ weight.T + bias`, accumulated in FP32 and rounded once.

    Args:
        x: [..., in], float16 or bfloat16. Under autocast it may be float32.
        weight: [out, in], of the same type.
        bias: [out], in FP32 or a 16-bit type.
        out_dtype: float32, float16 or bfloat16.
        precise: Hold FP32 accuracy however many input features there are.
        batch_invariant: Give a row the same bits whatever the other rows are, and however many.

    Returns:
        [..., out], differentiable in all three tensors.

    Raises:
        TypeError: A dtype is not one of these, or `x` and `weight` differ in theirs.
        ValueError: The shapes or devices don't match.
        RouteError: A forced route or backend refuses the call.
    """
    check_tensors(("x", "weight"), x, weight, bias)
    transpose_b = True
    return project(x, weight, bias, Request(out_dtype, transpose_b, precise, batch_invariant, active.key))
