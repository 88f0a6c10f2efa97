"""Single instructions, against values worked out from their definitions in AMD's instruction sets."""

import math
import struct

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tools.simulator import Fault, Unsupported
from tools.simulator.assembly import Target, parse_operand
from tools.simulator.instructions import decode_program
from tools.simulator.memory import GlobalMemory, LocalMemory
from tools.simulator.wave import JUNK, Wave
from tools.simulator.workgroup import run_workgroup

pytestmark = pytest.mark.simulator

CDNA, RDNA2, RDNA3, RDNA4 = Target("gfx950", 64), Target("gfx1030", 32), Target("gfx1100", 32), Target("gfx1201", 32)
LANE = np.arange(64)
ALL = 0xFFFFFFFF


def bits(value):
    return struct.unpack("<I", struct.pack("<f", value))[0] if isinstance(value, float) else value % 2**32


def run(text, target=CDNA, tensors=(), waves=1, **registers):
    """Run instructions, separated by " / ", and return the last wave. Each wave has its number in s100.

    A vector register is given one value, an array of them, or {lane: value} with zero in the other lanes.
    """
    memory, started = GlobalMemory(tensors), []

    def start_waves(lds_fill):
        lds = LocalMemory(2048, lds_fill)
        started[:] = [Wave(number, target.lanes, memory, lds, 16) for number in range(waves)]
        for wave in started:
            for name, value in (registers | {"s100": wave.number}).items():
                assign(wave, name, value)
        return list(started)

    with np.errstate(all="ignore"):
        run_workgroup(decode_program(text.replace(" / ", "\n") + "\ns_endpgm", target), start_waves)
    return started[-1]


def assign(wave, name, value):
    if name == "scc":
        wave.scc = value
    elif (register := parse_operand(name)).kind == "scalar":
        wave.write_scalar(register.index, register.count, bits(value) if register.count == 1 else value)
    elif isinstance(value, dict):
        wave.vectors[4 * register.index, "u32"][:] = [bits(value.get(lane, 0)) for lane in range(wave.lanes)]
    else:
        wave.vectors[4 * register.index, "u32"][:] = value[: wave.lanes] if np.ndim(value) else bits(value)


def expect(wave, **registers):
    """A vector register has one value in all lanes, or those of {lane: value}."""
    for name, value in registers.items():
        if name == "scc":
            assert wave.scc == value
        elif (register := parse_operand(name)).kind == "scalar":
            assert wave.read_scalar(register.index, register.count) == (bits(value) if register.count == 1 else value)
        else:
            lanes = value if isinstance(value, dict) else dict.fromkeys(range(wave.lanes), value)
            held = wave.vectors[4 * register.index, "u32"]
            assert {lane: held[lane] for lane in lanes} == {lane: bits(wanted) for lane, wanted in lanes.items()}, name


SCALAR = [
    (CDNA, "s_add_u32 s0, s1, 2", {"s1": ALL}, {"s0": 1, "scc": True}),
    (CDNA, "s_add_i32 s0, s1, 2", {"s1": ALL, "scc": True}, {"s0": 1, "scc": False}),
    (RDNA4, "s_add_co_i32 s0, s1, 1", {"s1": 0x7FFFFFFF}, {"s0": 0x80000000, "scc": True}),
    (CDNA, "s_sub_u32 s0, 1, 2 / s_subb_u32 s1, 5, 0", {}, {"s0": ALL, "s1": 4, "scc": False}),
    (RDNA4, "s_add_nc_u64 s[0:1], s[2:3], 1", {"s2": ALL, "s3": 0, "scc": True}, {"s0": 0, "s1": 1, "scc": True}),
    (CDNA, "s_mul_hi_u32 s0, -1, 2 / s_mul_hi_i32 s1, -1, 2", {}, {"s0": 1, "s1": -1}),
    (CDNA, "s_ashr_i32 s0, -16, 2 / s_lshr_b32 s1, -16, 34", {}, {"s0": -4, "s1": 0x3FFFFFFC}),
    (CDNA, "s_lshl_b32 s0, 2, 31", {"scc": True}, {"s0": 0, "scc": False}),
    (CDNA, "s_lshl_b64 s[0:1], 3, 31", {}, {"s0": 0x80000000, "s1": 1, "scc": True}),
    (CDNA, "s_bfe_u32 s0, s2, 0x40008 / s_bfe_i32 s1, s2, 0x40008", {"s2": 0x1A00}, {"s0": 10, "s1": -6}),
    (CDNA, "s_movk_i32 s0, 0xff00 / s_addk_i32 s0, 0x10", {}, {"s0": -240}),
    (CDNA, "s_cmp_lt_i32 -1, 0 / s_cselect_b32 s0, 7, 9 / s_cmp_lt_u32 -1, 0", {}, {"s0": 7, "scc": False}),
    (
        CDNA,
        "s_cmpk_lt_u32 s0, 0x8000 / s_cselect_b32 s1, 7, 9 / s_cmpk_lt_i32 s0, 0x8000",
        {"s0": 1},
        {"s1": 7, "scc": False},
    ),
    (CDNA, "s_bitcmp1_b32 8, 3", {}, {"scc": True}),
    (CDNA, "s_ff1_i32_b32 s0, 40 / s_flbit_i32_b32 s1, 40 / s_brev_b32 s2, 1", {}, {"s0": 3, "s1": 26, "s2": 2**31}),
    (
        CDNA,
        "s_flbit_i32 s0, 0xffff3333 / s_flbit_i32 s1, 0xcccc / s_flbit_i32 s2, 0",
        {},
        {"s0": 16, "s1": 16, "s2": -1},
    ),
    (RDNA3, "s_cls_i32 s0, 0x80000000 / s_cls_i32 s1, -1", {"scc": True}, {"s0": 1, "s1": -1, "scc": True}),
    (CDNA, "s_bcnt1_i32_b64 s0, exec", {}, {"s0": 64}),
    (RDNA3, "s_bcnt1_i32_b64 s0, exec", {}, {"s0": 32}),
    (CDNA, "s_lshl2_add_u32 s0, 3, 5 / s_pack_ll_b32_b16 s1, -1, 2", {}, {"s0": 17, "s1": 0x2FFFF}),
    (RDNA4, "s_cvt_f32_i32 s0, -3 / s_fmac_f32 s0, 2.0, 4.0 / s_cmp_lt_f32 4.0, s0", {}, {"s0": 5.0, "scc": True}),
    (RDNA4, "v_s_rcp_f32 s0, 4.0", {"exec": 0}, {"s0": 0.25}),
]
CONTROL = [
    (CDNA, ".L0: / s_add_i32 s0, s0, 3 / s_cmp_lt_i32 s0, 10 / s_cbranch_scc1 .L0", {"s0": 0}, {"s0": 12}),
    (CDNA, "s_cbranch_vccz .L0 / s_mov_b32 s0, 1 / .L0:", {"vcc": 2**32, "s0": 0}, {"s0": 1}),
    (RDNA3, "s_cbranch_vccz .L0 / s_mov_b32 s0, 1 / .L0:", {"vcc": 2**32, "s0": 0}, {"s0": 0}),
    (CDNA, "s_cbranch_execz .L0 / s_mov_b32 s0, 1 / .L0:", {"exec": 0, "s0": 0}, {"s0": 0}),
    (
        CDNA,
        "s_and_saveexec_b64 s[0:1], vcc / v_mov_b32_e32 v0, 5",
        {"vcc": 0b110, "exec": 0b011},
        {"s0": 0b011, "exec": 0b010, "v0": {0: JUNK, 1: 5, 2: JUNK}},
    ),
    (RDNA3, "s_and_not1_saveexec_b32 s0, 6", {"exec": 0b011}, {"s0": 0b011, "exec": 0b100}),
]
VECTOR = [
    (CDNA, "v_cmp_gt_u32_e32 vcc, 40, v0", {"v0": LANE, "exec": 2**64 - 2}, {"vcc": 0xFF_FFFF_FFFE}),
    (RDNA3, "v_cmp_gt_u32_e32 vcc_lo, 40, v0", {"v0": LANE, "vcc": 0}, {"vcc": ALL}),
    (RDNA3, "v_cmpx_gt_i32_e64 3, v0", {"v0": LANE}, {"exec": 0b111}),
    (
        RDNA3,
        "v_cmp_lg_f32_e64 s0, v0, 0 / v_cmp_neq_f32_e64 s1, v0, 0",
        {"v0": {1: 2.0, 2: math.nan}},
        {"s0": 2, "s1": 6},
    ),
    (RDNA3, "v_cmp_class_f32_e64 s0, v0, 0x204", {"v0": {0: math.inf, 1: -1.0, 2: -math.inf}}, {"s0": 0b101}),
    (CDNA, "v_cndmask_b32_e32 v0, 1, v1, vcc", {"v1": 2, "vcc": 2**40}, {"v0": {8: 1, 40: 2}}),
    (
        CDNA,
        "v_add_co_u32_e32 v0, vcc, -2, v2 / v_addc_co_u32_e32 v1, vcc, 7, v3, vcc",
        {"v2": LANE, "v3": 0},
        {"v0": {1: ALL, 2: 0}, "v1": {1: 7, 2: 8}, "vcc": 0},
    ),
    (RDNA3, "v_sub_co_u32 v0, s0, v1, 2", {"v1": LANE}, {"v0": {0: -2, 3: 1}, "s0": 0b11}),
    (CDNA, "v_sub_u32_e64 v0, v1, 1 clamp", {"v1": LANE}, {"v0": {0: 0, 1: 0, 2: 1}}),
    (CDNA, "v_mad_u64_u32 v[0:1], vcc, v2, v2, 1", {"v2": ALL}, {"v0": 2, "v1": 0xFFFFFFFE, "vcc": 0}),
    (RDNA4, "v_mad_co_i64_i32 v[0:1], null, v2, 3, 1", {"v2": -2}, {"v0": -5, "v1": -1}),
    (CDNA, "v_mul_u32_u24_e32 v0, 2, v2 / v_mul_i32_i24_e32 v1, 2, v2", {"v2": 0x1FFFFFF}, {"v0": 0x1FFFFFE, "v1": -2}),
    (CDNA, "v_lshl_add_u64 v[0:1], v[2:3], 2, 1", {"v2": 0xC0000001, "v3": 0}, {"v0": 5, "v1": 3}),
    (CDNA, "v_ashrrev_i32_e32 v0, 33, v2 / v_lshrrev_b32_e32 v1, 1, v2", {"v2": -4}, {"v0": -2, "v1": 0x7FFFFFFE}),
    (CDNA, "v_bfe_u32 v0, v2, 8, 4 / v_bfe_i32 v1, v2, 8, 4", {"v2": 0x1A00}, {"v0": 10, "v1": -6}),
    (CDNA, "v_ffbh_i32_e32 v0, v1", {"v1": {1: 1, 2: -2, 3: -1, 4: 2**30}}, {"v0": {0: -1, 1: 31, 2: 31, 3: -1, 4: 1}}),
    (RDNA4, "v_cls_i32_e32 v0, -16", {}, {"v0": 28}),
    (CDNA, "v_alignbit_b32 v0, v1, v2, 8", {"v1": 0x11223344, "v2": 0x55667788}, {"v0": 0x44556677}),
    (CDNA, "v_perm_b32 v0, v1, v2, s0", {"v1": 0x11223344, "v2": 0x55668877, "s0": 0x07000C08}, {"v0": 0x117700FF}),
    (CDNA, "v_bitop3_b32 v0, v1, v2, v3 bitop3:0x78", {"v1": 0b1100, "v2": 0b1010, "v3": 0b0011}, {"v0": 0b1110}),
    (
        CDNA,
        "v_mbcnt_lo_u32_b32 v0, -1, 0 / v_mbcnt_hi_u32_b32 v1, -1, v0",
        {},
        {"v0": {5: 5, 50: 32}, "v1": {5: 5, 50: 50}},
    ),
    (CDNA, "v_accvgpr_write_b32 a0, 3 / v_accvgpr_read_b32 v1, a0", {}, {"v0": JUNK, "v1": 3}),
    (CDNA, "v_add_f32_e64 v0, -|v1|, 0.5 / v_mul_f32_e32 v2, 0x40400000, v1", {"v1": -2.0}, {"v0": -1.5, "v2": -6.0}),
    # (1 + 2^-12)^2 - 1 keeps its last term only if the product is not rounded.
    (CDNA, "v_fma_f32 v0, v1, v1, -1.0", {"v1": 0x3F800800}, {"v0": 2**-11 + 2**-24}),
    (CDNA, "v_mad_f32 v0, v1, v1, -1.0", {"v1": 0x3F800800}, {"v0": 2**-11}),
    (CDNA, "v_fmac_f32_e32 v0, 2.0, v1 / v_fmamk_f32 v2, v1, 0x41200000, v0", {"v0": 1.0, "v1": 3.0}, {"v2": 37.0}),
    (
        CDNA,
        "v_exp_f32_e32 v0, 4.0 / v_log_f32_e32 v1, 0.5 / v_rsq_f32_e32 v2, 4.0",
        {},
        {"v0": 16.0, "v1": -1.0, "v2": 0.5},
    ),
    (
        RDNA4,
        "v_max_num_f32_e32 v0, 1.0, v2 / v_med3_num_f32 v1, 4.0, 1.0, 2.0",
        {"v2": math.nan},
        {"v0": 1.0, "v1": 2.0},
    ),
    (
        CDNA,
        "v_cvt_u32_f32_e32 v0, v2 / v_cvt_i32_f32_e32 v1, v2",
        {"v2": {0: -2.75, 1: 1e20, 2: math.nan}},
        {"v0": {0: 0, 1: ALL, 2: 0}, "v1": {0: -2, 1: 0x7FFFFFFF, 2: 0}},
    ),
    (CDNA, "v_cvt_pk_bf16_f32 v0, v1, v2", {"v1": 0x3F808000, "v2": 0x3F818000}, {"v0": 0x3F823F80}),  # ties
    (CDNA, "v_cvt_f16_f32_e32 v0, 1.0", {"v0": ALL}, {"v0": 0x00003C00}),
    (RDNA2, "v_cvt_f16_f32_e32 v0, 1.0", {"v0": ALL}, {"v0": 0xFFFF3C00}),
    (RDNA4, "v_mov_b16_e32 v0.h, v1.l", {"v0": 0x11112222, "v1": 0x33334444}, {"v0": 0x44442222}),
    (CDNA, "v_pack_b32_f16 v0, v1, v1 op_sel:[1,0,0]", {"v1": 0x3C004000}, {"v0": 0x40003C00}),
    (
        CDNA,
        "v_cvt_f32_f16_sdwa v0, v1 dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:WORD_1",
        {"v1": 0xC0003C00},
        {"v0": -2.0},
    ),
    (
        CDNA,
        "v_add_u32_sdwa v0, sext(v1), v1 dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1 src1_sel:BYTE_0",
        {"v0": 0x11112222, "v1": 0xFE01},
        {"v0": 0xFFFF2222},
    ),
    (RDNA3, "v_dual_mov_b32 v0, v1 :: v_dual_add_nc_u32 v1, 1, v0", {"v0": 10, "v1": 20}, {"v0": 20, "v1": 11}),
    (RDNA3, "v_swap_b32 v0, v1", {"v0": 10, "v1": 20}, {"v0": 20, "v1": 10}),
]
PACKED = [
    (CDNA, "v_pk_add_f16 v0, v1, v1 op_sel:[1,0] neg_hi:[0,1]", {"v1": 0x40003C00}, {"v0": 0x00004200}),
    (
        CDNA,
        "v_pk_mul_f32 v[0:1], s[0:1], v[0:1] op_sel_hi:[0,1]",
        {"s0": 2.0, "v0": 3.0, "v1": 5.0},
        {"v0": 6.0, "v1": 10.0},
    ),
    (CDNA, "v_pk_mov_b32 v[0:1], v[0:1], v[0:1] op_sel:[1,0]", {"v0": 1, "v1": 2}, {"v0": 2, "v1": 1}),
    (
        CDNA,
        "v_fma_mix_f32 v0, v1, v2, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]",
        {"v1": 0x40003C00, "v2": 3.0},
        {"v0": 7.0},
    ),
    (CDNA, "v_fma_mixhi_f16 v0, 2.0, 2.0, 0", {"v0": 0x1234}, {"v0": 0x44001234}),
    (RDNA2, "v_dot2c_f32_f16 v0, v1, v2", {"v0": 0.5, "v1": 0x40003C00, "v2": 0x44004200}, {"v0": 11.5}),
    (RDNA3, "v_dot2_f32_bf16 v0, v1, v2, 0.5", {"v1": 0x40003F80, "v2": 0x40804040}, {"v0": 11.5}),
]


@pytest.mark.parametrize(
    ("target", "text", "before", "after"),
    [pytest.param(*row, id=f"{row[0].name} {row[1]}") for row in SCALAR + CONTROL + VECTOR + PACKED],
)
def test_registers(target, text, before, after):
    expect(run(text, target, **before), **after)


DPP = "v_mov_b32_dpp v0, v1"


@pytest.mark.parametrize(
    ("target", "text", "lanes"),
    [
        (CDNA, f"{DPP} quad_perm:[2,3,0,1] row_mask:0xf bank_mask:0xf", {0: 102, 3: 101, 61: 163}),
        (CDNA, f"{DPP} row_shr:2 row_mask:0xf bank_mask:0xf", {1: 7, 2: 100, 17: 7, 63: 161}),
        (CDNA, f"{DPP} row_shr:2 row_mask:0xf bank_mask:0xf bound_ctrl:1", {1: 0, 2: 100, 17: 0}),
        (CDNA, f"{DPP} row_shl:1 row_mask:0x5 bank_mask:0x9", {0: 101, 4: 7, 12: 113, 15: 7, 16: 7, 32: 133}),
        (CDNA, f"{DPP} row_ror:1 row_mask:0xf bank_mask:0xf", {16: 131, 17: 116}),
        (CDNA, f"{DPP} row_mirror row_mask:0xf bank_mask:0xf", {16: 131, 22: 125}),
        (CDNA, f"{DPP} row_half_mirror row_mask:0xf bank_mask:0xf", {0: 107, 9: 114}),
        (CDNA, f"{DPP} row_bcast:15 row_mask:0xa bank_mask:0xf", {0: 7, 20: 115, 40: 7, 63: 147}),
        (CDNA, f"{DPP} row_bcast:31 row_mask:0xc bank_mask:0xf", {31: 7, 32: 131, 63: 131}),
        (CDNA, f"{DPP} wave_shr:1 row_mask:0xf bank_mask:0xf", {0: 7, 16: 115}),
        (RDNA3, f"{DPP} row_xmask:5 row_mask:0xf bank_mask:0xf", {0: 105, 17: 120}),
        (RDNA3, f"{DPP} row_share:3 row_mask:0xf bank_mask:0xf", {0: 103, 31: 119}),
        (RDNA3, f"s_mov_b32 exec_lo, 6 / {DPP} row_shr:1 row_mask:0xf bank_mask:0xf", {1: 7, 2: 101, 3: 7}),
        (RDNA3, f"s_mov_b32 exec_lo, 6 / {DPP} row_shr:1 row_mask:0xf bank_mask:0xf fi:1", {1: 100, 2: 101}),
        (CDNA, "v_add_u32_dpp v0, v1, v1 row_shr:1 row_mask:0xf bank_mask:0xf bound_ctrl:1", {0: 100, 1: 201}),
        (RDNA3, "v_permlanex16_b32 v0, v1, 0x76543210, 0xfedcba98", {0: 116, 9: 125, 31: 115}),
        (RDNA3, "v_permlane16_b32 v0, v1, 0x5f, 2", {0: 115, 1: 105, 8: 102, 16: 131}),
        (CDNA, "v_permlane32_swap_b32_e32 v0, v1", {31: 7, 32: 100, 63: 131}),
        (CDNA, "v_permlane16_swap_b32_e32 v1, v0", {0: 116, 16: 7, 33: 149}),
        (CDNA, "v_readlane_b32 s0, v1, 37 / v_writelane_b32 v0, s0, 2", {1: 7, 2: 137}),
        (RDNA3, "v_readlane_b32 s0, v1, 37 / v_writelane_b32 v0, s0, 2", {1: 7, 2: 105}),
        (CDNA, "s_mov_b64 exec, 24 / v_readfirstlane_b32 s0, v1 / v_mov_b32_e32 v0, s0", {2: 7, 4: 103}),
        (CDNA, "ds_swizzle_b32 v0, v1 offset:swizzle(SWAP,16)", {0: 116, 31: 115, 33: 149}),
        (CDNA, "ds_swizzle_b32 v0, v1 offset:swizzle(BROADCAST,8,2)", {0: 102, 47: 142}),
        (CDNA, 'ds_swizzle_b32 v0, v1 offset:swizzle(BITMASK_PERM,"01pip")', {0: 110, 23: 113, 32: 142}),
        (CDNA, "ds_bpermute_b32 v0, v2, v1 offset:128", {0: 132, 31: 163, 40: 108}),
        (RDNA3, "ds_bpermute_b32 v0, v2, v1 offset:132", {0: 101, 31: 100}),
        (CDNA, "ds_permute_b32 v0, v2, v1 offset:4", {0: 163, 1: 100}),
    ],
)
def test_moves_between_lanes(target, text, lanes):
    expect(run(text, target, v0=7, v1=100 + LANE, v2=4 * LANE), v0=lanes)


@pytest.mark.parametrize(
    ("target", "text", "elements", "cell"),
    [
        # A[6, 9] B[9, 3]
        (
            CDNA,
            "v_mfma_f32_16x16x16_f16 v[0:3], v[20:21], v[30:31], 0",
            {"v20": {38: 0x4000_0000}, "v30": {35: 0x4200_0000}},
            (2, 19),
        ),
        # A[6, 19] B[19, 3]
        (
            CDNA,
            "v_mfma_f32_16x16x32_bf16 v[0:3], v[20:23], v[30:33], 0",
            {"v21": {38: 0x4000_0000}, "v31": {35: 0x4040_0000}},
            (2, 19),
        ),
        # A[13, 6] B[6, 20]
        (
            CDNA,
            "v_mfma_f32_32x32x8bf16_1k v[0:15], v[20:21], v[30:31], 0",
            {"v21": {45: 0x4000}, "v31": {52: 0x4040}},
            (5, 52),
        ),
        # A[15, 2] B[2, 0]
        (CDNA, "v_mfma_f32_16x16x4_f32 v[0:3], v20, v30, 0", {"v20": {47: 2.0}, "v30": {32: 3.0}}, (3, 48)),
        # A[5, 8] B[8, 3]
        (
            RDNA3,
            "v_wmma_f32_16x16x16_f16 v[0:7], v[20:27], v[30:37], 0",
            {"v24": {5: 0x4000, 21: 0x4000}, "v34": {3: 0x4200, 19: 0x4200}},
            (2, 19),
        ),
        # A[13, 0] B[0, 3]
        (
            RDNA4,
            "v_wmma_f32_16x16x16_bf16 v[0:7], v[20:23], v[30:33], 0",
            {"v20": {13: 0x4000}, "v30": {3: 0x4040}},
            (5, 19),
        ),
    ],
)
def test_two_times_three_lands_in_one_register_of_one_lane(target, text, elements, cell):
    wave = run(text, target, **{f"v{index}": 0 for index in range(40)} | elements)
    result = wave.vector_bytes.view(np.float32)[:, :16].T
    assert np.argwhere(result).tolist() == [list(cell)]
    assert result[cell] == 6


def test_a_matrix_instruction_sums_over_k_and_adds_c():
    ones = dict.fromkeys(("v4", "v5"), 0x3C003C00)
    wave = run("v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[4:5], v[0:3]", v0=0.5, v1={40: 1.0}, v2=0, v3=0, **ones)
    expect(wave, v0=16.5, v1={39: 16.0, 40: 17.0}, v3=16.0)


def test_rdna3_needs_its_operands_in_both_halves_of_the_wave():
    with pytest.raises(Fault, match="halves"):
        run("v_wmma_f32_16x16x16_f16 v[0:7], v[20:27], v[30:37], 0", RDNA3, v20={5: 0x4000})


def test_lds_addressing():
    text = (
        "ds_write2st64_b32 v0, v1, v2 offset1:2 / ds_read2_b32 v[4:5], v0 offset0:1 offset1:128"
        " / ds_read_i8 v6, v0 offset:512 / ds_read_u16_d16_hi v7, v0 offset:514"
    )
    expect(
        run(text, v0=4 * LANE, v1=LANE, v2=0x123456F0, v7=5), v4={0: 1, 62: 63}, v5=0x123456F0, v6=-16, v7=0x12340005
    )


def test_every_lanes_atomic_add_to_lds_counts():
    text = "ds_write_b32 v0, v1 offset:8 / ds_add_u32 v0, v2 offset:8 / ds_read_b32 v3, v0 offset:8"
    expect(run(text, v0=4 * (LANE % 2), v1=5, v2=LANE), v3={0: 5 + 31 * 32, 1: 5 + 32 * 32})


def test_past_the_end_of_lds_stores_vanish_and_loads_give_zero():
    wave = run("ds_store_b32 v0, v1 offset:2040 / ds_load_b32 v2, v0 offset:2040", RDNA3, v0=4 * LANE, v1=9)
    expect(wave, v2={0: 9, 1: 9, 2: 0, 31: 0})


def test_a_transposed_lds_load_gives_each_lane_a_column():
    counting = {"v2": 0x10000 + 0x40004 * LANE, "v3": 0x30002 + 0x40004 * LANE}  # lane i holds 4i to 4i + 3
    wave = run("ds_write_b64 v0, v[2:3] / ds_read_b64_tr_b16 v[4:5], v0", v0=8 * LANE, **counting)
    expect(wave, v4={1: 0x0011_0001, 18: 0x0052_0042}, v5={1: 0x0031_0021, 18: 0x0072_0062})


def run_on(tensor, text, target=CDNA, length=2**31 - 2, **registers):
    """s[0:1] is the tensor's address, and s[0:3] a buffer descriptor of `length` bytes."""
    address = tensor.data_ptr()
    return run(text, target, [tensor], s0=address, s1=address >> 32, s2=length, s3=0x27000, **registers)


def counting(count):
    return torch.arange(100, 100 + count, dtype=torch.int32)


def test_global_and_scalar_loads():
    text = "global_load_dwordx2 v[2:3], v0, s[0:1] offset:-4 / s_load_dwordx2 s[4:5], s[0:1], 0x8"
    expect(run_on(counting(65), text, v0=4 + 4 * LANE), v2={0: 100, 63: 163}, v3={0: 101, 63: 164}, s4=102, s5=103)


def test_narrow_loads_extend_or_fill_a_half():
    text = "global_load_i16 v1, v0, s[0:1] / global_load_u8 v2, v0, s[0:1] / global_load_d16_hi_b16 v3, v0, s[0:1]"
    expect(run_on(torch.tensor([-2], dtype=torch.int16), text, RDNA3, v0=0, v3=5), v1=-2, v2=0xFE, v3=0xFFFE0005)


def test_a_store_writes_only_in_the_lanes_that_are_on():
    out = torch.zeros(4, dtype=torch.int16)
    run_on(out, "global_store_short_d16_hi v0, v1, s[0:1]", v0=2 * LANE, v1=0x00070009, exec=0b0101)
    assert out.tolist() == [7, 0, 7, 0]


@pytest.mark.parametrize(("target", "width"), [(CDNA, "dword"), (RDNA4, "b32")])
def test_past_the_end_of_a_buffer_stores_vanish_and_loads_give_zero(target, width):
    data = counting(4)
    text = f"buffer_load_{width} v1, v0, s[0:3], 0 offen offset:4 / buffer_store_{width} v2, v0, s[0:3], 0 offen"
    expect(run_on(data, text, target, length=12, v0=4 * LANE, v2=9), v1={0: 101, 1: 102, 2: 0, 31: 0})
    assert data.tolist() == [9, 9, 9, 103]


def test_a_load_straight_to_lds():
    text = "buffer_load_dword v0, s[0:3], 0 offen lds / ds_read_b32 v1, v0 offset:512"
    expect(run_on(counting(64), text, v0=252 - 4 * LANE, m0=512), v1={0: 100, 63: 163})


@pytest.mark.parametrize(
    ("target", "text"),
    [
        (RDNA3, "scratch_store_b32 off, v0, off offset:8 / scratch_load_b32 v1, off, off offset:8"),
        (RDNA2, "buffer_store_dword v0, off, s[0:3], 0 offset:8 / buffer_load_dword v1, off, s[0:3], s4 offset:4"),
    ],
)
def test_each_lane_has_its_own_scratch(target, text):
    expect(run(text, target, v0=LANE, s3=0x800000, s4=128), v1={0: 0, 1: 1, 31: 31})


@pytest.mark.parametrize(
    ("target", "text", "stored", "old"),
    [
        (CDNA, "global_atomic_add v1, v0, v2, s[0:1] sc0", 94, {0: 100, 1: 98, 2: 96}),
        (CDNA, "global_atomic_smin v0, v2, s[0:1]", -2, JUNK),
        (CDNA, "global_atomic_umin v0, v2, s[0:1]", 100, JUNK),
        (RDNA3, "buffer_atomic_swap_b32 v2, v0, s[0:3], 0 offen glc / v_mov_b32_e32 v1, v2", -2, {0: 100, 1: -2}),
        (RDNA4, "global_atomic_cmpswap_b32 v1, v0, v[2:3], s[0:1] th:TH_ATOMIC_RETURN", -2, {0: 100, 1: -2}),
        (RDNA4, "global_atomic_cmpswap_b32 v1, v0, v[3:4], s[0:1] th:TH_ATOMIC_RETURN", 100, {0: 100, 1: 100}),
    ],
)
def test_atomics(target, text, stored, old):
    cell = counting(1)
    expect(run_on(cell, text, target, v0=0, v2=-2, v3=100, exec=0b111), v1=old)
    assert cell.item() == stored


@pytest.mark.parametrize(
    "text",
    [
        "global_load_dword v1, v0, s[0:1] offset:1",
        "global_store_dword v0, v1, s[0:1] offset:-1",
        "global_atomic_add v0, v1, s[0:1] offset:4",
        "global_load_dword v1, v[2:3], off",
        "buffer_store_dword v1, v0, s[0:3], 0 offen offset:4",
        "s_load_dword s4, s[0:1], 0x100",
        "scratch_store_dword off, v0, off offset:16",
    ],
)
def test_an_access_outside_the_tensors_is_a_fault_even_inside_their_storage(text):
    with pytest.raises(Fault, match="outside"):
        run_on(counting(66)[1:65], text, v0=4 * LANE)


# Wave w puts w in word w of LDS, and copies the other wave's word to the tensor.
PUBLISH = "v_lshlrev_b32_e64 v0, 2, s100 / v_mov_b32_e32 v1, s100 / ds_write_b32 v0, v1"
FETCH = "v_xor_b32_e32 v2, 4, v0 / ds_read_b32 v3, v2"
REPORT = "global_store_dword v0, v3, s[0:1]"
OVERWRITE = "ds_write_b32 v0, v9"


def test_waves_exchange_through_lds_between_barriers():
    out = counting(2)
    run_on(out, f"{PUBLISH} / s_barrier / {FETCH} / s_barrier / {OVERWRITE} / {REPORT}", waves=2)
    assert out.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{PUBLISH} / {FETCH} / {REPORT}", "reads LDS .* no barrier"),
        (f"{PUBLISH} / s_barrier / {FETCH} / {OVERWRITE} / {REPORT}", "reads LDS .* no barrier"),
        (f"{PUBLISH} / ds_write_b32 v4, v1 / s_barrier / ds_read_b32 v3, v4 / {REPORT}", "writes LDS .* no barrier"),
        (f"{PUBLISH} / ds_read_b32 v3, v4 / {REPORT}", "uninitialised LDS is read at 0x40"),
    ],
)
def test_a_result_that_depends_on_luck_is_a_fault(text, reason):
    with pytest.raises(Fault, match=reason):
        run_on(counting(2), text, waves=2, v4=64)


def test_junk_that_is_read_and_dropped_is_no_fault_and_nothing_is_stored_twice():
    cell = counting(1)
    run_on(cell, "ds_read_b32 v3, v0 / global_atomic_add v0, v1, s[0:1]", waves=2, v0=0, v1=1)
    assert cell.item() == 228


def test_waves_may_set_one_flag_and_take_turns_by_an_atomic():
    cells = counting(2)
    turn = "v_mov_b32_e32 v2, s100 / global_atomic_swap v0, v2, s[0:1] offset:4"
    run_on(cells, f"global_store_dword v0, v1, s[0:1] / {turn}", waves=2, v0=0, v1=7)
    assert cells.tolist() == [7, 1]


def test_a_barrier_in_a_divergent_branch_is_a_fault():
    with pytest.raises(Fault, match="only some of a wave's lanes"):
        run("s_and_saveexec_b64 s[0:1], 1 / s_barrier")


@pytest.mark.parametrize("body", ["s_nop 0", "s_barrier"])
def test_an_endless_loop_is_a_fault(body, monkeypatch):
    monkeypatch.setattr("tools.simulator.workgroup.MOST_STEPS", 100)
    with pytest.raises(Fault, match="after 100"):
        run(f".L0: / {body} / s_branch .L0")


@pytest.mark.parametrize(
    "text",
    [
        "v_sin_f32_e32 v0, v1",
        "s_endpgm / s_setreg_b32 hwreg(HW_REG_MODE), s0",
        "s_sendmsg sendmsg(MSG_INTERRUPT)",
        "v_add_f32_e64 v0, v1, v2 mul:2",
        "v_add_f32_e64 v0, v1",
        "v_add_f64 v[0:1], v2, v[4:5]",
        "v_mov_b32_e32 v0, src_shared_base",
        "v_mov_b32_dpp v0, v1 dpp8:[0,1,2,3,4,5,6,7]",
        "s_add_u32 s0, v1, 1",
        "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], 0 cbsz:1",
        "buffer_load_dword v0, v1, s[0:3], 0 idxen",
        "buffer_load_format_x v0, v1, s[0:3], 0 offen",
        "ds_read_b32 v0, v1 gds",
    ],
)
def test_what_is_not_known_fails(text):
    with pytest.raises(Unsupported):
        run(text)
