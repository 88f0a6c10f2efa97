"""What the launches of an expert layer share: the kernels' constants, and where the experts' matrices lie."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from halfwide.dispatch.buffers import upload
from halfwide.grouped.problem import Matrices
from halfwide.moe.activations import Activation
from halfwide.moe.problem import Problem


@dataclass(frozen=True)
class Layer:
    """What every kernel knows of the layer at compile time."""

    experts: int
    routed: bool  # `sizes` is the start of a routing. In `grouped_mlp` there is none.
    top_k: int
    activation: Activation
    gated: bool
    in_halves: bool  # gated, with all of the gate's features first


def layer_of(problem: Problem) -> Layer:
    activation = problem.activation
    assert activation is not None, "the route refuses a function of the caller's"
    in_halves = activation.gated and not activation.interleaved
    return Layer(
        experts=problem.gate_up.count,
        routed=problem.top_k is not None,
        top_k=1 if problem.top_k is None else problem.top_k,
        activation=activation,
        gated=activation.gated,
        in_halves=in_halves,
    )


class Located(NamedTuple):
    """The experts' matrices, as `grouped.kernels.common.find_matrix` takes them."""

    base: Tensor
    addresses: Tensor | None


def locate(matrices: Matrices) -> Located:
    """Separate matrices' addresses are copied to the device."""
    if isinstance(matrices, Tensor):
        return Located(matrices, None)
    values = list(map(Tensor.data_ptr, matrices))
    base = matrices[values.index(min(values))]
    return Located(base, upload(values, base.device))


# (a, out, pre, weighted, dots, base, addresses, sizes, bias, weights, tile_counter, slots): see `moe_matmul`
Matmul = Callable[..., None]
# (x, y, base, addresses, sizes, bias, tile_counter), as a grouped GEMM's `Kernel`
Wgrad = Callable[..., None]
