"""The head's fused ops that are simulated on each target, forward and backward.

Every target runs each of its tiles, batch invariance, and a weight past 2 GiB. A case takes several kernels, so the
targets share out the features.
"""

import functools
from collections.abc import Callable

import torch
from triton.runtime import driver

from halfwide import hardware
from halfwide.head.configs import LARGE_WMMA_TILE
from halfwide.testing.head.cases import (
    ALIGNED,
    ENTROPY,
    ODD,
    SCHEDULED,
    at_ids,
    cross_entropy,
    features,
    listing,
    logprobs,
    statistics,
    top,
)
from halfwide.testing.head.operands import LogprobCase, make
from halfwide.testing.head.sampling import SampleCase
from halfwide.tiling.configs import Config, large_tiles, tiles_for
from halfwide.tiling.operands import DECODE_ROWS
from tests.amd.targets import TARGETS, preferring, tensor_accesses
from tests.support.checks import moved
from tests.support.logprobs import check_invariance, check_logprob_case, check_operands, fused_on
from tools.main_loops.workloads import role_of, tile_of

# Logits have a tile for few tokens and one for many. The tile of each gradient GEMM goes by its rows.
TILES = (
    statistics(9, 40, 200, torch.float16, ENTROPY, softcap=16.0, bias=torch.float16, recompute=False),
    logprobs(DECODE_ROWS + 3, 515, ALIGNED, outputs=ENTROPY),
)
INVARIANT = logprobs(DECODE_ROWS + 3, 130, ALIGNED, outputs=ENTROPY, frozen=("hidden", "weight"))
FAR_APART = cross_entropy(3, 5, 16, main_grad=True)
# Every filter, ties, and a row that is long enough to be sifted; then whole rows and scans at listed ids.
SELECTING = (
    SampleCase(8, 700, 16, logits="tied", banned=True, top_logprobs=3, mode="raw"),
    SampleCase(1, 16400, 16, settings=(0.8, 2**30, 0.9, 0.0), logits="flat"),
    top(3, 700, 16, listed=5, bias=torch.float32, frozen=("hidden", "weight", "bias")),
    top(3, 700, 16, listed=5, bias=torch.float32, frozen=("hidden", "weight", "bias"), scratch=7000),
    at_ids(3, 700, 16, listed=2, bias=torch.float32, frozen=("hidden", "weight", "bias"), scratch=7000),
)


def _block_rows(launch) -> int:
    return launch.arguments[launch.kernel.arg_names.index("BLOCK_M")]


def _check_tiles(target: str) -> None:
    few, many = (check_logprob_case(case, "cpu", "triton")[0].config for case in TILES)
    assert few != many
    heights = {_block_rows(launch) for launch in driver.active.launches if launch.name == "gradient_gemm"}
    assert heights == {tile.block_m for _, tile in tiles_for(hardware.from_target(target))}


def _large_tiles(target: str) -> list[Config]:
    card = hardware.from_target(target)
    return [LARGE_WMMA_TILE] if card.family in ("rdna3", "rdna4") else large_tiles(card)


def _check_large_tile(target: str, tile: Config) -> None:
    """A tile of 256 classes ends past the padding of dlogits. Each GEMM has whole blocks of K, and a tail."""
    shape = tile.block_m // 2 + 12, tile.block_n + 12, tile.block_n // 2 + 16
    recomputing = logprobs(*shape, outputs=ENTROPY)
    saving = statistics(*shape, torch.float16, softcap=16.0, bias=torch.float16, recompute=False, frozen=("weight",))
    with preferring(tile):
        for case in (recomputing, saving):
            assert check_logprob_case(case, "cpu", "triton")[0].config == tile
    name = f"{tile.block_m}x{tile.block_n}x{tile.block_k}"
    gemms = [launch for launch in driver.active.launches if launch.name in ("logit_tiles", "gradient_gemm")]
    roles = {role_of(launch) for launch in gemms if tile_of(launch) == name}
    assert roles >= {"forward", "dlogits", "dgrad"}
    assert "wgrad" in roles or (target, tile.block_n) == ("gfx942", 256)


def _check_invariance() -> None:
    with fused_on("triton"):
        check_invariance(INVARIANT, "cpu", [slice(DECODE_ROWS + 1, DECODE_ROWS + 2)])


def _check_selecting() -> None:
    for case in SELECTING:
        check_logprob_case(case, "cpu", "triton")


def _check_far_apart() -> None:
    """The last rows of the weight and of main_grad lie over 2^31 elements from the first."""
    operands = make(FAR_APART, "cpu")
    weight, main_grad = (moved(t.detach(), (2**29, 1)) for t in (operands.inputs["weight"], operands.main_grad))
    inputs = operands.inputs | {"weight": weight.requires_grad_()}
    check_operands(FAR_APART, operands._replace(inputs=inputs, main_grad=main_grad), "triton")
    assert "global" in tensor_accesses(next(own for own in driver.active.launches if own.name == "logit_tiles"))


def shared_cases(target: str) -> list[LogprobCase]:
    """Those that work in blocks have two of each, and the others a second tile of the vocabulary."""
    aligned, odd = features(DECODE_ROWS + 1, 260, ALIGNED), features(11, 260, ODD)
    early = next(case for case, schedule in SCHEDULED.items() if schedule == "early")
    keeping_some = next(case for case in SCHEDULED if case.dtype == torch.float16)
    listed, _, over_support, *_ = listing(11, 300, ALIGNED)
    return [*aligned, *odd[:5], early, keeping_some, listed, over_support][TARGETS.index(target) :: len(TARGETS)]


def checks_for(target: str) -> dict[str, Callable[[], None]]:
    shared = {str(case): functools.partial(check_logprob_case, case, "cpu", "triton") for case in shared_cases(target)}
    own = {"every tile": functools.partial(_check_tiles, target), "invariance": _check_invariance}
    own["selecting"] = _check_selecting
    own |= {f"large tile {tile}": functools.partial(_check_large_tile, target, tile) for tile in _large_tiles(target)}
    return {f"head {name}": check for name, check in (own | {"far apart": _check_far_apart} | shared).items()}
