"""The reader of main loops, on assembly that is written by hand."""

import math

import pytest

pytest.importorskip("triton")

from tools.main_loops import measure, spills_in_main_loop
from tools.main_loops.assembly import Instruction, main_loop

MFMA = "v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]"
LOAD = "buffer_load_dwordx4 v[8:11], v12, s[0:3], 0 offen"
RELOAD = "buffer_load_dword v1, off, s[0:3], 0 ; 4-byte Folded Reload"


def block(label, *lines):
    return "\n".join([label, *(f"\t{line}" for line in lines)])


def kernel(*blocks):
    return "\n".join([block("; %bb.0:", "s_nop 0"), *blocks, ".Lfunc_end0:", "    .vgpr_count:     40"])


def loop(*lines):
    return block(".LBB0_1: ; =>This Inner Loop Header: Depth=1", *lines)


def measured(*lines, target="gfx942"):
    return measure(kernel(loop(*lines)), target)


@pytest.mark.parametrize(
    ("lines", "cover"),
    [
        ([LOAD, "s_waitcnt vmcnt(0)", MFMA, MFMA], 0),
        ([LOAD, MFMA, "s_waitcnt vmcnt(0) lgkmcnt(0)", MFMA, MFMA, MFMA], 0.25),
        ([LOAD, "s_waitcnt lgkmcnt(0)", MFMA, MFMA, "s_waitcnt vmcnt(0)"], 1),
        ([LOAD, MFMA, LOAD, MFMA, "s_waitcnt vmcnt(0)"], 0.5),  # the least covered load counts
        ([MFMA, "s_waitcnt vmcnt(0)", LOAD, MFMA], 1),  # its wait is in the next trip
        ([LOAD, MFMA, "s_waitcnt vmcnt(1)"], 2),  # one load always stays in flight
        ([LOAD, MFMA, "s_wait_loadcnt 0x0", MFMA], 0.5),
        ([LOAD, MFMA, "s_wait_loadcnt_dscnt 0x100", MFMA], 1.5),
    ],
)
def test_cover(lines, cover):
    assert measured(*lines).cover == cover


def test_a_loop_that_waits_for_no_load_passes_no_bar():
    assert math.isnan(measured(LOAD, MFMA).cover)


@pytest.mark.parametrize(
    ("line", "percent"),
    [
        ("ds_read_b128 v[0:3], v4", 200),
        ("ds_read2st64_b64 v[0:3], v4 offset1:8", 200),
        ("ds_read_b64_tr_b16 v[0:1], v4", 100),
        ("ds_write_b32 v4, v0", 50),
        ("ds_read_u16 v0, v4", 50),  # a whole bank all the same
        ("buffer_load_dwordx4 v12, s[0:3], 0 offen lds", 200),
        (LOAD, 0),
        ("ds_bpermute_b32 v0, v1, v2", 0),
    ],
)
def test_lds_share(line, percent):
    """On gfx942 four SIMDs finish one such MFMA every 4 clocks, in which LDS moves 8 bytes for each lane."""
    assert measured(line, MFMA).lds_percent == percent


def test_counts():
    found = measured(
        "s_barrier",
        "s_barrier_signal -1",
        "s_barrier_wait -1",
        "ds_load_u16_d16_hi v0, v4",
        "ds_load_b32 v0, v4",
        "global_load_lds_dwordx4 v[0:1], off",
        f"{LOAD} sc0 nt",
        LOAD,
        "v_add_u32_e32 v0, v0, v1",
        "s_setprio 1",
        MFMA,
    )
    assert (found.registers, found.multiplies, found.other_vector) == (40, 1, 1)
    assert (found.loads, found.async_copies, found.streaming_loads) == (3, 1, 1)
    assert (found.barriers, found.two_byte_lds, found.spills) == (2, 1, 0)
    assert found.ping_pong
    assert not measured(MFMA).ping_pong


def test_only_spills_inside_the_loop_count():
    after = block("; %bb.2:", RELOAD, "scratch_load_dword v1, off, off")
    assert spills_in_main_loop(kernel(loop(LOAD, MFMA), after)) == 0
    assert spills_in_main_loop(kernel(loop(RELOAD, "scratch_store_dword off, v1, off", MFMA), after)) == 2


def test_a_loop_has_the_blocks_that_lie_before_its_header():
    latch = block(".LBB0_3: ;   in Loop: Header=BB0_1 Depth=1", "s_barrier")
    assert main_loop(kernel(latch, loop(MFMA))) == [Instruction("s_barrier"), Instruction(MFMA)]


def test_the_main_loop_is_the_innermost_with_matrix_instructions():
    outer = block(".LBB0_4: ; =>This Loop Header: Depth=1", MFMA, MFMA)
    inner = block(".LBB0_5: ;   Parent Loop BB0_4 Depth=1\n ; =>  This Inner Loop Header: Depth=2", LOAD, MFMA)
    epilogue = loop(*["v_fma_f32 v0, v1, v2, v0"] * 9)
    assert main_loop(kernel(outer, inner, epilogue)) == [Instruction(LOAD), Instruction(MFMA)]


def test_without_matrix_instructions_fmas_are_the_work():
    fma = "v_fmac_f32_e32 v0, v1, v2"
    found = measured(LOAD, fma, "s_waitcnt vmcnt(0)", fma, target="gfx1030")
    assert (found.multiplies, found.cover) == (2, 0.5)


def test_a_kernel_without_a_main_loop_is_an_error():
    with pytest.raises(ValueError, match="no loop that multiplies"):
        main_loop(kernel(loop(LOAD)))
