"""Gradients of a grouped product. As for `mm`, an FP32 gradient is narrowed, so backward runs on tensor cores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import backward
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.grouped import ops
from halfwide.grouped.autocast import stack
from halfwide.grouped.problem import Matrices, Operands, Request
from halfwide.grouped.sizes import Sizes, tensor_of
from halfwide.tiling.gradients import fp16_grad_scale
from halfwide.tiling.main_grad import gradient_dtype

_ONES = 16  # the fewest columns that a matrix instruction takes


def product(x: Tensor, weight: Matrices, sizes: Sizes, bias: Tensor | None, request: Request) -> Tensor:
    """The product, recorded for autograd only where a gradient is wanted."""
    members = [weight] if isinstance(weight, Tensor) else weight
    for tensor in (x, bias, *members) if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            result: Tensor = _Product.apply(x, sizes, bias, request, isinstance(weight, Tensor), *members)
            return result
    return ops.multiply(Operands(x, None, weight, sizes, bias), request)


def _save(ctx: Any, sizes: Sizes, *tensors: Tensor | None) -> None:
    ctx.counts = None if isinstance(sizes, Tensor) else sizes
    ctx.save_for_backward(tensor_of(sizes), *tensors)


def _saved(ctx: Any) -> tuple[Any, ...]:
    sizes, *tensors = ctx.saved_tensors
    return ctx.counts if sizes is None else sizes, *tensors


def _column_lift(grad: Tensor, sizes: Sizes) -> Tensor:
    """Neither an expert's NaN nor the rows past the last group may set the scale of the others."""
    used = sizes.clamp(0, len(grad)).sum() if isinstance(sizes, Tensor) else sum(sizes)
    unused = torch.arange(len(grad), device=grad.device)[:, None] >= used
    return fp16_grad_scale(grad.detach().nan_to_num(0, 0, 0).masked_fill_(unused, 0), 0)


def _input_gradient(grad: Tensor, weight: Matrices, sizes: Sizes, dtype: torch.dtype, asked: Request) -> Tensor:
    request = Request(asked.options, transposed=not asked.transposed)
    if grad.dtype == dtype:
        return product(grad, weight, sizes, None, request)
    lift = fp16_grad_scale(grad, 1)
    wide = product((grad * lift).to(dtype), weight, sizes, None, request._replace(out_dtype=torch.float32))
    return (wide / lift).to(dtype)


def _weight_gradient(grad: Tensor, x: Tensor, sizes: Sizes, dtype: torch.dtype, asked: Request) -> Tensor:
    """Stacked, and laid out as the weight was given."""
    lift = None if grad.dtype == x.dtype else _column_lift(grad, sizes)
    if lift is not None:
        grad = (grad * lift).to(x.dtype)
    left, right = (x, grad) if asked.transposed else (grad, x)
    result: Tensor = _Wgrad.apply(left, right, sizes, dtype if lift is None else torch.float32, asked.options)
    return result if lift is None else (result / (lift if asked.transposed else lift.t())).to(dtype)


def bias_gradient(grad: Tensor, sizes: Sizes, dtype: torch.dtype, options: str) -> Tensor:
    """Each expert's sum of rows, in FP32: the gradient of a weight whose input is all ones, which are of `dtype`."""
    ones = grad.new_ones(len(grad), _ONES, dtype=dtype)
    return _weight_gradient(grad, ones, sizes, torch.float32, Request(options))[..., 0]


def _gradient_dtype(tensor: Tensor) -> torch.dtype:
    """FP32 where `grad_dtype` is wider than a 16-bit tensor, so that its gradient is not rounded on the way."""
    is_wider = not torch.compiler.is_compiling() and gradient_dtype(tensor).itemsize > 2
    return torch.float32 if is_wider else tensor.dtype


class _Product(ReverseOnly):
    op = "grouped_mm"

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sizes: Sizes, bias: Tensor | None, request: Request, stacked: bool, *members: Tensor
    ) -> Tensor:
        out = ops.multiply(Operands(x, None, members[0] if stacked else members, sizes, bias), request)
        needs_x, needs_weight = ctx.needs_input_grad[0], any(ctx.needs_input_grad[5:])
        _save(ctx, sizes, x if needs_weight else None, *(members if needs_x else ()))
        ctx.request, ctx.stacked, ctx.dtype = request, stacked, x.dtype
        ctx.weight_dtype = _gradient_dtype(members[0])
        ctx.bias_dtype = None if bias is None else _gradient_dtype(bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, x, *members = _saved(ctx)
        if ctx.dtype == torch.bfloat16 or grad.numel() == 0:  # BF16 has FP32's range, so rounding is enough
            grad = grad.to(ctx.dtype)
        grad = grad.contiguous()  # that of `sum()` has strides of zero, which no fast kernel takes
        grad_x = grad_bias = None
        wants_x, _, wants_bias, _, _, *wants_members = backward.asked(ctx)
        grad_members: Sequence[Tensor | None] = [None] * len(wants_members)
        if wants_x:
            grad_x = _input_gradient(grad, members[0] if ctx.stacked else members, sizes, ctx.dtype, ctx.request)
        if any(wants_members):
            stacked = _weight_gradient(grad, x, sizes, ctx.weight_dtype, ctx.request)
            grad_members = [stacked] if ctx.stacked else _unbind(stacked)
        if wants_bias:
            grad_bias = bias_gradient(grad, sizes, ctx.dtype, ctx.request.options).to(ctx.bias_dtype)
        return grad_x, None, grad_bias, None, None, *grad_members


def _unbind(stacked: Tensor) -> Sequence[Tensor]:
    members: Sequence[Tensor] = _Unbind.apply(stacked) if stacked.requires_grad else stacked.unbind()
    return members


class _Unbind(torch.autograd.Function):
    """The derivative of torch's own `unbind` fails inside an autocast block of the other 16-bit type."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor) -> tuple[Tensor, ...]:
        return tuple([member.detach() for member in stacked.unbind()])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return stack(grads)


class _Wgrad(ReverseOnly):
    """A fresh weight gradient. Its own backward gives second derivatives."""

    op = "grouped_wgrad"

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, sizes: Sizes, dtype: torch.dtype, options: str) -> Tensor:
        out = torch.empty(len(sizes), y.shape[1], x.shape[1], dtype=dtype, device=x.device)
        ops.write_wgrad(Operands(x, y, out, sizes), Request(options))
        _save(ctx, sizes, y, x)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, y, x = _saved(ctx)
        grad = grad.to(x.dtype)
        grad_y = product(x, grad, sizes, None, Request(ctx.options)) if ctx.needs_input_grad[0] else None
        request = Request(ctx.options, transposed=True)
        grad_x = product(y, grad, sizes, None, request) if ctx.needs_input_grad[1] else None
        return grad_y, grad_x, None, None, None
