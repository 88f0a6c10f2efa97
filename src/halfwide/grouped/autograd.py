"""Gradients of a grouped GEMM. As for `mm`, an FP32 gradient is narrowed, so backward runs on tensor cores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import backward
from halfwide.dispatch.derivatives import gradient_dtype, shared_gradient_dtype
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.grouped import ops
from halfwide.grouped.problem import Matrices, Operands, Request
from halfwide.grouped.sizes import Sizes, tensor_of
from halfwide.tiling.autocast import stack
from halfwide.tiling.gradients import fp16_grad_scale
from halfwide.tiling.operands import HALF_TYPES

_MIN_COLUMNS = 16  # that a matrix instruction takes


def matmul(x: Tensor, weight: Matrices, sizes: Sizes, bias: Tensor | None, request: Request) -> Tensor:
    """The grouped GEMM, recorded for autograd only where a gradient is wanted."""
    members = [weight] if isinstance(weight, Tensor) else weight
    for tensor in (x, bias, *members) if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            result: Tensor = _Matmul.apply(x, sizes, bias, request, isinstance(weight, Tensor), *members)
            return result
    return ops.multiply(Operands(x, None, weight, sizes, bias), request)


def stack_biases(biases: Sequence[Tensor]) -> Tensor:
    """One tensor for all experts. It is FP32 if a `grad_dtype` is, since a 16-bit stack would round its gradient."""
    if torch.is_grad_enabled() and biases[0].dtype in HALF_TYPES and shared_gradient_dtype(biases) == torch.float32:
        wide: Tensor = _WideStack.apply(*biases)
        return wide
    return stack(biases)


def save(ctx: Any, sizes: Sizes, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward`, where the sizes may be a list. `saved` gives back all that this was given."""
    ctx.listed_sizes = None if isinstance(sizes, Tensor) else sizes
    ctx.save_for_backward(tensor_of(sizes), *tensors)


def saved(ctx: Any) -> tuple[Any, ...]:
    sizes, *tensors = ctx.saved_tensors
    return ctx.listed_sizes if sizes is None else sizes, *tensors


def _column_grad_scale(grad: Tensor, sizes: Sizes) -> Tensor:
    """Neither an expert's NaN nor the rows past the last group may set the scale of the others."""
    used = sizes.clamp(0, len(grad)).sum() if isinstance(sizes, Tensor) else sum(sizes)
    unused = torch.arange(len(grad), device=grad.device)[:, None] >= used
    return fp16_grad_scale(grad.detach().nan_to_num(0, 0, 0).masked_fill_(unused, 0), 0)


def _input_gradient(grad: Tensor, weight: Matrices, sizes: Sizes, dtype: torch.dtype, forward: Request) -> Tensor:
    request = Request(forward.options_key, transposed=not forward.transposed, batch_invariant=forward.batch_invariant)
    if grad.dtype == dtype:
        return matmul(grad, weight, sizes, None, request)
    grad_scale = fp16_grad_scale(grad, 1)
    wide = matmul((grad * grad_scale).to(dtype), weight, sizes, None, request._replace(out_dtype=torch.float32))
    return (wide / grad_scale).to(dtype)


def _weight_gradient(grad: Tensor, x: Tensor, sizes: Sizes, dtype: torch.dtype, forward: Request) -> Tensor:
    """Stacked, and laid out as the weight was given."""
    grad_scale = None if grad.dtype == x.dtype else _column_grad_scale(grad, sizes)
    if grad_scale is not None:
        grad = (grad * grad_scale).to(x.dtype)
    left, right = (x, grad) if forward.transposed else (grad, x)
    out: Tensor = _Wgrad.apply(left, right, sizes, dtype if grad_scale is None else torch.float32, forward.options_key)
    return out if grad_scale is None else (out / (grad_scale if forward.transposed else grad_scale.t())).to(dtype)


def bias_gradient(grad: Tensor, sizes: Sizes, dtype: torch.dtype, options_key: str) -> Tensor:
    """Each expert's sum of rows, in FP32: the gradient of a weight whose input is all ones, which are of `dtype`."""
    ones = grad.new_ones(len(grad), _MIN_COLUMNS, dtype=dtype)
    return _weight_gradient(grad, ones, sizes, torch.float32, Request(options_key))[..., 0]


class _Matmul(ReverseOnly):
    op = "grouped_mm"

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sizes: Sizes, bias: Tensor | None, request: Request, stacked: bool, *members: Tensor
    ) -> Tensor:
        out = ops.multiply(Operands(x, None, members[0] if stacked else members, sizes, bias), request)
        needs_x, _, _, _, _, *needs_members = ctx.needs_input_grad
        save(ctx, sizes, x if any(needs_members) else None, *(members if needs_x else ()))
        ctx.request = request
        ctx.stacked = stacked
        ctx.dtype = x.dtype
        ctx.weight_dtype = shared_gradient_dtype(members)
        ctx.bias_dtype = None if bias is None else gradient_dtype(bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, x, *members = saved(ctx)
        if ctx.dtype == torch.bfloat16 or grad.numel() == 0:  # BF16 has FP32's range, so rounding is enough
            grad = grad.to(ctx.dtype)
        grad = grad.contiguous()  # that of `sum()` has strides of zero, which no fast kernel takes
        grad_x = grad_bias = None
        wants_x, _, wants_bias, _, _, *wants_members = backward.worth_computing(ctx)
        grad_members: Sequence[Tensor | None] = [None] * len(wants_members)
        if wants_x:
            grad_x = _input_gradient(grad, members[0] if ctx.stacked else members, sizes, ctx.dtype, ctx.request)
        if any(wants_members):
            whole = _weight_gradient(grad, x, sizes, ctx.weight_dtype, ctx.request)
            grad_members = [whole] if ctx.stacked else _Unbind.apply(whole) if whole.requires_grad else whole.unbind()
        if wants_bias:
            grad_bias = bias_gradient(grad, sizes, ctx.dtype, ctx.request.options_key).to(ctx.bias_dtype)
        return grad_x, None, grad_bias, None, None, *grad_members


class _Unbind(torch.autograd.Function):
    """The derivative of torch's own `unbind` fails inside an autocast block of the other 16-bit type."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor) -> tuple[Tensor, ...]:
        return tuple([member.detach() for member in stacked.unbind()])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return stack(grads)


class _WideStack(ReverseOnly):
    """Stacks 16-bit tensors in FP32. The derivative of torch's own cast would round their gradients."""

    op = "grouped_mm"
    is_traced = False

    @staticmethod
    def forward(ctx: Any, *members: Tensor) -> Tensor:
        return stack(members).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.unbind()


class _Wgrad(ReverseOnly):
    """A fresh weight gradient. Its own backward gives second derivatives."""

    op = "grouped_wgrad"

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, sizes: Sizes, dtype: torch.dtype, options_key: str) -> Tensor:
        out = torch.empty(len(sizes), y.shape[1], x.shape[1], dtype=dtype, device=x.device)
        ops.write_wgrad(Operands(x, y, out, sizes), Request(options_key))
        save(ctx, sizes, y, x)
        ctx.options_key = options_key
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, y, x = saved(ctx)
        needs_y, needs_x, *_ = ctx.needs_input_grad
        grad = grad.to(x.dtype)
        grad_y = matmul(x, grad, sizes, None, Request(ctx.options_key)) if needs_y else None
        grad_x = matmul(y, grad, sizes, None, Request(ctx.options_key, transposed=True)) if needs_x else None
        return grad_y, grad_x, None, None, None
