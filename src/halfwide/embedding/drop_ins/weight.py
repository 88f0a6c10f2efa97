"""The `weight` attribute of a drop-in with a fused optimizer.

The table is a buffer, and autograd sees only the module's anchor. Code that was written for torch's module treats
`weight` as a parameter, and with a bare buffer two of its habits would fail silently: `weight.requires_grad = False`
would freeze nothing, and a loss computed from `weight` would lose that part of its gradient.
"""

import functools
import sys
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from halfwide import _compat
from halfwide.dispatch import library


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        "only lookups can train a weight that has a fused optimizer, and this loss uses it in another way, as a tied "
        "head does; use weight.detach() there, or build the module with optimizer=None"
    )


_refuse_gradient_op = library.define(
    "embedding_refuse_gradient(Tensor gradient) -> Tensor",
    _refuse_gradient,
    lambda gradient: gradient.new_empty(0, dtype=torch.float32),
)


class _CompiledWeight(torch.autograd.Function):
    """A compiler traces every backward, wanted or not. So this one raises from an operator, and only when it is run."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, table: Tensor) -> Tensor:
        return table.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _refuse_gradient_op(gradient), None


def check_replacement(table: Tensor, new: object) -> None:
    if not isinstance(new, Tensor) or isinstance(new, nn.Parameter) or new.requires_grad:
        raise TypeError(
            "a weight that has a fused optimizer can't be tied or replaced by a parameter; "
            "write to it with weight.data.copy_(), or build the module with optimizer=None"
        )
    if new.shape != table.shape:
        raise ValueError(
            f"a weight that has a fused optimizer keeps its shape, {tuple(table.shape)}; got {tuple(new.shape)}"
        )


class FusedWeight(Tensor):
    """An alias of the table, whose `requires_grad` is the anchor's. The results of ops on it are plain tensors."""

    __slots__ = ("anchor", "table")
    __torch_function__ = nn.Parameter.__torch_function__
    anchor: Tensor
    table: Tensor

    @property
    def requires_grad(self) -> bool:
        return self.anchor.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.anchor.requires_grad_(requires_grad)
        super().requires_grad_(requires_grad)
        if requires_grad:
            super().register_hook(_refuse_gradient)
        return self

    def register_hook(self, hook: Any) -> NoReturn:
        raise RuntimeError(
            "a weight that has a fused optimizer gets no gradient, so this hook would never run; "
            "hook the module's output, or build the module with optimizer=None"
        )

    register_post_accumulate_grad_hook = register_hook

    @property
    def data(self) -> Tensor:
        return self.table.data

    @data.setter
    def data(self, new: Tensor) -> None:
        check_replacement(self.table, new.detach())
        self.table.data = new.contiguous()
        Tensor.data.__set__(self, self.table)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.table.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.table.__deepcopy__(memo)


@functools.cache
def _keep_out_of_graphs() -> None:
    """A compiled graph can't take this subclass as an argument."""
    _compat.keep_out_of_graphs(FusedWeight)


def alias(table: Tensor, anchor: Tensor) -> Tensor:
    """Made anew for each access, so that none outlives a move or a load of the module."""
    if torch.compiler.is_compiling():
        is_trained = anchor.requires_grad and torch.is_grad_enabled()
        return _CompiledWeight.apply(anchor, table) if is_trained else table
    if type(table) is not Tensor:  # such as a fake tensor
        return table
    if _compat.COMPILER_MODULE in sys.modules:
        _keep_out_of_graphs()
    with torch.inference_mode(False):
        weight = table.detach().as_subclass(FusedWeight)
        weight.__dict__ = table.__dict__  # transformers marks the tensors that it has loaded, and spares them its init
        weight.table, weight.anchor = table, anchor
        return weight.requires_grad_(anchor.requires_grad)
