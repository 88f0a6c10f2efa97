"""The smallest kernel, to learn whether this Triton can compile for a target at all."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from halfwide.hardware import Hardware


@triton.jit
def _store_one(pointer: tl.tensor) -> None:
    tl.store(pointer, 1.0)


def compile_for(hardware: Hardware) -> None:
    if hardware.vendor == "amd":
        target = GPUTarget("hip", hardware.arch, hardware.wave_size)
    else:
        target = GPUTarget("cuda", int(hardware.arch.removeprefix("sm_")), hardware.wave_size)
    triton.compile(ASTSource(_store_one, {"pointer": "*fp32"}), target=target, options={"enable_fp_fusion": False})
