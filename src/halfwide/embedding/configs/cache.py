"""The launch sizes of `kernels/cache_admission.py` and `kernels/cache_transfers.py`."""

from dataclasses import dataclass

from halfwide.embedding.configs import common
from halfwide.embedding.layout import next_power_of_2
from halfwide.embedding.problem import Problem

SWEEPING_THREADS = 4096  # with four loads each, they keep the bus full


@dataclass(frozen=True)
class CacheConfig(common.Config):
    block_d: int  # the padded width of a line
    rows: int  # that a program transfers at a time
    threads: int
    evicting: int  # programs that empty lines
    sweeping: int  # programs that go through host memory
    writes_early: bool  # old dirty lines are written back before their eviction, if the sweep passes their page

    def __str__(self) -> str:
        sweep = f"{self.sweeping} programs sweep {self.rows}x{self.block_d} in {self.threads} threads"
        return f"{self.sort} sort; {sweep}{'; early writes' * self.writes_early}"


def for_cache(problem: Problem, backend: str) -> CacheConfig:
    cache = problem.layout.cache
    assert cache is not None
    block_d = next_power_of_2(problem.layout.line_width)
    # The sweep needs few threads, and each multiprocessor that it is on is lost to the GEMMs beside it.
    threads = 1024 if backend == common.NVIDIA and not common.is_small(problem) else common.WIDE_THREADS
    row_bytes = block_d * max(problem.dtype.itemsize, cache.dtype.itemsize)
    rows = max(1, min(threads // 4, 4 * common.LOAD_BYTES * threads // row_bytes))
    evicting = 2048 * problem.hardware.compute_units // threads
    sweeping = SWEEPING_THREADS // threads
    writes_early = common.outgrow_translations(problem, "cached")
    return CacheConfig(
        backend, common.pick_sort(problem, backend), block_d, rows, threads, evicting, sweeping, writes_early
    )
