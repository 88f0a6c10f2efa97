"""What the vector unit's instructions compute, as functions of arrays with one element for each lane."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tools.simulator.instructions.scalar import COMPARISONS, LOGIC, leading_sign_bits
from tools.simulator.wave import TYPES

Array = np.ndarray


class Operation(NamedTuple):
    results: list[str]  # types; with two, the function returns a pair
    sources: list[str]
    function: Callable[..., Any]
    accumulates: bool  # the destination is also the last source


OPERATIONS: dict[str, Operation] = {}

_FLOATS, _INTEGERS, _BITS = "f16 f32 f64", "i16 u16 i32 u32", "b16 b32"
_WIDEST = {"u": np.uint64, "i": np.int64, "f": np.float64}


def _define(names: str, signature: str, function: Callable[..., Any], types: str = "") -> None:
    """With `types`, define name_type for each, T in the signature being the type. "+=" marks an accumulation."""
    for kind in types.split() or [""]:
        results, _, sources = signature.replace("T", kind).replace("+", "").partition("=")
        operation = Operation(results.split(), sources.split(), function, "+=" in signature)
        OPERATIONS.update({f"{name}_{kind}" if kind else name: operation for name in names.split()})


def _wide(x: Array) -> Array:
    return x.astype(_WIDEST[x.dtype.kind])


def _per_lane(function: Callable[[int], int]) -> Callable[[Array], Array]:
    return lambda x: np.array([function(value) for value in x.tolist()], np.int64)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """A double holds the product of two FP32 values exactly."""
    return _wide(a) * b + c


# Moves and bits.


def _shift(count: Array, x: Array) -> Array:
    """A shift looks only at the low bits of its count."""
    return (count & 8 * x.itemsize - 1).astype(x.dtype)


def _bit_field(x: Array, offset: Array, width: Array) -> Array:
    spare = 64 - _wide(width & 31)
    return np.where(spare < 64, _wide(x) >> _wide(offset & 31) << spare >> spare, 0)


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte, 8 to 11 the sign of a half, 12 is 0x00 and the rest are 0xff."""
    choices = np.zeros((len(low), 14), np.uint8)
    choices[:, :8] = np.stack([low, high], axis=1).view(np.uint8)
    choices[:, 8:12] = choices[:, 1:8:2].view(np.int8) >> 7
    choices[:, 13] = 0xFF
    picks = np.minimum(selectors.copy().view(np.uint8).reshape(-1, 4), 13)
    return choices[np.arange(len(low))[:, None], picks].view(np.uint32)[:, 0]


def truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    """Any function of three bits: bit 4a + 2b + c of the table is its value."""
    rows = [row for row in range(8) if table >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return functools.reduce(operator.or_, terms, np.zeros_like(a))


_count_ones = _per_lane(int.bit_count)


def _count_lanes_below(first_lane: int, mask: Array, addend: Array) -> Array:
    below = (1 << np.clip(np.arange(len(mask)) - first_lane, 0, 32)) - 1
    return _count_ones(mask & below) + addend


_define("mov", "T = T", np.copy, "b16 b32 b64")
_define("accvgpr_read accvgpr_write accvgpr_mov", "T = T", np.copy, "b32")
_define("cndmask", "T = T T mask", lambda a, b, mask: np.where(mask, b, a), _BITS)
for _name in ("and", "or", "xor", "xnor"):
    _define(_name, "T = T T", LOGIC[_name], _BITS)
_define("not", "T = T", operator.inv, _BITS)
_define("or3_b32", "b32 = b32 b32 b32", lambda a, b, c: a | b | c)
_define("xor3_b32", "b32 = b32 b32 b32", lambda a, b, c: a ^ b ^ c)
_define("and_or_b32", "b32 = b32 b32 b32", lambda a, b, c: a & b | c)
_define("bfi_b32", "b32 = b32 b32 b32", lambda mask, a, b: mask & a | ~mask & b)
_define("bitop3", "T = T T T", truth_table, _BITS)
_define("lshlrev", "T = u16 T", lambda count, x: x << _shift(count, x), "b16 b32 b64")
_define("lshrrev", "T = u16 T", lambda count, x: x >> _shift(count, x), "b16 b32 b64")
_define("ashrrev", "T = u16 T", lambda count, x: x >> _shift(count, x), "i16 i32 i64")
_define("lshl_or_b32", "b32 = b32 u32 b32", lambda x, count, c: x << (count & 31) | c)
_define("alignbit_b32", "b32 = b32 b32 u32", lambda high, low, count: (_wide(high) << 32 | low) >> (count & 31))
_define("bfe", "T = T T T", _bit_field, "u32 i32")
_define("perm_b32", "b32 = b32 b32 b32", _permute_bytes)
_define("bfrev_b32", "b32 = b32", _per_lane(lambda x: int(f"{x:032b}"[::-1], 2)))
_define("ffbh_u32 clz_i32_u32", "i32 = u32", _per_lane(lambda x: 32 - x.bit_length() if x else -1))
_define("ffbh_i32 cls_i32", "i32 = i32", _per_lane(leading_sign_bits))
_define("ffbl_b32 ctz_i32_b32", "i32 = b32", _per_lane(lambda x: (x & -x).bit_length() - 1))
_define("bcnt_u32_b32", "u32 = b32 u32", lambda x, addend: _count_ones(x) + addend)
_define("mbcnt_lo_u32_b32", "u32 = b32 u32", functools.partial(_count_lanes_below, 0))
_define("mbcnt_hi_u32_b32", "u32 = b32 u32", functools.partial(_count_lanes_below, 32))

# Integers.


def _low_24(x: Array) -> Array:
    return _wide(x << 8 >> 8)


def _with_carry(exact: Array) -> tuple[Array, Array]:
    """A borrow wraps around, so it too leaves bits above the 32nd."""
    return exact, exact >> 32 != 0


def _multiply_add_64(a: Array, b: Array, addend: Array) -> tuple[Array, Array]:
    """The second result is bit 64 of the exact sum."""
    exact = a.astype(object) * b.astype(object) + addend.astype(object)
    return _wide(a) * b + addend, (exact >> 64 & 1).astype(bool)


_define("add add_nc", "T = T T", operator.add, _INTEGERS)
_define("sub sub_nc", "T = T T", operator.sub, _INTEGERS)
_define("subrev subrev_nc", "T = T T", lambda a, b: b - a, _INTEGERS)
_define("add_co_u32", "u32 mask = u32 u32", lambda a, b: _with_carry(_wide(a) + b))
_define("sub_co_u32", "u32 mask = u32 u32", lambda a, b: _with_carry(_wide(a) - b))
_define("subrev_co_u32", "u32 mask = u32 u32", lambda a, b: _with_carry(_wide(b) - a))
_define("addc_co_u32 add_co_ci_u32", "u32 mask = u32 u32 mask", lambda a, b, c: _with_carry(_wide(a) + b + c))
_define("subb_co_u32 sub_co_ci_u32", "u32 mask = u32 u32 mask", lambda a, b, c: _with_carry(_wide(a) - b - c))
_define("subbrev_co_u32 subrev_co_ci_u32", "u32 mask = u32 u32 mask", lambda a, b, c: _with_carry(_wide(b) - a - c))
_define("add3_u32", "u32 = u32 u32 u32", lambda a, b, c: a + b + c)
_define("xad_u32", "u32 = u32 u32 u32", lambda a, b, c: (a ^ b) + c)
_define("add_lshl_u32", "u32 = u32 u32 u32", lambda a, b, count: a + b << (count & 31))
_define("lshl_add", "T = T u32 T", lambda x, count, c: (x << _shift(count, x)) + c, "u32 u64")
_define("mul_lo", "T = T T", operator.mul, "u16 u32")
_define("mul_hi", "T = T T", lambda a, b: _wide(a) * b >> 32, "u32 i32")
_define("mad mad_legacy", "T = T T T", lambda a, b, c: a * b + c, "u16 i16")
for _sign in "ui":
    _16, _24, _32, _64 = (f"{_sign}{bits}" for bits in (16, 24, 32, 64))
    _define(f"mul_{_32}_{_24}", f"{_32} = {_32} {_32}", lambda a, b: _low_24(a) * _low_24(b))
    _define(f"mul_hi_{_32}_{_24}", f"{_32} = {_32} {_32}", lambda a, b: _low_24(a) * _low_24(b) >> 32)
    _define(f"mad_{_32}_{_24}", f"{_32} = {_32} {_32} {_32}", lambda a, b, c: _low_24(a) * _low_24(b) + c)
    _define(f"mad_{_32}_{_16}", f"{_32} = {_16} {_16} {_32}", fused_multiply_add)
    _define(f"mad_{_64}_{_32} mad_co_{_64}_{_32}", f"{_64} mask = {_32} {_32} {_64}", _multiply_add_64)

# Floats.

_define("add", "T = T T", operator.add, _FLOATS)
_define("sub", "T = T T", operator.sub, _FLOATS)
_define("subrev", "T = T T", lambda a, b: b - a, _FLOATS)
_define("mul", "T = T T", operator.mul, _FLOATS)
_define("fma fmaak fmamk", "T = T T T", fused_multiply_add, _FLOATS)
_define("fmac", "T += T T T", fused_multiply_add, _FLOATS)
_define("mad madak madmk", "T = T T T", lambda a, b, c: a * b + c, "f32")  # these round the product
_define("mac", "T += T T T", lambda a, b, c: a * b + c, "f32")
_define("ldexp", "T = T i32", np.ldexp, "f32 f64")
_define("rcp rcp_iflag", "T = T", lambda x: 1 / x, _FLOATS)
_define("rsq", "T = T", lambda x: 1 / np.sqrt(_wide(x)), _FLOATS)
_define("exp", "T = T", lambda x: np.exp2(_wide(x)), "f16 f32")
_define("log", "T = T", lambda x: np.log2(_wide(x)), "f16 f32")
for _name, _function in {
    "sqrt": np.sqrt,
    "trunc": np.trunc,
    "floor": np.floor,
    "ceil": np.ceil,
    "rndne": np.rint,
}.items():
    _define(_name, "T = T", _function, _FLOATS)
# A division is a fixed sequence that scales, refines and fixes up, and ends in the correctly rounded quotient. Here
# nothing is scaled, and the last step divides.
_define("div_scale", "T mask = T T T", lambda x, denominator, numerator: (x, np.zeros(len(x), bool)), "f32 f64")
_define("div_fmas", "T = T T T", fused_multiply_add, "f32 f64")
_define("div_fixup", "T = T T T", lambda quotient, denominator, numerator: numerator / denominator, _FLOATS)

# Order. A NaN loses to any number; RDNA 4 says so with "_num".


def _median(a: Array, b: Array, c: Array) -> Array:
    median = np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), np.fmin(np.fmin(a, b), c), median)


def _in_classes(x: Array, classes: Array) -> Array:
    """Bit 1 is a quiet NaN. Bits 2 to 9 run from minus infinity through normals, denormals and zeros to infinity."""
    size = np.select([x == 0, np.abs(x) < np.finfo(x.dtype).tiny, np.isfinite(x)], [0, 1, 2], 3)
    return classes >> np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - size, 6 + size)) & 1 != 0


_NUMBERS = f"{_INTEGERS} {_FLOATS}"
_define("min min_num", "T = T T", np.fmin, _NUMBERS)
_define("max max_num", "T = T T", np.fmax, _NUMBERS)
_define("min3 min3_num", "T = T T T", lambda a, b, c: np.fmin(np.fmin(a, b), c), _NUMBERS)
_define("max3 max3_num", "T = T T T", lambda a, b, c: np.fmax(np.fmax(a, b), c), _NUMBERS)
_define("minmax minmax_num", "T = T T T", lambda a, b, c: np.fmax(np.fmin(a, b), c), _NUMBERS)
_define("maxmin maxmin_num", "T = T T T", lambda a, b, c: np.fmin(np.fmax(a, b), c), _NUMBERS)
_define("med3 med3_num", "T = T T T", _median, _NUMBERS)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(f"cmp_{_name}", "mask = T T", COMPARISONS[_name], f"{_INTEGERS} i64 u64")
for _name, _holds in (COMPARISONS | {"lg": lambda a, b: (a < b) | (a > b)}).items():
    if _name != "ne":  # a float has "lg", which a NaN fails, and "neq", which it passes
        _define(f"cmp_{_name}", "mask = T T", _holds, _FLOATS)
        _define(f"cmp_n{_name}", "mask = T T", lambda a, b, holds=_holds: ~holds(a, b), _FLOATS)
_define("cmp_o", "mask = T T", lambda a, b: ~(np.isnan(a) | np.isnan(b)), _FLOATS)
_define("cmp_u", "mask = T T", lambda a, b: np.isnan(a) | np.isnan(b), _FLOATS)
_define("cmp_class", "mask = T u16", _in_classes, _FLOATS)

# Conversions. Writing a result rounds it to its type, to nearest even.


def saturate(kind: str, x: Array) -> Array:
    """Into an integer type's range, with NaN as zero."""
    limits = np.iinfo(TYPES[kind])
    return np.clip(np.nan_to_num(_wide(x)), limits.min, limits.max)


def _fp16_bits(x: Array) -> Array:
    return x.astype(np.float16).view(np.uint16).astype(np.uint32)


def _bf16_bits(x: Array) -> Array:
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


for _kind, _sources in {"f16": "f32 i16 u16", "f32": "f16 f64 i32 u32", "f64": "f32 i32 u32"}.items():
    _define(f"cvt_{_kind}", f"{_kind} = T", np.copy, _sources)
for _kind, _sources in {"i16": "f16", "u16": "f16", "i32": "f32 f64", "u32": "f32 f64"}.items():
    _define(f"cvt_{_kind}", f"{_kind} = T", functools.partial(saturate, _kind), _sources)
for _byte in range(4):
    _define(f"cvt_f32_ubyte{_byte}", "f32 = u32", lambda x, byte=_byte: x >> 8 * byte & 0xFF)
_define("cvt_u32_u16", "u32 = u16", np.copy)
_define("cvt_i32_i16", "i32 = i16", np.copy)
_define("cvt_f32_bf16", "f32 = b16", from_bf16)
_define("cvt_pk_bf16_f32", "b32 = f32 f32", lambda low, high: _bf16_bits(low) | _bf16_bits(high) << 16)
_define("cvt_pk_f16_f32", "b32 = f32 f32", lambda low, high: _fp16_bits(low) | _fp16_bits(high) << 16)
_define("pack_b32_f16", "b32 = f16 f16", lambda low, high: _fp16_bits(low) | _fp16_bits(high) << 16)
