"""Global memory, which is the launch's tensors and nothing else, and a workgroup's local data share (LDS).

An access is one address for each lane that takes part, and its data is an array of [lanes, bytes].
"""

import bisect
import ctypes
from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor

from tools.simulator.errors import Fault
from tools.simulator.races import AccessLog


def windows(memory: np.ndarray, size: int) -> np.ndarray:
    """A view whose row i is the `size` bytes from i on, so that one indexing moves the data of every lane."""
    return np.ndarray((max(len(memory) - size + 1, 0), size), memory.dtype, memory, strides=(1, 1))


def _extents(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The addresses from each tensor's first element to its last, in order, and merged where they overlap."""
    extents: list[tuple[int, int]] = []
    for tensor in sorted((tensor for tensor in tensors if tensor.numel()), key=Tensor.data_ptr):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        if extents and start < extents[-1][1]:
            start, end = extents[-1][0], max(end, extents.pop()[1])
        extents.append((start, end))
    return extents


class GlobalMemory:
    """Addresses are the host's own, so a table of `data_ptr()` values works. Stores can be undone."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)  # keeps their memory alive
        self._regions = {
            start: np.frombuffer((ctypes.c_uint8 * (end - start)).from_address(start), np.uint8)
            for start, end in _extents(self._tensors)
        }
        self._starts = list(self._regions)
        self._overwritten: list[tuple[np.ndarray, np.ndarray]] = []
        self.log = AccessLog("global memory")

    def _region(self, address: int, size: int) -> tuple[int, np.ndarray]:
        if index := bisect.bisect_right(self._starts, address):
            start = self._starts[index - 1]
            if address + size <= start + len(self._regions[start]):
                return start, self._regions[start]
        raise Fault(f"{size}-byte access at {address:#x} is outside every tensor")

    def _locate(self, addresses: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each tensor that an access reaches: its windows, the lanes that reach it, and their offsets."""
        lanes = np.arange(len(addresses))
        while len(lanes):
            start, region = self._region(int(addresses[lanes].min()), size)
            offsets = addresses[lanes] - start
            inside = offsets <= len(region) - size
            yield windows(region, size), lanes[inside], offsets[inside]
            lanes = lanes[~inside]

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        data = np.empty((len(addresses), size), np.uint8)
        for region, lanes, offsets in self._locate(addresses, size):
            data[lanes] = region[offsets]
        return data

    def read_scalar(self, address: int, size: int) -> bytes:
        """The compiler widens scalar loads and ignores the extra bytes, so only the first must be in a tensor."""
        start, region = self._region(address, 1)
        return region[address - start : address - start + size].tobytes().ljust(size, b"\xff")

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        self._overwritten.append((addresses, self.read(addresses, data.shape[1])))
        self._put(addresses, data)

    def _put(self, addresses: np.ndarray, data: np.ndarray) -> None:
        for region, lanes, offsets in self._locate(addresses, data.shape[1]):
            region[offsets] = data[lanes]

    def commit(self) -> None:
        self._overwritten.clear()

    def uncommitted(self) -> tuple[bytes, bytes]:
        """Which bytes were stored since the last commit, and what they hold now."""
        stored = [(starts[:, None] + np.arange(data.shape[1])).ravel() for starts, data in self._overwritten]
        addresses = np.unique(np.concatenate(stored or [np.empty(0, np.int64)]))
        return addresses.tobytes(), self.read(addresses, 1).tobytes()

    def roll_back(self) -> None:
        while self._overwritten:
            self._put(*self._overwritten.pop())


class LocalMemory:
    """The LDS. It starts with whatever the last workgroup left, for which `fill` stands in."""

    def __init__(self, size: int, fill: int) -> None:
        self.size = size
        self.log = AccessLog("LDS")
        self.first_unwritten_read: int | None = None
        self._bytes = np.full(size, fill, np.uint8)
        self._written = np.zeros(size, bool)

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        written = windows(self._written, size)[addresses]
        if self.first_unwritten_read is None and not written.all():
            self.first_unwritten_read = int(addresses[written.all(axis=1).argmin()])
        return windows(self._bytes, size)[addresses]

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        windows(self._bytes, data.shape[1])[addresses] = data
        windows(self._written, data.shape[1])[addresses] = True
