"""The scalar unit's integer arithmetic and its loads. Its one flag, SCC, is a carry, a comparison or "not zero"."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tools.simulator.assembly import EXEC, Instruction, Operand
from tools.simulator.instructions.registry import decodes
from tools.simulator.operands import scalar_reader, scalar_writer, signed
from tools.simulator.wave import Step, Wave

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {"lg": operator.ne}
LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
}

Function = Callable[..., tuple[int, bool]]  # from SCC and the sources to the result and the new SCC


class Operation(NamedTuple):
    source_type: str
    function: Function


OPERATIONS: dict[str, Operation] = {}


def _define(names: str, function: Function) -> None:
    """The last type in a name is that of the sources."""
    for name in names.split():
        OPERATIONS[name] = Operation(name.rpartition("_")[2], function)


def _keeps_scc(function: Callable[..., int]) -> Function:
    return lambda scc, *sources: (function(*sources), scc)


def _tests_result(function: Callable[..., int], bits: int = 32) -> Function:
    return lambda scc, *sources: (result := function(*sources), result % (1 << bits) != 0)


def _with_carry(exact: int) -> tuple[int, bool]:
    return exact, not 0 <= exact < 2**32


def _with_overflow(exact: int) -> tuple[int, bool]:
    return exact, exact != signed(exact, 32)


def leading_sign_bits(value: int) -> int:
    """Of a signed word, the sign included; -1 if it has no others. Converting an int64 to a float uses it."""
    return -1 if value in (0, -1) else 32 - max(value, ~value).bit_length()


def _define_bitwise(bits: int) -> None:
    def field(value: int, where: int) -> int:
        return value >> where % bits & (1 << (where >> 16 & 127)) - 1

    def signed_field(value: int, where: int) -> int:
        return signed(field(value, where), where >> 16 & 127 or 1)

    for name, function in (LOGIC | {"not": operator.inv}).items():
        _define(f"{name}_b{bits}", _tests_result(function, bits))
    _define(f"lshl_b{bits}", _tests_result(lambda a, b: a << b % bits, bits))
    _define(f"lshr_b{bits} ashr_i{bits}", _tests_result(lambda a, b: a >> b % bits, bits))
    _define(f"bfe_u{bits}", _tests_result(field, bits))
    _define(f"bfe_i{bits}", _tests_result(signed_field, bits))
    _define(f"bcnt1_i32_b{bits}", _tests_result(int.bit_count))
    _define(f"bfm_b{bits}", _keeps_scc(lambda width, offset: (1 << width % bits) - 1 << offset % bits))
    _define(f"brev_b{bits}", _keeps_scc(lambda a: int(f"{a:0{bits}b}"[::-1], 2)))
    _define(f"ff1_i32_b{bits} ctz_i32_b{bits}", _keeps_scc(lambda a: (a & -a).bit_length() - 1))
    _define(f"flbit_i32_b{bits} clz_i32_u{bits}", _keeps_scc(lambda a: bits - a.bit_length() if a else -1))
    _define(f"bitset0_b{bits}", _keeps_scc(lambda a, bit: a & ~(1 << bit % bits)))
    _define(f"bitset1_b{bits}", _keeps_scc(lambda a, bit: a | 1 << bit % bits))


_define_bitwise(32)
_define_bitwise(64)
_define("mov_b32 mov_b64 mov_i32 sext_i32_i8 sext_i32_i16", _keeps_scc(int))
_define("cselect_b32 cselect_b64", lambda scc, a, b: (a if scc else b, scc))
_define("add_u32 add_co_u32", lambda scc, a, b: _with_carry(a + b))
_define("sub_u32 sub_co_u32", lambda scc, a, b: _with_carry(a - b))
_define("addc_u32 add_co_ci_u32", lambda scc, a, b: _with_carry(a + b + scc))
_define("subb_u32 sub_co_ci_u32", lambda scc, a, b: _with_carry(a - b - scc))
_define("add_i32 add_co_i32", lambda scc, a, b: _with_overflow(a + b))
_define("sub_i32 sub_co_i32", lambda scc, a, b: _with_overflow(a - b))
_define("add_nc_u64", _keeps_scc(operator.add))
_define("sub_nc_u64", _keeps_scc(operator.sub))
_define("mul_i32 mul_u64", _keeps_scc(operator.mul))
_define("mul_hi_u32 mul_hi_i32", _keeps_scc(lambda a, b: a * b >> 32))
_define("flbit_i32 cls_i32", _keeps_scc(leading_sign_bits))
_define("abs_i32", _tests_result(abs))
_define("min_i32 min_u32", lambda scc, a, b: (min(a, b), a < b))
_define("max_i32 max_u32", lambda scc, a, b: (max(a, b), a > b))
_define("pack_ll_b32_b16", _keeps_scc(lambda a, b: a & 0xFFFF | b << 16))
_define("pack_lh_b32_b16", _keeps_scc(lambda a, b: a & 0xFFFF | b & 0xFFFF0000))
_define("pack_hh_b32_b16", _keeps_scc(lambda a, b: a >> 16 | b & 0xFFFF0000))
for _shift in (1, 2, 3, 4):
    _define(f"lshl{_shift}_add_u32", lambda scc, a, b, shift=_shift: _with_carry((a << shift) + b))


def _apply(operation: Operation, destination: Operand, sources: list[Operand]) -> Step:
    function, write = operation.function, scalar_writer(destination)
    reads = [scalar_reader(source, operation.source_type) for source in sources]

    def step(wave: Wave) -> None:
        result, wave.scc = function(wave.scc, *[read(wave) for read in reads])
        write(wave, result)

    return step


def _extended(immediate: Operand, kind: str) -> Operand:
    """The instructions with a k in their names hold a 16-bit constant."""
    return immediate._replace(value=signed(int(immediate.value), 16) if kind == "i32" else immediate.value)


@decodes(f"s_({'|'.join(OPERATIONS)})")
def arithmetic(instruction: Instruction, name: str) -> Step:
    destination, *sources = instruction.operands
    return _apply(OPERATIONS[name], destination, [destination, *sources] if name.startswith("bitset") else sources)


@decodes(r"s_(mov|add|mul)k(?:_co)?_i32")
def arithmetic_with_immediate(instruction: Instruction, name: str) -> Step:
    destination, immediate = instruction.operands
    sources = [_extended(immediate, "i32")] if name == "mov" else [destination, _extended(immediate, "i32")]
    return _apply(OPERATIONS[f"{name}_i32"], destination, sources)


@decodes(r"s_cmp(k?)_(\w+)_(i32|u32|u64)")
def compare(instruction: Instruction, immediate: str, name: str, kind: str) -> Step:
    (a, b), holds = instruction.operands, COMPARISONS[name]
    operation = Operation(kind, lambda scc, a, b: (0, holds(a, b)))
    return _apply(operation, Operand("null"), [a, _extended(b, kind) if immediate else b])


@decodes(r"s_bitcmp([01])_(b32|b64)")
def compare_bit(instruction: Instruction, wanted: str, kind: str) -> Step:
    operation = Operation(kind, lambda scc, a, bit: (0, a >> bit % int(kind[1:]) & 1 == int(wanted)))
    return _apply(operation, Operand("null"), instruction.operands)


@decodes(r"s_(\w+)_saveexec_(b32|b64)")
def save_exec(instruction: Instruction, name: str, kind: str) -> Step:
    """How a divergent branch starts: keep the execution mask, and narrow it."""
    destination, source = instruction.operands
    combine, read, write = LOGIC[name], scalar_reader(source, kind), scalar_writer(destination)

    def step(wave: Wave) -> None:
        before = wave.read_scalar(EXEC, destination.count)
        wave.write_scalar(EXEC, destination.count, combine(read(wave), before))
        write(wave, before)
        wave.scc = bool(wave.active.any())

    return step


@decodes(r"s_load_(?:dword(?:x\d+)?|b(?:32|64|96|128|256|512)|([iu](?:8|16)))")
def load(instruction: Instruction, narrow: str | None) -> Step:
    destination, base, offset = instruction.operands
    read_base, write = scalar_reader(base, "b64"), scalar_writer(destination)
    read_offset = scalar_reader(offset, "i32" if offset.kind == "constant" else "u32")
    immediate = instruction.integer("offset")
    size = int(narrow[1:]) // 8 if narrow else 4 * destination.count
    extends_sign = narrow in ("i8", "i16")

    def step(wave: Wave) -> None:
        address = (read_base(wave) + read_offset(wave) + immediate) & -min(size, 4)  # the low bits are ignored
        write(wave, int.from_bytes(wave.memory.read_scalar(address, size), "little", signed=extends_sign))
        wave.memory.log.record(wave.number, np.array([address]), size)

    return step
