"""Repairs to Triton's interpreter, which keeps BF16 as raw 16-bit integers and silently computes on those.

It also takes seconds over a scan, a sort or many small calls, so those get shortcuts with the same results.
"""

from dataclasses import replace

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
    tl.constexpr.__rlshift__ = lambda self, other: tl.constexpr(other << self.value)  # as the compiler allows
    tl.condition.__bool__ = lambda self: bool(self.condition)  # or a `while` over one never ends
    _hasten()


def _scan(self, inputs):
    """Whole arrays at a time, in doubling steps. The stock scan calls the function once for each element."""
    arrays = [np.moveaxis(tensor.handle.data, self.axis, 0).copy() for tensor in inputs]
    for step in (2**level for level in range((len(arrays[0]) - 1).bit_length())):
        both = [*(np.roll(array, step, 0) for array in arrays), *arrays]
        combined = self.combine_fn.fn(*(self.to_tensor(a, t.dtype) for a, t in zip(both, [*inputs] * 2, strict=True)))
        for array, result in zip(arrays, combined if isinstance(combined, tuple) else [combined], strict=True):
            array[step:] = result.handle.data[step:]
    return [self.to_tensor(np.moveaxis(a, 0, self.axis), t.dtype) for a, t in zip(arrays, inputs, strict=True)]


def _sort(vector):
    assert len(vector.shape) == 1
    assert vector.dtype.is_int()
    return tl.tensor(interpreter.TensorHandle(np.sort(vector.handle.data), vector.dtype), vector.type)


def _hasten():
    stock_launch, patched = interpreter.GridExecutor.__call__, set()

    def launch(self, *args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):  # masked lanes divide by zero
            return stock_launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        # The stock call patches the whole language anew, where once for each module in a launch is enough.
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch, call
    interpreter.ScanOps.generic_scan, tl.sort = _scan, _sort
    # Each integer operation is done again in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
