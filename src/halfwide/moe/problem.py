"""The description of one pass through a layer of experts, and what a route builds for it.

A *slot* is one of a token's k choices, numbered `token * k + choice`. Sorted by expert, the slots become *rows*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.records import type_name
from halfwide.grouped.problem import Experts, Matrices
from halfwide.hardware import Hardware
from halfwide.moe.activations import Activation
from halfwide.tiling.operands import Matrix


class Operands(NamedTuple):
    """All but the two weights are contiguous, and on the device of x."""

    x: Tensor  # [tokens, hidden]
    gate_up: Matrices
    down: Matrices
    choices: Tensor  # int32 or int64: the ids [tokens, k] of `moe`, or the sizes [experts] of `grouped_mlp`
    weights: Tensor | None  # one for each slot
    gate_up_bias: Tensor | None  # [experts, features of gate_up]
    down_bias: Tensor | None  # [experts, features of down]


class Kept(NamedTuple):
    """What the backward pass needs beside the operands."""

    pre: Tensor  # the pre-activation, [rows, features of gate_up], of the type of x. Unused rows hold anything.
    routing: Tensor | None  # int32 [routing_length], which only its own route can read. `grouped_mlp` has none.


class Gradients(NamedTuple):
    """Those that the backward pass allocates. One that is not wanted is None."""

    x: Tensor | None
    weights: Tensor | None  # of the weights' shape and type
    gate_up_bias: Tensor | None  # FP32
    down_bias: Tensor | None  # FP32


# (operands) -> the output, and what is kept if `Problem.keeps`.
Forward = Callable[[Operands], tuple[Tensor, Kept | None]]
# (contiguous gradient of the output, operands, kept, where gate_up's gradient goes, where down's goes). It allocates
# all that it needs before it writes to either.
Backward = Callable[[Tensor, Operands, Kept, Matrices | None, Matrices | None], Gradients]


def routing_length(slots: int, experts: int) -> int:
    """`kernels/routing.py` says what it holds."""
    return 3 * slots + 2 * experts


@dataclass(frozen=True)
class Target:
    """Where a weight's gradient goes: matrices of FP32 or of the type of x, described as [out, in]."""

    experts: Experts
    accumulate: bool  # otherwise they are overwritten, and an idle expert's with zeros


@dataclass(frozen=True)
class Wanted:
    """The gradients that a backward pass makes."""

    x: bool
    weights: bool
    gate_up: Target | None
    down: Target | None
    gate_up_bias: bool
    down_bias: bool
    grad_aligned: bool  # the output's gradient starts on a 16-byte boundary


@dataclass(frozen=True)
class Problem:
    """A plan's key must also hold the type and the 16-byte alignment of every operand, which kernels specialise on."""

    x: Matrix  # its rows are rounded up to a power of two, so that a few plans serve every batch
    gate_up: Experts  # each as [features, hidden], however it was given
    down: Experts  # each as [out features, inner]
    top_k: int | None  # None for `grouped_mlp`, whose rows are sorted already
    activation: Activation | None  # None for the caller's own function
    weighted: bool
    has_gate_up_bias: bool
    has_down_bias: bool
    keeps: bool  # a forward pass that a backward pass may follow
    wanted: Wanted | None  # None in the forward pass
    batch_invariant: bool
    hardware: Hardware
    device: torch.device  # meta when the plan is only being explained
    transposed: bool = False  # the weights, and their gradients, are given as [in, out]
    options_key: str = ""  # for the grouped GEMMs of the `composed` route
    partly_frozen: bool = False  # a list goes to `main_grad`, and only some of its experts are trained
    forward_route: str | None = None  # in the backward pass, the route that made what is kept

    @property
    def rows(self) -> int:
        """At most. Foreign ids take none."""
        return self.x.rows * (1 if self.top_k is None else self.top_k)

    def __str__(self) -> str:
        flags = {
            "separate": None in (self.gate_up.stride, self.down.stride),
            "bias": self.has_gate_up_bias or self.has_down_bias,
            "batch_invariant": self.batch_invariant,
        }
        facts = [
            "forward" if self.wanted is None else "backward",
            f"{self.gate_up.count} experts of {self.x.columns} x {self.down.matrix.columns}",
            f"up to {self.x.rows} {'sorted rows' if self.top_k is None else f'tokens, top {self.top_k}'}",
            self.activation.name if self.activation else "the caller's activation",
            type_name(self.x.dtype),
            *(name for name, on in flags.items() if on),
        ]
        return f"{', '.join(facts)} on {self.hardware.arch}"
