"""Refusing the derivatives that an op has no formula for. Left alone, torch would take them for zero.

An op meets autograd in two places. Its `autograd.Function` is applied when an argument requires a gradient. Its
operator is called with no Function around it in forward mode, under `vmap`, and from an exported program.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from halfwide import _compat
from halfwide._compat import dual_level, in_export, in_func_transform


def in_strict_export() -> bool:
    """Strict export turns a Function into its `forward` under `no_grad`, so the program drops its gradient."""
    return torch.compiler.is_dynamo_compiling() and in_export()


def has_tangent(values: Iterable[object]) -> bool:
    if dual_level() < 0:  # outside `forward_ad.dual_level`, which `torch.func.jvp` enters too
        return False
    return any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values)


def check_no_tangent(op: str, values: Iterable[object]) -> None:
    if has_tangent(values):
        raise NotImplementedError(
            f"halfwide's {op} has no forward-mode derivative, which jvp, jacfwd and forward_ad need; "
            "use backward() or torch.autograd.grad"
        )


def check_no_func_transform(op: str) -> None:
    if in_func_transform():
        raise NotImplementedError(
            f"halfwide's {op} has no derivative inside a torch.func transform, such as grad, jvp or vmap; "
            "call it outside the transform, and use backward() or torch.autograd.grad"
        )


class ReverseOnly(torch.autograd.Function):
    """The base of a Function with only a `backward`. It refuses the rest before its `forward` can write anything.

    Dynamo does not trace a Function that defines `jvp`, so the check is in `apply`.
    """

    op: ClassVar[str] = "op"  # as errors name it
    is_traced: ClassVar[bool] = True  # False for one that only eager code applies

    def __init_subclass__(cls) -> None:
        if not cls.is_traced:
            return
        forward = cls.forward

        @functools.wraps(forward)
        def exportable(ctx: Any, *args: Any) -> Any:
            if not in_strict_export():
                return forward(ctx, *args)
            with torch.enable_grad():  # its operators then raise if the exported program runs backward
                return forward(ctx, *args)

        cls.forward = staticmethod(exportable)  # type: ignore[method-assign]

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if dual_level() >= 0 or in_func_transform():
            check_no_func_transform(cls.op)
            check_no_tangent(cls.op, args)
        # Skip `Function.apply`, which only serves torch.func and `setup_context`, and costs as much as a launch.
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, compute: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.op = op
        result = compute()
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError(
            f"halfwide's {ctx.op} has no backward pass after vmap or torch.export; "
            "train the original module, eagerly or under torch.compile"
        )


def without_backward(op: str, compute: Callable[[], Any], inputs: Iterable[Tensor]) -> Any:
    """The result of `compute`, tied to `inputs` by a node that raises if a backward pass reaches it."""
    check_no_func_transform(op)
    return _NoBackward.apply(op, compute, *inputs)


def _sample(value: Any, dim: Any, index: int) -> Any:
    if isinstance(value, list | tuple):
        return [_sample(member, member_dim, index) for member, member_dim in zip(value, dim, strict=True)]
    return value if dim is None else value.select(dim, index)


def map_in_turn(op: str, function: Callable[..., Any], info: Any, dims: Any, *args: Any) -> tuple[Any, int]:
    """A rule for `vmap`: one call for each sample."""
    if not info.batch_size:
        raise NotImplementedError(f"halfwide's {op} can't run under vmap over no samples; skip the call")
    results = [function(*_sample(args, dims, index)) for index in range(info.batch_size)]
    with _compat.autocast_off():  # autocast's `stack` refuses the other 16-bit type
        return _compat.tree_map(lambda *samples: torch.stack(samples), *results), 0


def refuse_vmap(op: str, *unused: Any) -> Any:
    raise NotImplementedError(f"halfwide's {op} can't run under vmap, as it writes to an argument; call it in a loop")
