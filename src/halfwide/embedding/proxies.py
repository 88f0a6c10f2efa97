"""Tensors that are brought up to date only when something uses them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide._compat import tree_map_only
from halfwide.dispatch.backward import never_compiled

# These need no element, and torch's own loops over parameters and buffers ask them all the time.
_DESCRIBING = frozenset(
    {"dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "get_device", "is_floating_point"}
    | {"is_complex", "is_inference", "requires_grad", "requires_grad_", "grad_fn", "is_leaf", _compat.VERSION_ATTRIBUTE}
)


class Proxy(Tensor):
    """An op on it runs on what `resolve` returns. `detach()` and `.data` give a proxy again; other views are plain."""

    def resolve(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = accessor = getattr(func, "__name__", "")
        if accessor in ("__get__", "__set__"):
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        # The compiler itself looks at each parameter's gradient. An op that it traces breaks the graph.
        if name in _DESCRIBING or (not torch.compiler.is_dynamo_compiling() and _compat.in_tracing_context()):
            return _compat.without_subclasses(func, args, kwargs)
        if name in ("detach", "data") and accessor != "__set__":
            return args[0]
        return _on_resolved(func, args, kwargs or {})


@never_compiled
def _on_resolved(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    plain, plain_kwargs = tree_map_only(Proxy, lambda proxy: proxy.resolve(), (args, kwargs))
    result = func(*plain, **plain_kwargs)
    return args[0] if plain and result is plain[0] else result  # as for `x /= 2`
