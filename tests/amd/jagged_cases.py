"""The jagged ops that are simulated on each target. The simulator faults on an access outside a tensor."""

import functools
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

from tests.integrations.without_fbgemm.cases import Case
from tests.support import jagged
from tests.support.jagged import INT32, INT64

# The targets of each wave size share out the types, since each is another binary.
_WIDE = "gfx942", "gfx1030"
_BY_BAG = "gfx950", "gfx1201"


def _cases(target: str) -> list[Case]:
    length_type, index_type = (INT64, INT32) if target in _WIDE else (INT32, INT64)
    order = None if target in _BY_BAG else [2, 0, 1]
    value_type = torch.float32 if target in _WIDE else INT64
    return [
        jagged.permute((3, 0, 30 if target in _BY_BAG else 900), 23, order, length_type, value_type, torch.bfloat16),
        jagged.bucketize((3, 0, 190), 23, 6, length_type, index_type, everything=True),
        jagged.invert(70, length_type),
    ]


def _check_results(target: str) -> None:
    for case in *_cases(target), jagged.columns(17):
        jagged.check(case, "cpu")
    with jagged.planned_as_large():
        jagged.check(jagged.cumsum(8200, INT64 if target in _WIDE else INT32), "cpu")


def _check_bad_input(target: str) -> None:
    for case in _cases(target):
        found, sound = jagged.by_kernels(jagged.spoiled(case), "cpu"), jagged.by_torch(case)
        assert [own.shape for own in tree_leaves(found)] == [own.shape for own in sound]


def checks_for(target: str) -> dict[str, Callable[[], None]]:
    return {
        "jagged results": functools.partial(_check_results, target),
        "jagged bad lengths and orders": functools.partial(_check_bad_input, target),
    }
