"""`halfwide bench`: its arguments, and the tables that each section of its report is printed as."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from halfwide.bench import plot
from halfwide.bench.embedding import jagged
from halfwide.bench.embedding.drop_ins import SPARSE
from halfwide.bench.embedding.measure import PEER
from halfwide.bench.gemm.peers import CAST, VENDOR
from halfwide.bench.gemm.workloads import SUITES
from halfwide.bench.head.measure import EAGER, GEMM
from halfwide.bench.head.schedules import LIGER_SM90, RECOMPUTING
from halfwide.bench.layers.peers import STOCK
from halfwide.bench.models.prompt import OFF, ON
from halfwide.bench.reports import OURS, Report, Row, describe_environment, mebibytes, microseconds
from halfwide.bench.suites import FORMAT, REPORT_VERSION, rows_of, run
from halfwide.bench.variants import PORTABLE
from halfwide.cli import output
from halfwide.cli.output import console, table
from halfwide.dispatch import files
from halfwide.testing import judging

_CLIFF = 0.9  # a shape on which we have less than this share of a baseline's speed is counted
_NO_FBGEMM = "no peer, as FBGEMM is not installed for this device"


def _against(peer: str, summary: dict[str, float]) -> str:
    return f"{summary['geomean']:.2f}x the speed of {peer}, and {summary['worst']:.2f}x at worst"


def _speed(speedup: float | None) -> str:
    return f"{speedup:.2f}x" if speedup else ""


def _result(row: Row) -> str:
    """The error of a right result, where the row has a single one."""
    if not row["right"]:
        return "WRONG"
    return f"{row['error']:.1e}" if "error" in row else "right"


def _times_and_floor(row: Row, variants: list[str]) -> list[str]:
    return [microseconds(spent) for spent in (*map(row["microseconds"].get, variants), row["floor_microseconds"])]


def _print_times(title: str, columns: tuple[str, str], times: dict[str, float]) -> None:
    with table(title, *columns) as add_row:
        for name, spent in times.items():
            add_row(name, microseconds(spent))


def _print_gemms(suite: Report) -> None:
    first = suite["rows"][0]
    timed = [name for name in (OURS, VENDOR, CAST) if name in first["microseconds"]]
    title = f"{suite['title']}: {_against(first['peer'], suite)}"
    with table(title, "tokens x out x in", "route", *timed, "floor", "speed", "error") as add_row:
        for row in suite["rows"]:
            shape = "x".join(map(str, row["shape"]))
            add_row(shape, row["route"], *_times_and_floor(row, timed), _speed(row["speedup"]), _result(row))


def _costs(variant: Row) -> dict[str, str]:
    peak = variant["peak_bytes"]
    return {"a step": microseconds(variant["microseconds"]), "peak": f"{peak / 2**30:.2f} GiB" if peak else ""}


def _print_models(section: Report, figures: Callable[[Row], dict[str, str]] = _costs) -> None:
    """A table for each workload. `figures` gives a variant's first cells, by column."""
    for row in section["rows"]:
        columns = *figures(row["ways"][OURS]), *(f"error of {of}" for of in row["bounds"])
        with table(f"{row['workload']}: {_result(row)}", "", *columns, "routes") as add_row:
            for name, variant in row["ways"].items():
                errors = [f"{variant['errors'][of]:.1e}" if of in variant["errors"] else "" for of in row["bounds"]]
                routes = sorted({route for of_op in variant["routes"].values() for route in of_op})
                add_row(name, *figures(variant).values(), *errors, ", ".join(routes))
        console.print(f"{row['description']}\n")


def _print_prompt(section: Report) -> None:
    def figures(variant: Row) -> dict[str, str]:
        return {"tokens a second": f"{variant['tokens_per_second']:,.0f}"} | _costs(variant)

    for row in section["rows"]:
        _print_models({"rows": [row]}, figures)
        speed = row["ways"][ON]["tokens_per_second"] / row["ways"][OFF]["tokens_per_second"]
        default = "on" if row["widen_is_default"] else "off"
        console.print(f"With widen on it runs at {speed:.2f}x the speed. By default it is {default} here.\n")


def _print_engine(section: Report) -> None:
    def figures(variant: Row) -> dict[str, str]:
        rounds = variant["rounds_tokens_per_second"]
        return {
            "tokens a second": f"{variant['tokens_per_second']:,.0f} ({min(rounds):,.0f} to {max(rounds):,.0f})",
            "head and sampler": microseconds(variant["head_and_sampler_microseconds"]),
        }

    _print_models(section, figures)


def _print_curves(section: Report) -> None:
    _print_models(section, lambda variant: {"loss": f"{variant['losses'][0]:.4f} to {variant['losses'][-1]:.4f}"})


def _print_losses(title: str, variants: dict[str, Row]) -> None:
    with table(title, "", "forward", "with backward", "peak memory") as add_row:
        for name, own in variants.items():
            add_row(name, microseconds(own.get("forward")), microseconds(own["step"]), mebibytes(own["peak_bytes"]))


def _print_logprobs(section: Report) -> None:
    for row in section["rows"]:
        verdict = f"largest log-prob error {row['errors'][OURS]['logprob']:.1e}" if row["right"] else "WRONG"
        shape = "x".join(map(str, row["shape"]))
        _print_losses(f"Loss of {row['workload']}, {shape}, on {row['route']}: {verdict}", row["ways"])
        if GEMM in (times := row["forward_microseconds"]):
            for name, title in ((OURS, "Forward"), (PORTABLE, "On the portable kernels")):
                both = f"{microseconds(times[name])} beside {microseconds(times[GEMM])} for {GEMM}"
                console.print(f"{title}: {both}, {times[GEMM] / times[name]:.2f}x its speed\n")
        if row["variants"]:
            _print_losses(f"halfwide on {row['workload']}, with other arguments", row["variants"])
    if section["host"]:
        with table("Host time of a loss", "", OURS, EAGER) as add_row:
            for row in section["host"]:
                add_row(row["call"], *map(microseconds, row["microseconds"].values()))


def _print_schedules(section: Report) -> None:
    columns = "workload", "schedule", OURS, "in GEMMs", "beyond the gradients", RECOMPUTING, "peer", "speed", "error"
    with table("The loss, with backward. Short ones are wall times.", *columns) as add_row:
        for row in section["rows"]:
            times, peak = row["microseconds"], row["peak_bytes"][OURS]
            gemms = f"{times[OURS] / times[GEMM]:.2f}" if GEMM in times else ""
            ours = microseconds(times[OURS]), gemms, mebibytes(peak and peak - row["gradient_bytes"])
            peer = next((name for name in (LIGER_SM90, EAGER) if name in times), "")
            others = microseconds(times[RECOMPUTING]), peer, _speed(times.get(peer, 0) / times[OURS])
            add_row(row["workload"], row["schedule"], *ours, *others, _result(row))


def _print_sampling(section: Report) -> None:
    for (base, *others), rows in itertools.groupby(section["rows"], key=lambda row: list(row["microseconds"])):
        with table(f"Time over that of {base} alone", "workload", "route", base, *others, "error") as add_row:
            for row in rows:
                times = row["microseconds"]
                ratios = [f"{times[name] / times[base]:.2f}x" for name in others]
                add_row(row["workload"], row["route"], microseconds(times[base]), *ratios, _result(row))


def _print_experts(section: Report) -> None:
    for part in section["parts"].values():
        timed = list(part["rows"][0]["microseconds"])
        against = "; ".join(_against(peer, summary) for peer, summary in part["against"].items())
        title = f"{part['title']}: {against or 'no peer runs on this device'}"
        with table(title, "workload", "route", *timed, "floor", "error") as add_row:
            for row in part["rows"]:
                add_row(row["workload"], row["route"], *_times_and_floor(row, timed), _result(row))
    if section["host_microseconds"]:
        _print_times("Host time a call, 128 experts", ("call", "time"), section["host_microseconds"])


def _print_layers(section: Report) -> None:
    for row in section["rows"]:
        title = f"Expert layer of {row['workload']}, on {row['route']}: {_result(row)}"
        with table(title, "", "forward and backward", "kept for backward", "largest error") as add_row:
            for name, spent in row["microseconds"].items():
                error = f"{judging.worst(row['errors'][name].values()):.1e}" if name in row["errors"] else ""
                add_row(name, microseconds(spent), mebibytes(row["kept_bytes"].get(name)), error)
            add_row("floor", microseconds(row["floor_microseconds"]), "", "")
    for pair in section["against"]:
        console.print(f"{pair['way']}: {_against(pair['rival'], pair)}")
    timed = [(how, name) for how in ("eager", "graphed") for name in (OURS, STOCK)]
    columns = [f"{name}, {how}" for how, name in timed]
    with table("Expert layers, forward at decode size", "workload", "tokens", *columns, "error") as add_row:
        for row in section["rows"]:
            for batch in row["decode"]:
                times = [microseconds(batch[f"{how}_microseconds"].get(name)) for how, name in timed]
                add_row(row["workload"], str(batch["tokens"]), *times, f"{batch['errors'][OURS]:.1e}")


def _print_beside_fbgemm(title: str, rows: list[Row], part: str) -> None:
    with table(title, "workload", "route", OURS, PEER, "floor", "speed", "result") as add_row:
        for row in rows:
            own = row[part]
            times = map(microseconds, (own["microseconds"][OURS], own["peer_microseconds"], own["floor_microseconds"]))
            add_row(row["workload"], row["calls"][0]["route"], *times, _speed(own["speedup"]), _result(row))


def _print_drop_ins(section: Report) -> None:
    title = f"Embedding and EmbeddingBag, the wall time of a training step: {_against(SPARSE, section)}"
    with table(title, "workload", "route", OURS, SPARSE, "speed", "error") as add_row:
        for row in section["rows"]:
            times = [microseconds(row["microseconds"][name]) for name in (OURS, SPARSE)]
            add_row(row["workload"], row["route"], *times, _speed(row["speedup"]), _result(row))


def _print_jagged(section: Report) -> None:
    def cells(timed: Row, clock: str) -> list[str]:
        times = timed[f"{clock}_microseconds"]
        shown = [microseconds(times.get(name)) for name in (OURS, PEER, jagged.TORCH)]
        return [*shown, _speed(times.get(PEER, 0) / times[OURS]), _result(timed)]

    for clock in jagged.CLOCKS:
        summary = _against(f"FBGEMM {section['fbgemm']}", section[clock]) if section[clock] else _NO_FBGEMM
        title = f"The jagged operators of a TorchRec step, {clock} time: {summary}"
        with table(title, "workload", "route", OURS, PEER, "torch route", "speed", "result") as add_row:
            for row in section["rows"]:
                add_row(row["workload"], "", *cells(row, clock))
                for call in row["calls"]:
                    add_row(f"  {call['call']}", call["route"], *cells(call, clock))


def _print_steps(title: str, section: Report) -> None:
    summary = _against(f"FBGEMM {section['fbgemm']}", section) if "geomean" in section else _NO_FBGEMM
    _print_beside_fbgemm(f"{title}: {summary}", section["rows"], "step")


def _print_bags(section: Report) -> None:
    _print_steps("Embedding bags, a training step", section)
    _print_beside_fbgemm("The forward pass alone", section["rows"], "forward")
    if eager := section["eager"]:
        _print_times(f"Eager wall time, {eager['workload']}", ("module", "a step"), eager["microseconds"])
    with table("Growth", "workload", "change", "a step", "scratch") as add_row:
        for row in section["growth"]:
            add_row(row["workload"], row["change"], microseconds(row["microseconds"]), mebibytes(row["scratch_bytes"]))


def _print_cache(section: Report) -> None:
    rows = section["rows"]
    peer = f"beside FBGEMM {section['fbgemm']}" if section["fbgemm"] else f"with {_NO_FBGEMM}"
    _print_beside_fbgemm(f"Tables in host memory, a training step, {peer}", rows, "step")
    if rows and (gathers := rows[0].get("gather_microseconds")):
        times = ", and ".join(f"{microseconds(spent)} {order}" for order, spent in gathers.items())
        console.print(f"torch reads the rows that a step of {rows[0]['workload']} misses in {times}.\n")
    columns = "workload", "module", "lines", "hit rate", "on new batches", "memory kept", "at a step's peak"
    with table("Their caches. Memory is the GPU's, beyond the lines and the optimizer's state", *columns) as add_row:
        for row in rows:
            for module, cache in row.get("caches", {}).items():
                rates = [f"{cache[rate]:.2%}" for rate in ("hit_rate", "hit_rate_on_new_batches")]
                memory = [mebibytes(cache.get(part)) for part in ("kept_bytes", "peak_bytes")]
                add_row(row["workload"], module, mebibytes(cache["line_bytes"]), *rates, *memory)


def _print_shapes(section: Report) -> None:
    rows = sorted(section["rows"], key=lambda row: row["floor_microseconds"] / row["microseconds"][OURS])
    cliffs = sum(row["speedup"] < _CLIFF for row in rows if row["rival"])
    title = f"Other shapes, by time over the floor: {cliffs} of {len(rows)} are under {_CLIFF}x the speed of a baseline"
    with table(title, "workload", "route", OURS, "over the floor", "fastest baseline", "speed", "result") as add_row:
        for row in rows:
            spent = row["microseconds"][OURS]
            ours = microseconds(spent), f"{spent / row['floor_microseconds']:.2f}x"
            add_row(row["workload"], row["route"], *ours, row["rival"] or "", _speed(row["speedup"]), _result(row))


_SECTIONS: dict[str, Callable[[Report], None]] = {
    "models": _print_models,
    "prompt": _print_prompt,
    "trainers": _print_models,
    "engine": _print_engine,
    "curves": _print_curves,
    "drop-ins": _print_drop_ins,
    "jagged": _print_jagged,
    "logprobs": _print_logprobs,
    "schedules": _print_schedules,
    "sampling": _print_sampling,
    "experts": _print_experts,
    "layers": _print_layers,
    "bags": _print_bags,
    "variations": functools.partial(_print_steps, "Other embedding steps"),
    "cache": _print_cache,
    "shapes": _print_shapes,
}
_Names = Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join([*SUITES, *_SECTIONS])}. Default: all.")]


def _print(report: Report) -> None:
    console.print(describe_environment(report))
    console.print("Ceilings: {read_gb_per_s:.0f} GB/s read, {tflops:.3g} TFLOP/s\n".format(**report["ceilings"]))
    for suite in report["suites"].values():
        _print_gemms(suite)
    for name, print_section in _SECTIONS.items():
        if report[name]:
            print_section(report[name])
    if report["host"]:
        with table("Host time a call", "call", "route", OURS, "torch.mm", "ratio") as add_row:
            for row in report["host"]:
                times = map(microseconds, row["microseconds"].values())
                add_row(row["call"], row["route"], *times, _speed(row["ratio"]))
    if report["host_clock"]:
        console.print(f"Timed by the host's clock, as the GPU's events were false: {', '.join(report['host_clock'])}")
    for death in report["died"]:
        kept = len(report["unfinished"].get(death["during"], ()))
        console.print(f"DIED in {death['during']}: the process {death['how']}. Rows that were saved first: {kept}")


def bench(
    suites: _Names = None,
    save: Annotated[Path, typer.Option(help="The JSON report; the plot goes beside it.")] = Path("halfwide-bench.json"),
    small: output.Small = False,
    isolate: output.Isolate = None,
    as_json: output.AsJson = False,
) -> None:
    """Time halfwide, its peers and the device's ceilings in one run. Exits with 1 on a wrong result or a crash."""
    with output.plain_errors():
        output.check_save(save)
        write = functools.partial(files.write, save, FORMAT, REPORT_VERSION)
        with output.runner(isolate) as runner:
            report = run(suites, small, output.progress, write, runner)
    output.show(report, as_json, _print)
    if importlib.util.find_spec("matplotlib"):
        plot.draw(report).savefig(save.with_suffix(".png"), dpi=plot.DPI)
        output.messages.print(f"Saved {save} and {save.with_suffix('.png')}")
    else:
        output.messages.print(f"Saved {save}. The plot needs matplotlib: pip install matplotlib")
    if report["died"] or not all(row["right"] for row in rows_of(report)):
        raise typer.Exit(1)
