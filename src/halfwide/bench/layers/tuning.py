"""Tuning `moe`: both passes of the suite's layers, and a trial against float64."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfwide.bench.grouped.tuning import experts_bytes, random_matrices, uneven_counts
from halfwide.bench.layers import workloads
from halfwide.bench.layers.workloads import DECODE_TOKENS, LAYERS, Workload
from halfwide.bench.timing import Run
from halfwide.bench.tuning import Launch, Part, launch_by_rule, random_matrix, spread
from halfwide.dispatch import options
from halfwide.grouped.problem import Matrices, experts_of
from halfwide.hardware import Hardware
from halfwide.moe.activations import Activation
from halfwide.moe.arguments import members_of
from halfwide.moe.problem import Operands, Problem, Target, Wanted
from halfwide.moe.routes import MOE
from halfwide.testing.moe import operands as testing
from halfwide.testing.moe import oracle, verdicts
from halfwide.testing.moe.oracle import Noisy
from halfwide.tiling.operands import Matrix, rounded_rows

_CHECKED_TOKENS = 8
_BY_TOKEN = "out", "x", "weights"  # the other results have a part for each expert


def _case(problem: Problem) -> testing.LayerCase:
    """What the oracle needs to know."""
    assert problem.activation is not None
    activation = problem.activation
    return testing.LayerCase(
        0, 0, 0, activation=activation.name, interleaved=activation.interleaved, dtype=problem.x.dtype
    )


def _stand_in(problem: Problem) -> Problem:
    """With the oracle's settings of the activation, and weights that are given as their layouts describe them."""
    return replace(problem, activation=_case(problem).record, transposed=False, forward_route=None)


def _random_operands(problem: Problem) -> tuple[Operands, Tensor]:
    """And each slot's expert, [tokens, k]."""
    device, experts = problem.device, problem.gate_up.count
    sizes = torch.tensor(uneven_counts(experts, problem.rows))
    owners = torch.arange(experts).repeat_interleave(sizes)
    if problem.top_k is not None:
        owners = owners[torch.randperm(len(owners), generator=torch.Generator().manual_seed(0))]
    owners = owners.view(problem.x.rows, -1).to(device)
    choices = sizes.to(device) if problem.top_k is None else owners
    weights = torch.rand(problem.x.rows if problem.top_k is None else owners.shape, device=device)

    def bias(features: int) -> Tensor:
        return torch.randn(experts, features, dtype=problem.x.dtype, device=device)

    operands = Operands(
        x=random_matrix(problem.x, 1, device)[0],
        gate_up=random_matrices(problem.gate_up, problem.x.columns**-0.5, device),
        down=random_matrices(problem.down, problem.down.matrix.columns**-0.5, device),
        choices=choices,
        weights=weights if problem.weighted else None,
        gate_up_bias=bias(problem.gate_up.matrix.rows) if problem.has_gate_up_bias else None,
        down_bias=bias(problem.down.matrix.rows) if problem.has_down_bias else None,
    )
    return operands, owners


class _Trial:
    """The float64 answer is for a spread of the tokens, and for the gradients of the fullest expert."""

    def __init__(self, problem: Problem) -> None:
        device, wanted, width = problem.device, problem.wanted, problem.down.matrix.rows
        self.operands, self.owners = _random_operands(problem)
        self.case = _case(problem)
        self.tokens = spread(problem.x.rows, _CHECKED_TOKENS)
        self.fullest = int(self.owners.flatten().bincount().argmax())
        grad = replace(problem.x, columns=width, row_stride=width, aligned=wanted is None or wanted.grad_aligned)
        (self.grad,) = random_matrix(grad, 1, device)
        self.is_forward = wanted is None
        self.targets: dict[str, Matrices] = {}
        self.old: dict[str, float] = {}  # what each target holds before a launch that adds to it
        self.arguments: tuple[Any, ...] = (self.operands,)
        if wanted is not None:
            for name, target in (("gate_up", wanted.gate_up), ("down", wanted.down)):
                if target is not None:
                    self.targets[name] = random_matrices(target.experts, 1, device)
                    self.old |= {name: 1.0} if target.accumulate else {}
            _, kept = launch_by_rule(MOE, replace(problem, wanted=None, keeps=True))(self.operands)
            self.arguments = self.grad, self.operands, kept, self.targets.get("gate_up"), self.targets.get("down")

    def _parts(self, expert: int, slots: Tensor) -> dict[str, Noisy]:
        """What these slots of an expert add to each result."""
        inputs = self.operands._asdict()
        given = testing.Operands(**inputs, upstream=self.grad, owners=self.owners, main_grads={}, buffers=[])
        weights = torch.ones_like(self.owners) if given.weights is None else given.weights
        scale = oracle.exact(weights.flatten()[slots, None])
        return oracle.one_expert(self.case, given, expert, slots // self.owners.shape[1], scale)

    @functools.cached_property
    def _exact(self) -> dict[str, Noisy]:
        top_k = self.owners.shape[1]
        by_slot: dict[str, list[Noisy]] = {name: [] for name in _BY_TOKEN}
        for token in self.tokens:
            for choice, expert in enumerate(self.owners[token].tolist()):
                parts = self._parts(expert, self.owners.new_tensor([token * top_k + choice]))
                for name, own in by_slot.items():
                    own.append(parts[name])
        (slots,) = (self.owners.flatten() == self.fullest).nonzero(as_tuple=True)
        exact = self._parts(self.fullest, slots)
        for name, own in by_slot.items():
            joined = Noisy(*(torch.cat(column) for column in zip(*own, strict=True)))
            exact[name] = joined if name == "weights" else joined.each(lambda t: t.unflatten(0, (-1, top_k)).sum(1))
        return exact

    def timed(self, launch: Launch) -> Run:
        return functools.partial(launch, *self.arguments)

    def fault(self, launch: Launch, route: str, is_default: bool) -> str | None:
        for name, matrices in self.targets.items():
            for member in members_of(matrices):
                member.fill_(self.old.get(name, torch.nan))
        returned = launch(*self.arguments)
        results = {"out": returned[0]} if self.is_forward else returned._asdict() | self.targets
        for name, result in results.items():
            if result is None:
                continue
            if not all(member.amax().isfinite() for member in members_of(result)):
                return f"wrong {name}: it is not all finite"
            checked = result[self.tokens] if name in _BY_TOKEN else result[self.fullest]
            value, variance = self._exact[name]
            exact = Noisy(value + self.old.get(name, 0), variance).rounded(checked.dtype)
            if fault := verdicts.compare(name, checked.reshape(value.shape), exact).fault:
                return f"wrong result: {fault}"
        return None


def _can_tune(problem: Problem) -> bool:
    is_fused = problem.activation is not None and not problem.partly_frozen
    is_empty = 0 in (problem.rows, problem.gate_up.matrix.span, problem.down.matrix.span)
    return is_fused and not is_empty and not problem.batch_invariant


def _bytes_needed(problem: Problem) -> int:
    """The weights and their FP32 gradients, what a pass holds for each row, and the oracle's copies of one expert."""
    weights = experts_bytes(problem.gate_up) + experts_bytes(problem.down)
    row = 2 * (2 * problem.gate_up.matrix.rows + problem.down.matrix.columns + 2 * problem.x.columns)
    return 3 * weights + problem.rows * row + 32 * weights // problem.gate_up.count


def _forward(workload: Workload, card: Hardware, device: torch.device) -> Problem:
    new = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    hidden = workload.hidden
    return Problem(
        x=Matrix(rounded_rows(workload.tokens), hidden, hidden, 1, torch.bfloat16, aligned=True),
        gate_up=experts_of(new(workload.experts, 2 * workload.inner, hidden), False),
        down=experts_of(new(workload.experts, hidden, workload.inner), False),
        top_k=workload.top_k,
        activation=Activation("swiglu"),
        weighted=True,
        has_gate_up_bias=False,
        has_down_bias=False,
        keeps=True,
        wanted=None,
        batch_invariant=False,
        hardware=card,
        device=device,
        options_key=options.encode(options.Options()),
    )


def _backward(forward: Problem, main_grad: bool) -> Problem:
    dtype = torch.float32 if main_grad else forward.x.dtype
    gate_up, down = (
        Target(replace(weight, layouts=(replace(weight.matrix, dtype=dtype),)), accumulate=main_grad)
        for weight in (forward.gate_up, forward.down)
    )
    wanted = Wanted(
        x=True, weights=True, gate_up=gate_up, down=down, gate_up_bias=False, down_bias=False, grad_aligned=True
    )
    return replace(forward, keeps=False, wanted=wanted)


def _problems(small: bool, card: Hardware, device: torch.device) -> list[Problem]:
    """Layer by layer."""
    listed = []
    for workload in LAYERS.values():
        workload = workloads.shrunk(workload) if small else workload
        forward = _forward(workload, card, device)
        listed += [forward, _backward(forward, main_grad=False), _backward(forward, main_grad=True)]
        for tokens in DECODE_TOKENS:
            listed.append(replace(_forward(replace(workload, tokens=tokens), card, device), keeps=False))
    return listed


PART = Part(
    op=MOE,
    suites={"layers": _problems},
    can_tune=_can_tune,
    bytes_needed=_bytes_needed,
    trial=_Trial,
    stand_in=_stand_in,
)
