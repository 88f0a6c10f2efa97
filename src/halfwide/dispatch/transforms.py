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

from halfwide._compat import tree_map

in_func_transform = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    """Within `forward_ad.dual_level`, which `torch.func.jvp` enters too."""
    return forward_ad._current_level >= 0


def in_functionalize() -> bool:
    """Within `torch.func.functionalize`, which takes operators but no Function."""
    stack = () if torch.compiler.is_compiling() else torch._C._functorch.get_interpreter_stack()
    return any(layer.key() == torch._C._functorch.TransformType.Functionalize for layer in stack or ())


def in_export() -> bool:
    return torch.compiler._is_exporting_flag  # some versions of Dynamo always take `is_exporting()` for true


def in_strict_export() -> bool:
    """There a Function becomes its `forward` under `no_grad`, so that the exported program drops its gradient."""
    return torch.compiler.is_dynamo_compiling() and in_export()


def has_tangent(values: Iterable[object]) -> bool:
    if not in_forward_mode():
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
        if forward_ad._current_level >= 0 or in_func_transform():
            check_no_func_transform(cls.op)
            check_no_tangent(cls.op, args)
        # `Function.apply` only serves torch.func and `setup_context`, at the cost of a kernel's launch.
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
    with torch._C._DisableAutocast():  # its `stack` refuses the other 16-bit type
        return tree_map(lambda *samples: torch.stack(samples), *results), 0


def refuse_vmap(op: str, *unused: Any) -> Any:
    raise NotImplementedError(f"halfwide's {op} can't run under vmap, as it writes to an argument; call it in a loop")
