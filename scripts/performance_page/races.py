"""Every timing of halfwide beside a peer, in one form. Targets, losses and the overview are all made from these."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from halfwide.bench.embedding.workloads import WORKLOADS as BAG_WORKLOADS
from halfwide.bench.head.measure import KEEPING, LIGER
from scripts.performance_page import formats
from scripts.performance_page.reports import Reports, model_rows

OURS = "halfwide"
CLIFF = 0.9
OPS = {"mm": "Products", "logprobs": "Log-probs", "grouped": "Experts", "bags": "Embedding bags"}
GROUPS = OPS | {"models": "Whole models"}
LRU, LFU = "host + 5% cache", "the same, LFU"
TEN_TIMES = "halfwide, ten times the tokens"
GRAPHED, GROUPED_THEN_ADD = "4 streams, graphed", "torch._grouped_mm + add_"

Row = Mapping[str, Any]


class Race(NamedTuple):
    label: str
    ours: float
    peer: str
    theirs: float
    floor: float
    row: Row  # as the report has it

    @property
    def speed(self) -> float:
        return self.theirs / self.ours

    @property
    def over_floor(self) -> float:
        return self.ours / self.floor


class Series(NamedTuple):
    group: str
    title: str
    races: list[Race]
    in_overview: bool = True

    @property
    def speeds(self) -> list[float]:
        return [race.speed for race in self.races]

    @property
    def worst(self) -> float:
        return min(self.speeds)

    @property
    def geomean(self) -> float:
        return statistics.geometric_mean(self.speeds)

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(race.peer for race in self.races))

    def on(self, label: str) -> Race:
        return {race.label: race for race in self.races}[label]

    def under(self, speed: float) -> "Series":
        return self._replace(races=[race for race in self.races if race.speed < speed])

    def against(self, peer: str) -> "Series":
        """With a named peer in place of the fastest."""
        races = [race._replace(peer=peer, theirs=race.row["microseconds"][peer]) for race in self.races]
        return self._replace(races=races)


AllSeries = dict[str, Series]


def _race(row: Row, ours: str = OURS, not_peers: Iterable[str] = ()) -> Race:
    """Against the fastest of the row's other times."""
    times = row["microseconds"]
    peer = min((name for name in times if name not in (ours, *not_peers)), key=times.get)
    label = row.get("workload") or row.get("call") or formats.shape(row["shape"])
    return Race(label, times[ours], peer, times[peer], row.get("floor_microseconds", 0), row)


def _race_ways(row: Row, time: str, ours: str = OURS) -> Race:
    """For a row of ways, of which those named after halfwide are no peers."""
    times = {name: way[time] for name, way in row["ways"].items()}
    return _race({**row, "microseconds": times}, ours, [name for name in times if name.startswith(OURS)])


def _products(report: Row) -> AllSeries:
    def of(*suites: str) -> list[Race]:
        return [_race(row) for suite in suites for row in report["suites"][suite]["rows"]]

    return {
        "heads": Series("mm", "Heads at decode size", of("heads")),
        "gemms": Series("mm", "Large GEMMs", of("gemms")),
        "invariant": Series("mm", "`batch_invariant`", of("invariant-heads", "invariant-gemms")),
        "precise": Series("mm", "`precise`", of("precise")),
        "widen": Series("mm", "`widen`, forced", of("widen"), in_overview=False),
        "mm_host": Series("mm", "Host time", [_race(row) for row in report["host"]], in_overview=False),
    }


def _logprobs(section: Row) -> AllSeries:
    def floored(products: int) -> list[Row]:
        return [row | {"floor_microseconds": products * row["product_floor_microseconds"]} for row in section["rows"]]

    forward = [_race({**row, "microseconds": row["forward_microseconds"]}) for row in floored(1)]
    loss = Series("logprobs", "With backward", [_race_ways(row, "step") for row in floored(3)])
    kept = [_race_ways(row, "step", KEEPING) for row in floored(3)]
    return {
        "scoring": Series("logprobs", "Forward", forward),
        "loss": loss,
        "loss_kept": Series("logprobs", "With backward, `recompute=False`", kept),
        "loss_liger": loss.against(LIGER)._replace(title="With backward, no logits stored"),
        "loss_host": Series("logprobs", "Host time", [_race(row) for row in section["host"]], in_overview=False),
    }


def _experts(section: Row) -> AllSeries:
    titles = {
        "accumulate": "Weight gradient added into FP32",
        "wgrad": "Weight gradient in BF16",
        "forward": "Forward",
        "dgrad": "Input gradient",
        "decode": "Forward at decode size",
    }
    found = {
        part: Series("grouped", title, [_race(row, OURS, ["separate views"]) for row in section["parts"][part]["rows"]])
        for part, title in titles.items()
    }
    host, peer = section["host_microseconds"], "torch._grouped_mm"
    calls = [Race(call, spent, peer, host[peer], 0, {}) for call, spent in host.items() if call != peer]
    return found | {"grouped_host": Series("grouped", "Host time", calls, in_overview=False)}


def _bags(bags: Row, cache: Row) -> AllSeries:
    def race(row: Row, part: str) -> Race:
        """The report has FBGEMM's time at its best, which is less than any of its timings."""
        times = {OURS: row[part]["microseconds"][OURS], "FBGEMM": row[part]["peer_microseconds"]}
        return _race({**row, **row[part], "microseconds": times})

    own = OURS, f"{OURS}, drop-in"
    eager = [_race(bags["eager"], name, own)._replace(label=name) for name in own]
    return {
        "step": Series("bags", "A training step", [race(row, "step") for row in bags["rows"]]),
        "lookup": Series("bags", "Forward", [race(row, "forward") for row in bags["rows"]]),
        "eager": Series("bags", "Eager wall time", eager, in_overview=False),
        "cache": Series("bags", "A step on tables in host memory", [race(row, "step") for row in cache["rows"]]),
    }


def without_ragged(bags: Series) -> Series:
    """The workloads on which the targets are set."""
    return bags._replace(races=[race for race in bags.races if not BAG_WORKLOADS[race.label].ragged])


def _shapes(section: Row) -> AllSeries:
    by_op = {op: [_race(row) for row in section["rows"] if row["family"] == op and row["rival"]] for op in OPS}
    return {f"{op}_shapes": Series(op, "Other shapes", races) for op, races in by_op.items() if races}


def of_shapes(series: AllSeries) -> list[Series]:
    return [own for key, own in series.items() if key.endswith("_shapes")]


def _models(reports: Reports) -> AllSeries:
    """A series for each model, whose workloads are named as in "Decode, batch 1"."""
    found: AllSeries = {}
    for row in model_rows(reports, "models") + model_rows(reports, "prompt"):
        title = row["workload"].partition(",")[0]
        found.setdefault(title, Series("models", title, [])).races.append(_race_ways(row, "microseconds"))
    return found


def gather(reports: Reports) -> AllSeries:
    """In the order of `GROUPS`."""
    found = _products(reports["h100"]) | _logprobs(reports["h100-logprobs"]["logprobs"])
    found |= _experts(reports["h100-experts"]["experts"])
    found |= _bags(reports["h100-bags"]["bags"], reports["h100-cache"]["cache"])
    if "h100-shapes" in reports:
        found |= _shapes(reports["h100-shapes"]["shapes"])
    found |= _models(reports)
    return dict(sorted(found.items(), key=lambda item: list(GROUPS).index(item[1].group)))
