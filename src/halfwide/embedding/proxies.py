"""Tensors that are brought up to date only when something uses them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# These need no element, and torch's own loops over parameters and buffers ask them all the time.
_DESCRIBING = frozenset(
    {"dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "get_device", "is_floating_point"}
    | {"is_complex", "is_inference", "requires_grad", "requires_grad_", "grad_fn", "is_leaf", "_version"}
)


class Proxy(Tensor):
    """An op on it runs on what `resolve` returns. `detach()` and `.data` give a proxy again; other views are plain."""

    def resolve(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = accessor = getattr(func, "__name__", "")
        if accessor in ("__get__", "__set__"):
            name = func.__self__.__name__ if hasattr(func.__self__, "__name__") else ""  # type: ignore[attr-defined]
        if name in _DESCRIBING or torch.compiler.is_compiling():  # the compiler looks at each parameter's gradient
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if name in ("detach", "data") and accessor != "__set__":
            return args[0]
        plain, plain_kwargs = tree_map_only(Proxy, lambda proxy: proxy.resolve(), (args, kwargs or {}))
        result = func(*plain, **plain_kwargs)
        return args[0] if plain and result is plain[0] else result  # as for `x /= 2`
