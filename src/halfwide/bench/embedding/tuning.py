"""Tuning `embedding_forward` and `embedding_update`: the suite's tables, and trials against the float64 oracle.

A problem knows nothing of its indices. So a trial's batch is a blend: half of its lookups are uniform and half follow
Zipf's law, and every other feature has ragged bags.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from halfwide.bench.embedding import workloads
from halfwide.bench.timing import Run
from halfwide.bench.tuning import Launch, Part, launch_by_rule
from halfwide.embedding import layout
from halfwide.embedding.batch import LENGTHS, MAX_LOOKUPS, measure
from halfwide.embedding.bounds import Faults
from halfwide.embedding.layout import KERNEL_TYPES
from halfwide.embedding.optimizers import ELEMENT, MOMENTS, rule_of
from halfwide.embedding.problem import Inputs, Problem, State, moment_sizes
from halfwide.embedding.routes import FORWARD, UPDATE
from halfwide.hardware import Hardware
from halfwide.testing import estimates, judging
from halfwide.testing.embedding import cases, oracle

_TYPICAL_BAGS = dict(zip(LENGTHS, (1, 4, 10, 20, 32, 100, 600, 3000, 10000), strict=True))  # by a problem's `length`
_UPDATE_LENGTH = 28  # an update's problem has none
_MOST_ELEMENTS = 5 * 2**28  # of scratch tables. That is far past any cache, and past 2 GiB, which picks an AMD binary.
_MAX_GRADIENT = 2.0
_RATE = 2**-4


def _with_fewer_rows(problem: Problem) -> Problem:
    shape = problem.layout
    elements = max(shape.elements.device, _MOST_ELEMENTS)
    tables = tuple((max(1, rows * _MOST_ELEMENTS // elements), width) for rows, width in shape.tables)
    return replace(problem, layout=replace(shape, tables=tables))


def _make_batch(problem: Problem) -> oracle.Batch:
    """With about three quarters of the lookups that the problem allows."""
    shape, device = problem.layout, problem.device
    generator = torch.Generator(device).manual_seed(0)
    features, bag = len(shape.features), _TYPICAL_BAGS[problem.length or _UPDATE_LENGTH]
    most = min(problem.most_lookups, MAX_LOOKUPS) // features
    size = max(1, 3 * most // 4 // bag)
    each = min(size * bag, most)  # lookups of one feature

    starts = (torch.arange(size, device=device) * bag).repeat(features, 1)
    cuts = torch.randint(each + 1, starts[1::2, 1:].shape, generator=generator, device=device)
    starts[1::2, 1:] = cuts.sort().values
    starts += each * torch.arange(features, device=device)[:, None]
    offsets = torch.cat([starts.flatten(), starts.new_tensor([features * each])])

    rows = torch.tensor([shape.tables[table][0] for table in shape.features], device=device)[:, None]
    draws, is_uniform = torch.rand(2, features, each, dtype=torch.float64, generator=generator, device=device)
    ranks = torch.where(is_uniform < 0.5, rows * draws, rows**draws - 1).long()
    return oracle.Batch((ranks * 1_000_003 % rows).flatten(), offsets)  # a prime scatters the popular rows


class _Tables:
    """Scratch tables, a batch, and its lookups in the tables that are checked: one of each padded width."""

    def __init__(self, problem: Problem) -> None:
        shape, device = problem.layout, problem.device
        self.layout = shape
        self.weights = torch.empty(shape.elements.device, dtype=problem.dtype, device=device).uniform_(-1, 1)
        self.rate = torch.tensor(_RATE, device=device)
        batch = _make_batch(problem)
        self.batch = measure(shape, len(batch.indices), len(batch.offsets), None)
        self.inputs = Inputs(
            self.weights, layout.metadata(shape, device), batch.indices, batch.offsets, None, self.rate
        )
        by_width = {layout.next_power_of_2(width): table for table, (_, width) in enumerate(shape.tables)}
        model = oracle.Model(shape.tables, shape.features, shape.pooling)
        self.checked = {table: oracle.lookups(model, batch, table) for table in sorted({0, *by_width.values()})}

    def view(self, flat: Tensor, table: int, kind: str | None = ELEMENT) -> Tensor:
        """A table's part of the weights, or of a moment."""
        rows, width = self.layout.tables[table]
        if kind == ELEMENT:
            return flat.narrow(0, self.layout.bases[table], rows * width).view(rows, width)
        return flat.narrow(0, self.layout.first_keys[table], rows).view(rows, 1)


class _ForwardTrial:
    def __init__(self, problem: Problem) -> None:
        self.tables = _Tables(problem)

    def timed(self, launch: Launch) -> Run:
        return functools.partial(launch, self.tables.inputs, self.tables.batch, Faults(), None)

    def fault(self, launch: Launch, route: str, is_default: bool) -> str | None:
        tables = self.tables
        # The weights change each time, or a candidate could pass on the output that the one before it left in memory.
        for table in tables.checked:
            tables.view(tables.weights, table).uniform_(-1, 1)
        out, again = (launch(tables.inputs, tables.batch, Faults(), None).out for _ in range(2))
        for table, found in tables.checked.items():
            wanted = oracle.forward(found, tables.view(tables.weights, table)).stored(out.dtype)
            if fault := judging.compared("the output of bag", out.flatten()[found.places], wanted).fault:
                return f"wrong result: {fault}"
        return None if torch.equal(out, again) else "its bits don't repeat"


class _UpdateTrial:
    """Each check starts from the same rows, moments and step."""

    def __init__(self, problem: Problem) -> None:
        shape, device = problem.layout, problem.device
        self.tables = tables = _Tables(problem)
        self.optimizer = cases.OPTIMIZERS.get(problem.rule or "")  # None stores the gradient
        max_gradient = _MAX_GRADIENT if problem.clips else None
        self.rule = rule_of(self.optimizer)._replace(max_gradient=max_gradient, stochastic=problem.stochastic)

        kinds = MOMENTS[self.rule.name]
        sizes = (moment_sizes(shape, kind)[0] for kind in kinds)
        first, second = (None if size is None else torch.ones(size, device=device) for size in sizes)
        steps, seed = (torch.zeros((), dtype=torch.int64, device=device) for _ in range(2))
        self.state = State(tables.weights, first, second, steps, seed) if self.optimizer else State(tables.weights)
        arrays = zip((tables.weights, first, second), (ELEMENT, *kinds), strict=True)
        self.arrays = [(flat, kind) for flat, kind in arrays if flat is not None]

        pooling = replace(problem, length=_UPDATE_LENGTH, training=True, rule=None, clips=False, stochastic=False)
        inputs = tables.inputs if self.optimizer else tables.inputs._replace(learning_rate=None)
        result = launch_by_rule(FORWARD, pooling)(inputs, tables.batch, Faults(), None)
        self.lookups = result.lookups
        # On this grid values sum exactly, so the check sees even one lost lookup of a hot row.
        values = torch.randn(result.out.shape, device=device).clamp_(-3, 3)
        self.gradient = values.div_(estimates.GRID).round_().mul_(estimates.GRID).to(shape.out_dtype)

        self.rows, self.old, self.wanted = {}, {}, {}
        for table, found in tables.checked.items():
            self.rows[table], summed = oracle.row_gradients([(found, self.gradient)], max_gradient)
            self.old[table] = [view[self.rows[table]] for view in self._views(table)]
            self.wanted[table] = self._updated(summed, self.old[table])

    def _views(self, table: int) -> list[Tensor]:
        return [self.tables.view(flat, table, kind) for flat, kind in self.arrays]

    def _updated(self, summed: estimates.Estimate, old: list[Tensor]) -> list[estimates.Estimate]:
        before = map(estimates.exactly, old)
        weights, *moments = oracle.update(self.optimizer, _RATE, 1, summed, *before) if self.optimizer else [summed]
        return [weights.stored(self.state.weights.dtype, self.rule.stochastic), *moments]

    def timed(self, launch: Launch) -> Run:
        return lambda: launch(self.state, self.tables.inputs.metadata, self.lookups, self.rule, None)(self.gradient)

    def _step(self, launch: Launch) -> list[Tensor]:
        """The checked rows of each table and moment, after one step."""
        for table, rows in self.rows.items():
            for view, old in zip(self._views(table), self.old[table], strict=True):
                view[rows] = old
        if self.state.steps is not None:
            self.state.steps.zero_()
        self.timed(launch)()
        return [view[rows] for table, rows in self.rows.items() for view in self._views(table)]

    def fault(self, launch: Launch, route: str, is_default: bool) -> str | None:
        results = self._step(launch)
        every_wanted = [wanted for of_table in self.wanted.values() for wanted in of_table]
        for result, wanted in zip(results, every_wanted, strict=True):
            if fault := judging.compared("an updated row", result, wanted).fault:
                return f"wrong result: {fault}"
        return None if all(map(torch.equal, results, self._step(launch))) else "its bits don't repeat"


def _can_tune(problem: Problem) -> bool:
    """The bus sets the pace of tables in host memory, whatever the tile."""
    has_lookups = problem.most_lookups >= len(problem.layout.features)
    return problem.dtype in KERNEL_TYPES and has_lookups and not any(problem.layout.on_host)


def _bytes_needed(problem: Problem) -> int:
    shape = problem.layout
    element_bytes = problem.dtype.itemsize + 4 * MOMENTS[problem.rule or "gradient"].count(ELEMENT)
    # The oracle holds several float64 copies of the rows that one table's lookups read.
    reference = 6 * 8 * problem.most_lookups // len(shape.tables) * shape.widths[-1]
    return shape.elements.device * element_bytes + 64 * problem.most_lookups + reference


def _problem(workload: workloads.Workload, is_update: bool, card: Hardware, device: torch.device) -> Problem:
    shape = layout.make(workload.tables, None, "sum", workload.out_dtype)
    problem = Problem(shape, workload.dtype, max(1024, layout.next_power_of_2(workload.lookups)), card, device)
    if is_update:
        return replace(problem, rule="rowwise_adagrad", stochastic=True)
    return replace(problem, length=next(most for most in LENGTHS if workload.bag <= most))


def _problems(is_update: bool, small: bool, card: Hardware, device: torch.device) -> list[Problem]:
    chosen = [workloads.shrunk(own) if small else own for own in workloads.WORKLOADS.values()]
    return [_problem(workload, is_update, card, device) for workload in chosen]


PARTS = [
    Part(
        op=op,
        suites={"bags": functools.partial(_problems, op is UPDATE)},
        can_tune=_can_tune,
        bytes_needed=_bytes_needed,
        trial=_UpdateTrial if op is UPDATE else _ForwardTrial,
        stand_in=_with_fewer_rows,
    )
    for op in (FORWARD, UPDATE)
]
