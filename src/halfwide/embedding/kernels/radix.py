"""A stable radix sort of a large batch's keys [count], for NVIDIA GPUs. It gives the sorted keys and their positions.

Unlike `torch.sort` it passes over only the bits that keys have, nine at a time from the lowest. Each key travels above
its position in one int64, a *pair*. A pass is the classic reduce-then-scan, so no program ever waits for another:

    count_digits     one program counts the digits of one tile of ITEMS * THREADS pairs
    scan_counts      one program sums a few digits' counts over the tiles
    scatter_digits   one program moves a tile's pairs to their places

Pairs are ranked by warp votes, as in CUB's match-based radix rank. Votes and scattered access to shared memory are what
Triton reaches only through PTX. Tensors have one element for each thread, and tuples of them are arrays in registers.
"""

import triton
import triton.language as tl

from halfwide.embedding.kernels.common import pdl_wait

BITS = tl.constexpr(9)
DIGITS = tl.constexpr(512)
THREADS = tl.constexpr(256)  # each looks after two digits, whose 16-bit counts share a word
WARPS = tl.constexpr(8)
# The mask of the lanes whose bit equals this lane's.
_SAME_BIT = tl.constexpr(
    "{ .reg .pred set; setp.ne.u32 set, $1, 0; vote.sync.ballot.b32 $0, set, -1; @!set not.b32 $0, $0; }"
)


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 16 .b8 space[{size}]; mov.u32 $0, space; }}"


@triton.jit
def _shared(SIZE: tl.constexpr) -> tl.tensor:
    """The address of SIZE bytes of shared memory."""
    return tl.inline_asm_elementwise(_declaration(SIZE), "=r", [], tl.int32, False, 1)


@triton.jit
def _read(address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, False, 1)


@triton.jit
def _read_count(address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [address], tl.int32, False, 1)


@triton.jit
def _read_pair(address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [address], tl.int64, False, 1)


@triton.jit
def _write(address: tl.tensor, word: tl.tensor) -> None:
    tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [address, word], tl.int32, False, 1)


@triton.jit
def _write_pair(address: tl.tensor, pair: tl.tensor) -> None:
    tl.inline_asm_elementwise("st.shared.b64 [$1], $2;", "=r,r,l", [address, pair], tl.int32, False, 1)


@triton.jit
def _increment(address: tl.tensor) -> None:
    tl.inline_asm_elementwise("red.shared.add.u32 [$1], 1;", "=r,r", [address], tl.int32, False, 1)


@triton.jit
def _peers(digit: tl.tensor) -> tl.tensor:
    """A mask of the warp's lanes that hold the same digit. A vote for each bit beats `match.any`."""
    peers = tl.full(digit.shape, -1, tl.int32)
    for bit in tl.static_range(BITS):
        peers &= tl.inline_asm_elementwise(_SAME_BIT, "=r,r", [digit >> bit & 1], tl.int32, False, 1)
    return peers


@triton.jit
def _take_rank(counter: tl.tensor, peers: tl.tensor) -> tl.tensor:
    """Peers take the next numbers of their 16-bit counter, in the order of their lanes. The last one moves it on."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 old, lower, higher;
        .reg .pred last;
        ld.shared.u16 old, [$1];
        mov.u32 lower, %lanemask_lt;
        mov.u32 higher, %lanemask_gt;
        and.b32 lower, lower, $2;
        and.b32 higher, higher, $2;
        setp.eq.u32 last, higher, 0;
        popc.b32 lower, lower;
        add.u32 $0, old, lower;
        add.u32 old, $0, 1;
        bar.warp.sync -1;
        @last st.shared.u16 [$1], old;
        bar.warp.sync -1;
        }""",
        "=&r,r,r",
        [counter, peers],
        tl.int32,
        False,
        1,
    )


@triton.jit
def _load_pair(pairs: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A key above its position. The first pass gets bare keys. Padding has the largest key there is."""
    if pairs.dtype.element_ty == tl.int32:
        pair = tl.load(pairs + at, at < count, 2**31 - 1).to(tl.int64) << 32 | at.to(tl.uint32)
    else:
        pair = tl.load(pairs + at, at < count, 2**63 - 1)
    return pair


@triton.jit
def _digit(pair: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (pair >> 32).to(tl.int32) >> shift & DIGITS - 1


@triton.jit(do_not_specialize=["count", "shift"])
def count_digits(
    pairs: tl.tensor, counts: tl.tensor, count: tl.tensor, shift: tl.tensor, ITEMS: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """`counts` is [tiles, DIGITS]. Padding counts too: it only adds to the very end of the order."""
    pdl_wait(USE_PDL)
    thread = tl.arange(0, THREADS)
    histogram = _shared(4 * DIGITS)
    loaded = ()
    for item in tl.static_range(ITEMS):
        loaded += (_load_pair(pairs, (tl.program_id(0) * ITEMS + item) * THREADS + thread, count),)
    for half in tl.static_range(2):
        _write(histogram + 4 * (half * THREADS + thread), tl.zeros_like(thread))
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        _increment(histogram + 4 * _digit(loaded[item], shift))
    tl.debug_barrier()
    for half in tl.static_range(2):
        digit = half * THREADS + thread
        tl.store(counts + tl.program_id(0) * DIGITS + digit, _read(histogram + 4 * digit))


@triton.jit(do_not_specialize=["tiles"])
def scan_counts(
    counts: tl.tensor, tiles: tl.tensor, TILES: tl.constexpr, COLUMNS: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Replace each count by the sum of those in earlier tiles, and add a row of totals.

    That row also carries the sums from one trip to the next, which saves a reduction across warps.
    """
    pdl_wait(USE_PDL)
    digit = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.arange(0, TILES)[:, None]
    totals = tl.broadcast_to(counts + tiles * DIGITS + digit, (TILES, COLUMNS))
    for first in range(0, tiles, TILES):
        tile = first + row
        own = tl.load(counts + tile * DIGITS + digit, tile < tiles, 0)
        through = tl.load(totals, first > 0, 0) + tl.cumsum(own, 0)
        tl.store(counts + tile * DIGITS + digit, through - own, tile < tiles)
        tl.debug_barrier()  # every thread has loaded the totals
        tl.store(totals, through, row == TILES - 1)
        tl.debug_barrier()  # the next trip loads what one thread has stored


@triton.jit(do_not_specialize=["count", "shift"])
def scatter_digits(
    pairs: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    out_keys: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    ITEMS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Order a tile in shared memory first, so that each digit leaves as neighbouring stores.

    The last pass is given `out_keys`, and writes bare positions to `out`.
    """
    pdl_wait(USE_PDL)
    thread = tl.arange(0, THREADS)
    first = tl.program_id(0) * ITEMS * THREADS
    counters = _shared(2 * WARPS * DIGITS)  # uint16 [WARPS, DIGITS]
    moves = _shared(4 * DIGITS)  # int32 [DIGITS]: a pair's place in the output, less its place in the ordered tile
    ordered = _shared(8 * ITEMS * THREADS)  # the tile's pairs
    own_counters = counters + thread // 32 * (2 * DIGITS)
    held, ranks = (), ()
    for item in tl.static_range(ITEMS):  # a warp takes one stretch of the tile, so its ranks pdl_wait the positions
        held += (_load_pair(pairs, first + (thread // 32 * ITEMS + item) * 32 + thread % 32, count),)
    earlier = counts + tl.program_id(0) * DIGITS + 2 * thread
    totals = counts + tl.num_programs(0) * DIGITS + 2 * thread
    even_total, odd_total = tl.load(totals), tl.load(totals + 1)
    even_earlier, odd_earlier = tl.load(earlier), tl.load(earlier + 1)
    for warp in tl.static_range(WARPS):
        _write(counters + 4 * (warp * THREADS + thread), tl.zeros_like(thread))
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        digit = _digit(held[item], shift)
        ranks += (_take_rank(own_counters + 2 * digit, _peers(digit)),)
    tl.debug_barrier()

    # Turn each warp's counts into its first places in the tile, and find how far each digit moves on leaving it.
    both = tl.zeros_like(thread)
    before = ()
    for warp in tl.static_range(WARPS):
        before += (both,)
        both += _read(counters + 4 * (warp * THREADS + thread))
    even, odd = both & 0xFFFF, both >> 16
    sizes = (even_total + odd_total).to(tl.int64) << 32 | (even + odd)  # one scan serves the batch and the tile
    starts = tl.cumsum(sizes) - sizes
    start, overall = starts.to(tl.int32), (starts >> 32).to(tl.int32)
    for warp in tl.static_range(WARPS):
        _write(counters + 4 * (warp * THREADS + thread), before[warp] + (start | (start + even) << 16))
    _write(moves + 8 * thread, overall + even_earlier - start)
    _write(moves + 8 * thread + 4, overall + even_total + odd_earlier - start - even)
    tl.debug_barrier()

    for item in tl.static_range(ITEMS):
        _write_pair(ordered + 8 * (_read_count(own_counters + 2 * _digit(held[item], shift)) + ranks[item]), held[item])
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        place = item * THREADS + thread
        pair = _read_pair(ordered + 8 * place)
        target = place + _read(moves + 4 * _digit(pair, shift))
        real = first + place < count
        if out_keys is None:
            tl.store(out + target, pair, real)
        else:
            tl.store(out_keys + target, pair >> 32, real)
            tl.store(out + target, pair.to(tl.int32), real)
