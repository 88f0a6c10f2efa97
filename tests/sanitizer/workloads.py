"""What runs under the sanitizer: `python -m tests.sanitizer.workloads TOOL NAME`. Its last line says that it ended."""

import faulthandler
import re
import sys
from dataclasses import replace

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

import halfwide as hw
from halfwide.testing.embedding import cases as bags
from halfwide.testing.gemm import cases as gemms
from halfwide.testing.grouped import cases as experts
from halfwide.testing.head import cases as heads
from halfwide.testing.head.sampling import SampleCase
from halfwide.testing.moe import cases as layers
from tests.support import jagged

FP16 = torch.float16
_BAGS = bags.BagCase(((300, 36), (7, 36)), "rowwise_adagrad", 40, dtype=FP16, repeats=(300,), faulty=True, steps=1)
_CACHED = bags.BagCase(((3000, 36),), bags=20, length=12, locations="cached", sets=3, algorithm="lfu", steps=1)
_, _, _, _KEEPS_SOME, _EARLY, _ = heads.SCHEDULED

# Ragged sizes throughout. The Hopper kernels get more tiles than programs, so that their pipelines wrap between tiles.
WORKLOADS = {
    "gemms": (
        gemms,
        gemms.Case(31, 257, 200),
        gemms.Case(3, 40, 5000, bias=torch.float32, out="padded", beta=1.0),
        gemms.Case(130, 20008, 136),
        gemms.Case(70, 400, 2104, FP16, precise=True),
    ),
    "head": (heads, heads.logprobs(150, 20001, 136, outputs=heads.ENTROPY, ignored="scattered", main_grad=True)),
    "head, kept": (heads, heads.logprobs(9, 4001, heads.ALIGNED, FP16, recompute=False)),
    "head, masked": (heads, heads.logprobs(20, 300, heads.ALIGNED, FP16, softcap=20.0, bias=FP16, banned=True)),
    "head, portable": (heads, heads.logprobs(70, 389, heads.ODD, ignored="runs")),
    "head, schedules": (heads, _KEEPS_SOME, _EARLY),
    "head, stored logits": (
        heads,
        SampleCase(8, 20001, 72, logits="flat", banned=True, top_logprobs=20, mode="raw"),
        heads.top(70, 2100, heads.ALIGNED, listed=20, frozen=("hidden", "weight")),
    ),
    "head, scanned logits": (
        heads,
        heads.top(70, 2100, heads.ALIGNED, listed=20, frozen=("hidden", "weight"), scratch=100_000),
        heads.at_ids(70, 2100, heads.ALIGNED, listed=3, ignored="runs", frozen=("hidden", "weight"), scratch=100_000),
    ),
    "experts": (
        experts,
        experts.forward((70, 0, 1, 133, 64) * 8, 1032, 72, 2200, storage="reversed", bias=FP16),
        experts.add_wgrad((70, 0, 1, 133, 64) * 8, 264, 264),
        experts.SPLIT_K[0],
    ),
    "experts, portable": (
        experts,
        *(op(experts.BAD_SIZES[2][0], *experts.ODD, 90) for op in (experts.forward, experts.add_wgrad)),
    ),
    "expert layers": (
        layers,
        layers.LayerCase(1100, 520, 264, experts=4, top_k=3, routing="faulty", main_grad=True),
        layers.LayerCase(20, *layers.ALIGNED, routing="faulty", frozen=layers.INPUTS),
    ),
    "expert layers, portable": (layers, layers.gpt_oss(70, *layers.ODD, routing="faulty")),
    "bags": (bags, replace(_BAGS, weighted=True), replace(_BAGS, optimizer="rowwise_adam", state_dtype=torch.bfloat16)),
    # The radix sort takes two passes for the larger table.
    "bags, long": (bags, replace(_BAGS, tables=((3000, 36), (7, 36)), bags=20, length=1700, repeats=(8000,))),
    # Both have slices. The shorter bags also get a tile with a tail.
    "bags, in parts": (bags, *(replace(_BAGS, tables=((300, 320), (7, 520)), length=length) for length in (12, 1))),
    "bags, unpooled": (bags, replace(_BAGS, bags=5000, length=0.1, pooling="none")),
    "bags, many spans": (bags, replace(_BAGS, bags=9000, length=0.1, faulty=False)),  # `halt` has an entry for each
    "cache": (bags, _CACHED),
    "jagged": (jagged, *jagged.SANITIZED),
}


def run(name, device):
    family, *cases = WORKLOADS[name]
    with hw.options(route="triton"):
        return [family.verify(case, device) for case in cases]


@triton.jit
def planted_faults(out):
    """Reads past its tensor, and has all warps write and read one shared word with no barrier between."""
    thread = tl.arange(0, 128)
    racy: tl.constexpr = "{ .shared .b32 word; st.volatile.shared.b32 [word], $1; ld.volatile.shared.b32 $0, [word]; }"
    seen = tl.inline_asm_elementwise(racy, "=r,r", [thread], tl.int32, False, 1)
    tl.store(out + thread, seen + tl.load(out + thread + 1))


def repeat_tritons_barrier():
    """Triton's `warp_specialize` hands each warp its job in a shared word: a write, `barrier.sync 1`, and a read.

    racecheck misses that barrier for about one warp in four, and never misses two in a row. With nothing between
    them, the second orders no access that the first does not, so it can hide no race.
    """
    assemble = CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda backend, ptx, *rest: assemble(
        backend, re.sub(r"barrier\.sync\s+1;", r"\g<0> \g<0>", ptx), *rest
    )


if __name__ == "__main__":
    tool, name = sys.argv[1:]
    faulthandler.dump_traceback_later(60)  # shows where a slow run is, and lets it go on
    if tool == "racecheck":
        repeat_tritons_barrier()
    if name == planted_faults.__name__:
        planted_faults[(1,)](torch.zeros(128, dtype=torch.int32, device="cuda"))
    else:
        assert [verdict.fault for verdict in run(name, "cuda") if verdict.fault] == []
    torch.cuda.synchronize()
    print("finished")
