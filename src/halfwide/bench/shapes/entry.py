"""What each family of shapes hands over to be timed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

Run = Callable[[], object]


class Entry(NamedTuple):
    workload: str
    ours: Run  # by the default route
    peers: Mapping[str, Run]
    right: bool
    moved_bytes: float
    operations: float = 0
    many_kernels: bool = False
