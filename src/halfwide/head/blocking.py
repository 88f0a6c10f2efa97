"""Cutting a pass into blocks of tokens and chunks of the vocabulary, so that its scratch stays within a bound."""

from halfwide.dispatch.launcher import ceil_div
from halfwide.head.problem import ALIGN, Problem

SCRATCH_BYTES = 448 * 2**20
_NARROWEST_CHUNK = 2048  # with fewer classes, dgrad is bound by adding to its FP32 sums
_WIDEST_CHUNK = 2**15
_TILE_ELEMENTS = 128 * 256


def align_up(count: int) -> int:
    return ceil_div(count, ALIGN) * ALIGN


def slices(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _even_blocks(tokens: int, most: int) -> list[slice]:
    count = ceil_div(tokens, max(ALIGN, most // ALIGN * ALIGN))
    return slices(tokens, align_up(ceil_div(tokens, count)))


def forward_blocks(problem: Problem, tokens: int) -> list[slice]:
    """A token holds its packed hidden state, and up to five FP32 sums for each tile."""
    token_bytes = 2 * problem.weight.columns + 20 * ceil_div(problem.weight.rows, ALIGN) + 1
    return _even_blocks(tokens, SCRATCH_BYTES // token_bytes)


def backward_blocks(
    problem: Problem, tokens: int, classes: int, scales_hidden: bool, rounds_wgrad: bool
) -> tuple[list[slice], list[slice]]:
    """The blocks of tokens, and chunks of classes that are as wide as the rest of the scratch allows.

    A token holds its packed hidden state, a second copy if FP16 `scales_hidden`, that state's gradient in FP32, and a
    chunk of dlogits. If the pass `rounds_wgrad` to 16 bits, several blocks also need a chunk of that in FP32.
    """
    features = problem.weight.columns
    state_bytes = (8 if scales_hidden else 6) * features
    token_bytes = state_bytes + 2 * _NARROWEST_CHUNK
    fits = tokens * token_bytes <= SCRATCH_BYTES
    # With several blocks, their own state gets a little over half of the scratch, and wider chunks get the rest.
    blocks = _even_blocks(tokens, align_up(tokens) if fits else SCRATCH_BYTES * 4 // 7 // token_bytes)
    height = blocks[0].stop
    left = SCRATCH_BYTES - state_bytes * height
    if problem.flags.saves_exp:  # the saved exponentials already take much memory, so add little to the peak
        left = min(left, SCRATCH_BYTES // 3)
    most = min(_WIDEST_CHUNK, left // (2 * height + 4 * features * (rounds_wgrad and len(blocks) > 1)))
    if classes <= most or most < 4 * ALIGN:
        return blocks, slices(classes, max(ALIGN, align_up(classes) if classes <= most else most // ALIGN * ALIGN))

    def idle_share(width: int) -> float:
        """Of the last wave, in the GEMMs whose count of tiles follows the chunk's width: the logits, and wgrad."""
        tiles = [ceil_div(width * other, _TILE_ELEMENTS) for other in (height, features)]
        return sum(-count % problem.hardware.compute_units / max(count, 1) for count in tiles)

    # Give up as much as a quarter of the width for fuller waves.
    return blocks, slices(classes, min(range(most // 256 * 256, most * 3 // 4 - 256, -256), key=idle_share))
