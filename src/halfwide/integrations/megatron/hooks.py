"""The one hook of Megatron's that can be honoured for a layer whose forward is never called."""

from typing import Any

import torch

from halfwide import _compat

# Under `overlap_param_gather` every module has this hook, which waits for the module's parameters and reads no input.
_AWAITS_PARAMETERS = "DistributedDataParallel._make_forward_pre_hook.<locals>.hook"


def _only_awaits_parameters(hook: Any) -> bool:
    return getattr(getattr(hook, "__code__", None), "co_qualname", None) == _AWAITS_PARAMETERS


def other_hooks(layer: torch.nn.Module) -> list[Any]:
    """The hooks that need a real call of the layer."""
    return [hook for hook in _compat.all_hooks(layer) if not _only_awaits_parameters(hook)]


def await_parameters(layer: torch.nn.Module) -> None:
    """Run the hooks of a layer that has no `other_hooks`."""
    for hook in _compat.all_hooks(layer):
        hook(layer, ())
