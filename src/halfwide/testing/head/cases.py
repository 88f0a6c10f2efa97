"""Calls of the head's fused ops to run, and their verdicts. Tests and `check` share them.

The sm90 kernels take only a weight with aligned dense rows, so every feature comes both at a width that is a
multiple of 8, though not of a tile, and at an odd one. Each mix of features costs several compilations, so a case has
many at once.
"""

import functools

import torch
from torch import Tensor

import halfwide as hw
from halfwide.testing.estimates import Estimate
from halfwide.testing.head import sampling
from halfwide.testing.head.operands import LogprobCase, Operands, forward, make, run
from halfwide.testing.head.oracle import expected
from halfwide.testing.judging import Finding, Verdict, bits, combined, compared

OP = "logprobs"

_FP16, _BF16, _FP32 = torch.float16, torch.bfloat16, torch.float32

logprobs = functools.partial(LogprobCase, "logprobs")
cross_entropy = functools.partial(LogprobCase, "cross_entropy")
statistics = functools.partial(LogprobCase, "token_statistics")
at_ids = functools.partial(LogprobCase, "logprobs_at")
top = functools.partial(LogprobCase, "top_logprobs")

ALIGNED, ODD = 72, 35
ENTROPY = ("entropy",)
EVERY = "entropy", "mean_logprob", "log_collision"
BY_MASS = "entropy", "log_collision"  # unlike the mean, they can do without the logits whose probability is zero
LITTLE = 144 * 1024  # bytes of scratch


def features(tokens: int, vocabulary: int, width: int, scratch: int = LITTLE) -> list[LogprobCase]:
    """Every feature at one shape. Those that work in blocks get twice the tokens."""
    one, several = (tokens, vocabulary, width), (2 * tokens + 1, vocabulary, width)
    return [
        logprobs(*one, offset=300.0),
        logprobs(*one, outputs=ENTROPY, temperature="each", bias=_FP32, banned=True, ignored="runs", padding=7),
        statistics(*one, _FP16, EVERY, scale=-1.5, softcap=5.0, temperature=0.7, bias=_FP16, ignored="scattered"),
        cross_entropy(*one, label_smoothing=0.1, z_loss=0.01, recompute=False, confident=True, ignored="scattered"),
        # Unless it is scaled up, all of the logits' gradient is below FP16's least step.
        logprobs(*one, _FP16, bias=_FP32, rank=8, main_grad=True, upstream=2.0**-28, ignored="runs", int32=True),
        cross_entropy(
            *several, outputs=ENTROPY, reduction="none", bias=_BF16, rank=5, fp32_lora=False, dropout=True,
            ignored="scattered", padding=64, scratch=scratch,
        ),
        cross_entropy(*several, reduction="sum", scale=0.5, softcap=30.0, main_grad=True, scratch=scratch),
        logprobs(*several, temperature="0-d", frozen=("weight",), confident=True, ignored="runs", scratch=scratch),
        statistics(
            *several, _FP16, BY_MASS, temperature="each", bias=_FP32, banned=True,
            recompute=False, ignored="scattered", scratch=scratch,
        ),
    ]  # fmt: skip


def listing(tokens: int, vocabulary: int, width: int, scratch: int = LITTLE) -> list[LogprobCase]:
    """`logprobs_at` and supports. With `scratch`, they take several blocks in each pass."""
    shape = tokens, vocabulary, width
    return [
        at_ids(*shape, listed=7, temperature="each", bias=_FP32, banned=True, ignored="runs", scratch=scratch),
        at_ids(*shape, _FP16, listed=3, scale=-1.5, softcap=5.0, rank=8, main_grad=True, upstream=2.0**-28, int32=True),
        statistics(*shape, _FP16, EVERY, support=9, temperature="each", bias=_FP16, ignored="runs", scratch=scratch),
        cross_entropy(*shape, support=5, label_smoothing=0.1, z_loss=0.01, softcap=30.0, rank=4, confident=True),
        at_ids(*shape, listed=4, support=6, ignored="scattered", frozen=("weight",)),
        at_ids(*shape, listed=2, confident=True, frozen=("hidden",)),
    ]  # fmt: skip


TOP = top(17, 601, ALIGNED, listed=20, temperature=0.7, offset=300.0, padding=7, scratch=54_000)  # in two blocks

# Each case with the schedule that its `scratch` must give. A kept chunk has at least 2048 classes.
_free = functools.partial(cross_entropy, recompute=None)
SCHEDULED = {
    _free(20, 257, ALIGNED, outputs=ENTROPY, ignored="scattered"): "keep all",
    # With more tokens than features, the gradient holds only a part. With fewer, it holds all but the last few classes.
    _free(24, 6500, 16, outputs=ENTROPY, bias=_FP32, ignored="scattered", padding=7, scratch=150_000): "keep some",
    _free(9, 4500, 16, _FP16, reduction="none", softcap=30.0, temperature=0.7, scratch=80_000): "keep some",
    _free(9, 6000, 16, outputs=ENTROPY, main_grad=True, confident=True, scratch=110_000): "keep some",
    _free(300, 389, 16, reduction="none", frozen=("weight",), ignored="runs", scratch=400_000): "early",
    _free(600, 260, 16, label_smoothing=0.1, z_loss=0.01, bias=_BF16, rank=4, padding=3, scratch=490_000): "early",
}  # fmt: skip

CASES = (
    *features(150, 601, ALIGNED),
    *features(140, 389, ODD),
    *listing(140, 601, ALIGNED),
    TOP,
    *SCHEDULED,
    *sampling.CASES,
    # Few tokens, as in decoding, and the least vocabularies.
    logprobs(1, 257, ALIGNED, outputs=ENTROPY, frozen=("hidden", "weight"), batch_invariant=True),
    logprobs(37, 257, ALIGNED, recompute=False, confident=True, frozen=("hidden",), batch_invariant=True),
    statistics(9, 1, 8, outputs=EVERY, padding=3),
    statistics(20, 257, ALIGNED, outputs=BY_MASS, softcap=16.0, rank=16, frozen=("weight",), recompute=False),
    cross_entropy(20, 257, ALIGNED, _FP16, label_smoothing=0.5, softcap=200.0, scale=20.0, recompute=False),
    logprobs(20, 300, ALIGNED, outputs=ENTROPY, softcap=20.0, bias=_FP32, banned=True, recompute=False),
    # Nothing to do.
    cross_entropy(0, 257, ALIGNED, outputs=ENTROPY, bias=_FP32, rank=4),
    cross_entropy(150, 601, ALIGNED, label_smoothing=0.1, z_loss=0.01, recompute=False, ignored="all"),
    logprobs(150, 601, ALIGNED, _FP16, bias=_FP32, rank=8, main_grad=True, ignored="all", int32=True),
    # Layouts. Padded rows are aligned whatever their width, and have NaN within the last vector.
    logprobs(33, 130, ALIGNED, hidden="columns", weight="columns", offset=300.0, outputs=ENTROPY),
    logprobs(33, 130, ALIGNED, hidden="shifted", weight="shifted"),
    logprobs(70, 130, ODD, hidden="padded", weight="padded"),
    logprobs(70, 256, 128, hidden="strided"),
    # Unless it is scaled down, the logits' gradient overflows FP16.
    logprobs(13, 67, 1, _FP16, weight="strided", frozen=("hidden",), main_grad=True, upstream=2.0**17),
)

GPU_SCHEDULED = {
    _free(1100, 50257, 520, outputs=ENTROPY, ignored="scattered", scratch=2**25): "keep some",
    _free(300, 50257, 520, _FP16, reduction="none", bias=_FP32, scratch=2**23): "keep some",
    _free(3000, 9001, 520, reduction="none", frozen=("weight",), ignored="runs", scratch=2**24): "early",
    _free(9000, 9001, 520, _FP16, main_grad=True, ignored="scattered", upstream=2.0**12, scratch=2**26): "early",
}

# Sizes that fill a GPU, so that each program of a persistent kernel takes several tiles, and sums grow long.
GPU_CASES = (
    *features(1100, 9001, 520, scratch=2**23),
    *listing(1100, 9001, 520, scratch=2**23),
    *GPU_SCHEDULED,
    *sampling.GPU_CASES,
    top(300, 151936, 256, listed=64),
    top(1100, 9001, 520, _FP16, listed=200, softcap=30.0, scratch=2**23),
    logprobs(300, 50257, 768, outputs=ENTROPY, ignored="scattered"),
    logprobs(8, 151936, 256, outputs=ENTROPY, frozen=("hidden", "weight"), batch_invariant=True),
    cross_entropy(9000, 2056, 264, _FP16, upstream=2.0**-4, main_grad=True),
    logprobs(520, 4104, 4096),
    logprobs(8, 50257, 576, recompute=False),  # dgrad has three tiles, each split many ways by stream-K
    logprobs(1100, 9001, 515, offset=300.0),
)


def _compared(name: str, result: Tensor, wanted: Estimate, dtype: torch.dtype) -> Finding:
    if (result.shape, result.dtype) != (wanted.value.shape, dtype):
        return Finding(torch.inf, f"{name} is {tuple(result.shape)} {result.dtype}")
    return compared(name, result, wanted)


def compare(results: dict[str, Tensor], wanted: dict[str, Estimate], operands: Operands) -> Finding:
    """The worst error as a share of its bound, and the first fault."""
    if "ids" in results:
        results = results | {"top": results["logprob"]}
        if (results.pop("ids").sort(1).values.diff(dim=1) <= 0).any():
            return Finding(torch.inf, "a token's top ids repeat")
    if set(results) != set(wanted):
        return Finding(torch.nan, f"it gave {sorted(results)}, where {sorted(wanted)} are due")
    types = {f"grad_{name}": tensor.dtype for name, tensor in operands.inputs.items()} | {"is_top": torch.bool}
    return combined([_compared(name, results[name], wanted[name], types.get(name, _FP32)) for name in wanted])


def with_top_ids(case: LogprobCase, operands: Operands) -> Operands:
    """The gradient of `top_logprobs` follows its choice between classes that are equal within rounding."""
    if case.function != "top_logprobs":
        return operands
    with torch.no_grad():
        return operands._replace(ids=forward(case, operands)["ids"].clamp(0, case.vocabulary - 1))


def judge(case: LogprobCase, operands: Operands) -> Verdict:
    """Run a case on whichever route the options give, and say what is wrong with the results, if anything."""
    operands = with_top_ids(case, operands)
    wanted, before = expected(case, operands), [bits(buffer).clone() for buffer in operands.buffers]
    old = None if operands.main_grad is None else operands.main_grad.clone()
    with hw.trace() as calls:
        results = run(case, operands)
    error, fault = compare(results, wanted, operands)
    if old is not None:
        results["main_grad"].copy_(old)
    if not all(map(torch.equal, before, map(bits, operands.buffers))):
        return Verdict(calls, torch.nan, "it wrote to an input, or beside main_grad")
    return Verdict(calls, error, fault)


def verify(case: LogprobCase | sampling.SampleCase, device: torch.device | str, seed: int = 0) -> Verdict:
    if isinstance(case, sampling.SampleCase):
        return sampling.verify(case, device, seed)
    return judge(case, make(case, device, seed))
