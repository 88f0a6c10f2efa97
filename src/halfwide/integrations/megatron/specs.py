"""Putting the expert layers into Megatron's specs."""

import copy
import dataclasses
import functools
from typing import Any, TypeVar

import torch

from halfwide.integrations.dependencies import MEGATRON
from halfwide.integrations.megatron.layers import ColumnParallelGroupedLinear, RowParallelGroupedLinear
from halfwide.integrations.megatron.mlp import build_experts

Spec = TypeVar("Spec")


def experts_spec(activation_func: Any = None) -> functools.partial[torch.nn.Module]:
    """Make the experts' part of a spec: Megatron's grouped MLP, on `hw.grouped_mlp` wherever that can serve it.

    Args:
        activation_func: The `activation_func` of Megatron's `GroupedMLPSubmodules`.

    Returns:
        A builder, for `MoESubmodules(experts=...)`.

    Raises:
        ImportError: megatron-core can't be imported.
        HostChangedError: Its expert classes have moved, or take other arguments.
    """
    mlp = MEGATRON.find("transformer.moe.experts", "TEGroupedMLP")  # needs no TransformerEngine
    MEGATRON.check_takes(mlp, "submodules")
    layers = {
        "linear_fc1": ColumnParallelGroupedLinear,
        "linear_fc2": RowParallelGroupedLinear,
        "activation_func": activation_func,
    }
    submodules = MEGATRON.find("transformer.moe.experts", "GroupedMLPSubmodules")
    MEGATRON.check_takes(submodules, *layers)
    return functools.partial(build_experts, submodules=submodules(**layers))


def _replaced(node: Any, moe_submodules: Any) -> Any:
    """A copy of `node` with other experts, or `node` itself if it holds none. Megatron shares specs between models."""
    if isinstance(node, moe_submodules):
        given = node.experts.keywords if isinstance(node.experts, functools.partial) else vars(node.experts)
        activation = getattr(given.get("submodules"), "activation_func", None)
        return dataclasses.replace(node, experts=experts_spec(activation))
    parts: dict[Any, Any]
    if isinstance(node, functools.partial):
        parts = node.keywords
    elif isinstance(node, list | tuple):
        parts = dict(enumerate(node))
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        parts = vars(node)
    else:
        return node

    changes = {name: new for name, old in parts.items() if (new := _replaced(old, moe_submodules)) is not old}
    if not changes:
        return node
    if isinstance(node, functools.partial):
        return functools.partial(node, **changes)
    if isinstance(node, list | tuple):
        return type(node)((parts | changes).values())
    result = copy.copy(node)
    vars(result).update(changes)
    return result


def with_experts(spec: Spec) -> Spec:
    """Put all the routed experts of a spec on halfwide.

    Args:
        spec: That of a MoE layer, a transformer layer or a block. It is not changed.

    Returns:
        A copy, which shares the parts that hold no experts.

    Raises:
        ValueError: The spec holds no experts.
        ImportError: megatron-core can't be imported.
        HostChangedError: Its expert classes have moved, or take other arguments.
    """
    moe_submodules = MEGATRON.find("transformer.moe.moe_layer", "MoESubmodules")
    MEGATRON.check_takes(moe_submodules, "experts")
    result: Spec = _replaced(spec, moe_submodules)
    if result is spec:
        raise ValueError(f"this {type(spec).__name__} holds no MoESubmodules; build the spec with num_experts set")
    return result
