"""Where halfwide loses. Each reason here is shown only while the reports hold the loss that it explains."""

from collections.abc import Iterator
from typing import NamedTuple

from scripts.performance_page.benchmarks import (
    DEEPGEMM,
    LFU,
    LIGER,
    LRU,
    OURS,
    SONIC,
    TEN_TIMES,
    AllSeries,
    Benchmark,
    Series,
)
from scripts.performance_page.formats import ratio, size

_BY_SERIES = {
    "invariant": "At some batch sizes the last wave of tiles leaves part of the GPU idle.",
    "precise": "The baseline is less accurate. A second accumulator leaves registers only for smaller tiles.",
    "widen": "It gives up the tensor cores, and is for cards that have none.",
    "mm_host": "This shows on small layers, unless they run in a CUDA graph.",
    "scoring": "The baseline only computes the logits, and takes no softmax.",
    "scoring_portable": "The baseline takes no softmax. These kernels are for other cards, and use no TMA.",
    "forward_portable": "These kernels are for other cards, and use no TMA.",
    "loss": "halfwide computes some of the logits twice, so as not to store them.",
    "loss_short": "The smallest are bound by the host.",
    "drop_ins": "The host sets the pace, and torch's sparse SGD needs no sort.",
    "jagged": "The host sets the pace.",
    "loss_host": "A small loss is bound by the host, unless other work is queued before it.",
}
_BY_WORKLOAD = {
    "grouped_mm, lists": "In a list of weights, each is checked on every call.",
    "SFT with a LoRA": "The step is bound by the host, and the head is a small part of it.",
}


class Loss(NamedTuple):
    slower: Series
    out_of: int
    why: str


def _reasons(key: str, benchmark: Benchmark) -> Iterator[str]:
    yield _BY_SERIES.get(key, "")
    yield _BY_WORKLOAD.get(benchmark.label, "")
    on_blas = benchmark.row.get("route") == "blas"
    if on_blas and key in ("gemms", "mm_shapes") and benchmark.baseline.startswith("torch.mm"):
        yield "On the `blas` route, both sides run the vendor's kernel."
    if benchmark.baseline == DEEPGEMM:
        yield "DeepGEMM needs each expert's rows padded to 128, which is not timed."
    if "BF16 logits" in benchmark.baseline or "16-bit logits" in benchmark.baseline:
        yield "16-bit logits are less accurate."


def of_time(series: AllSeries) -> Iterator[Loss]:
    for key, own in series.items():
        if (slower := own.under(1)).benchmarks:
            reasons = (reason for benchmark in slower.benchmarks for reason in _reasons(key, benchmark) if reason)
            yield Loss(slower, len(own.benchmarks), " ".join(dict.fromkeys(reasons)))


def _more_memory(own: Series) -> Iterator[str]:
    for benchmark in own.benchmarks:
        ours, theirs = (benchmark.row["ways"][variant].get("peak_bytes") for variant in (OURS, benchmark.baseline))
        if ours and ours > 1.01 * theirs:
            yield f"{size(ours - theirs)} more than {benchmark.baseline} on {benchmark.label}"


def _keeps_more(layers: Series) -> Iterator[str]:
    for benchmark in layers.having(SONIC).benchmarks:
        ours, theirs = (benchmark.row["kept_bytes"][variant] for variant in (OURS, SONIC))
        if ours > 1.01 * theirs:
            yield f"{size(ours - theirs)} more than {SONIC} on {benchmark.label}"


def others(series: AllSeries) -> Iterator[str]:
    """A sentence for each loss other than time. Memory counts from 1% more than the baseline's."""
    if more := "; ".join(_more_memory(series["loss"].against(LIGER))):
        yield f"Peak memory of the loss: {more}."
    if more := "; ".join(text for own in series.values() if own.group == "models" for text in _more_memory(own)):
        yield f"Peak memory of whole models: {more}."
    if more := "; ".join(_keeps_more(series["layer"])):
        yield f"Memory that an expert layer keeps for backward: {more}."
    growth = {loss.label: loss.row["microseconds"][TEN_TIMES] / loss.ours for loss in series["loss"].benchmarks}
    if longer := ", ".join(f"{ratio(times)} as long on {label}" for label, times in growth.items() if times > 11):
        yield f"With ten times the tokens the loss needs a [fifth GEMM](logprobs.md#schedules), and takes {longer}."
    for policy, label in (("LRU", LRU), ("LFU", LFU)):
        caches = series["cache"].on(label).row["caches"]
        for rate, where in (
            ("hit_rate", "batches that it has seen before. There every row comes again, so the order of ties matters"),
            ("hit_rate_on_new_batches", "new batches"),
        ):
            if caches[OURS][rate] < caches["FBGEMM"][rate]:
                yield f"The {policy} cache hits less often than FBGEMM's on {where}."
