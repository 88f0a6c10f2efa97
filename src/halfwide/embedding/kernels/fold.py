"""Adding up the partial sums of very hot rows in parallel, since `finish_rows` has one wave for each row."""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import Directory, follow
from halfwide.embedding.kernels.rows import table_of


@triton.jit(do_not_specialize=["lookups", "window", "entries", "tables", "no_key"])
def fold_partials(
    keys: tl.tensor,
    partials: tl.tensor,
    fields: tl.tensor,
    halt: tl.tensor,
    lookups: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    no_key: tl.tensor,
    COLUMNS: tl.constexpr,
    RULE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A *fold* is `RULE.fold` windows. If one run goes on in all of them, the first gets the sum of their sums."""
    follow(CHAINED)
    if halt is not None:
        if tl.load(halt) != 0:
            return
    first = (tl.program_id(0) + 1) * RULE.fold  # no run goes on into the first fold
    last = (first + RULE.fold - 1) * window + RULE.reach
    key = tl.load(keys + last, last < lookups, no_key)
    if (key < no_key) & (key == tl.load(keys + first * window - 1)):
        width = table_of(Directory(fields, entries), tables, key, RULE.vector).width
        sums, each = partials + 2 * first.to(tl.int64) * RULE.pitch, tl.arange(0, RULE.fold)[:, None].to(tl.int64)
        for done in range(0, width, COLUMNS):
            column = done + tl.arange(0, COLUMNS)[None, :]
            parts = tl.load(sums + 2 * each * RULE.pitch + column, column < width, 0.0)
            tl.store(sums + column, tl.sum(parts, 0, keep_dims=True), column < width)
