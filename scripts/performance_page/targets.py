"""What halfwide aims for, held against the reports."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from halfwide.bench.gemm.peers import CAST
from halfwide.bench.grouped.workloads import TRAINING
from halfwide.bench.head.measure import COMPILED, KEEPING
from scripts.performance_page import races
from scripts.performance_page.formats import error, percent, ratio, size
from scripts.performance_page.races import OURS, AllSeries, Row
from scripts.performance_page.reports import Reports, model_rows

Show = Callable[[float], str]


class Target(NamedTuple):
    subject: str
    bar: str
    measured: str
    met: bool


def at_least(subject: str, value: float, bar: float, show: Show | None = None) -> Target:
    written = (show(bar), show(value)) if show else (f"{bar:g}x", ratio(value, bar))
    return Target(subject, f"at least {written[0]}", written[1], value >= bar)


def at_most(subject: str, value: float, bar: float, show: Show | None = None) -> Target:
    written = (show or ratio)(value)
    if value > bar and written == (show or ratio)(bar):
        written = f"just over {written}"
    return Target(subject, f"at most {show(bar) if show else f'{bar:g}x'}", written, value <= bar)


def _products(series: AllSeries, real_head: Row) -> Iterator[Target]:
    heads, precise = series["heads"], series["precise"]
    yield at_least("Heads at 1 to 64 tokens, against `torch.mm(out_dtype)`", heads.worst, 1)
    yield at_least("The same, geomean", heads.geomean, 1.15)
    yield at_least("Large GEMMs by the default route, against it", series["gemms"].worst, 0.97)
    yield at_least("`batch_invariant` at 1 to 4096 tokens, against it", series["invariant"].worst, 0.9)
    yield at_least("`precise` on the first two GEMMs, against the FP32 cast", min(precise.against(CAST).speeds[:2]), 9)
    for form in ("precise", "widen"):
        worst = max(race.row["error"] for race in series[form].races)
        yield at_most(f"Error of `{form}`, up to K = 131072", worst, 1.8e-6, error)
    yield at_most("Host time a call, over `torch.mm`'s", 1 / series["mm_host"].worst, 1.5)
    yield at_most("A head's memory beyond its output", max(race.row["extra_bytes"] for race in heads.races), 0, size)
    narrow, *_, ours = (way["max_logprob_error"] for way in real_head["ways"])
    yield at_least("BF16 logits' log-prob error over halfwide's, on a real head", narrow / ours, 100)


def _logprobs(series: AllSeries, real_head: Row) -> Iterator[Target]:
    rows, errors = [race.row for race in series["loss"].races], real_head["max_sampled_logprob_error"]
    yield at_least("Forward, against one vendor GEMM", series["scoring"].worst, 0.93)
    yield at_least("With backward, against Liger", series["loss_liger"].worst, 1.2)
    for subject, way, gradients in (
        ("Peak memory beyond the gradients", OURS, "gradient_bytes"),
        ("The same at ten times the tokens", races.TEN_TIMES, "gradient_bytes_at_ten_times"),
    ):
        yield at_most(subject, max(row["ways"][way]["peak_bytes"] - row[gradients] for row in rows), 2**29, size)
    yield at_least("`recompute=False`, against compiled BF16 logits", series["loss_kept"].against(COMPILED).worst, 0.9)
    memory = max(row["ways"][KEEPING]["peak_bytes"] / row["ways"][COMPILED]["peak_bytes"] for row in rows)
    yield at_most("Its peak memory, over theirs", memory, 1.1)
    gain = errors["16-bit logits"] / errors["halfwide.logprobs"]
    yield at_least("BF16 logits' error over that of `hw.logprobs`, on a real head", gain, 100)


def _experts(series: AllSeries) -> Iterator[Target]:
    adding = series["accumulate"]
    for peer, name, worst, geomean in (
        (races.GRAPHED, "cuBLAS on four streams in a CUDA graph", 0.95, 1.05),
        (races.GROUPED_THEN_ADD, "`torch._grouped_mm` and `add_`", 1.2, 1.5),
    ):
        yield at_least(f"Weight gradient added into FP32, against {name}", adding.against(peer).worst, worst)
        yield at_least("The same, geomean", adding.against(peer).geomean, geomean)
    views = max(adding.against("separate views").speeds)
    yield at_most("Its time into a view for each expert, over that into one tensor", views, 1.05)
    yield at_most("Goal: its time over the floor", max(race.over_floor for race in adding.races), 1.15)
    yield at_least("Forward, against `torch._grouped_mm`", series["forward"].worst, 0.95)
    yield at_least("Input gradient, against it", series["dgrad"].worst, 0.95)
    extra = max(race.row["extra_bytes"] for race in (*adding.races, *series["wgrad"].races))
    smallest = min(2 * own.in_features * own.out_features for own in TRAINING.values())
    yield Target("Memory of the weight gradient", "no gradient-sized temporary", size(extra), extra < smallest)


def _bags(series: AllSeries, growth: list[Row]) -> Iterator[Target]:
    step, lookup = races.without_ragged(series["step"]), races.without_ragged(series["lookup"])
    yield at_least("A step against FBGEMM, on all but the ragged bags", step.worst, 1.25)
    yield at_least("The same, geomean", step.geomean, 1.8)
    yield at_least("Goal: that geomean", step.geomean, 3)
    yield at_most("Goal: a step's time over the floor", max(race.over_floor for race in step.races), 1.3)
    yield at_least("Forward alone, against FBGEMM", lookup.worst, 1)
    yield at_least("The small batch in eager wall time, against FBGEMM", series["eager"].on(OURS).speed, 2)
    plain = {row["workload"]: row for row in growth if row["change"] == "as it is"}

    def changes(figure: str, start: str) -> list[float]:
        return [row[figure] / plain[row["workload"]][figure] for row in growth if row["change"].startswith(start)]

    yield at_most("Time with ten times the lookups", max(changes("microseconds", "ten times")), 11)
    yield at_most("Scratch memory with ten times the rows", 1 / min(changes("scratch_bytes", "a tenth")), 1)


def _cache(series: AllSeries) -> Iterator[Target]:
    race = series["cache"].on(races.LRU)
    ours, theirs = race.row["caches"][OURS], race.row["caches"]["FBGEMM"]
    yield at_least("A step behind an LRU cache, against FBGEMM", race.speed, 1.5)
    yield at_least("Goal: the same", race.speed, 3)
    yield at_least("Hit rate, where FBGEMM's is the bar", ours["hit_rate"], theirs["hit_rate"], percent)
    yield at_most("GPU memory beyond the lines and state, likewise", ours["kept_bytes"], theirs["kept_bytes"], size)
    yield at_most("The same at a step's peak", ours["peak_bytes"], theirs["peak_bytes"], size)


def _shapes(series: AllSeries) -> Iterator[Target]:
    for own in races.of_shapes(series):
        yield at_least(f"{races.OPS[own.group]}, against the fastest rival", own.worst, races.CLIFF)


def _curves(reports: Reports) -> Iterator[Target]:
    for row in model_rows(reports, "curves"):
        gap, bound = row["ways"][OURS]["errors"]["curve"], row["bounds"]["curve"]
        yield at_most(f"{row['workload']}: gap to the reference's loss curve", gap, bound, percent)


def gather(reports: Reports, series: AllSeries) -> dict[str, list[Target]]:
    """By the heading of their section."""
    found = {
        "Products": _products(series, reports["h100-smollm2"]),
        "Log-probs": _logprobs(series, reports["h100-smollm2"]),
        "Experts": _experts(series),
        "Embedding bags": _bags(series, reports["h100-bags"]["bags"]["growth"]),
        "Tables in host memory": _cache(series),
        "Other shapes": _shapes(series),
        "Whole models": _curves(reports),
    }
    return {heading: listed for heading, own in found.items() if (listed := list(own))}
