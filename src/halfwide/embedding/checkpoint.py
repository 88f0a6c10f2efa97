"""The `format` entry of a state dict, finding the tables in one, and refusing one before any of it is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.embedding.layout import Layout
from halfwide.embedding.optimizers import ELEMENT, MOMENTS

NUMBERS_OF_A_TABLE = {1: 2, 2: 3}  # by version


class Family(NamedTuple):
    """The weights or a moment: what its two parts are called, and whether it goes by row or by element."""

    name: str
    host_name: str
    kind: str | None

    @property
    def names(self) -> tuple[str, str]:
        """Indexed by `on_host`."""
        return self.name, self.host_name


def describe(layout: Layout, rule: str) -> Tensor:
    """The version, the rule's place in `MOMENTS`, then each table's rows and width.

    With tables in host memory the version is 2, and each table also says if it is one.
    It is a tensor because several checkpoint libraries store nothing else.
    """
    version = 2 if any(layout.on_host) else 1
    numbers = [version, list(MOMENTS).index(rule)]
    for table, on_host in zip(layout.tables, layout.on_host, strict=True):
        numbers += [*table, on_host] if version == 2 else table
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def by_table(tensors: Mapping[str, Tensor], family: Family, layout: Layout) -> list[Tensor | None]:
    """A view for each table, or None where `tensors` lacks the part that holds it."""
    if family.kind != ELEMENT:
        return list(tensors[family.name].split([rows for rows, _ in layout.tables]))
    flats = [tensors[name].detach().reshape(-1) if name in tensors else None for name in family.names]
    return [
        None if (flat := flats[side]) is None else flat[base : base + rows * width].view(rows, width)
        for (rows, width), base, side in zip(layout.tables, layout.bases, layout.on_host, strict=True)
    ]


def _numbers(saved: Mapping[str, Any]) -> list[int] | None:
    return None if "format" not in saved or saved["format"].is_meta else list(saved["format"].flatten().tolist())


def saved_layout(saved: Mapping[str, Any], layout: Layout) -> Layout:
    """Where the tables of a state dict lay. One that doesn't say is taken to be like the module."""
    if (numbers := _numbers(saved)) is None:
        return layout
    version, _, *tables = numbers
    sides = tables[2::3] if version == 2 else [False] * len(layout.tables)  # rows, width, side, rows, ...
    return replace(layout, locations=tuple("host" if side else "device" for side in sides), cache=None)


def _mismatch(numbers: list[int], layout: Layout) -> str | None:
    version = next(iter(numbers), None)
    if version not in NUMBERS_OF_A_TABLE:
        return f"it has format version {version}, and this halfwide reads versions {list(NUMBERS_OF_A_TABLE)}"
    each = NUMBERS_OF_A_TABLE[version]
    by_table = numbers[2:]  # after the version and the rule
    tables = tuple(zip(by_table[::each], by_table[1::each], strict=False))
    if tables != layout.tables or len(by_table) != each * len(tables):
        return f"it holds tables of {list(tables)}, and this module's are {list(layout.tables)}"
    return None


def refusal(
    saved: Mapping[str, Any], own: Mapping[str, Tensor], families: Sequence[Family], layout: Layout, rule: str
) -> str | None:
    """Why `saved` can't be loaded over `own`. torch would copy the entries that fit before it names the others."""
    for name, value in saved.items():
        if not isinstance(value, Tensor):
            return f"its {name} is a {type(value).__name__}, not a tensor"
    if (numbers := _numbers(saved)) is not None:
        if reason := _mismatch(numbers, layout):
            return reason
        (_, first_moment, _) = families
        (_, saved_rule, *_) = numbers
        has_moments = first_moment.name in own and any(name in saved for name in first_moment.names)
        if has_moments and saved_rule != list(MOMENTS).index(rule):
            return f"its moments come from another optimizer than {rule}; leave them out to load the weights alone"
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
    theirs = saved_layout(saved, layout)
    if theirs.on_host != layout.on_host:
        del shapes["format"]
        for family in (family for family in families if family.kind == ELEMENT):
            shapes |= {name: (size,) for name, size in zip(family.names, theirs.elements, strict=True)}
    for name, value in saved.items():
        if name in shapes and value.shape != shapes[name]:
            return f"its {name} has shape {tuple(value.shape)}, and this module's has {shapes[name]}"
    return None
