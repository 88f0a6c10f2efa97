"""`grouped_mm` and `grouped_wgrad`."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from halfwide.dispatch.arguments import check_no_gradient, check_tensor
from halfwide.dispatch.options import active
from halfwide.grouped import ops
from halfwide.grouped.autograd import matmul, stack_biases
from halfwide.grouped.main_grad import note_unrecorded, record
from halfwide.grouped.problem import Matrices, Operands, Request, stacked_shape
from halfwide.grouped.sizes import Sizes, as_sizes
from halfwide.tiling.autocast import autocast, autocasting, is_mixed

Out = TypeVar("Out", bound=Matrices)

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def check_rows(name: str, rows: Tensor) -> None:
    if not (isinstance(rows, Tensor) and rows.layout is torch.strided and rows.dim() == 2):
        check_tensor(name, rows)
        raise ValueError(f"{name} must have 2 dimensions, [tokens, features], got shape {tuple(rows.shape)}")


def checked_members(name: str, tensors: Matrices) -> Sequence[Tensor]:
    """Check that there is a tensor for all experts, or a list with one for each, and return them."""
    if isinstance(tensors, Tensor):
        check_tensor(name, tensors)
        return (tensors,)
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a tensor or a list of tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{name} must hold at least one expert, got an empty list")
    # Each member's layout is checked when a plan is made: looking at it here would add a tenth to the host's time.
    if torch.compiler.is_compiling() or not _PLAIN.issuperset(map(type, tensors)):
        for index, member in enumerate(tensors):
            check_tensor(f"{name}[{index}]", member)
    return tensors


def stacked_bias(name: str, bias: Matrices, x: Tensor) -> Tensor:
    """Check a bias, and return it as one tensor. Autocast takes a list of several types."""
    checked_members(name, bias)
    if isinstance(bias, Tensor):
        return bias
    if autocasting(x) and is_mixed(bias):
        bias = [member.float() for member in bias]
    stacked_shape(name, bias, dimensions=1)
    return stack_biases(bias)


def grouped_mm(
    x: Tensor,
    weight: Matrices,
    sizes: Sizes,
    bias: Matrices | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    transposed: bool = False,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    main_grad: Tensor | bool | None = None,
) -> Tensor:
    """Return `x[rows] @ weight[e].T + bias[e]` for the rows of each expert e, accumulated in FP32 and rounded once.

    Args:
        x: [tokens, in], float16 or bfloat16, sorted by expert.
        weight: [experts, out, in] with any strides, or a list of [out, in], of the type of `x`.
        sizes: Each expert's count of rows. A list is checked. A tensor on the device of `x` is never read by the host:
            there a negative count is 0, and the groups end at the last row.
        bias: [experts, out] or a list of [out], in FP32 or a 16-bit type.
        out_dtype: float32, or that of `x`, which is the default.
        transposed: Each expert's weight is given as [in, out].
        out: [tokens, out], written in place; its dtype is the result's. It takes no gradient.
        batch_invariant: Give a row of the result, and of the gradient of `x`, the same bits in any batch.
        main_grad: An FP32 tensor, shaped as the stacked weight, that the weight's gradient is added to in place of
            `weight.grad`. True means each weight's `.main_grad`, by Megatron's protocol.

    Returns:
        [tokens, out]: `out`, or a new tensor. Rows past the last group are zeros.

    Raises:
        TypeError: An argument is of the wrong kind or dtype.
        ValueError: Shapes or devices disagree, or listed sizes are negative or exceed the rows of `x`. `out` shares
            memory with an input, or is given where a gradient is wanted. `main_grad` comes with `out` or `out_dtype`,
            or with a weight that needs no gradient.
        RouteError: A forced route or backend refuses the call, or `strict` forbids a fallback.
    """
    check_rows("x", x)
    members = checked_members("weight", weight)
    sizes = as_sizes(sizes)
    if bias is not None:
        bias = stacked_bias("bias", bias, x)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype or None, got {out_dtype!r}")
    request = Request(active.key, out_dtype, transposed=bool(transposed), batch_invariant=bool(batch_invariant))
    if main_grad is not None and main_grad is not False:
        if out is not None or out_dtype is not None:
            raise ValueError("main_grad takes neither out nor out_dtype; the result is new, and of the type of x")
        if torch.is_grad_enabled():
            result: Tensor = record(x, weight, sizes, bias, main_grad, request)
            return result
        if not torch.compiler.is_compiling():
            note_unrecorded(members, fused=True)
    x, weight = autocast(x, weight)
    if out is None:
        return matmul(x, weight, sizes, bias, request)

    check_rows("out", out)
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    check_no_gradient("out=", (x, bias, out, *members))
    return ops.multiply(Operands(x, out, weight, sizes, bias), request)


def grouped_wgrad(
    grad_output: Tensor, x: Tensor, sizes: Sizes, *, out: Out, accumulate: bool = True, precise: bool = False
) -> Out:
    """Add `grad_output[rows].T @ x[rows]` to `out[e]` for the rows of each expert e. It records no gradient.

    Args:
        grad_output: [tokens, out], float16 or bfloat16, sorted by expert.
        x: [tokens, in], of the same type.
        sizes: Each expert's count of rows, as for `grouped_mm`.
        out: [experts, out, in] or a list of [out, in], in FP32 or the type of `x`.
        accumulate: When False, `out` is overwritten and never read, and an expert with no rows gets zeros.
        precise: Hold FP32 accuracy however many rows an expert has.

    Returns:
        `out`.

    Raises:
        TypeError: An argument is of the wrong kind or dtype.
        ValueError: Shapes or devices disagree, listed sizes are negative or exceed the rows of `x`, an argument
            requires a gradient, or `out` shares memory with an input or with itself.
        RouteError: A forced route or backend refuses the call, or `strict` forbids a fallback.
    """
    check_rows("grad_output", grad_output)
    check_rows("x", x)
    check_no_gradient("grouped_wgrad", (grad_output, x, *checked_members("out", out)))
    request = Request(active.key, accumulate=bool(accumulate), precise=bool(precise))
    ops.write_wgrad(Operands(x, grad_output, out, as_sizes(sizes)), request)
    return out
