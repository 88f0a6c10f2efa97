"""One call of `grouped_mm` or `grouped_wgrad`, and its tensors, each between guard zones."""

import itertools
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.testing.gemm.cases import Layout, pattern, randomise
from halfwide.testing.judging import bits

GUARD = 2048  # elements on each side of a tensor: room for a stray row, and a multiple of 8 to keep its alignment

# The first two are one tensor, whose experts or whose rows are outermost. The others are lists: views of one buffer in
# falling order, as Megatron's gradients are, or tensors with a storage each.
Storage = Literal["stacked", "interleaved", "reversed", "separate"]
Experts = Tensor | list[Tensor]


@dataclass(frozen=True)
class ExpertCase:
    """`x` is [tokens, k] and `y` is [tokens, n]. "wgrad" reads `y` as the output's gradient, and the others write it.

    Each expert has a matrix: its weight, which "dgrad" holds as [k, n], or for "wgrad" its gradient.
    """

    op: Literal["forward", "dgrad", "wgrad"]
    sizes: tuple[int, ...]
    n: int
    k: int
    tokens: int | None = None  # the sum of the sizes, unless given
    dtype: torch.dtype = torch.bfloat16
    fp32: bool = False  # the result's type
    given: Literal["list", "host", "int32", "int64", "strided"] = "int64"  # the sizes; the last three on the device
    x: Layout = "rows"
    y: Layout | None = "rows"  # None lets `grouped_mm` allocate its result
    storage: Storage = "stacked"
    layouts: tuple[Layout, ...] = ("rows",)  # of the matrices; a list's members take them in turn
    bias: torch.dtype | None = None
    accumulate: bool = False
    precise: bool = False
    infected: tuple[int, ...] = ()  # experts whose every input is NaN or infinite

    def __str__(self) -> str:
        changed = [field.name for field in fields(self) if field.default not in (MISSING, getattr(self, field.name))]
        sizes = list(self.sizes) if len(self.sizes) <= 6 else f"{sum(self.sizes)}/{len(self.sizes)}"
        words = [self.op, sizes, f"{self.n}x{self.k}", *(f"{name}={getattr(self, name)}" for name in changed)]
        return " ".join(str(word).replace(" ", "").replace("'", "") for word in words).replace("torch.", "")

    @property
    def op_name(self) -> str:
        return "grouped_wgrad" if self.op == "wgrad" else "grouped_mm"

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.float32 if self.fp32 else self.dtype

    @property
    def rows(self) -> int:
        return sum(self.sizes) if self.tokens is None else self.tokens

    @property
    def groups(self) -> list[slice]:
        """Each expert's rows. A negative size is zero, and groups are cut at the last row."""
        ends = [min(end, self.rows) for end in itertools.accumulate(max(size, 0) for size in self.sizes)]
        return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]


class Operands(NamedTuple):
    x: Tensor
    y: Tensor | None
    matrices: Experts
    sizes: Tensor | list[int]
    bias: Experts | None
    buffers: list[Tensor]  # all of the above, with their padding and guard zones


class Allocator:
    """Hands out tensors of signalling NaN: a stray read shows in the result, and adding even zero changes the bits."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = device
        self.buffers: list[Tensor] = []

    def _buffer(self, elements: int, dtype: torch.dtype) -> Tensor:
        self.buffers.append(torch.full((elements + 2 * GUARD,), torch.inf, dtype=dtype, device=self.device))
        bits(self.buffers[-1]).add_(1)
        return self.buffers[-1]

    def matrix(self, rows: int, columns: int, layout: Layout, dtype: torch.dtype) -> Tensor:
        strides, offset, span = pattern(rows, columns, layout)
        return self._buffer(offset + span, dtype).as_strided((rows, columns), strides, GUARD + offset)

    def experts(self, case: ExpertCase, rows: int, columns: int, dtype: torch.dtype) -> Experts:
        count = len(case.sizes)
        layouts = list(itertools.islice(itertools.cycle(case.layouts), count))
        if case.storage == "separate":
            return [self.matrix(rows, columns, layout, dtype) for layout in layouts]
        if case.storage == "interleaved":
            return self.matrix(rows * count, columns, layouts[0], dtype).view(rows, count, columns).transpose(0, 1)
        if case.storage == "stacked":
            strides, offset, span = pattern(rows, columns, layouts[0])
            buffer = self._buffer(offset + count * span, dtype)
            return buffer.as_strided((count, rows, columns), (span, *strides), GUARD + offset)
        patterns = [pattern(rows, columns, layout) for layout in layouts]
        step = (max(offset + span for _, offset, span in patterns) // GUARD + 2) * GUARD
        buffer = self._buffer(count * step, dtype)
        return [
            buffer.as_strided((rows, columns), strides, GUARD + (count - 1 - expert) * step + offset)
            for expert, (strides, offset, _) in enumerate(patterns)
        ]

    def sizes(self, case: ExpertCase) -> Tensor | list[int]:
        if case.given == "list":
            return list(case.sizes)
        step = 3 if case.given == "strided" else 1
        dtype = torch.int32 if case.given == "int32" else torch.int64
        device = "cpu" if case.given == "host" else self.device
        self.buffers.append(torch.full((step * len(case.sizes) + 2 * GUARD,), 5, dtype=dtype, device=device))
        return self.buffers[-1][GUARD:-GUARD:step].copy_(torch.tensor(case.sizes))


def _infect(tensor: Tensor) -> None:
    tensor.fill_(torch.inf)[..., 1::3] = torch.nan


def make(case: ExpertCase, device: torch.device | str, seed: int = 0) -> Operands:
    """Random operands. Rows past the last group stay NaN, and so does an output that is to be overwritten."""
    new = Allocator(device)
    is_wgrad = case.op == "wgrad"
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    x = new.matrix(case.rows, case.k, case.x, case.dtype)
    y = new.matrix(case.rows, case.n, case.y, case.dtype if is_wgrad else case.out_dtype) if case.y else None
    shape = (case.k, case.n) if case.op == "dgrad" else (case.n, case.k)
    matrices = new.experts(case, *shape, case.out_dtype if is_wgrad else case.dtype)
    bias = new.experts(case, 1, case.n, case.bias) if case.bias else None
    if bias is not None:
        bias = bias[:, 0] if isinstance(bias, Tensor) else [member[0] for member in bias]

    for rows in (x, y) if is_wgrad else (x,):
        assert rows is not None
        randomise(rows[: case.groups[-1].stop], 1.0, generator)
        for expert in case.infected:
            _infect(rows[case.groups[expert]])
    weight_scale = 1.0 if is_wgrad else max(case.k, 1) ** -0.5
    for members, scale in ((matrices if case.accumulate or not is_wgrad else None, weight_scale), (bias, 1.0)):
        for expert, member in enumerate(() if members is None else members):
            randomise(member, scale, generator)
            if is_wgrad:
                member[:1, :1] = -0.0  # adding zero would change it, so an idle expert must be left alone
            elif expert in case.infected:
                _infect(member)
    return Operands(x, y, matrices, new.sizes(case), bias, new.buffers)


def run(case: ExpertCase, operands: Operands) -> Any:
    x, y, matrices, sizes, bias, _ = operands
    if case.op == "wgrad":
        assert y is not None
        return hw.grouped_wgrad(y, x, sizes, out=matrices, accumulate=case.accumulate, precise=case.precise)
    return hw.grouped_mm(x, matrices, sizes, bias, out_dtype=case.out_dtype, transposed=case.op == "dgrad", out=y)
