"""Tuning `grouped_mm` and `grouped_wgrad`: the GEMMs of the suite's expert layers, and a trial against float64."""

import functools
import itertools
from dataclasses import replace

import torch
from torch import Tensor

from halfwide.bench.grouped import workloads
from halfwide.bench.grouped.workloads import DECODING, TRAINING, Workload
from halfwide.bench.timing import Run
from halfwide.bench.tuning import Launch, Part, error_fault, matrix_bytes, random_matrix, spread
from halfwide.dispatch import options
from halfwide.grouped.problem import Experts, Matrices, Operands, Problem, Request, describe
from halfwide.grouped.routes import GROUPED_MM, GROUPED_WGRAD
from halfwide.grouped.sizes import row_ranges
from halfwide.hardware import Hardware
from halfwide.testing import judging
from halfwide.testing.gemm.cases import Case, tolerance

_CHECKED_EXPERTS = 8  # besides the fullest
_CHECKED_ROWS = 32  # of each one's result


def _tokens(problem: Problem) -> int:
    """A problem's rows are rounded up. Where they are an operand's dense dimension, its stride tells the true count."""
    by_columns = [
        rows for rows in (problem.x, problem.y) if rows.columns > 1 and 0 < rows.row_stride < rows.column_stride
    ]
    return min([problem.x.rows, *(rows.column_stride // rows.row_stride for rows in by_columns)])


def uneven_counts(experts: int, tokens: int) -> list[int]:
    """As a router gives them: the experts' loads are log-normal, and each token draws its expert."""
    generator = torch.Generator().manual_seed(0)
    loads = torch.exp(Workload.spread * torch.randn(experts, generator=generator))
    return torch.multinomial(loads, tokens, True, generator=generator).bincount(minlength=experts).tolist()


def random_matrices(experts: Experts, deviation: float, device: torch.device) -> Matrices:
    if experts.stride is not None:
        return random_matrix(experts.matrix, deviation, device, experts.count, experts.stride)
    layouts = itertools.islice(itertools.cycle(experts.layouts), experts.count)
    return [random_matrix(layout, deviation, device)[0] for layout in layouts]


class _Trial:
    """The float64 answer is for a spread of the rows of some experts' results."""

    def __init__(self, problem: Problem) -> None:
        device, tokens = problem.device, _tokens(problem)
        self.problem = problem
        counts = uneven_counts(problem.experts.count, tokens)
        self.ranges = row_ranges(counts, tokens)
        sum_length = max(counts) if problem.wgrad else problem.x.columns
        (x,) = random_matrix(replace(problem.x, rows=tokens), 1, device)
        (self.y,) = random_matrix(replace(problem.y, rows=tokens), sum_length**-0.5, device)
        self.matrices = random_matrices(problem.experts, sum_length**-0.5, device)
        bias = None if problem.bias is None else random_matrix(problem.bias, 1, device)[0]
        sizes = torch.tensor(counts, device=device) if problem.sizes_on_device else counts
        self.operands = Operands(x, self.y, self.matrices, sizes, bias)
        self.case = Case(0, 0, sum_length, out_dtype=problem.written.dtype, precise=problem.precise)
        self.experts = sorted({counts.index(max(counts)), *spread(len(counts), _CHECKED_EXPERTS)})
        self.exact = torch.cat([self._exact(expert) for expert in self.experts])

    def _result(self, expert: int) -> Tensor:
        return self.matrices[expert] if self.problem.wgrad else self.y[self.ranges[expert]]

    def _checked_rows(self, expert: int) -> Tensor:
        rows = spread(len(self._result(expert)), _CHECKED_ROWS)
        return torch.tensor(rows, dtype=torch.int64, device=self.problem.device)

    def _exact(self, expert: int) -> Tensor:
        x, checked, bias = self.operands.x[self.ranges[expert]], self._checked_rows(expert), self.operands.bias
        if self.problem.wgrad:
            return judging.exact_matmul(self.y[self.ranges[expert]].t()[checked], x) + self.problem.accumulate
        return judging.exact_matmul(x[checked], self.matrices[expert].t()) + (0 if bias is None else bias[expert])

    def timed(self, launch: Launch) -> Run:
        return functools.partial(launch, *self.operands)

    def fault(self, launch: Launch, route: str, is_default: bool) -> str | None:
        out = self.matrices if self.problem.wgrad else self.y
        written = [out] if isinstance(out, Tensor) else out
        for tensor in written:
            tensor.fill_(1.0 if self.problem.accumulate else torch.nan)
        self.timed(launch)()
        result = torch.cat([self._result(expert)[self._checked_rows(expert)] for expert in self.experts])
        is_unwritten = torch.stack([tensor.amax() for tensor in written]).isnan().any()
        return error_fault(
            "result", result.masked_fill(is_unwritten, torch.nan), self.exact, tolerance(self.case, route)
        )


def experts_bytes(experts: Experts) -> int:
    return experts.count * max(matrix_bytes(experts.matrix), (experts.stride or 0) * experts.matrix.dtype.itemsize)


def _bytes_needed(problem: Problem) -> int:
    return experts_bytes(problem.experts) + 2 * (matrix_bytes(problem.x) + matrix_bytes(problem.y))


def _problem(workload: Workload, gemm: str, card: Hardware, device: torch.device) -> Problem:
    """`gemm` is a name in `trials.PARTS`."""
    new = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    tokens = sum(workloads.uneven_sizes(workload))
    x, y = new(tokens, workload.in_features), new(tokens, workload.out_features)
    matrices = new(workload.experts, workload.out_features, workload.in_features)
    if gemm == "dgrad":
        x, y, matrices = y, x, matrices.transpose(1, 2)
    accumulate = gemm == "accumulate"
    operands = Operands(x, y, matrices.float() if accumulate else matrices, new(workload.experts, dtype=torch.int64))
    request = Request(options.encode(options.Options()), accumulate=accumulate)
    return replace(describe(operands, request, wgrad=accumulate or gemm == "wgrad"), hardware=card, device=device)


def _problems(wgrad: bool, small: bool, card: Hardware, device: torch.device) -> list[Problem]:
    """Layer by layer."""
    listed = []
    for training, decoding in itertools.zip_longest(TRAINING.values(), DECODING.values()):
        if wgrad:
            listed += [(training, "accumulate"), (training, "wgrad")]
        else:
            listed += [(training, "forward"), (decoding, "decode"), (training, "dgrad")]
    return [_problem(workloads.shrunk(own) if small else own, gemm, card, device) for own, gemm in listed if own]


PARTS = [
    Part(
        op=op,
        suites={"experts": functools.partial(_problems, op is GROUPED_WGRAD)},
        can_tune=lambda problem: bool(problem.x.span and problem.y.span),
        bytes_needed=_bytes_needed,
        trial=_Trial,
    )
    for op in (GROUPED_MM, GROUPED_WGRAD)
]
