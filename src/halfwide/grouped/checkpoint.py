"""Reading a `GroupedLinear`'s state dict, which is TransformerEngine's, in either layout."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from halfwide.tiling.autocast import stack

VERSION = 1  # kept where torch keeps each module's: the format has no entry of its own for it


class Layout(NamedTuple):
    """How a module keeps one kind of parameter."""

    kind: str  # "weight" or "bias"
    shape: tuple[int, ...]  # one expert's
    stacked: bool


def _convert(state: dict[str, Any], layout: Layout, experts: int) -> None:
    """Stack or unbind one kind of parameter, in place."""
    kind, shape, stacked = layout
    names = [f"{kind}{expert}" for expert in range(experts)]
    for name, wanted in ((kind, (experts, *shape)), *((name, shape) for name in names)):
        if name not in state:
            continue
        value = state[name]
        if not isinstance(value, Tensor):
            raise ValueError(f"its {name} is a {type(value).__name__}, not a tensor")
        if name == "bias" and value.shape == (experts, 1, *shape):
            state[name] = value.squeeze(1)
        elif value.shape != wanted:
            raise ValueError(f"its {name} has shape {tuple(value.shape)}, and this module takes {wanted}")

    complete = all(name in state for name in names)
    if stacked and (complete or kind in state):
        separate = [state.pop(name, None) for name in names]
        if kind not in state:
            state[kind] = stack(separate)
    elif not stacked and kind in state:
        whole = state.pop(kind)
        if not complete:
            state.update(zip(names, whole.unbind(), strict=True))


def converted(saved: Mapping[str, Any], version: int, layouts: Iterable[Layout], experts: int) -> dict[str, Any]:
    """`saved`, whose keys have no prefix, as a module with these layouts keeps it. Raises ValueError if it can't be."""
    if version > VERSION:
        raise ValueError(f"it has format version {version}, and this halfwide reads {VERSION}")
    state = dict(saved)
    for layout in layouts:
        _convert(state, layout, experts)
    state.setdefault("_extra_state", None)
    for expert in range(1, experts):  # a sharded checkpoint has one for each
        state.pop(f"_extra_state{expert}", None)
    return state
