"""The backward pass of the statistics, and what it shares with the other backward passes."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.recording import as_step
from halfwide.head.passes.sweeps import Gradients, Listed, Sweeps
from halfwide.head.problem import Operands, Problem, Request, Wanted
from halfwide.head.steps import Saved, Steps, Tokens

_mark_overwritten = as_step(torch.autograd.graph.increment_version)


class Outlet(NamedTuple):
    """What a backward pass may write to, besides new memory."""

    main_grad: Tensor | None = None  # takes the weight's gradient, which is then not `Wanted`
    overwrite: bool = False  # main_grad, in place of adding to it
    may_reuse_saved: bool = False  # no later pass needs what the forward pass saved


def new_gradients(operands: Operands, wanted: Wanted) -> list[Tensor | None]:
    """One for each field of Wanted, unwritten."""
    pairs = zip(operands, wanted, strict=False)
    return [tensor.new_empty(tensor.shape) if wants and tensor is not None else None for tensor, wants in pairs]


@contextlib.contextmanager
def writing(outlet: Outlet) -> Iterator[None]:
    """With a `main_grad`, only temporaries are allocated in here, and the most of them for the first chunk."""
    if outlet.main_grad is not None:
        torch.autograd.graph.increment_version(outlet.main_grad)  # autograd can't see a kernel's writes
        if outlet.overwrite:
            outlet.main_grad.zero_()
    try:
        yield
    except torch.OutOfMemoryError as error:
        if outlet.main_grad is not None:
            error.add_note("main_grad may hold a part of this pass's gradient")
        raise


def zeros(operands: Operands, wanted: Wanted, outlet: Outlet) -> list[Tensor | None]:
    """The gradients of a call with no tokens or no classes."""
    gradients = new_gradients(operands, wanted)
    with writing(outlet):
        return [None if gradient is None else gradient.zero_() for gradient in gradients]


def from_coefficients(
    problem: Problem,
    steps: Steps,
    operands: Operands,
    request: Request,
    saved: Saved,
    tokens: Tokens,
    wanted: Wanted,
    outlet: Outlet,
    listed: Listed | None = None,
) -> list[Tensor | None]:
    """A gradient for each field of Wanted, or None."""
    takes_memory = wanted.weight and outlet.may_reuse_saved and request.kept_in_gradient > 0
    gradients = Gradients(*new_gradients(operands, wanted._replace(weight=False) if takes_memory else wanted))
    if takes_memory:
        (memory,) = saved.more
        gradients = gradients._replace(weight=memory.detach())
    outs = gradients if outlet.main_grad is None else gradients._replace(weight=outlet.main_grad)
    in_place = outlet.may_reuse_saved and steps.works_in_place
    sweeps = Sweeps(problem, steps, operands, request, saved, tokens, outs, in_place, listed)
    if takes_memory or sweeps.in_place:  # should the pass be interrupted, autograd then refuses to run it again
        _mark_overwritten([saved.exp, *saved.more])
    with writing(outlet):
        sweeps.run()
    if gradients.weight is not None and request.classes < gradients.weight.shape[0]:
        gradients.weight[request.classes :].zero_()
    return list(gradients)


def run(
    problem: Problem,
    steps: Steps,
    operands: Operands,
    request: Request,
    saved: Saved,
    upstream: list[Tensor],
    wanted: Wanted,
    outlet: Outlet,
) -> list[Tensor | None]:
    """`upstream` has the gradient of each of `request.differentiable`."""
    if not (operands.hidden.shape[0] and request.classes):
        return zeros(operands, wanted, outlet)
    tokens = steps.pack(operands.targets, saved.temperatures, request, check=False)
    coefficients = steps.coefficients(saved, dict(zip(request.differentiable, upstream, strict=True)), tokens, request)
    tokens = Tokens(tokens.order, tokens.targets, coefficients, tokens.live_count)
    return from_coefficients(problem, steps, operands, request, saved, tokens, wanted, outlet)
