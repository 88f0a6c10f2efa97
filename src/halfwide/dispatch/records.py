"""Reading the fields of a problem's record in a saved trace. A damaged one raises `KeyError` or `ValueError`."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

Record = dict[str, Any]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read_dtype(name: Any, allowed: Collection[torch.dtype]) -> torch.dtype:
    for dtype in allowed:
        if type_name(dtype) == name:
            return dtype
    raise ValueError(f"dtype {name!r} is not one of {', '.join(map(type_name, allowed))}")


def read_flag(fields: Mapping[str, Any], name: str) -> bool:
    if not isinstance(fields[name], bool):
        raise ValueError(f"{name} must be true or false, got {fields[name]!r}")
    return bool(fields[name])


def read_size(fields: Mapping[str, Any], name: str) -> int:
    size = fields[name]
    if type(size) is not int or size < 0:
        raise ValueError(f"{name} must be a whole number, got {size!r}")
    if size >= 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {size}")
    return size
