"""Cutting a pass into blocks of tokens and chunks of the vocabulary, so that its scratch stays within a bound."""

from halfwide.dispatch.launcher import ceil_div
from halfwide.head.problem import LINE, Problem

SCRATCH_BYTES = 448 * 2**20
_NARROWEST_CHUNK = 2048  # with fewer columns, adding each chunk into the tokens' gradient is bound by memory
_WIDEST_CHUNK = 2**15
_TILE = 128 * 256


def whole_lines(count: int) -> int:
    return ceil_div(count, LINE) * LINE


def pieces(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _even_blocks(tokens: int, most: int) -> list[slice]:
    count = ceil_div(tokens, max(LINE, most // LINE * LINE))
    return pieces(tokens, whole_lines(ceil_div(tokens, count))) if count else []


def forward_blocks(problem: Problem, tokens: int, scratch: int) -> list[slice]:
    """A token holds its packed hidden state, and up to five sums for each tile."""
    return _even_blocks(tokens, scratch // (2 * problem.weight.columns + 20 * ceil_div(problem.weight.rows, LINE) + 1))


def state_bytes(problem: Problem, is_scaled: bool) -> int:
    """In backward a token holds its packed hidden state, perhaps a scaled copy, and that state's gradient in FP32."""
    return (8 if is_scaled else 6) * problem.weight.columns


def backward_blocks(state: int, tokens: int, scratch: int) -> list[slice]:
    """Beside its `state_bytes`, a token holds a chunk of its logits' gradient."""
    token_bytes = state + 2 * _NARROWEST_CHUNK
    fits = tokens * token_bytes <= scratch
    return _even_blocks(tokens, whole_lines(tokens) if fits else scratch * 4 // 7 // token_bytes)


def backward_chunks(
    problem: Problem, state: int, block: int, columns: int, stages_weight: bool, scratch: int
) -> list[slice]:
    """As wide as the rest of the scratch allows. With `stages_weight`, a chunk's gradient is summed in FP32 there."""
    features, units = problem.weight.columns, problem.hardware.compute_units
    left = scratch - state * block
    left = min(left, scratch // 3) if problem.keeps else left  # the kept exponentials have spent enough
    most = min(_WIDEST_CHUNK, left // (2 * block + 4 * features * stages_weight))
    if columns <= most or most < 4 * LINE:
        return pieces(columns, max(LINE, whole_lines(columns) if columns <= most else most // LINE * LINE))

    def idle_share(width: int) -> float:
        """Of the last wave, in the two products whose count of tiles follows the width."""
        tiles = [ceil_div(width * other, _TILE) for other in (block, features)]
        return sum(-count % units / max(count, 1) for count in tiles)

    return pieces(columns, min(range(most // 256 * 256, most * 3 // 4 - 256, -256), key=idle_share))
