"""Every timing of halfwide beside a baseline, in one form. The tables, the losses and the plots are made from these."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from scripts.performance_page import formats
from scripts.performance_page.reports import Reports, model_rows

OPS = {"mm": "GEMM", "logprobs": "Log-probs", "grouped": "Grouped GEMM", "bags": "Embedding bags"}
GROUPS = OPS | {"moe": "Expert layer", "models": "Whole models"}
CLIFF = 0.9  # an odd shape with a lower speedup is listed by name

# The reports' names for variants and workloads.
OURS = "halfwide"
NO_RECOMPUTE = "halfwide, recompute=False"
TEN_TIMES = "halfwide, ten times the tokens"
PORTABLE = "halfwide, portable"
SIX_GEMMS = "halfwide, six GEMMs alone"
MAIN_GRAD = "halfwide, into main_grad"
CAST = "FP32 cast"
COMPILED = "compiled BF16 logits"
LIGER = "Liger"
LIGER_SM90 = "Liger's Hopper kernel"
EAGER = "eager BF16 logits"
RECOMPUTING = "recompute=True"
ONE_GEMM = "one vendor GEMM"
GRAPHED = "4 streams, graphed"
GROUPED = "torch._grouped_mm"
GROUPED_THEN_ADD = "torch._grouped_mm + add_"
DEEPGEMM = "DeepGEMM"
SONIC = "SonicMoE"
SONIC_THEN_ADD = "SonicMoE + add_"
STOCK = "transformers"
COMPILED_STOCK = "compiled transformers"
BARE_OP = "a bare torch op"
VIEWS = "separate views"
LRU = "host + 5% cache"
LFU = "the same, LFU"

Row = Mapping[str, Any]


class Benchmark(NamedTuple):
    """One workload. Times are in microseconds."""

    label: str
    ours: float
    baseline: str
    theirs: float
    floor: float
    row: Row  # as the report has it

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours

    @property
    def over_floor(self) -> float:
        return self.ours / self.floor

    def against(self, baseline: str) -> "Benchmark":
        """With a named baseline in place of the fastest."""
        return self._replace(baseline=baseline, theirs=self.row["microseconds"][baseline])


class Series(NamedTuple):
    """The workloads of one kind of call."""

    group: str
    title: str
    benchmarks: list[Benchmark]
    in_overview: bool = True

    @property
    def speedups(self) -> list[float]:
        return [benchmark.speedup for benchmark in self.benchmarks]

    @property
    def worst(self) -> float:
        return min(self.speedups)

    @property
    def geomean(self) -> float:
        return statistics.geometric_mean(self.speedups)

    @property
    def baselines(self) -> list[str]:
        return list(dict.fromkeys(benchmark.baseline for benchmark in self.benchmarks))

    @property
    def labels(self) -> list[str]:
        return [benchmark.label for benchmark in self.benchmarks]

    def on(self, label: str) -> Benchmark:
        return {benchmark.label: benchmark for benchmark in self.benchmarks}[label]

    def under(self, speedup: float) -> "Series":
        return self._replace(benchmarks=[benchmark for benchmark in self.benchmarks if benchmark.speedup < speedup])

    def ending(self, suffix: str) -> "Series":
        return self._replace(benchmarks=[own for own in self.benchmarks if own.label.endswith(suffix)])

    def against(self, baseline: str) -> "Series":
        return self._replace(benchmarks=[benchmark.against(baseline) for benchmark in self.benchmarks])

    def having(self, baseline: str) -> "Series":
        """Against an optional baseline, on the workloads where it ran."""
        ran = [benchmark for benchmark in self.benchmarks if baseline in benchmark.row["microseconds"]]
        return self._replace(benchmarks=ran).against(baseline)


AllSeries = dict[str, Series]


def _of_times(row: Row, ours: str = OURS, not_baselines: Iterable[str] = ()) -> Benchmark:
    """Against the fastest of the row's other times."""
    times = row["microseconds"]
    baseline = min((name for name in times if name not in (ours, *not_baselines)), key=times.get)
    label = row.get("workload") or row.get("call") or formats.shape(row["shape"])
    return Benchmark(label, times[ours], baseline, times[baseline], row.get("floor_microseconds", 0), row)


def _of_variants(row: Row, time: str, ours: str = OURS) -> Benchmark:
    """For a row with a record for each variant, under "ways". Those named after halfwide are not baselines."""
    times = {name: variant[time] for name, variant in row["ways"].items()}
    return _of_times({**row, "microseconds": times}, ours, [name for name in times if name.startswith(OURS)])


def _gemm(report: Row, h200: Row) -> AllSeries:
    def of(*suites: str) -> list[Benchmark]:
        return [_of_times(row) for suite in suites for row in report["suites"][suite]["rows"]]

    h200_heads = [_of_times(row) for row in h200["suites"]["heads"]["rows"]]
    return {
        "heads": Series("mm", "LM heads at decode size", of("heads")),
        "heads_h200": Series("mm", "LM heads at decode size, on an H200", h200_heads, in_overview=False),
        "gemms": Series("mm", "Large GEMMs", of("gemms")),
        "invariant": Series("mm", "`batch_invariant`", of("invariant-heads", "invariant-gemms")),
        "precise": Series("mm", "`precise`", of("precise")),
        "widen": Series("mm", "`widen`, forced", of("widen"), in_overview=False),
        "mm_host": Series("mm", "Host time", [_of_times(row) for row in report["host"]], in_overview=False),
    }


def _logprobs(section: Row) -> AllSeries:
    def with_floor(gemms: int) -> list[Row]:
        return [row | {"floor_microseconds": gemms * row["product_floor_microseconds"]} for row in section["rows"]]

    forward = [{**row, "microseconds": row["forward_microseconds"]} for row in with_floor(1)]
    portable = [_of_times(row, PORTABLE, [OURS]) for row in forward]
    loss = Series("logprobs", "With backward", [_of_variants(row, "step") for row in with_floor(3)])
    saved = [_of_variants(row, "step", NO_RECOMPUTE) for row in with_floor(3)]
    return {
        "scoring": Series("logprobs", "Forward", [_of_times(row, OURS, [PORTABLE]) for row in forward]),
        "scoring_portable": Series("logprobs", "Forward, portable kernels", portable),
        "loss": loss,
        "loss_saved": Series("logprobs", "With backward, `recompute=False`", saved),
        "loss_liger": loss.against(LIGER)._replace(title="With backward, in bounded memory"),
        "loss_host": Series("logprobs", "Host time", [_of_times(row) for row in section["host"]], in_overview=False),
    }


def _schedules(section: Row) -> AllSeries:
    steps = Series("logprobs", "With entropy and backward", list(map(_of_times, section["rows"])))
    found = {
        "loss_entropy": steps.having(LIGER_SM90),
        "loss_short": steps.having(EAGER)._replace(title="Short losses, wall time"),
    }
    return {key: series for key, series in found.items() if series.benchmarks}


def _sampling(section: Row) -> AllSeries:
    def of(way: str) -> Series:
        rows = [row for row in section["rows"] if way in row["microseconds"]]
        return Series("logprobs", f"`sample`, {way}", [_of_times(row, way).against(f"torch, {way}") for row in rows])

    return {"sample": of("plain"), "sample_top_p": of("top-p 0.95")}


def _grouped(section: Row) -> AllSeries:
    titles = {
        "accumulate": "Weight gradient added into FP32",
        "wgrad": "Weight gradient in BF16",
        "forward": "Forward",
        "dgrad": "Input gradient",
        "decode": "Forward at decode size",
    }
    rows = {part: section["parts"][part]["rows"] for part in titles}
    found = {
        part: Series("grouped", title, [_of_times(row, OURS, [VIEWS, PORTABLE]) for row in rows[part]])
        for part, title in titles.items()
    }
    # The cards that run the portable kernels have no DeepGEMM.
    portable = [_of_times(row, PORTABLE).against(GROUPED) for row in rows["forward"]]
    found["forward_portable"] = Series("grouped", "Forward, portable kernels", portable)
    times = section["host_microseconds"]
    calls = [_of_times({"call": call, "microseconds": times}, call).against(GROUPED) for call in times]
    ours = [call for call in calls if call.label != GROUPED]
    return found | {"grouped_host": Series("grouped", "Host time", ours, in_overview=False)}


def _layers(section: Row) -> AllSeries:
    def of(title: str, rows: list[Row], ours: str, *baselines: str) -> Series:
        """Against the fastest of those baselines that ran."""
        benchmarks = [
            _of_times(row, ours, row["microseconds"].keys() - baselines)
            for row in rows
            if row["microseconds"].keys() & baselines
        ]
        return Series("moe", title, benchmarks)

    def decode(how: str) -> list[Row]:
        return [
            {"workload": f"{row['workload']}, batch {batch['tokens']}", "microseconds": batch[f"{how}_microseconds"]}
            for row in section["rows"]
            for batch in row["decode"]
        ]

    rows = section["rows"]
    found = {
        "layer": of("Forward and backward", rows, OURS, SONIC, COMPILED_STOCK, STOCK),
        "layer_main_grad": of("Into FP32 `main_grad`", rows, MAIN_GRAD, SONIC_THEN_ADD),
        # The cards that run the portable kernels may have no SonicMoE.
        "layer_portable": of("Portable kernels", rows, PORTABLE, COMPILED_STOCK, STOCK),
        "layer_eager": of("Decode size, eager wall time", decode("eager"), OURS, STOCK),
        "layer_graphed": of("Decode size, CUDA graph", decode("graphed"), OURS, STOCK),
    }
    return {key: series for key, series in found.items() if series.benchmarks}


def _bags(bags: Row, variations: Row, cache: Row) -> AllSeries:
    def of(row: Row, part: str) -> Benchmark:
        """FBGEMM gets its best case: the sum of its kernels' times, without the gaps between them."""
        times = {OURS: row[part]["microseconds"][OURS], "FBGEMM": row[part]["peer_microseconds"]}
        return _of_times({**row, **row[part], "microseconds": times})

    own = OURS, f"{OURS}, drop-in"
    eager = [_of_times(bags["eager"], name, [*own, BARE_OP])._replace(label=name) for name in own]
    return {
        "step": Series("bags", "A training step", [of(row, "step") for row in bags["rows"]]),
        "lookup": Series("bags", "Forward", [of(row, "forward") for row in bags["rows"]]),
        "variations": Series("bags", "A step with other settings", [of(row, "step") for row in variations["rows"]]),
        "eager": Series("bags", "Eager wall time", eager, in_overview=False),
        "cache": Series("bags", "A step on tables in host memory", [of(row, "step") for row in cache["rows"]]),
    }


def _beside_torchrec_and_torch(jagged: Row, drop_ins: Row) -> AllSeries:
    def of(clock: str) -> Series:
        rows = [row | {"microseconds": row[f"{clock}_microseconds"]} for row in jagged["rows"]]
        return Series("bags", f"Provided operators, {clock} time", [_of_times(row).against("FBGEMM") for row in rows])

    steps = Series("bags", "Drop-ins, wall time", list(map(_of_times, drop_ins["rows"])))
    return {"drop_ins": steps, "jagged": of("wall"), "jagged_device": of("device")._replace(in_overview=False)}


def _shapes(section: Row) -> AllSeries:
    by_op = {op: [_of_times(row) for row in section["rows"] if row["family"] == op and row["rival"]] for op in OPS}
    return {f"{op}_shapes": Series(op, "Other shapes", benchmarks) for op, benchmarks in by_op.items() if benchmarks}


def of_shapes(series: AllSeries) -> list[Series]:
    return [own for key, own in series.items() if key.endswith("_shapes")]


def _models(reports: Reports) -> AllSeries:
    """A series for each model, whose workloads are named as in "Decode, batch 1"."""
    found: AllSeries = {}
    for row in (row for section in ("models", "prompt", "trainers", "engine") for row in model_rows(reports, section)):
        title, _, _ = row["workload"].partition(",")
        found.setdefault(title, Series("models", title, [])).benchmarks.append(_of_variants(row, "microseconds"))
    return found


def gather(reports: Reports) -> AllSeries:
    """In the order of `GROUPS`."""
    found = _gemm(reports["h100"], reports["h200"]) | _logprobs(reports["h100-logprobs"]["logprobs"])
    found |= _schedules(reports["h100-schedules"]["schedules"]) | _sampling(reports["h100-sampling"]["sampling"])
    found |= _grouped(reports["h100-experts"]["experts"])
    found |= _layers(reports["h100-layers"]["layers"])
    found |= _bags(*(reports[f"h100-{name}"][name] for name in ("bags", "variations", "cache")))
    found |= _beside_torchrec_and_torch(*(reports[f"h100-{name}"][name] for name in ("jagged", "drop-ins")))
    if "h100-shapes" in reports:
        found |= _shapes(reports["h100-shapes"]["shapes"])
    found |= _models(reports)
    return {key: series for group in GROUPS for key, series in found.items() if series.group == group}
