"""`halfwide demo`."""

from pathlib import Path
from typing import Annotated

import typer

from halfwide import hardware
from halfwide.bench.demo import DECODE_BATCH, compare, load_head, model_head, random_head, save_head
from halfwide.bench.reports import Report, describe_environment, environment, microseconds
from halfwide.cli import output


def _print(report: Report) -> None:
    output.console.print(describe_environment(report) + "\n")
    title = f"A {' x '.join(map(str, report['shape']))} head ({report['head']})"
    columns = "largest log-prob error", "greedy tokens changed", f"time for {DECODE_BATCH} tokens"
    with output.table(title, "", *columns) as add_row:
        for row in report["ways"]:
            changed = f"{row['greedy_tokens_changed']} of {report['tokens']}"
            add_row(row["way"], f"{row['max_logprob_error']:.1e}", changed, microseconds(row["microseconds"]))
    errors = "; ".join(f"{name}, {error:.1e}" for name, error in report["max_sampled_logprob_error"].items())
    output.console.print(f"Largest error in the log-probs of sampled tokens: {errors}.")
    output.console.print("halfwide took the {route} route: {why}.".format(**report["ways"][-1]))


def demo(
    model: Annotated[str | None, typer.Option(help="A transformers checkpoint, by hub name or folder.")] = None,
    save: Annotated[Path | None, typer.Option(help="Also write the head and its inputs to this new file.")] = None,
    load: Annotated[Path | None, typer.Option(help="Use a head from --save, as on an offline machine.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """Show a head's error, time and route beside its baselines. Needs no download and no GPU."""
    device = hardware.default_device()
    with output.plain_errors():
        if model and load:
            raise ValueError("give --model or --load, not both")
        if save and (save.exists() or not save.parent.is_dir()):
            raise ValueError(f"--save needs a new file in a folder that exists, got {save}")
        hidden, weight = model_head(model, device) if model else load_head(load) if load else random_head()
        if save:
            save_head(save, hidden, weight)
        results = compare(hidden.to(device), weight.to(device), output.progress)
    output.show(environment() | {"head": str(model or load or "random weights")} | results, as_json, _print)
