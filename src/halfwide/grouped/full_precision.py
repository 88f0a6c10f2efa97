"""The GEMMs of a `GroupedLinear` that stays in FP32 or FP64. It has nothing to widen, and is left to torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.library import unobserved
from halfwide.grouped.problem import Operands, Request
from halfwide.grouped.sizes import Sizes, check_device, checked, row_ranges, tensor_of


def _ranges(sizes: Sizes, x: Tensor, experts: int) -> list[slice]:
    if len(sizes) != experts:
        raise ValueError(f"sizes has {len(sizes)} counts, but there are {experts} experts")
    check_device(sizes, x)
    return row_ranges(checked(sizes, x), len(x))


def multiply(operands: Operands, request: Request) -> Tensor:
    """As `ops.multiply`, but autograd can follow it."""
    x, y, matrices, sizes, bias = operands
    if y is not None and unobserved(x, y):
        check_no_alias("out", y, {"x": x, "weight": matrices, "bias": bias, "sizes": tensor_of(sizes)})
    weights = [weight.t() if request.transposed else weight for weight in matrices]
    lengths = [rows.stop - rows.start for rows in _ranges(sizes, x, len(weights))]
    *groups, rest = x.split([*lengths, len(x) - sum(lengths)])
    parts = list(map(F.linear, groups, weights, [None] * len(weights) if bias is None else bias))
    return torch.cat([*parts, rest.new_zeros(len(rest), len(weights[0]))], out=y)


def write_wgrad(operands: Operands, request: Request) -> None:
    x, y, matrices, sizes, _ = operands
    assert y is not None
    gradient = x.new_empty(y.shape[1], x.shape[1])  # one expert's, allocated before the first write
    for out in matrices:
        if not out.is_floating_point():
            raise TypeError(f"each expert's out must be of a floating-point type, got {out.dtype}")
        if (out.shape, out.device) != (gradient.shape, x.device):
            wanted, got = (f"shape {tuple(tensor.shape)} on {tensor.device}" for tensor in (gradient, out))
            raise ValueError(f"each expert's out must have {wanted}, got {got}")
    if unobserved(x, y):
        check_no_alias("out", matrices, {"x": x, "grad_output": y})
    for out, rows in zip(matrices, _ranges(sizes, x, len(matrices)), strict=True):
        (out.add_ if request.accumulate else out.copy_)(torch.mm(y[rows].t(), x[rows], out=gradient))
