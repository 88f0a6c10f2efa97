"""An expert layer in float64, on a sample: the whole of it would take too long."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.bench.layers.workloads import Layer
from halfwide.testing import judging

BOUND = 2**-6  # on a relative L2 error. A gradient has been through about six roundings to BF16.

_CHECKED_TOKENS = 64


class Results(NamedTuple):
    """A step's output, and the gradient of each operand."""

    output: Tensor
    x: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor


class Sample(NamedTuple):
    tokens: slice  # whose rows of the output, and of the gradients of x and the router's weights, are in `exact`
    expert: int  # whose two weight gradients are
    exact: Results


def _share(expert: int, x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What one expert adds to the output, given its own two matrices."""
    gate, up = F.linear(x, gate_up).chunk(2, 1)
    return F.linear(F.silu(gate) * up, down) * (weights * (ids == expert)).sum(1, keepdim=True)


def _matrices(layer: Layer, expert: int) -> tuple[Tensor, Tensor]:
    return layer.gate_up.detach()[expert].double(), layer.down.detach()[expert].double()


def of_tokens(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the gradients of x and of the router's weights. Only one expert is in float64 at a time."""
    x, weights = (operand.detach().double().requires_grad_() for operand in (layer.x, layer.weights))
    output, grad_x, grad_weights = map(torch.zeros_like, (x, x, weights))
    for expert in layer.ids.unique().tolist():
        share = _share(expert, x, *_matrices(layer, expert), layer.ids, weights)
        own_x, own_weights = torch.autograd.grad(share, (x, weights), layer.grad.double())
        output += share.detach()
        grad_x += own_x
        grad_weights += own_weights
    return output, grad_x, grad_weights


def _of_expert(layer: Layer, expert: int) -> tuple[Tensor, ...]:
    own = layer.on_tokens((layer.ids == expert).any(1))
    gate_up, down = (matrix.requires_grad_() for matrix in _matrices(layer, expert))
    share = _share(expert, own.x.double(), gate_up, down, own.ids, own.weights.double())
    return torch.autograd.grad(share, (gate_up, down), own.grad.double())


def sample(layer: Layer) -> Sample:
    """Tokens from all over the batch, and the busiest expert."""
    tokens = judging.spread(len(layer.x), _CHECKED_TOKENS)
    expert = int(layer.sizes().argmax())
    return Sample(tokens, expert, Results(*of_tokens(layer.on_tokens(tokens)), *_of_expert(layer, expert)))


def errors_of(results: Results, wanted: Sample, additions: int = 1) -> dict[str, float]:
    """The two weight gradients have been added to zero `additions` times."""
    found = Results(
        output=results.output[wanted.tokens],
        x=results.x[wanted.tokens],
        weights=results.weights[wanted.tokens],
        gate_up=results.gate_up[wanted.expert] / additions,
        down=results.down[wanted.expert] / additions,
    )
    return dict(zip(Results._fields, map(judging.relative_error, found, wanted.exact), strict=True))
