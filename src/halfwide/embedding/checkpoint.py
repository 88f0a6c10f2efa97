"""The `format` entry of a state dict, and refusing a state dict before any of it is loaded."""

from collections.abc import Mapping

import torch
from torch import Tensor

from halfwide.embedding.layout import Layout
from halfwide.embedding.optimizers import MOMENTS

VERSION = 1


def describe(layout: Layout, rule: str) -> Tensor:
    """The version, the rule's place in `MOMENTS`, then each table's rows and width.

    It is a tensor because several checkpoint libraries store nothing else.
    """
    shapes = [size for table in layout.tables for size in table]
    return torch.tensor([VERSION, list(MOMENTS).index(rule), *shapes], dtype=torch.int64, device="cpu")


def _mismatch(saved: list[int], layout: Layout) -> str | None:
    if saved[:1] != [VERSION]:
        return f"it has format version {saved[0] if saved else None}, and this halfwide reads version {VERSION}"
    tables = tuple(zip(saved[2::2], saved[3::2], strict=False))
    if tables != layout.tables:
        return f"it holds tables of {list(tables)}, and this module's are {list(layout.tables)}"
    return None


def refusal(saved: Mapping[str, object], own: Mapping[str, Tensor], layout: Layout, rule: str) -> str | None:
    """Why `saved` can't be loaded over `own`. torch would copy the entries that fit before it names the others."""
    for name, value in saved.items():
        if not isinstance(value, Tensor):
            return f"its {name} is a {type(value).__name__}, not a tensor"
        if name == "format" and not value.is_meta:
            numbers = value.flatten().tolist()
            if reason := _mismatch(numbers, layout):
                return reason
            if "first_moment" in saved and "first_moment" in own and numbers[1] != list(MOMENTS).index(rule):
                return f"its moments come from another optimizer than {rule}; leave them out to load the weights alone"
    for name, value in saved.items():
        if name in own and isinstance(value, Tensor) and value.shape != own[name].shape:
            return f"its {name} has shape {tuple(value.shape)}, and this module's has {tuple(own[name].shape)}"
    return None
