"""Ways for a process to end with no exception. A `Worker` finds these by name, so tests can plant them in its work."""

import ctypes
import os


def segfault(*args, **kwargs):
    ctypes.string_at(0)


def abort(*args, **kwargs):
    os.write(2, b"LLVM ERROR: Cannot select\n")
    os.abort()
