"""The schedule that makes the gradients in the forward pass, for an upstream gradient of 1.

Each block of tokens is a small call that keeps all of its exponentials, followed at once by its backward pass. The
gradients wait as FP32 sums of their own, so nothing changes unless backward comes. That scales them and rounds once.
"""

import torch
from torch import Tensor

from halfwide.dispatch import assertions
from halfwide.head import losses, schedule
from halfwide.head.blocking import Sizes, slices
from halfwide.head.passes import forward as forward_pass
from halfwide.head.passes.backward import Outlet, new_gradients, writing
from halfwide.head.passes.sweeps import Gradients, Sweeps
from halfwide.head.problem import Operands, Problem, Request, Wanted
from halfwide.head.steps import Saved, Steps

_CPU_ELEMENTS = 2**20
_BY_TOKEN = "hidden", "lora_xa"  # the gradients that have a row for each token. The rest have one for each class.


def _trained(request: Request) -> Wanted:
    return Wanted(*[name in request.trained for name in Wanted._fields])._replace(weight=request.trains_weight)


def new_saved(operands: Operands, temperatures: Tensor, request: Request) -> Saved:
    """It has FP32 sums for each field of Wanted. Those of an operand that is not trained are empty."""
    pairs = zip(operands, _trained(request), strict=False)
    sums = [temperatures.new_empty(tensor.shape if trains and tensor is not None else 0) for tensor, trains in pairs]
    return forward_pass.new_saved(operands, temperatures, request)._replace(more=sums)


def _add_block(
    problem: Problem, steps: Steps, operands: Operands, request: Request, saved: Saved, rows: slice, totals: Gradients
) -> None:
    """Write these tokens' `saved.sums` and their rows of `totals`, and add to the totals that are over all tokens."""
    hidden, weight, bias, lora_xa, lora_b, targets = operands
    operands = Operands(hidden[rows], weight, bias, None if lora_xa is None else lora_xa[rows], lora_b, targets[rows])
    temperatures = saved.temperatures[rows]
    tokens = steps.pack(operands.targets, temperatures, request, check=False)
    own = forward_pass.new_saved(operands, temperatures, request)
    forward_pass.fill(problem, steps, operands, request, tokens, own)
    saved.sums[rows] = own.sums

    grads = {"logprob": temperatures.new_ones(())}
    tokens = tokens._replace(row_params=steps.coefficients(own, grads, tokens, request))
    gradients = Gradients(
        hidden=None if totals.hidden is None else totals.hidden[rows],
        weight=totals.weight,
        bias=None if totals.bias is None else torch.empty_like(totals.bias),
        lora_xa=None if totals.lora_xa is None else totals.lora_xa[rows],
        lora_b=None if totals.lora_b is None else torch.empty_like(totals.lora_b),
    )
    Sweeps(problem, steps, operands, request, own, tokens, gradients, in_place=True).run()
    for total, gradient in ((totals.bias, gradients.bias), (totals.lora_b, gradients.lora_b)):
        if total is not None and gradient is not None:
            total += gradient


def forward(problem: Problem, steps: Steps, operands: Operands, request: Request, temperatures: Tensor) -> list[Tensor]:
    all_tokens = steps.pack(operands.targets, temperatures, request, check=True)
    if assertions.DEFERRED:  # a failed check has spoiled these scales, and the blocks' own must follow
        temperatures = temperatures + 0 * all_tokens.row_params[0]
    saved = new_saved(operands, temperatures, request)
    totals = Gradients(*[sums if trains else None for sums, trains in zip(saved.more, _trained(request), strict=True)])
    for total in (totals.weight, totals.bias, totals.lora_b):
        if total is not None:
            total.zero_()
    # The blocks are cut to fit, so each may take all the memory that it needs.
    block_request = request._replace(early=False, saves_exp=True, max_scratch=2**62)
    if request.reduction == "mean":  # backward divides, by the count of all blocks' tokens
        block_request = block_request._replace(reduction="sum")
    for rows in schedule.early_blocks(Sizes.of(operands, request), request):
        _add_block(problem, steps, operands, block_request, saved, rows, totals)
    outputs = steps.outputs(saved.sums, operands.targets, temperatures, request)
    return forward_pass.results(saved, outputs)


def _scale(sums: Tensor, factors: Tensor, out: Tensor) -> None:
    """A GPU rounds as it stores. The CPU makes the FP32 product first, so there it takes a few rows at a time."""
    step = max(1, _CPU_ELEMENTS // max(1, sums[0].numel())) if sums.is_cpu else len(sums)
    for rows in slices(len(sums), step):
        torch.mul(sums[rows], factors[rows] if factors.dim() else factors, out=out[rows])


def backward(
    problem: Problem,
    steps: Steps,
    operands: Operands,
    request: Request,
    saved: Saved,
    upstream: list[Tensor],
    wanted: Wanted,
    outlet: Outlet,
) -> list[Tensor | None]:
    """Where a gradient sums over the tokens, `upstream` is one factor for all."""
    (factors,) = upstream
    if request.reduction == "mean":
        factors = factors / losses.divisor(operands.targets, request)
    gradients, classes = new_gradients(operands, wanted), request.classes
    by_token = torch.where(operands.targets != request.ignore_index, factors, 0)
    for name, gradient, sums in zip(Wanted._fields, gradients, saved.more, strict=True):
        if gradient is not None and name in _BY_TOKEN:
            _scale(sums, by_token.view(-1, 1), gradient)
        elif gradient is not None:
            _scale(sums[:classes], factors, gradient[:classes])
            gradient[classes:].zero_()
    if outlet.main_grad is not None:
        _, weight_sums, *_ = saved.more
        with writing(outlet):
            outlet.main_grad[:classes].addcmul_(weight_sums[:classes], factors)
    return gradients
