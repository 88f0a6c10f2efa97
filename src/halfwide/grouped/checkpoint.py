"""Reading a `GroupedLinear`'s state dict, which is TransformerEngine's, in either layout."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from halfwide.grouped.autocast import stack

VERSION = 1  # kept where torch keeps each module's: the format has no entry of its own for it


def relaid(saved: Mapping[str, Any], kind: str, shape: tuple[int, ...], experts: int, stacked: bool) -> dict[str, Any]:
    """`saved` with its weights or biases, each of `shape`, in the module's layout. Raises if they don't fit."""
    result, names = dict(saved), [f"{kind}{expert}" for expert in range(experts)]
    for name, wanted in ((kind, (experts, *shape)), *((name, shape) for name in names)):
        if name not in result:
            continue
        value = result[name]
        if not isinstance(value, Tensor):
            raise ValueError(f"its {name} is a {type(value).__name__}, not a tensor")
        if name == "bias" and value.shape == (experts, 1, *shape):
            result[name] = value.squeeze(1)
        elif value.shape != wanted:
            raise ValueError(f"its {name} has shape {tuple(value.shape)}, and this module takes {wanted}")

    complete = all(name in result for name in names)
    if stacked and (complete or kind in result):
        separate = [result.pop(name, None) for name in names]
        if kind not in result:
            result[kind] = stack(separate)
    elif not stacked and kind in result:
        whole = result.pop(kind)
        if not complete:
            result.update(zip(names, whole.unbind(), strict=True))
    return result
