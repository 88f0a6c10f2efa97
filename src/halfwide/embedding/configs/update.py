"""The tiles and the sorted blocks of `kernels/update.py` and `kernels/hot_rows.py`."""

from dataclasses import dataclass

from halfwide.dispatch.launcher import ceil_div
from halfwide.embedding.configs import common
from halfwide.embedding.configs.common import LOAD_BYTES, TRANSACTION_BYTES, Config, Group, Widths
from halfwide.embedding.optimizers import ELEMENT, MOMENTS
from halfwide.embedding.problem import Problem

MAX_BLOCK = 128  # sorted lookups in one program, with its reach
SUPERBLOCK = 32
MOST_STRETCH = 1.25  # of the elements that a lane holds of a row
# If a table's this many lookups are all of one row, one program adds their partial sums in about the time of a launch.
MOST_FOR_ONE_LEVEL = 2**13


@dataclass(frozen=True)
class RowTile:
    block_d: int  # the padded width
    lanes: int  # that share a row
    rows: int
    unroll: int  # gradients of each row that are in flight together
    vector: int  # neighbouring elements in one lane
    width: int  # of the widest table that it serves

    @property
    def chunks(self) -> int:
        """A lane's vectors that can hold a part of a row. The compiler drops the rest of `block_d`."""
        return ceil_div(self.width, self.lanes * self.vector)

    def __str__(self) -> str:
        return f"{self.rows}x{self.unroll}x{self.chunks * self.lanes * self.vector}"


@dataclass(frozen=True)
class UpdateConfig(Config):
    groups: tuple[Group[RowTile], ...]
    block_size: int  # sorted lookups in one program
    reach: int  # how many more it takes, so as not to cut a segment
    superblock: int  # blocks whose partial sums the second-level reduction adds; 1 leaves that kernel out

    def __str__(self) -> str:
        second_level = f", superblocks of {self.superblock}" * (self.superblock > 1)
        return f"{'; '.join(map(str, self.groups))}; sorted blocks of {self.block_size}{second_level}"


def _group(problem: Problem, widths: Widths) -> Group[RowTile]:
    layout, gradient_bytes = problem.layout, problem.layout.out_dtype.itemsize
    has_full_moment = ELEMENT in MOMENTS[problem.rule or "gradient"]
    per_lane = 8 if has_full_moment or layout.vector < 4 else 16  # elements of a row
    # Tables, lines, gradient and moments must agree on which lane holds what, so the widest type sets the vector.
    vector = min(layout.vector, LOAD_BYTES // max(widths.element_bytes, gradient_bytes, 4 if has_full_moment else 2))
    threads = common.wave_size(problem)
    if widths.are_wide:  # one row to a program: waves with different rows would wait for each other at every barrier
        threads = common.WIDE_THREADS if per_lane == 8 else max(widths.features) // per_lane

    def tile(block_d: int) -> RowTile:
        lanes = min(threads, block_d // vector, max(block_d // per_lane, TRANSACTION_BYTES // LOAD_BYTES))
        widest = max(width for width in layout.widths if width <= block_d)
        may_narrow = not widths.are_wide and lanes > TRANSACTION_BYTES // LOAD_BYTES
        if may_narrow and 2 * widest <= MOST_STRETCH * lanes * per_lane:
            lanes //= 2  # twice the rows, each of which is a little more for a lane
        width = ceil_div(widest, lanes * vector) * lanes * vector
        return RowTile(block_d, lanes, threads // lanes, unroll=4 // gradient_bytes, vector=vector, width=width)

    # Left alone, NVIDIA's compiler takes twice the registers for several widths, and so halves the waves in flight.
    return widths.group(problem, threads, map(tile, widths.features), registers=None if has_full_moment else 80)


def for_update(problem: Problem, backend: str) -> UpdateConfig:
    layout = problem.layout
    groups = tuple(_group(problem, widths) for widths in common.widths_by_launch(problem))
    # Short blocks spread a small batch over the device, and keep few tables' gradients in L2 at a time. But each needs
    # scratch for two partial sums of the widest row.
    has_small_gradients = layout.columns[-1] * layout.out_dtype.itemsize <= 256 * len(layout.features)  # bytes
    longest = MAX_BLOCK if has_small_gradients or layout.widths[-1] > common.WIDEST_NARROW else MAX_BLOCK // 2
    # With its reach, a block is a power of two long: the kernel lists its segments in one tile of that size.
    padded_size, reach = (32, 8) if common.is_small(problem) else (longest, 16)
    block_size = padded_size - reach
    has_two_levels = problem.most_lookups > min(common.MOST_SMALL, MOST_FOR_ONE_LEVEL * len(layout.tables))
    return UpdateConfig(backend, None, groups, block_size, reach, superblock=SUPERBLOCK if has_two_levels else 1)
