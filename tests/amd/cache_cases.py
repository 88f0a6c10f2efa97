"""What is simulated of host tables and their cache.

Each target runs a script against tables on the device under one policy, and the model of the other policy with a cache
of another type. The six targets share out the six mixes of types.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

import torch

import halfwide as hw
from halfwide import hardware
from halfwide.testing.embedding.cases import BagCase
from tests.support.bags import planned_for_large_tables
from tests.support.cache_machine import check_early_writes, check_pressed, check_script, script_of
from tests.support.cache_policy import check_policy
from tests.support.huge_bags import check_huge_tables, huge_case

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

_SCRIPT = script_of("train prefetch forward train backward write forward")


def _scripted(width: int, optimizer: str, dtype: torch.dtype, algorithm: str, **others: object) -> BagCase:
    tables, locations = ((5, width), (150, width), (4, width)), ("device", "cached", "host")
    case = BagCase(tables, optimizer, 6, 3, (1, 0, 1, 2, 1), dtype=dtype, locations=locations, algorithm=algorithm)
    return replace(case, **others)


SCRIPTED = {
    "gfx90a": _scripted(160, "rowwise_adagrad", FP16, "lru", out_dtype=BF16, repeats=(40,)),
    "gfx942": _scripted(8, "adam", FP32, "lfu", weighted=True, repeats=(40,)),
    "gfx950": _scripted(6, "sgd", BF16, "lru", pooling="none", index_dtype=torch.int32),
    "gfx1030": _scripted(6, "adagrad", FP32, "lru", pooling="mean", repeats=(40,)),
    "gfx1100": _scripted(200, "rowwise_adagrad", BF16, "lfu", pooling="none"),
    "gfx1201": _scripted(6, "sgd", FP16, "lfu", tables=((5, 24), (150, 6), (4, 16)), pooling="mean", weighted=True),
}
# The tables' type, the cache's, and the width. Evicted rows that are wide overflow the staging buffer.
MIXES = {
    "gfx90a": (FP32, FP16, 8),
    "gfx942": (FP16, FP32, 256),
    "gfx950": (FP16, BF16, 250),
    "gfx1030": (BF16, FP32, 256),
    "gfx1100": (FP32, BF16, 3),
    "gfx1201": (BF16, FP16, 256),
}
LARGE = "gfx90a", "gfx1030", "gfx1201"  # their scripts get the plan of large tables
# Host tables mostly pass 2 GiB, which gets them other binaries.
HUGE = dict.fromkeys(("gfx942", "gfx1100"), replace(huge_case(160, "sgd", FP16), locations="cached", cache_dtype=FP32))


def _check_script(case: BagCase, ways: int, large: bool) -> None:
    with planned_for_large_tables() if large else contextlib.nullcontext():
        player = check_script(replace(case, length=case.length * ways / 32), _SCRIPT, "cpu", "triton")
        if large and case.algorithm == "lru":
            check_early_writes(case, "cpu")
    assert player.bags.cache_shape == (1, ways)
    check_pressed(player)


def checks_for(target: str) -> dict[str, Callable[[], object]]:
    case, (dtype, cache_dtype, width), ways = SCRIPTED[target], MIXES[target], hardware.from_target(target).wave_size
    cache = hw.Cache(algorithm={"lru": "lfu", "lfu": "lru"}[case.algorithm], dtype=cache_dtype, sets=128 // ways - 1)
    checks: dict[str, Callable[[], object]] = {
        f"cache script {case}": functools.partial(_check_script, case, ways, target in LARGE),
        f"cache policy {cache} over {dtype}": functools.partial(check_policy, "cpu", "triton", cache, 0, dtype, width),
    }
    if target in HUGE:
        checks[f"cache over 2 GiB {HUGE[target]}"] = functools.partial(check_huge_tables, HUGE[target], "cpu", "triton")
    return checks
