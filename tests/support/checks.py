"""Assertions that many tests share."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import halfwide as hw
from halfwide.testing.gemm import cases


@contextlib.contextmanager
def runs_on(route):
    """Fail unless the block makes at least one call, and all its calls take `route`."""
    with hw.trace() as calls:
        yield calls
    assert {call.route for call in calls} == {route}


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_case(case, device, route):
    """Run a case against float64, and see that it writes nothing but its output."""
    with runs_on(route):
        verdict = cases.verify(case, device)
    assert verdict.fault is None
    return verdict.calls[0]


def rand(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape).to(device, dtype)


def moved(tensor, strides, offset=0):
    """A copy with these strides, in a storage whose other pages are never touched and so cost the host nothing."""
    last = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    storage = torch.empty((last + 1) * tensor.element_size(), dtype=torch.uint8, device=tensor.device)
    return storage.view(tensor.dtype).as_strided(tensor.shape, strides, offset).copy_(tensor)


class TorchCalls(TorchDispatchMode):
    """Records every torch call with its result, including those made inside halfwide's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "halfwide":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, result))
        return result

    def largest_fp32_bytes(self):
        tensors = tree_leaves([result for _, _, result in self.calls])
        return max(t.untyped_storage().nbytes() for t in tensors if getattr(t, "dtype", None) == torch.float32)
