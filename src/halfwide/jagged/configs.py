"""The kernels' tiles and limits. None follows the batch's size, so a plan's kernels serve every batch."""

from dataclasses import dataclass

THREADS = 256
LEVEL_BITS = 5  # a step of the search for a segment picks among 2^5
MOST_SPANS = 1024  # each program adds up the sums of the spans before its own
MOST_REREAD = 2**16  # up to this many lengths, that is cheaper from the lengths themselves than with a second launch
COPIED_BYTES = 2**14  # by one program
GATHERED_ROWS = 16  # by one program

# Positions are 32-bit, and a last span may reach past the end.
MOST_VALUES = 2**31 - 2**22
MOST_LENGTHS = 2**30
MOST_BUCKETS = 256  # the time to rank a tile grows with the buckets, where that of torch's sort doesn't


@dataclass(frozen=True)
class Config:
    """What a program takes at a time."""

    backend: str = "portable"
    lengths: int = 4096
    values: int = 1024
    columns: int = 256
