"""Warp votes and scattered access to shared memory, which Triton reaches only through PTX. `radix.py` uses them.

Every tensor here has one element for each thread of the program. An address counts bytes of shared memory.
"""

import triton
import triton.language as tl

# The mask of the lanes whose bit equals this lane's.
_SAME_BIT = tl.constexpr(
    "{ .reg .pred set; setp.ne.u32 set, $1, 0; vote.sync.ballot.b32 $0, set, -1; @!set not.b32 $0, $0; }"
)
_AND_OF_THREE = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0x80;")


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 16 .b8 space[{size}]; mov.u32 $0, space; }}"


@triton.jit
def allocate(SIZE: tl.constexpr) -> tl.tensor:
    """The address of SIZE bytes. A kernel may have 48 KiB in all."""
    return tl.inline_asm_elementwise(_declaration(SIZE), "=r", [], tl.int32, False, 1)


@triton.jit
def read_count(address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [address], tl.int32, False, 1)


@triton.jit
def read_pair(address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [address], tl.int64, False, 1)


@triton.jit
def read_words(address: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """1, 2 or 4 neighbouring words, in one instruction."""
    if COUNT == 1:
        words = (tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, False, 1),)
    elif COUNT == 2:
        words = tl.inline_asm_elementwise(
            "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r", [address], (tl.int32, tl.int32), False, 1
        )
    else:
        words = tl.inline_asm_elementwise(
            "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,r",
            [address],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            False,
            1,
        )
    return words


@triton.jit
def write_words(address: tl.tensor, words: tl.tuple) -> None:
    """1, 2 or 4 neighbouring words, in one instruction."""
    if len(words) == 1:
        tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [address, words[0]], tl.int32, False, 1)
    elif len(words) == 2:
        tl.inline_asm_elementwise(
            "st.shared.v2.b32 [$1], {$2, $3};", "=r,r,r,r", [address, words[0], words[1]], tl.int32, False, 1
        )
    else:
        tl.inline_asm_elementwise(
            "st.shared.v4.b32 [$1], {$2, $3, $4, $5};",
            "=r,r,r,r,r,r",
            [address, words[0], words[1], words[2], words[3]],
            tl.int32,
            False,
            1,
        )


@triton.jit
def write_pair(address: tl.tensor, pair: tl.tensor) -> None:
    tl.inline_asm_elementwise("st.shared.b64 [$1], $2;", "=r,r,l", [address, pair], tl.int32, False, 1)


@triton.jit
def add(address: tl.tensor, amount: tl.tensor) -> None:
    """Atomically, to a word."""
    tl.inline_asm_elementwise("red.shared.add.u32 [$1], $2;", "=r,r,r", [address, amount], tl.int32, False, 1)


@triton.jit
def _same_bit(digit: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_SAME_BIT, "=r,r", [digit & 1 << BIT], tl.int32, False, 1)


@triton.jit
def peers_of(digit: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A mask of the warp's lanes that hold the same digit. A vote for each bit beats `match.any`."""
    peers = _same_bit(digit, 0) if BITS % 2 else tl.full(digit.shape, -1, tl.int32)
    for bit in tl.static_range(BITS % 2, BITS, 2):
        masks = [peers, _same_bit(digit, bit), _same_bit(digit, bit + 1)]
        peers = tl.inline_asm_elementwise(_AND_OF_THREE, "=r,r,r,r", masks, tl.int32, True, 1)
    return peers


@triton.jit
def take_rank(counter: tl.tensor, peers: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Peers take the next numbers of their 16-bit counter, in the order of their lanes. The last one moves it on.

    The result is that number plus `tag`, whose low half is zero. Added elsewhere, they would be kept in two registers.
    """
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
        add.u32 lower, lower, $3;
        add.u32 $0, old, lower;
        add.u32 old, $0, 1;
        bar.warp.sync -1;
        @last st.shared.u16 [$1], old;
        bar.warp.sync -1;
        }""",
        "=&r,r,r,r",
        [counter, peers, tag],
        tl.int32,
        False,
        1,
    )
