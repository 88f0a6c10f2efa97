"""The commands, gathered."""

import typer

from halfwide.cli import bench, check, demo, doctor, explain, report, tune

app = typer.Typer(
    help="16-bit in, FP32 out, on the fast path of every GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, doctor.doctor, explain.explain, check.check, bench.bench, tune.tune, report.report):
    app.command()(command)
