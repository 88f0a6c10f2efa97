"""Where the exponentials lie when only some are kept.

The classes are cut into chunks, and a kept chunk is a dense [tokens, width] matrix. The first chunks lie in the memory
that becomes the weight's gradient, the next in scratch, and the rest are computed again. Backward takes them in order.
A chunk that starts at class c lies at c * max(tokens, features) in the gradient: never before its own rows of that
gradient, and so never where an earlier chunk's wgrad has written.

A chunk that lies wholly past its own rows, or in scratch, can turn into dlogits where it is. So only the first few
chunks need a buffer for that, which may be narrow, and the recomputed ones take the scratch that has come free.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from halfwide.head import blocking
from halfwide.head.blocking import WIDEST_CHUNK, Sizes, align_up, slices
from halfwide.head.problem import ALIGN, GROUP, Problem, Request
from halfwide.head.steps import Panel, Saved, part


class Chunk(NamedTuple):
    classes: slice
    exp: Tensor | None = None  # as in a Panel, for all tokens
    max: Tensor | None = None
    dlogits: Tensor | None = None  # saved memory that can take them, in place of the pass's own buffer

    def of(self, block: Panel, rows: slice) -> Panel:
        """This chunk of a block."""
        panel = block.cut(self.classes)
        if self.exp is None or self.max is None:
            return panel
        return panel._replace(saved_exp=part(self.exp, rows), saved_max=part(self.max, rows))


def _matrix(memory: Tensor, start: int, rows: int, columns: int) -> Tensor:
    return memory.view(-1)[start : start + rows * columns].view(rows, columns)


def _in_gradient(sizes: Sizes, request: Request, width: int, widest: int) -> Iterator[tuple[slice, bool]]:
    """The classes of each chunk, and whether it lies past its own rows. The room for that grows with each chunk."""
    start, spacing = 0, max(sizes.tokens, sizes.features)
    while start < request.kept_in_gradient:
        room = min(start * spacing // sizes.features - start, widest) // GROUP * GROUP
        stop = min(start + max(width, room), request.kept_in_gradient)
        yield slice(start, stop), stop - start <= room
        start = stop


def _kept(sizes: Sizes, request: Request, saved: Saved, width: int, widest: int) -> list[Chunk]:
    """`width` is that of the pass's buffer, and `widest` that of a chunk that needs none, or 0."""
    tokens, first = sizes.tokens, request.kept_in_gradient
    in_scratch = [(classes, widest > 0) for classes in slices(request.kept_classes, widest or width, first)]
    found = []
    for classes, is_clear in [*_in_gradient(sizes, request, width, widest), *in_scratch]:
        start, columns = classes.start, align_up(classes.stop - classes.start)
        if start < first:
            (gradient,) = saved.more
            exp = _matrix(gradient, start * max(tokens, sizes.features), tokens, columns)
        else:
            exp = _matrix(saved.exp, (start - first) * tokens, tokens, columns)
        row_max = _matrix(saved.max, start // ALIGN * align_up(tokens), tokens, columns // ALIGN)  # on 16 bytes
        found.append(Chunk(classes, exp, row_max, exp if is_clear else None))
    return found


def _in_pieces(chunk: Chunk, width: int) -> Iterator[Chunk]:
    """That fit the pass's own buffer."""
    for classes in slices(chunk.classes.stop, width, chunk.classes.start):
        start, end = classes.start - chunk.classes.start, align_up(classes.stop) - chunk.classes.start
        exp = None if chunk.exp is None else chunk.exp[:, start:end]
        yield Chunk(classes, exp, None if chunk.max is None else chunk.max[:, start // ALIGN : end // ALIGN])


def chunks(problem: Problem, sizes: Sizes, request: Request, saved: Saved, in_place: bool = True) -> list[Chunk]:
    """All classes, in order. Both passes must lay them out alike, so this goes by what the forward pass knew."""
    held, units = blocking.held_bytes(sizes.tokens, request), problem.hardware.compute_units
    _, width = blocking.backward_blocks(sizes, request.max_scratch, held, False, units)
    widest = WIDEST_CHUNK if blocking.grows_chunks(problem.hardware) else 0
    found, freed = _kept(sizes, request, saved, width, widest), None
    if not in_place:
        found = [piece for chunk in found for piece in _in_pieces(chunk, width)]
    elif (most := min(request.kept_in_scratch, widest)) > max(width, 2 * GROUP):
        width = blocking.for_full_waves(most, (sizes.tokens, sizes.features), units)
        freed = _matrix(saved.exp, 0, sizes.tokens, width)
    return found + [Chunk(classes, dlogits=freed) for classes in slices(sizes.classes, width, request.kept_classes)]
