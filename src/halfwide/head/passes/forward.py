"""The forward pass of the statistics: each block's logits are reduced to a few sums for each token."""

import torch
from torch import Tensor

from halfwide.head import blocking, statistics
from halfwide.head.blocking import Sizes, align_up
from halfwide.head.passes import kept
from halfwide.head.passes.blocks import Blocks
from halfwide.head.problem import ALIGN, Operands, Problem, Request
from halfwide.head.steps import Saved, Steps, Tokens


def new_saved(operands: Operands, temperatures: Tensor, request: Request) -> Saved:
    hidden = operands.hidden
    tokens = hidden.shape[0]
    sums = temperatures.new_empty(tokens, len(statistics.Sums._fields))
    if not request.kept_classes:
        width = align_up(request.classes) if request.saves_exp else 0
        return Saved(temperatures, sums, hidden.new_empty(tokens, width), sums.new_empty(tokens, width // ALIGN))
    exp = hidden.new_empty(tokens * align_up(request.kept_in_scratch))
    saved_max = hidden.new_empty(align_up(tokens) * align_up(request.kept_classes) // ALIGN, dtype=torch.float32)
    gradient = [hidden.new_empty(operands.weight.shape)] if request.kept_in_gradient else []
    return Saved(temperatures, sums, exp, saved_max, gradient)


def fill(problem: Problem, steps: Steps, operands: Operands, request: Request, tokens: Tokens, saved: Saved) -> None:
    """Write the sums over this rank's classes, and the exponentials that are kept."""
    sizes = Sizes.of(operands, request)
    if not (sizes.tokens and sizes.classes):
        saved.sums.copy_(statistics.sums_of_nothing(sizes.tokens, problem.device))
        return
    block_rows = blocking.forward_blocks(sizes, request)
    blocks = Blocks(steps, operands, request, tokens, block_rows[0].stop, saved)
    chunks = kept.chunks(problem, sizes, request, saved) if request.kept_classes else []
    for rows in block_rows:
        block_tokens, block = blocks.load(rows)
        panel = block.cut(slice(0, request.classes))
        steps.logit_sums(block_tokens, panel, request, saved.sums, [own.of(block, rows) for own in chunks] or [panel])


def results(saved: Saved, outputs: list[Tensor]) -> list[Tensor]:
    """As the operator lists them."""
    return [saved.sums, saved.exp, saved.max, *outputs, *saved.more]


def run(
    problem: Problem, steps: Steps, operands: Operands, request: Request, temperatures: Tensor, temperature: float = 0
) -> list[Tensor]:
    """Its outputs hold only if this is the only rank. A positive `temperature` is written to `temperatures` first."""
    blocking.check_max_scratch(Sizes.of(operands, request), request)
    tokens = steps.pack(operands.targets, temperatures, request, check=True, fill=temperature)
    saved = new_saved(operands, temperatures, request)
    fill(problem, steps, operands, request, tokens, saved)
    return results(saved, steps.outputs(saved.sums, operands.targets, temperatures, request))
