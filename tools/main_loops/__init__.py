"""Reads the main loop of a kernel that Triton compiled for an AMD GPU, and measures what would bound its speed.

    python -m tools.main_loops --targets gfx942 --workloads gemm logprobs

Nothing runs, and no figure is a time. Put another Triton on PYTHONPATH to see its code.
"""

from tools.main_loops.assembly import spills_in_main_loop
from tools.main_loops.measures import CHIPS, MainLoop, measure

__all__ = ["CHIPS", "MainLoop", "measure", "spills_in_main_loop"]
