"""What the configs of all embedding ops share: the backend, the choice of sort, and grouping widths into launches."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from halfwide.embedding.layout import next_power_of_2
from halfwide.embedding.problem import Problem

NVIDIA = "nvidia"  # the backend that adds to `portable` the radix sort's PTX, PDL, and caps on registers
LOAD_BYTES = 16  # the most that a lane loads at once
TRANSACTION_BYTES = 128  # of global memory
WIDEST_NARROW = 512  # a wider row would not fit in one wave's registers beside its gradient and its moments
WIDE_THREADS = 256
# A GPU translates the addresses of host memory a page at a time, and remembers about this many bytes' worth of pages.
TRANSLATED_BYTES = 2**29
DIRECT_PROGRAMS = 1024  # in a launch that reads larger tables directly; more would push out each other's translations
MOST_SMALL = 2**16  # up to this many lookups, time goes to launches and latency and not to bandwidth

Tile = TypeVar("Tile")


@dataclass(frozen=True)
class Config:
    backend: str
    sort: str | None  # "merge", "radix" or "torch", if the op sorts the batch's keys


@dataclass(frozen=True)
class Group(Generic[Tile]):
    """Tiles that share a launch: one for each padded width."""

    threads: int
    tiles: tuple[Tile, ...]
    on_host: bool  # it serves the tables in host memory
    most_programs: int | None  # a larger grid takes several launches
    registers: int | None  # a cap for each thread, which only the nvidia backend applies

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.tiles))} in {self.threads} threads{' for host memory' * self.on_host}"


class Widths(NamedTuple):
    """The features that share a launch."""

    on_host: bool
    element_bytes: int  # of the tables or of their cache, whichever is wider
    features: dict[int, int]  # how many have each padded width

    @property
    def are_wide(self) -> bool:
        return max(self.features) > WIDEST_NARROW

    def group(self, problem: Problem, threads: int, tiles: Iterable[Tile], registers: int | None) -> Group[Tile]:
        most_programs = DIRECT_PROGRAMS if self.on_host and outgrow_translations(problem, "host") else None
        return Group(threads, tuple(tiles), self.on_host, most_programs, registers)


def widths_by_launch(problem: Problem) -> Iterator[Widths]:
    """Each side has a launch for its narrow rows, and another for its wide ones."""
    layout = problem.layout
    counts = collections.Counter(
        (layout.on_host[table], next_power_of_2(width))
        for table, width in zip(layout.features, layout.feature_widths, strict=True)
    )
    for on_host, is_wide in itertools.product((False, True), repeat=2):
        own = {d: n for (side, d), n in sorted(counts.items()) if (side, d > WIDEST_NARROW) == (on_host, is_wide)}
        if own:
            line_bytes = layout.cache.dtype.itemsize if on_host and layout.cache else 0
            yield Widths(on_host, max(problem.dtype.itemsize, line_bytes), own)


def wave_size(problem: Problem) -> int:
    """The interpreter has no waves, and gets the tiles of the narrower kind."""
    return problem.hardware.wave_size if problem.hardware.is_gpu else 32


def is_small(problem: Problem) -> bool:
    return problem.most_lookups <= MOST_SMALL


def outgrow_translations(problem: Problem, location: str) -> bool:
    """Whether the tables of this location span more pages than the GPU remembers."""
    tables = zip(problem.layout.tables, problem.layout.locations, strict=True)
    elements = sum(rows * width for (rows, width), own in tables if own == location)
    return elements * problem.dtype.itemsize > TRANSLATED_BYTES


def pick_sort(problem: Problem, backend: str) -> str:
    if problem.layout.key_dtype.itemsize > 4:  # our sorts hold a key and its position in 64 bits
        return "torch"
    return "merge" if is_small(problem) else "radix" if backend == NVIDIA else "torch"
