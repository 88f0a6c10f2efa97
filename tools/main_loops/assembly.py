"""Finding the main loop in a kernel's assembly, and telling what each of its instructions does."""

import re
from dataclasses import dataclass, field

_BYTES = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4, "short": 2, "byte": 1}


@dataclass(frozen=True)
class Instruction:
    text: str
    comment: str = ""

    @property
    def name(self) -> str:
        return self.text.split()[0]

    def is_a(self, pattern: str) -> bool:
        return bool(re.match(pattern, self.name))

    @property
    def is_matrix(self) -> bool:
        return self.is_a(r"v_(mfma|wmma|dot2)")

    @property
    def is_fma(self) -> bool:
        return self.is_a(r"v_(pk_|dual_)?fma")

    @property
    def is_load(self) -> bool:
        """From global or scratch memory."""
        return self.is_a(r"(buffer|global|flat|scratch)_load")

    @property
    def is_async_copy(self) -> bool:
        """A load that goes straight to LDS."""
        return self.is_load and bool(re.search(r"\blds\b|_lds_", self.text))

    @property
    def is_streaming(self) -> bool:
        """A load that asks a cache not to keep its data, as CDNA 3, RDNA 3 and RDNA 4 spell that."""
        return self.is_load and bool(re.search(r"\b(nt|glc|scope:SCOPE_DEV)\b", self.text))

    @property
    def is_lds_move(self) -> bool:
        return self.is_a(r"ds_(read|write|load|store)")

    @property
    def is_barrier(self) -> bool:
        """RDNA 4 splits a barrier into a signal and a wait, which count as one."""
        return self.is_a(r"s_barrier(_signal)?$")

    @property
    def is_spill(self) -> bool:
        """Some chips spill with ordinary buffer instructions, so only LLVM's comment tells."""
        return self.is_a("scratch_") or bool(re.search(r"Folded (Spill|Reload)", self.comment))

    @property
    def width(self) -> int:
        """The bytes that each lane of a load or an LDS move carries."""
        if bits := re.search(r"_[biu](\d+)", re.sub(r"_d16(_hi)?|_tr_b16|_tr16", "", self.name)):
            is_pair = re.search(r"(read|write)2|2addr", self.name)
            return int(bits[1]) // 8 * (2 if is_pair else 1)
        return next(size for word, size in _BYTES.items() if word in self.name)

    @property
    def loads_left(self) -> int | None:
        """For a wait on loads, how many may still be in flight after it."""
        if self.name == "s_wait_loadcnt_dscnt":
            return int(self.text.split()[1], 0) >> 8
        found = re.search(r"vmcnt\((\d+)\)|s_wait_loadcnt (\w+)", self.text)
        return int(found[1] or found[2], 0) if found else None

    def flops(self, lanes: int) -> int:
        """Of a whole wave. A plain FMA takes the slot of a `v_dot2`, and so counts as one."""
        if shape := re.search(r"_(\d+)x(\d+)x(\d+)", self.name):
            return 2 * int(shape[1]) * int(shape[2]) * int(shape[3])
        return 4 * lanes


@dataclass
class Loop:
    parents: list[str]  # the headers of the loops around it
    body: list[Instruction] = field(default_factory=list)  # with that of its inner loops


def loops_of(assembly: str) -> dict[str, Loop]:
    """By header. LLVM's comment on each basic block says which loop it is in."""
    blocks = re.split(r"\n(?=\.LBB\d+_\d+:|; %bb\.\d+:)", assembly.split(".Lfunc_end0")[0])
    loops, members = {}, []
    for block in blocks:
        label = re.match(r"\.L(BB\d+_\d+):", block)
        if label and "Loop Header" in block:
            loops[label[1]] = Loop(parents=re.findall(r"Parent Loop (BB\d+_\d+)", block))
            members.append((label[1], block))
        elif inside := re.search(r"in Loop: Header=(BB\d+_\d+)", block):
            members.append((inside[1], block))
    for header, block in members:
        lines = re.findall(r"^\t([a-z][^;\n]*);?(.*)", block, re.MULTILINE)
        for name in (header, *loops[header].parents):
            loops[name].body += [Instruction(text.strip(), comment.strip()) for text, comment in lines]
    return loops


def work_of(body: list[Instruction]) -> list[Instruction]:
    """The instructions that multiply: those of the matrix cores and `v_dot2`, or else plain FMAs."""
    return [each for each in body if each.is_matrix] or [each for each in body if each.is_fma]


def main_loop(assembly: str) -> list[Instruction]:
    """The innermost loop that multiplies, and of several the one that multiplies most."""

    def rank(loop: Loop) -> tuple[bool, int, int]:
        return any(each.is_matrix for each in loop.body), len(loop.parents), len(work_of(loop.body))

    working = [loop for loop in loops_of(assembly).values() if work_of(loop.body)]
    if not working:
        raise ValueError("the kernel has no loop that multiplies")
    return max(working, key=rank).body


def spills_in_main_loop(assembly: str) -> int:
    """Stores and reloads of spilled registers in each trip. Those outside the loop are paid once a tile."""
    return sum(each.is_spill for each in main_loop(assembly))
