"""What an op gives `search.py` in order to be tuned: a `Part`. Each op's is in the `tuning.py` of its folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import torch
from torch import Tensor

from halfwide.bench.timing import Run
from halfwide.dispatch.options import Options
from halfwide.dispatch.routes import Op, P, choose
from halfwide.hardware import Hardware
from halfwide.testing.gemm.cases import randomise
from halfwide.testing.judging import relative_error
from halfwide.tiling.operands import Matrix

Launch = Callable[..., Any]  # what one of the op's routes builds
Suite = Callable[[bool, Hardware, torch.device], list[P]]  # of (small, the card, the device)


class Trial(Protocol):
    """One problem's scratch operands, which all its candidates share."""

    def fault(self, launch: Launch, route: str, is_default: bool) -> str | None:
        """Run a candidate, and say what is wrong with its result, if anything. The rule's choice comes first."""

    def timed(self, launch: Launch) -> Run:
        """The call to time."""


@dataclass(frozen=True)
class Part(Generic[P]):
    op: Op[P]
    suites: Mapping[str, Suite[P]]  # by their names in `halfwide bench`. Each lists its most typical problems first.
    can_tune: Callable[[P], bool]
    bytes_needed: Callable[[P], int]  # by a trial, roughly
    trial: Callable[[P], Trial]
    stand_in: Callable[[P], P] = lambda problem: problem  # a problem that has the same key, and costs less to run


def launch_by_rule(op: Op[P], problem: P) -> Launch:
    """For another pass, whose results a trial needs."""
    call, _ = choose(op, problem, Options(), tuned=False)
    return op.routes[call.route].build(problem, call.config)


def matrix_bytes(matrix: Matrix) -> int:
    return max(matrix.span, matrix.rows * matrix.columns) * matrix.dtype.itemsize


def random_matrix(matrix: Matrix, deviation: float, device: torch.device, count: int = 1, stride: int = 0) -> Tensor:
    """[count, rows, columns] of scratch values in a matrix's exact layout, with `stride` from one to the next."""
    offset = 0 if matrix.aligned else 1
    storage = torch.empty(offset + (count - 1) * stride + matrix.span, dtype=matrix.dtype, device=device)
    strides = stride, matrix.row_stride, matrix.column_stride
    return randomise(storage, deviation).as_strided((count, matrix.rows, matrix.columns), strides, offset)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` numbers below `count`, from the first to the last."""
    taken = min(count, most)
    return [index * (count - 1) // max(taken - 1, 1) for index in range(taken)]


def error_fault(name: str, result: Tensor, exact: Tensor, bound: float) -> str | None:
    error = relative_error(result, exact)
    return None if error <= bound else f"wrong {name}: relative error {error:.1e}"
