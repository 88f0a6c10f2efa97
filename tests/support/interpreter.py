"""Repairs to Triton's interpreter, which keeps BF16 as raw 16-bit integers and silently computes on those."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def _widened(value):
    if value.dtype.scalar != tl.bfloat16:
        return value
    return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def repair():
    builder = interpreter.InterpreterBuilder
    stock_cast, stock_patch = builder.cast_impl, interpreter._patch_lang_tensor

    def dot(self, a, b, addend, *precision):
        # As a matrix instruction does, round once for each 16 steps of K. numpy's order changes with the tile.
        left, right, total = _widened(a).data.astype(np.float64), _widened(b).data.astype(np.float64), addend.data
        for k in range(0, len(right), 16):
            total = (total + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, tl.float32)

    def cast(self, value, dtype):
        if dtype.scalar != tl.bfloat16:
            return stock_cast(self, _widened(value), dtype)
        rounded = torch.tensor(_widened(value).data, dtype=torch.float32).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def patch(tensor, scope):
        stock_patch(tensor, scope)
        # A loop bound is a one-element array, which numpy 2.4 no longer turns into an int.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor = dot, cast, patch
