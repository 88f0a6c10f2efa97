"""A device's ceilings, the floor that they set under a call's time, and the memory that a call takes."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from halfwide import hardware
from halfwide.bench import timing
from halfwide.bench.reports import Limits

T = TypeVar("T")


class Trial(NamedTuple):
    """A call that has been checked against float64, ready to be timed. Its least work gives its floor."""

    variants: dict[str, timing.Run]  # ours first, then its baselines
    right: bool
    moved_bytes: float
    operations: float = 0
    error: float | None = None  # relative, in L2


def _has_fast_bf16(device: torch.device) -> bool:
    """On ROCm torch says yes of every card, even of those that emulate BF16 at a fraction of their FP16 rate."""
    if torch.version.hip:
        return hardware.from_device(device).family in ("cdna", "cdna5", "rdna3", "rdna4")
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def ceilings(device: torch.device, small: bool) -> Limits:
    """The device's own read bandwidth, and its matrix rate: in 16 bits on a GPU, in FP32 elsewhere."""
    data = torch.randn(2**25 if small else 2**29, device=device)
    side = 1024 if small else 8192
    square = torch.randn(side, side, device=device, dtype=torch.float16 if device.type == "cuda" else torch.float32)
    if device.type == "cuda" and _has_fast_bf16(device):
        square = square.bfloat16()
    times = timing.device_microseconds({"read": data.sum, "matrix": lambda: square @ square.t()}, device)
    return {"read_gb_per_s": data.nbytes / times["read"] / 1e3, "tflops": 2 * side**3 / times["matrix"] / 1e6}


def floor_microseconds(limits: Limits, moved_bytes: float, operations: float = 0) -> float:
    """Moving the bytes or doing the arithmetic, whichever takes longer at the ceilings."""
    return max(moved_bytes / limits["read_gb_per_s"] / 1e3, operations / limits["tflops"] / 1e6)


def with_extra_bytes(call: Callable[[], T], device: torch.device) -> tuple[T, int | None]:
    """A call's result, and the most device memory that it held beyond that result."""
    if device.type != "cuda":
        return call(), None
    torch.cuda.reset_peak_memory_stats(device)
    result = call()
    return result, torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def peak_bytes(run: timing.Run, device: torch.device) -> int | None:
    """The most device memory that a call adds, its results included."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return torch.cuda.max_memory_allocated(device) - before
