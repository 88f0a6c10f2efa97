"""How the portable main loop is written for each GPU, so that its loads are in flight while it multiplies.

Triton pipelines the loop. On NVIDIA that is all. On AMD a trip loads the next blocks into registers, multiplies the
present ones from LDS, and then stores the new ones there. Three things can keep those steps in that order:

    async copy   On gfx950, from Triton 3.8, loads go straight to LDS.
    ping-pong    On gfx942 Triton cuts the trip into clusters, and a SIMD's two waves take turns to multiply.
    fences       Elsewhere LLVM is free to move a load next to its use, so `schedule_fence` forbids it.

Before 3.8 async copy is behind a process-wide switch, which we leave alone. Triton turned it off again for release 3.7,
after failures on ROCm, and the simulator could not see a wrong wait count. Fences cover the loads as well.
"""

from dataclasses import dataclass

from halfwide.dispatch.toolchain import triton_release
from halfwide.hardware import Hardware
from halfwide.tiling.configs import Config, has_async_copy
from halfwide.tiling.operands import DECODE_ROWS

_LEAST_PING_PONG_VOLUME = 256 * 128 * 64  # of a tile with 8 warps, in Triton's BlockPingpong pass
_CACHE_LINE = 128  # bytes


@dataclass(frozen=True)
class LoopFlags:
    """What `kernels.common.main_loop` knows at compile time."""

    swap_ab: bool
    peel_tail: bool = False  # a last, partial block of K comes after the loop, whose masks then never change
    barrier_first: bool = False  # the trip's first barrier comes before its loads, and so does not wait for them
    fence_loads: bool = False  # the trip's loads are issued before it multiplies
    fence_stores: bool = False  # nothing waits for them until it has multiplied
    b_cache: str = ""  # the cache modifier of B's loads
    group_m: int = 8  # for `tile_position`, in the head, whose weight is far larger than L2


def _has_ping_pong(hardware: Hardware, config: Config) -> bool:
    volume = config.block_m * config.block_n * config.block_k
    return hardware.arch == "gfx942" and (config.num_warps == 4 or volume >= _LEAST_PING_PONG_VOLUME)


def loop_flags(hardware: Hardware, config: Config, reads_b_once: bool) -> LoopFlags:
    """With `reads_b_once`, as at decode, B is streamed past the caches. On AMD ".cg" is the hint for that."""
    if hardware.vendor != "amd":
        is_wide = config.block_n > config.block_m > DECODE_ROWS  # the tiles in flight then cover a square
        return LoopFlags(config.swap_ab, group_m=16 if is_wide else 8)
    reads_whole_lines = 2 * config.block_k >= _CACHE_LINE  # or the next trip needs the rest of each
    b_cache = ".cg" if reads_b_once and reads_whole_lines else ""
    if config.num_stages == 1 or has_async_copy(hardware):
        return LoopFlags(config.swap_ab, b_cache=b_cache)
    if _has_ping_pong(hardware, config):
        # Triton 3.8 drops ping-pong from a loop whose masks change, since it has given wrong results there.
        return LoopFlags(config.swap_ab, peel_tail=True, b_cache=b_cache)
    if hardware.family == "cdna":
        return LoopFlags(config.swap_ab, fence_loads=True, fence_stores=True, b_cache=b_cache)
    if hardware.family not in ("rdna2", "rdna3", "rdna4"):
        return LoopFlags(config.swap_ab, b_cache=b_cache)
    release = triton_release()
    # The first fence makes a wave hold a whole block of each operand at once, so it goes only where loads do sink.
    loads_sink = release >= (3, 9) or (release == (3, 7) and hardware.family == "rdna4")
    return LoopFlags(
        config.swap_ab,
        barrier_first=release != (3, 8),  # in every other release an RDNA barrier waits for all loads
        fence_loads=loads_sink and not config.k_chunk,
        fence_stores=True,
        b_cache=b_cache,
    )
