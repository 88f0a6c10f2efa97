"""Where halfwide loses. Each reason here is shown only while the reports hold the loss that it explains."""

from collections.abc import Iterator
from typing import NamedTuple

from halfwide.bench.head.measure import LIGER
from scripts.performance_page import races
from scripts.performance_page.formats import ratio, size
from scripts.performance_page.races import OURS, AllSeries, Race, Series

_BY_SERIES = {
    "invariant": "At some batch sizes the tiles fill the last wave poorly.",
    "precise": "The vendor's call is less accurate. A second accumulator leaves room only for smaller tiles.",
    "widen": "It gives up the tensor cores, and is for cards that have none.",
    "mm_host": "This shows on small layers, unless they run in a CUDA graph.",
    "scoring": "The peer only makes the logits, and takes no softmax.",
    "loss": "halfwide makes the logits twice, so as not to store them.",
    "loss_host": "A short loss waits for the host, unless other work is queued before it.",
}
_BY_WORKLOAD = {
    "grouped_mm, lists": "Each member of a list is checked on every call.",
    races.LFU: "A warm LFU turns most missing rows away, and those are read from the host at random.",
}


class Loss(NamedTuple):
    slower: Series
    out_of: int
    why: str


def _reasons(key: str, race: Race) -> Iterator[str]:
    yield _BY_SERIES.get(key, "")
    yield _BY_WORKLOAD.get(race.label, "")
    if race.row.get("route") == "blas" and key in ("gemms", "mm_shapes") and race.peer.startswith("torch.mm"):
        yield "On `blas`, both sides run the vendor's kernel."
    if "BF16 logits" in race.peer or "16-bit logits" in race.peer:
        yield "16-bit logits are less accurate."


def of_time(series: AllSeries) -> Iterator[Loss]:
    for key, own in series.items():
        if (slower := own.under(1)).races:
            reasons = dict.fromkeys(reason for race in slower.races for reason in _reasons(key, race) if reason)
            yield Loss(slower, len(own.races), " ".join(reasons))


def _more_memory(own: Series) -> Iterator[str]:
    for race in own.races:
        ours, theirs = (race.row["ways"][way]["peak_bytes"] for way in (OURS, race.peer))
        if ours > 1.01 * theirs:
            yield f"{race.label}, {size(ours - theirs)} more than with {race.peer}"


def others(series: AllSeries) -> Iterator[str]:
    """A sentence for each loss other than time. Memory counts from 1% more than the peer's."""
    if more := "; ".join(_more_memory(series["loss"].against(LIGER))):
        yield f"Peak memory of the loss: {more}."
    if more := "; ".join(text for own in series.values() if own.group == "models" for text in _more_memory(own)):
        yield f"Peak memory of whole models: {more}."
    growth = {race.label: race.row["microseconds"][races.TEN_TIMES] / race.ours for race in series["loss"].races}
    if longer := ", ".join(f"{ratio(times)} as long on {label}" for label, times in growth.items() if times > 11):
        yield f"With ten times the tokens the loss needs a [fifth product](logprobs.md#memory), and takes {longer}."
    for policy, label in (("LRU", races.LRU), ("LFU", races.LFU)):
        caches = series["cache"].on(label).row["caches"]
        for rate, where in (
            ("hit_rate", "the rotation of batches. There every row comes again, so the order of ties matters"),
            ("hit_rate_on_new_batches", "new batches"),
        ):
            if caches[OURS][rate] < caches["FBGEMM"][rate]:
                yield f"{policy} hits less often than FBGEMM's on {where}."
