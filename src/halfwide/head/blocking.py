"""What a pass holds in memory, and cutting it into blocks of tokens and chunks of the vocabulary that fit a bound.

The counts of bytes take symbolic sizes, since a compiler picks its schedule by them.
"""

import functools
from typing import NamedTuple

import torch

from halfwide.dispatch.launcher import ceil_div
from halfwide.hardware import Hardware
from halfwide.head.problem import ALIGN, DEFAULT_SCRATCH, GROUP, SAMPLE, TOP, Operands, Request

_NARROWEST_CHUNK = 2048  # with fewer classes, dgrad is bound by adding to its FP32 sums
WIDEST_CHUNK = 2**15
_TILE_ELEMENTS = 128 * 256
_FEWEST_STORED_ROWS = 16
_NARROWEST_SCAN = 8192  # classes
_MOST_SCANNED_TOP = 256

# The threads that search one row of stored logits, and how many logits each may set aside.
SEARCH_LANES = 512
MAX_SPILL_DEPTH = 64


class Sizes(NamedTuple):
    tokens: int
    classes: int
    features: int
    scales_hidden: bool  # in FP16, wgrad takes a scaled copy of the hidden states

    @classmethod
    def of(cls, operands: Operands, request: Request) -> "Sizes":
        tokens, features = operands.hidden.shape
        return cls(tokens, request.classes, features, request.trains_weight and operands.hidden.dtype == torch.float16)

    @property
    def forward_bytes(self) -> int:
        """For a token: its packed hidden state, and up to five FP32 sums for each tile."""
        return 2 * self.features + 20 * ceil_div(self.classes, ALIGN) + 1

    @property
    def state_bytes(self) -> int:
        """For a token in the backward pass: its packed hidden state, any copy, and its gradient in FP32."""
        return (8 if self.scales_hidden else 6) * self.features

    @property
    def backward_bytes(self) -> int:
        """Those, and a token's row of the narrowest chunk of dlogits that is still fast."""
        return self.state_bytes + 2 * min(_NARROWEST_CHUNK, align_up(self.classes))


def align_up(count: int) -> int:
    return ceil_div(count, ALIGN) * ALIGN


def slices(count: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, count)) for first in range(start, count, step)]


def even_blocks(tokens: int, most: int, multiple: int = ALIGN) -> list[slice]:
    count = ceil_div(tokens, max(multiple, most // multiple * multiple))
    return slices(tokens, ceil_div(ceil_div(tokens, count), multiple) * multiple)


def exp_bytes(classes: int) -> int:
    """For a token: its exponentials in 16 bits, and an FP32 maximum for each ALIGN of them."""
    return ceil_div(classes, ALIGN) * (2 * ALIGN + 4)


def held_bytes(tokens: int, request: Request) -> int:
    """The scratch that kept exponentials take from the forward pass until backward."""
    if request.saves_exp:
        return tokens * exp_bytes(request.classes)
    maxima = align_up(tokens) * ceil_div(request.kept_classes, ALIGN)
    return 2 * tokens * align_up(request.kept_in_scratch) + 4 * maxima


def grows_chunks(hardware: Hardware) -> bool:
    """Whether kept chunks start narrow, and turn into dlogits in place: see `passes.kept`.

    A narrow chunk would not fill a large AMD card, whose GEMMs also lose their buffer loads in a gradient over 2 GiB.
    """
    return hardware.vendor != "amd"


def _check_fits(least: int, sizes: Sizes, request: Request) -> None:
    """Refuse a bound under the forward pass's `least`, or under backward's smallest block and chunk.

    The default is never refused. A head that is too large for it takes the least that it can.
    """
    if request.trained:
        wgrad_sums = 4 * ALIGN * sizes.features if "weight" in request.trained and sizes.tokens > ALIGN else 0
        least = max(least, min(sizes.tokens, ALIGN) * (sizes.state_bytes + 2 * ALIGN) + wgrad_sums)
    if request.max_scratch < min(least, DEFAULT_SCRATCH):
        raise ValueError(f"max_scratch must be at least {least} bytes for this call, got {request.max_scratch}")


def check_max_scratch(sizes: Sizes, request: Request) -> None:
    _check_fits(min(sizes.tokens, ALIGN) * sizes.forward_bytes, sizes, request)


def forward_blocks(sizes: Sizes, request: Request) -> list[slice]:
    spare = request.max_scratch - held_bytes(sizes.tokens, request)
    has_room = spare >= min(sizes.tokens, ALIGN) * sizes.forward_bytes  # `recompute=False` may hold more than the bound
    most = (spare if has_room else request.max_scratch) // sizes.forward_bytes
    return [slice(0, sizes.tokens)] if sizes.tokens <= most else even_blocks(sizes.tokens, most)


def for_full_waves(most: int, other_sides: tuple[int, ...], compute_units: int) -> int:
    """A chunk's width, for GEMMs with these other sides. It gives up as much as a quarter for fuller last waves."""

    def idle_share(width: int) -> float:
        tiles = [ceil_div(width * other, _TILE_ELEMENTS) for other in other_sides]
        return sum(-count % compute_units / max(count, 1) for count in tiles)

    return min(range(most // GROUP * GROUP, most * 3 // 4 - GROUP, -GROUP), key=idle_share)


@functools.lru_cache(maxsize=32)
def backward_blocks(
    sizes: Sizes, scratch: int, held: int, rounds_wgrad: bool, compute_units: int
) -> tuple[list[slice], int]:
    """The blocks of tokens, and the width of a chunk, which takes what the blocks and the `held` bytes leave.

    If the pass `rounds_wgrad` to 16 bits, several blocks also need a chunk of that gradient in FP32.
    """
    tokens, classes, features, _ = sizes
    needed = tokens * sizes.backward_bytes
    # With several blocks, their own state gets a little over half of the scratch, and wider chunks get the rest.
    blocks = even_blocks(tokens, align_up(tokens) if needed <= scratch else scratch * 4 // 7 // sizes.backward_bytes)
    height = blocks[0].stop
    left = scratch - sizes.state_bytes * height
    if needed + held <= scratch:
        left -= held
    elif held:  # `recompute=False` has passed the bound, so add little more to the peak
        left = min(left, scratch // 3)
    most = min(WIDEST_CHUNK, left // (2 * height + 4 * features * (rounds_wgrad and len(blocks) > 1)))
    if align_up(classes) <= most:
        return blocks, align_up(classes)
    if most < 2 * GROUP:
        return blocks, max(ALIGN, most // ALIGN * ALIGN)
    return blocks, for_full_waves(most, (height, features), compute_units)  # of the logits, and of wgrad


def spill_depth(classes: int) -> int:
    """How many logits each lane of a search may set aside. They add at most a quarter to the row."""
    return min(MAX_SPILL_DEPTH, classes // (4 * SEARCH_LANES))


def stored_width(classes: int) -> int:
    """Of a row of stored logits: whole groups of classes, and then the lanes' spills."""
    return ceil_div(classes, GROUP) * GROUP + spill_depth(classes) * SEARCH_LANES


def _blocks_within(tokens: int, most: int) -> list[slice]:
    if tokens <= most:
        return [slice(0, tokens)]
    return even_blocks(tokens, most, ALIGN if most >= ALIGN else _FEWEST_STORED_ROWS)


def stored_bytes(sizes: Sizes, copies: int = 1) -> int:
    """A token holds `copies` of its row of FP32 logits, and two words for each group."""
    return sizes.forward_bytes + 4 * copies * stored_width(sizes.classes) + 8 * ceil_div(sizes.classes, GROUP)


def stored_blocks(sizes: Sizes, request: Request, copies: int = 1) -> list[slice]:
    _check_fits(min(sizes.tokens, _FEWEST_STORED_ROWS) * stored_bytes(sizes, copies), sizes, request)
    return _blocks_within(sizes.tokens, request.max_scratch // stored_bytes(sizes, copies))


def scans(sizes: Sizes, request: Request) -> bool:
    """Whether a task takes its logits in chunks. Whole rows are faster for a top-k that is large, or of one block."""
    if request.task != TOP:
        return request.task != SAMPLE
    return request.top <= _MOST_SCANNED_TOP and sizes.tokens * stored_bytes(sizes) > request.max_scratch


def scanned_blocks(sizes: Sizes, request: Request, compute_units: int) -> tuple[list[slice], int]:
    """The blocks of tokens, and the width of a chunk of FP32 logits. Tall blocks read the weight seldom."""
    groups = ceil_div(sizes.classes, GROUP)
    # A token holds its packed hidden state, a floor for each group, and two sums for each tile.
    token_bytes, group_bytes = 2 * sizes.features + 20 * groups, 4 * GROUP
    _check_fits(min(sizes.tokens, _FEWEST_STORED_ROWS) * (token_bytes + group_bytes), sizes, request)
    most = request.max_scratch // (token_bytes + min(groups, _NARROWEST_SCAN // GROUP) * group_bytes)
    blocks = _blocks_within(sizes.tokens, most)
    widest = max(1, (request.max_scratch // blocks[0].stop - token_bytes) // group_bytes)
    if groups <= widest or widest == 1:
        return blocks, min(groups, widest) * GROUP
    return blocks, for_full_waves(widest * GROUP, (blocks[0].stop,), compute_units)
