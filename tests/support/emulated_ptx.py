"""NumPy in place of the PTX in `embedding/kernels/ptx.py`, so that Triton's interpreter can run the radix sort.

The interpreter runs all of a program's threads in step, so this shows the arithmetic, and no race.
"""

import functools
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

LANES = 32
_SHARED_BYTES = 48 * 1024


def _data(tensor):
    return tensor.handle.data


def _like(tensor, data, dtype=tl.int32):
    data = data.astype(np.int64 if dtype == tl.int64 else np.int32)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(tensor.shape)))


class _SharedMemory:
    def __init__(self):
        self.bytes = np.full(_SHARED_BYTES, 0xAB, np.uint8)
        self.starts = {}  # by size, in which a kernel's allocations differ

    def _at(self, address, dtype):
        size = np.dtype(dtype).itemsize
        assert (address % size == 0).all()
        assert (address >= 0).all()
        return self.bytes.view(dtype), address // size

    def _read(self, address, dtype):
        elements, index = self._at(address, dtype)
        return elements[index]

    def _write(self, address, dtype, values):
        elements, index = self._at(address, dtype)
        elements[index] = values

    def allocate(self, size):
        size = int(size)
        start = self.starts.setdefault(size, sum(self.starts))
        assert start + size <= _SHARED_BYTES
        return start

    def read_count(self, address):
        return _like(address, self._read(_data(address), np.uint16))

    def read_pair(self, address):
        return _like(address, self._read(_data(address), np.int64), tl.int64)

    def read_words(self, address, count):
        assert (_data(address) % (4 * int(count)) == 0).all()
        return tuple(_like(address, self._read(_data(address) + 4 * word, np.int32)) for word in range(int(count)))

    def write_words(self, address, words):
        for word, values in enumerate(words):
            self._write(_data(address) + 4 * word, np.int32, _data(values))

    def write_pair(self, address, pair):
        self._write(_data(address), np.int64, _data(pair))

    def add(self, address, amount):
        np.add.at(*self._at(_data(address), np.int32), _data(amount))

    @staticmethod
    def peers_of(digit, bits):
        by_warp = (_data(digit) % 2 ** int(bits)).reshape(-1, LANES)
        return _like(digit, ((by_warp[:, :, None] == by_warp[:, None, :]) << np.arange(LANES)).sum(2).ravel())

    def take_rank(self, counter, peers, tag):
        lane = np.arange(len(_data(peers)))[:, None] % LANES
        is_peer = _data(peers)[:, None] >> np.arange(LANES) & 1
        ranks = self._read(_data(counter), np.uint16) + (is_peer * (np.arange(LANES) < lane)).sum(1)
        is_last = (is_peer * (np.arange(LANES) > lane)).sum(1) == 0
        self._write(_data(counter)[is_last], np.uint16, ranks[is_last] + 1)
        return _like(counter, ranks + _data(tag))


emulated_ptx = functools.partial(mock.patch, "halfwide.embedding.kernels.radix.ptx", new_callable=_SharedMemory)
