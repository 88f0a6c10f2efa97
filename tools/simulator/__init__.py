"""Runs the assembly that Triton emits for an AMD GPU on CPU tensors, with numpy.

    with simulated_gpu("gfx942"):
        hw.mm(a, b)

It models what instructions compute, on CDNA 2 to 4 and RDNA 2 to 4. It does not model time: wait counts, caches and
hazards between instructions don't exist here, and workgroups run one after another. Nor does it model the last bits:
denormals are never flushed, transcendental functions are as good as numpy's, and a matrix instruction rounds once.
"""

from tools.simulator.errors import Fault, Unsupported
from tools.simulator.gpu import simulated_gpu

__all__ = ["Fault", "Unsupported", "simulated_gpu"]
