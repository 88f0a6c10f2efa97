"""The description of one grouped GEMM, and the checks that its arguments must pass.

Both ops relate three things: x [tokens, in], y [tokens, out] and a matrix [out, in] for each expert. `grouped_mm`
writes y, and `grouped_wgrad` writes the matrices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.arguments import check_tensor
from halfwide.dispatch.plans import planned_hardware
from halfwide.grouped.sizes import Sizes, check_device
from halfwide.hardware import Hardware
from halfwide.tiling.configs import Config
from halfwide.tiling.operands import OUTPUT_TYPES, Matrix, check_half, matrix_of, rounded_rows

MAX_EXPERTS = 4096  # a kernel holds all the sizes in registers at once

Matrices = Tensor | Sequence[Tensor]  # stacked, or one tensor for each expert


class Request(NamedTuple):
    """A call's arguments besides its tensors and sizes."""

    options_key: str
    out_dtype: torch.dtype | None = None  # of a y that is to be allocated; None is that of x
    transposed: bool = False  # the matrices are given as [in, out]; a view of each would cost a microsecond
    accumulate: bool = False
    precise: bool = False
    batch_invariant: bool = False


class Operands(NamedTuple):
    x: Tensor
    y: Tensor | None  # None until `grouped_mm` has allocated it
    matrices: Matrices
    sizes: Sizes
    bias: Tensor | None = None


# What a route builds: (x, y, matrices, sizes, bias). It writes y or the matrices.
Launch = Callable[[Tensor, Tensor, Matrices, Sizes, Tensor | None], None]
# A backend's kernel, bound to a problem: (x, y, base, addresses, sizes, bias, tile_counter). `base` is the lowest of
# the matrices, and `addresses` lists them all on the device, or is None if they are stacked.
Kernel = Callable[..., None]
Bind = Callable[["Problem", Config], Kernel]


@dataclass(frozen=True)
class Experts:
    """Where the experts' matrices lie."""

    count: int
    layouts: tuple[Matrix, ...]  # each distinct one, as [out, in]; `aligned` speaks for all experts
    stride: int | None  # elements from one expert to the next; None for separate tensors

    @property
    def matrix(self) -> Matrix:
        return self.layouts[0]

    @property
    def mixed(self) -> bool:
        return len(self.layouts) > 1


@dataclass(frozen=True)
class Problem:
    x: Matrix  # its rows are rounded up to a power of two, so that a few plans serve every batch
    y: Matrix
    experts: Experts
    wgrad: bool  # the op is `grouped_wgrad`
    allocates_y: bool
    transposed: bool
    sizes_on_device: bool
    sizes_stride: int
    bias: Matrix | None
    accumulate: bool
    precise: bool
    hardware: Hardware
    device: torch.device  # meta when the plan is only being explained
    batch_invariant: bool = False

    @property
    def written(self) -> Matrix:
        return self.experts.matrix if self.wgrad else self.y

    def __str__(self) -> str:
        flags = {
            "separate": self.experts.stride is None,
            "sizes on the device": self.sizes_on_device,
            "bias": self.bias is not None,
            "accumulate": self.accumulate,
            "precise": self.precise,
            "batch_invariant": self.batch_invariant,
        }
        shape = f"{self.experts.count} experts of {self.y.columns} x {self.x.columns}, up to {self.x.rows} tokens"
        types = f"{self.x.dtype} -> {self.written.dtype}".replace("torch.", "")
        return f"{', '.join([shape, types, *(name for name, on in flags.items() if on)])} on {self.hardware.arch}"


def stacked_shape(name: str, matrices: Matrices, dimensions: int = 2) -> tuple[int, ...]:
    """The shape that the experts' tensors have, or would have if they were stacked."""
    if isinstance(matrices, Tensor):
        if matrices.dim() != dimensions + 1:
            raise ValueError(f"{name} must have {dimensions + 1} dimensions, got shape {tuple(matrices.shape)}")
        return tuple(matrices.shape)
    first = matrices[0]
    for index, member in enumerate(matrices):
        check_tensor(f"{name}[{index}]", member)
        if member.dim() != dimensions:
            raise ValueError(f"{name}[{index}] must have {dimensions} dimensions, got shape {tuple(member.shape)}")
        for error, own, wanted in (
            (ValueError, tuple(member.shape), tuple(first.shape)),
            (TypeError, member.dtype, first.dtype),
            (ValueError, member.device, first.device),
        ):
            if own != wanted:
                raise error(f"{name}[{index}] is {own}, but {name}[0] is {wanted}")
    return (len(matrices), *first.shape)


def validate(operands: Operands, request: Request, wgrad: bool) -> int:
    """Raise on arguments that no route could take, and return the width of y. Sizes may be symbolic."""
    x, y, matrices, sizes, bias = operands
    y_name, matrices_name = ("grad_output", "out") if wgrad else ("out", "weight")
    shape = stacked_shape(matrices_name, matrices)
    member = matrices if isinstance(matrices, Tensor) else matrices[0]

    check_half("x", x)
    y_dtype = (request.out_dtype or x.dtype) if y is None else y.dtype
    name, read, written = ("grad_output", y_dtype, member.dtype) if wgrad else ("weight", member.dtype, y_dtype)
    if read != x.dtype:
        raise TypeError(f"x and {name} must have the same dtype, got {x.dtype} and {read}")
    if written not in (torch.float32, x.dtype):
        raise TypeError(f"{'out_dtype' if y is None else 'out'} must be float32 or {x.dtype} as x is, got {written!r}")
    if bias is not None and bias.dtype not in OUTPUT_TYPES:
        raise TypeError(f"bias must be float32, float16 or bfloat16, got {bias.dtype}")

    for name, tensor in ((y_name, y), (matrices_name, member), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
    check_device(sizes, x)

    experts, rows, columns = shape
    n, k = (columns, rows) if request.transposed else (rows, columns)
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"{matrices_name} must hold 1 to {MAX_EXPERTS} experts, got {experts}")
    if (counts := sizes.shape[0] if isinstance(sizes, Tensor) else len(sizes)) != experts:
        raise ValueError(f"sizes has {counts} counts, but {matrices_name} has {experts} experts")
    if x.shape[1] != k:
        raise ValueError(f"x has {x.shape[1]} features, but {matrices_name} of shape {shape} takes {k}")
    if y is not None and y.shape != (x.shape[0], n):
        given = f"x of shape {tuple(x.shape)} and {matrices_name} of shape {shape}"
        raise ValueError(f"{y_name} must have shape {(x.shape[0], n)} for {given}, got {tuple(y.shape)}")
    if bias is not None and bias.shape != (experts, n):
        raise ValueError(f"bias must have shape {(experts, n)}, got {tuple(bias.shape)}")
    return n


def experts_of(matrices: Matrices, transposed: bool) -> Experts:
    if isinstance(matrices, Tensor):
        layouts = [matrix_of(matrices[0], transposed)]
        stride = matrices.stride(0) if len(matrices) > 1 else 0
    else:
        layouts = [matrix_of(member, transposed) for member in matrices]
        stride = None
    aligned = all(layout.aligned for layout in layouts) and (stride or 0) * layouts[0].dtype.itemsize % 16 == 0
    return Experts(len(matrices), tuple(dict.fromkeys(replace(one, aligned=aligned) for one in layouts)), stride)


def describe(operands: Operands, request: Request, wgrad: bool) -> Problem:
    x, y, matrices, sizes, bias = operands
    n = validate(operands, request, wgrad)
    rows = rounded_rows(len(x))
    y_matrix = Matrix(rows, n, n, 1, request.out_dtype or x.dtype, aligned=True) if y is None else matrix_of(y)
    on_device = sizes if isinstance(sizes, Tensor) and sizes.device == x.device else None
    return Problem(
        x=replace(matrix_of(x), rows=rows),
        y=replace(y_matrix, rows=rows),
        experts=experts_of(matrices, request.transposed),
        wgrad=wgrad,
        allocates_y=y is None,
        transposed=request.transposed,
        sizes_on_device=on_device is not None,
        sizes_stride=1 if on_device is None else on_device.stride(0),
        bias=None if bias is None else matrix_of(bias),
        accumulate=request.accumulate,
        precise=request.precise,
        hardware=planned_hardware(x.device, request.options_key),
        device=x.device,
        batch_invariant=request.batch_invariant,
    )
