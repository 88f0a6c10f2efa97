"""A scatter whose bad index is reported, on ROCm too."""

import torch
from torch import Tensor

from halfwide.dispatch import assertions, library


def scatter_into(buffer: Tensor, index: Tensor, values: Tensor, message: str) -> Tensor:
    """`buffer.index_copy_(0, index, values)`, whose assertion of the range would abort with no message on ROCm.

    There, in eager code, an index out of range leaves the whole buffer not finite, and a later call raises.

    Args:
        buffer: [capacity], of a float type. It is written in place, and autograd chains through it.
        index: [count], int64: where each value goes.
        values: [count], of the buffer's type.
        message: What the `ValueError` says.

    Returns:
        `buffer`.

    Raises:
        ValueError: On ROCm, an earlier assertion on the device has failed.
    """
    is_deferred = assertions.DEFERRED and not torch.compiler.is_compiling() and not index.is_cpu
    if not (is_deferred and library.computes(index, index)):
        return buffer.index_copy_(0, index, values)
    fits = ((index >= 0) & (index < len(buffer))).all()
    buffer.index_copy_(0, index * fits, values)
    assertions.defer(fits, message, buffer.detach())
    return buffer
