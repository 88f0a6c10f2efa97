"""Assertions as they are made on ROCm, on the CPU."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfwide import _compat
from halfwide.dispatch import assertions


class Lagging(TorchDispatchMode):
    """A device that is behind the host: a copy that doesn't block arrives only with `catch_up`. No one may wait."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "this would wait for the device"
        if func is torch.ops.aten.copy_.default and args[2:] == (True,):
            self.copies.append((args[0], args[1].clone()))
            return args[0]
        return func(*args, **(kwargs or {}))

    def catch_up(self):
        for destination, source in self.copies:
            destination.copy_(source)
        self.copies.clear()


@contextlib.contextmanager
def as_on_rocm():
    """Tensors claim not to be on the CPU, where their values would be read at once."""
    with (
        mock.patch.multiple(assertions, DEFERRED=True, pending=[], _free_words=[]),
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(_compat, "assert_async", side_effect=AssertionError("this would abort the process")),
    ):
        yield
