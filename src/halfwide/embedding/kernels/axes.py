"""The order of a tile's axes, which is how these kernels tell Triton what each thread holds.

Triton's Coalesce pass lays threads along a load's most contiguous axis first. The other axes of a tile of scattered
rows all tie, and the rule for ties changed. Triton 3.6 goes on from the first axis, and later versions from the last:

    Triton 3.6     [gets threads next, ..., stays in registers, contiguous]
    3.7 and later  [stays in registers, ..., gets threads next, contiguous]

In the wrong order a sum that should stay within a thread crosses lanes, and a step takes up to 1.8 times as long. So a
kernel names its axes by `axis_for`, and never by number. `tests/embedding/test_compiled_costs.py` fails if the rule
changes again.
"""

import triton
import triton.language as tl

from halfwide.dispatch.toolchain import triton_release

TIES_GO_TO_LAST_AXIS = tl.constexpr(triton_release() >= (3, 7))


def axis_for(turn: int, tied: int) -> tl.constexpr:
    """Which of a tile's first `tied` axes is the `turn`-th to get threads, counting from 0."""
    return tl.constexpr(tied - 1 - turn if TIES_GO_TO_LAST_AXIS else turn)


@triton.jit
def along(values: tl.tensor, AXIS: tl.constexpr, RANK: tl.constexpr) -> tl.tensor:
    """A vector as a tensor of RANK axes, of which all but AXIS have size 1."""
    for axis in tl.static_range(RANK):
        if axis != AXIS:
            values = tl.expand_dims(values, axis)
    return values


# The axes of the update's tiles, which `rows.py` describes.
LANE_AXIS = axis_for(0, tied=4)
ROW_AXIS = axis_for(1, tied=4)
UNROLL_AXIS = axis_for(2, tied=4)
CHUNK_AXIS = axis_for(3, tied=4)
VECTOR_AXIS = tl.constexpr(4)
