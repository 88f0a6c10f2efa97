"""Gradients of a product. An FP32 gradient is narrowed to the operands' type, so backward runs on tensor cores too."""

from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library
from halfwide.gemm import ops
from halfwide.gemm.problem import Request

_SLICE_ELEMENTS = 128 * 2**20 // 4


def product(a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> Tensor:
    """The product, recorded for autograd only where a gradient is wanted: recording triples the host's time."""
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)):
        result: Tensor = _Product.apply(a, b, bias, request)
        return result
    return ops.multiply(a, b, bias, None, request)


def lift_for_fp16(grad: Tensor, dim: int) -> Tensor:
    """FP16 flushes 1e-8 to zero. These powers of two bring the largest value along `dim` to about 2^14."""
    exponent = torch.frexp(grad.detach().abs().amax(dim, keepdim=True).float()).exponent
    return torch.exp2((14 - exponent).clamp(max=126).float())


def _rescaled_product(grad: Tensor, b: Tensor, request: Request) -> Tensor:
    """Multiply a wide gradient by FP16 `b`."""
    lift = lift_for_fp16(grad, 1)
    wide = product((grad * lift).to(b.dtype), b, None, request._replace(out_dtype=torch.float32))
    return (wide / lift).to(request.out_dtype)


def _empty_result(grad: Tensor, b: Tensor, *fields: Any) -> Tensor:
    request = Request(*fields)
    return b.new_empty(grad.shape[0], b.shape[0 if request.transpose_b else 1], dtype=request.out_dtype)


def _rescaled_in_slices(grad: Tensor, b: Tensor, *fields: Any) -> Tensor:
    """The same with bounded buffers: a head's FP32 weight gradient would be twice the head's size."""
    result = _empty_result(grad, b, *fields)
    rows = max(1, _SLICE_ELEMENTS // max(grad.shape[1], result.shape[1]))
    for source, target in zip(grad.split(rows), result.split(rows), strict=True):
        target.copy_(_rescaled_product(source, b, Request(*fields)))
    return result


_mm_rescaled = library.define(
    f"mm_rescaled(Tensor grad, Tensor b, {ops.REQUEST_SCHEMA}) -> Tensor", _rescaled_in_slices, _empty_result
)


def _gradient_product(grad: Tensor, b: Tensor, request: Request) -> Tensor:
    if grad.dtype == b.dtype:
        return product(grad, b, None, request)
    if torch.is_grad_enabled():  # a second derivative is wanted
        return _rescaled_product(grad, b, request)
    result: Tensor = _mm_rescaled(grad, b, *request)
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> Tensor:
        out = ops.multiply(a, b, bias, None, request)
        needs_a, needs_b = ctx.needs_input_grad[:2]
        capped = None if request.softcap is None else out
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, capped)
        ctx.request, ctx.dtype, ctx.bias_dtype = request, a.dtype, None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None, None]:
        a, b, capped = ctx.saved_tensors
        asked: Request = ctx.request
        if asked.softcap is not None:
            grad = grad * (1 - (capped / asked.softcap).square())

        grad_a = grad_b = grad_bias = None
        if ctx.needs_input_grad[2]:
            grad_bias = (grad.sum(0, dtype=torch.float32) * asked.scale).to(ctx.bias_dtype)
        if ctx.dtype == torch.bfloat16 or grad.numel() == 0:  # BF16 has FP32's range, so rounding is enough
            grad = grad.to(ctx.dtype)

        alpha = asked.alpha * asked.scale
        if b is not None:
            request = Request(
                ctx.dtype, not asked.transpose_b, asked.precise, asked.batch_invariant, asked.options, alpha
            )
            grad_a = _gradient_product(grad, b, request)
        if a is not None:
            # The weight's gradient sums over the batch, so there is no invariance to keep.
            request = Request(ctx.dtype, False, asked.precise, False, asked.options, alpha)
            if asked.transpose_b:
                grad_b = _gradient_product(grad.t(), a, request)
            elif grad.dtype == a.dtype:
                grad_b = product(a.t(), grad, None, request)
            else:
                grad_b = _gradient_product(grad.t(), a, request).t()
        return grad_a, grad_b, grad_bias, None
