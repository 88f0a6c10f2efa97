"""A device whose memory runs out at a chosen allocation."""

import contextlib
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from halfwide import _compat
from halfwide.dispatch import library, toolchain


def _storages(values):
    tensors = [value for value in values if torch.is_tensor(value) and not value.is_sparse]
    return {StorageWeakRef(storage): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, tensors)}


class ShortMemory(TorchDispatchMode):
    """Grants `count` allocations, and refuses all that follow. What torch's own kernels allocate inside is not seen."""

    def __init__(self, count=None):
        super().__init__()
        self.count = count
        self.granted = 0
        self.held = {}  # bytes, by storage
        self.peak = 0
        self.writes = set()  # for each write of torch's to older memory, how many allocations came before it
        self.refused = False
        self.needed_more = False  # the first refused allocation would have taken more memory than was held before

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        found = {} if func.is_view else _storages(result if isinstance(result, tuple | list) else [result])
        if func._schema.is_mutable:
            self.writes |= {self.granted for storage in found if storage not in self.held}
        elif found:
            given = _storages(args)
            if new := {storage: size for storage, size in found.items() if size and storage not in given}:
                self._grant(new)
        return result

    def _grant(self, new):
        self.held = {storage: size for storage, size in self.held.items() if not storage.expired()} | new
        total = sum(self.held.values())
        if self.granted == self.count:
            self.needed_more |= total > self.peak and not self.refused
            self.refused = True
            raise torch.OutOfMemoryError("no more memory is granted")
        self.granted += 1
        self.peak = max(self.peak, total)


@contextlib.contextmanager
def visible_allocations():
    """Plans that are made in this block allocate where `ShortMemory` sees it, and run as they do with no mode."""

    def allocate_on_gpu(shape, strides, dtype):
        return torch.empty(shape, dtype=dtype, device="cuda")

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(library, "count_dispatch_modes", int))
        patches.enter_context(mock.patch.object(_compat, "empty_on_gpu", allocate_on_gpu))
        if toolchain.interpreting():  # a kernel allocates nothing, but its interpreter does
            from triton.runtime.interpreter import GridExecutor

            stock_launch = GridExecutor.__call__

            def launch(*args, **kwargs):
                with _disable_current_modes():
                    return stock_launch(*args, **kwargs)

            patches.enter_context(mock.patch.object(GridExecutor, "__call__", launch))
        yield
