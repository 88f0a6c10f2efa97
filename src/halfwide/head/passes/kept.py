"""Where the exponentials lie when only some are kept.

The classes are cut into chunks, and a kept chunk is a dense [tokens, width] matrix. The first chunks lie in the memory
that becomes the weight's gradient, the next in scratch, and the rest are computed again. Backward takes them in order.
A chunk that starts at class c lies at c * max(tokens, features) in the gradient: never before its own rows of that
gradient, and so never where an earlier chunk's wgrad has written.
"""

from typing import NamedTuple

from torch import Tensor

from halfwide.head import blocking
from halfwide.head.blocking import Sizes, align_up, slices
from halfwide.head.problem import ALIGN, Problem, Request
from halfwide.head.steps import Panel, Saved, part


class Chunk(NamedTuple):
    classes: slice
    exp: Tensor | None = None  # as in a Panel, for all tokens
    max: Tensor | None = None

    def of(self, block: Panel, rows: slice) -> Panel:
        """This chunk of a block."""
        panel = block.cut(self.classes)
        if self.exp is None or self.max is None:
            return panel
        return panel._replace(saved_exp=part(self.exp, rows), saved_max=part(self.max, rows))


def _matrix(memory: Tensor, start: int, rows: int, columns: int) -> Tensor:
    return memory.view(-1)[start : start + rows * columns].view(rows, columns)


def chunks(problem: Problem, sizes: Sizes, request: Request, saved: Saved) -> list[Chunk]:
    """All classes, in order. Both passes must cut them alike, so this goes by what the forward pass knew."""
    tokens, in_gradient, kept = sizes.tokens, request.kept_in_gradient, request.kept_classes
    held = blocking.held_bytes(tokens, request)
    _, width = blocking.backward_blocks(sizes, request.max_scratch, held, False, problem.hardware.compute_units)
    found = []
    for classes in slices(in_gradient, width) + slices(kept, width, in_gradient):
        start, columns = classes.start, align_up(classes.stop - classes.start)
        if start < in_gradient:
            (gradient,) = saved.more
            exp = _matrix(gradient, start * max(tokens, sizes.features), tokens, columns)
        else:
            exp = _matrix(saved.exp, (start - in_gradient) * tokens, tokens, columns)
        row_max = _matrix(saved.max, start // ALIGN * align_up(tokens), tokens, columns // ALIGN)  # on 16 bytes
        found.append(Chunk(classes, exp, row_max))
    return found + [Chunk(classes) for classes in slices(sizes.classes, width, kept)]
