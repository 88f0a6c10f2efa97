"""The smallest kernel, to learn whether this Triton can compile for a GPU. It stores one float, and never runs."""

import torch
import triton
import triton.language as tl

from halfwide import _compat
from halfwide.hardware import Hardware


@triton.jit
def _store_one(pointer: tl.tensor) -> None:
    tl.store(pointer, 1.0)


def _target(hardware: Hardware) -> tuple[str, str | int, int]:
    if hardware.vendor == "amd":
        return "hip", hardware.arch, hardware.wave_size
    return "cuda", int(hardware.arch.removeprefix("sm_")), hardware.wave_size


def compile_for(hardware: Hardware | None) -> None:
    """With None, compile for the current GPU, which takes only Triton's public API."""
    options = {"enable_fp_fusion": False}  # Triton 3.9 warns if this is left to its default
    if hardware is None or not _compat.compile_ahead(_store_one, {"pointer": "*fp32"}, _target(hardware), options):
        _store_one.warmup(torch.float32, grid=(1,), **options)
