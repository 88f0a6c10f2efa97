"""From the text of AMDGPU assembly to instructions, operands and modifiers."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tools.simulator.errors import Unsupported

# Special registers are numbered among the scalar ones, and accumulators after the vector ones, as in the encoding.
VCC, TTMP, M0, EXEC = 106, 108, 124, 126
_FILES = {"v": ("vector", 0), "a": ("vector", 256), "s": ("scalar", 0), "ttmp": ("scalar", TTMP)}
_SPECIAL = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
}
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)(?:\.([lh]))?|\[(\d+):(\d+)\])")
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")  # commas inside brackets don't separate
_WRAPPERS = {r"-(.+)": "negate", r"neg\((.+)\)": "negate", r"\|(.+)\|": "absolute", r"sext\((.+)\)": "sign_extend"}
_MODIFIER = re.compile(r"(\w+)(?::(.+))?")


class Target(NamedTuple):
    name: str  # "gfx942"
    lanes: int

    @property
    def generation(self) -> int:
        """9 for CDNA; 10, 11 and 12 for RDNA 2, 3 and 4."""
        return int(self.name[3:-2])


class Operand(NamedTuple):
    kind: Literal["vector", "scalar", "constant", "null", "label"]
    index: int = 0  # the first register, or the instruction that a label marks
    count: int = 1  # registers
    value: int | float = 0  # of a constant; null reads as zero
    half: int | None = None  # 0 for v1.l, 1 for v1.h
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False


@dataclass
class Instruction:
    """Reading a modifier removes it. One that is left after decoding was not understood, which is an error."""

    opcode: str
    operands: list[Operand]
    modifiers: dict[str, str]
    target: Target

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def text(self, name: str, default: str) -> str:
        return self.modifiers.pop(name, default)

    def integer(self, name: str) -> int:
        return int(self.text(name, "0"), 0)

    def integers(self, name: str, default: list[int]) -> list[int]:
        return [int(item) for item in self.text(name, "").strip("[]").split(",") if item] or default


@functools.cache
def parse_operand(token: str) -> Operand | None:
    if register := _REGISTER.fullmatch(token):
        file, single, half, first, last = register.groups()
        kind, base = _FILES[file]
        count = 1 if single else int(last) - int(first) + 1
        return Operand(kind, base + int(single or first), count, half=half and "lh".index(half))
    if token in _SPECIAL:
        return Operand("scalar", *_SPECIAL[token])
    if token in ("off", "null"):
        return Operand("null")
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)", token):
        return Operand("constant", value=float(token) if "." in token else int(token, 0))
    for pattern, change in _WRAPPERS.items():
        if (wrapped := re.fullmatch(pattern, token)) and (inner := parse_operand(wrapped[1])):
            return inner._replace(**{change: True})
    return None


def parse_instruction(line: str, target: Target, labels: Mapping[str, int]) -> Instruction:
    opcode, *tokens = _TOKEN.findall(line)
    instruction = Instruction(opcode, [], {}, target)
    for token in tokens:
        if token in labels:
            instruction.operands.append(Operand("label", labels[token]))
        elif operand := parse_operand(token):
            instruction.operands.append(operand)
        elif modifier := _MODIFIER.fullmatch(token):
            instruction.modifiers[modifier[1]] = modifier[2] or ""
        else:
            raise Unsupported(f"operand {token}")
    return instruction


def split_lines(text: str) -> tuple[list[str], dict[str, int]]:
    """The instructions, without comments and directives, and the instruction that each label marks."""
    lines: list[str] = []
    labels = {}
    for raw in text.splitlines():
        line = " ".join(raw.partition(";")[0].split())
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
    return lines, labels
