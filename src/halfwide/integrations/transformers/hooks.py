"""Running a layer's hooks around another function than its forward, with no change to the layer."""

from collections.abc import Callable
from typing import Any

import torch


def has_hooks(layer: Any) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_hooks or "_hf_hook" in layer.__dict__)


def _with_accelerates_hook(layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    hook = layer.__dict__.get("_hf_hook")
    if hook is None:
        return forward(*args, **kwargs)
    args, kwargs = hook.pre_forward(layer, *args, **kwargs)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not hook.no_grad):
        result = forward(*args, **kwargs)
    return hook.post_forward(layer, result)


def call_with_hooks(layer: Any, forward: Callable[..., Any], *args: Any) -> Any:
    """What `layer(*args)` would return with `forward` as its own. A hook may replace the arguments or the result."""
    kwargs: dict[str, Any] = {}
    for key, hook in list(layer._forward_pre_hooks.items()):
        if key in layer._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(layer, args, kwargs) or (args, kwargs)
        elif (replaced := hook(layer, args)) is not None:
            args = replaced if isinstance(replaced, tuple) else (replaced,)
    result = _with_accelerates_hook(layer, forward, args, kwargs)
    for key, hook in list(layer._forward_hooks.items()):
        given = (args, kwargs) if key in layer._forward_hooks_with_kwargs else (args,)
        if (replaced := hook(layer, *given, result)) is not None:
            result = replaced
    return result
