"""Derivatives of a GEMM. An FP32 gradient is narrowed to the operands' type, so backward runs on tensor cores."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from halfwide import _compat
from halfwide.dispatch import library, transforms
from halfwide.dispatch.derivatives import gradient_dtype
from halfwide.gemm import ops
from halfwide.gemm.problem import Request
from halfwide.tiling.gradients import fp16_grad_scale

_SLICE_ELEMENTS = 128 * 2**20 // 4
_compiling = torch.compiler.is_compiling


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> Tensor:
    """The GEMM, recorded for autograd only where a derivative is wanted: recording triples the host's time."""
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)):
        return _recorded(a, b, bias, request)
    if library.unobserved(a, b, bias):
        return ops.run(a, b, bias, None, request)
    if _is_transformed() and not _compat.in_functionalize():
        # A wrapped tensor does not show whether a derivative is wanted.
        return _recorded(a, b, bias, request)
    return ops.multiply(a, b, bias, None, request)


def _is_transformed() -> bool:
    """In forward mode, or within `torch.func`."""
    return _compat.dual_level() >= 0 or _compat.in_func_transform()


def _recorded(a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> Tensor:
    if _compiling():
        if transforms.in_strict_export():
            return ops.multiply(a, b, bias, None, request)
        request = Request(*library.with_static_floats(request))  # backward computes with them
    result: Tensor = (_TransformedMatmul if _is_transformed() else _Matmul).apply(a, b, bias, request)
    if request.softcap is None or _compat.in_export():  # an exported operator comes back here when it runs
        return result
    # Backward reads a capped result, so the caller gets a copy, which they may change in place.
    copied: Tensor = _Copy.apply(result) if _compiling() and not _is_transformed() else result.clone()
    return copied


library.differentiate_with("mm", lambda a, b, bias, *fields: _recorded(a, b, bias, Request(*fields)))


def _rescaled_matmul(grad: Tensor, b: Tensor, request: Request) -> Tensor:
    """Multiply a wide gradient by FP16 `b`."""
    grad_scale = fp16_grad_scale(grad, 1)
    wide = matmul((grad * grad_scale).to(b.dtype), b, None, request._replace(out_dtype=torch.float32))
    return (wide / grad_scale).to(request.out_dtype)


def _empty_result(grad: Tensor, b: Tensor, *fields: Any) -> Tensor:
    request = Request(*fields)
    return b.new_empty(grad.shape[0], b.shape[0 if request.transpose_b else 1], dtype=request.out_dtype)


def _rescaled_in_slices(grad: Tensor, b: Tensor, *fields: Any) -> Tensor:
    """The same with bounded buffers: a head's FP32 weight gradient would be twice the head's size."""
    result = _empty_result(grad, b, *fields)
    rows = max(1, _SLICE_ELEMENTS // max(grad.shape[1], result.shape[1]))
    for source, target in zip(grad.split(rows), result.split(rows), strict=True):
        target.copy_(_rescaled_matmul(source, b, Request(*fields)))
    return result


_mm_rescaled = library.define(
    f"mm_rescaled(Tensor grad, Tensor b, {ops.REQUEST_SCHEMA}) -> Tensor", _rescaled_in_slices, _empty_result
)


def _gradient_matmul(grad: Tensor, b: Tensor, request: Request) -> Tensor:
    if grad.dtype == b.dtype:
        return matmul(grad, b, None, request)
    if torch.is_grad_enabled() or _is_transformed():  # a second derivative may be wanted
        return _rescaled_matmul(grad, b, request)
    result: Tensor = _mm_rescaled(grad, b, *request)
    return result


def _masked(bias: Tensor | None, request: Request) -> Tensor | None:
    """The columns that stay at -inf under the soft cap."""
    return None if bias is None or request.softcap is None else bias == -math.inf


def _save(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, request: Request, out: Tensor) -> None:
    needs_a, needs_b, needs_bias, *_ = ctx.needs_input_grad
    capped = None if request.softcap is None else out
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, capped, _masked(bias, request))
    ctx.request = request
    ctx.dtype = a.dtype
    ctx.grad_a_dtype = gradient_dtype(a) if needs_a else None
    ctx.grad_b_dtype = gradient_dtype(b) if needs_b else None
    ctx.grad_bias_dtype = gradient_dtype(bias) if needs_bias and bias is not None else None


def _through_cap(values: Tensor, capped: Tensor, masked: Tensor | None, softcap: float) -> Tensor:
    """`values` times the soft cap's slope, which is zero in a masked column."""
    tanh = capped / softcap
    if masked is not None:
        tanh.masked_fill_(masked, 0)
    sloped: Tensor = torch.ops.aten.tanh_backward(values, tanh)
    return sloped if masked is None else sloped.masked_fill_(masked, 0)


def _backward(ctx: Any, grad: Tensor, saved: Sequence[Any]) -> tuple[Tensor | None, ...]:
    a, b, capped, masked = saved
    forward: Request = ctx.request
    if forward.softcap is not None:
        grad = _through_cap(grad, capped, masked, forward.softcap)

    grad_a = grad_b = grad_bias = None
    if ctx.grad_bias_dtype is not None:
        grad_bias = (grad.sum(0, dtype=torch.float32) * forward.scale).to(ctx.grad_bias_dtype)
    if ctx.dtype == torch.bfloat16 or grad.numel() == 0:  # BF16 has FP32's range, so rounding is enough
        grad = grad.to(ctx.dtype)

    precise, options = forward.precise, forward.options
    alpha = forward.alpha * forward.scale
    if b is not None:
        request = Request(ctx.grad_a_dtype, not forward.transpose_b, precise, forward.batch_invariant, options, alpha)
        grad_a = _gradient_matmul(grad, b, request)
    if a is not None:
        # The weight's gradient sums over the batch, so there is no invariance to keep.
        request = Request(ctx.grad_b_dtype, precise=precise, options=options, alpha=alpha)
        if forward.transpose_b:
            grad_b = _gradient_matmul(grad.t(), a, request)
        elif grad.dtype == a.dtype:
            grad_b = matmul(a.t(), grad, None, request)
        else:
            grad_b = _gradient_matmul(grad.t(), a, request).t()
    return grad_a, grad_b, grad_bias, None


class _Matmul(transforms.ReverseOnly):
    op = "mm"

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> Tensor:
        out = ops.multiply(a, b, bias, None, request)
        _save(ctx, a, b, bias, request, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _backward(ctx, grad, ctx.saved_tensors)


# An operator of its own: Inductor drops a `clone`, and then does not notice that a saved output was changed.
_copy = library.define("copy(Tensor source) -> Tensor", lambda x: x.clone(), lambda x: torch.empty_like(x))


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        copied: Tensor = _copy(source)
        return copied

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _TransformedMatmul(torch.autograd.Function):
    """The same for forward mode and `torch.func`. This form costs the host more, and Dynamo does not trace a `jvp`."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> Tensor:
        return ops.multiply(a, b, bias, None, request)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, bias, request = inputs
        _save(ctx, a, b, bias, request, output)
        ctx.save_for_forward(a, b, output, _masked(bias, request))
        ctx.set_materialize_grads(False)  # a zero tangent of the weight would cost a whole GEMM

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        # The function that `vjp` returns runs after its transform has ended. A view sheds that transform's wrapper.
        saved = [None if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        return (None,) * 4 if grad is None else _backward(ctx, grad, saved)

    @staticmethod
    def jvp(ctx: Any, a_dot: Tensor | None, b_dot: Tensor | None, bias_dot: Tensor | None, _: None) -> Tensor:
        a, b, out, masked = ctx.saved_tensors
        forward: Request = ctx.request
        linear = forward._replace(out_dtype=torch.float32, softcap=None)
        # torch turns forward mode off here, which would make an outer `jvp` of this one zero.
        with _compat.forward_grad_on():
            a, b, out = (forward_ad.unpack_dual(tensor).primal for tensor in (a, b, out))
            tangent = torch.zeros_like(out, dtype=torch.float32)
            if a_dot is not None:
                tangent = tangent + matmul(a_dot.to(a.dtype), b, None, linear)
            if b_dot is not None:
                tangent = tangent + matmul(a, b_dot.to(b.dtype), None, linear)
            if bias_dot is not None:
                tangent = tangent + bias_dot.float() * forward.scale
            if forward.softcap is not None:
                tangent = _through_cap(tangent, out, masked, forward.softcap)
            return tangent.to(forward.out_dtype)

    @staticmethod
    def vmap(info: Any, dims: Any, a: Tensor, b: Tensor, bias: Tensor | None, request: Request) -> tuple[Tensor, int]:
        a_dim, b_dim, bias_dim, _ = dims
        if b_dim is None and bias_dim is None and a.dim() == 3:  # the samples are just more rows
            rows = a.movedim(a_dim, 0)
            return matmul(rows.flatten(0, 1), b, bias, request).unflatten(0, rows.shape[:2]), 0
        one_sample = functools.partial(matmul, request=request)
        return transforms.map_in_turn("mm", one_sample, info, (a_dim, b_dim, bias_dim), a, b, bias)
