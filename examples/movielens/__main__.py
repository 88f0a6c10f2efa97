"""Train a recommender on MovieLens-100k, and compare the held-out AUC of FP32 tables, of FP16 tables with BF16
gradients and a small cache, of FBGEMM if it is installed, and of tables that don't train.

Run it from the repository's root, as `python -m examples.movielens --fetch`. Under `torchrun -m examples.movielens`,
TorchRec shards the tables. The plot needs halfwide's `plot` extra.
"""

import functools
import importlib.util
import json
import os
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import halfwide as hw
from examples.movielens import data, model, training
from halfwide.integrations.fbgemm import provide_fbgemm_gpu


def cache_figures(modules):
    """Under torchrun they are this rank's."""
    found = [module.cache_statistics() for module in modules]
    rows, missed = sum(each.rows for each in found), sum(each.missed_rows for each in found)
    lines = sum(sets * ways for sets, ways in (module.cache_shape for module in modules))
    return {"lines": lines, "hit_rate": round(1 - missed / rows, 4), "written_rows": sum(s.written_rows for s in found)}


def compare(ratings, runs, build, size, epochs, points, seed, device, rank, ranks):
    steps, held_out = training.batches(ratings, size, epochs, seed, device, rank, ranks)
    start = model.first_weights(ratings.rows, seed)
    results = {}
    with Progress(console=Console(stderr=True), disable=rank > 0) as progress:
        for name, run in runs.items():
            recommender, caches = build(run, start, seed, device)
            advance = functools.partial(progress.advance, progress.add_task(name, total=len(steps)))
            results[name] = training.train(recommender, steps, held_out, points, advance)
            if caches:
                results[name]["cache"] = cache_figures(caches)
    return results


def plot(report, path):
    from matplotlib.figure import Figure

    results = report["runs"]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    whole, close = figure.subplots(1, 2)
    for (name, result), style in zip(results.items(), ["C0o-", "C1x--", "C7+:", "C3s-"], strict=False):
        steps, values = torch.tensor(result["curve"], dtype=torch.float64).T
        whole.plot(steps, values, style, label=f"{name}: {result['auc']:.4f}")
        if model.RUNS[name].lr:
            close.plot(steps, values - torch.tensor(results["FP32"]["curve"], dtype=torch.float64)[:, 1], style)
    whole.set(title="Held-out AUC", xlabel="step")
    whole.legend(fontsize=9, frameon=False, loc="center right")
    close.set(title="Its difference from FP32", xlabel="step")
    sharding = f", TorchRec on {report['ranks']} ranks" if report["torchrec"] else ""
    figure.suptitle(f"MovieLens-100k (GroupLens), {report['device']}{sharding}, torch {report['torch']}", fontsize=10)
    figure.savefig(path, dpi=85)


def show(console, results):
    table = Table("run", "AUC", "less FP32", "ops and routes", box=None)
    for name, result in results.items():
        gap = result["auc"] - results["FP32"]["auc"]
        table.add_row(name, f"{result['auc']:.5f}", f"{gap:+.5f}", "\n".join(result["routes"]))
    console.print(table)
    for cache in (result["cache"] for result in results.values() if "cache" in result):
        console.print(
            "The cache has {lines} lines, hit {hit_rate:.1%} of rows, and wrote {written_rows}.".format(**cache)
        )


app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(help=__doc__, epilog=data.CREDIT)
def main(
    folder: Annotated[Path, typer.Option("--data", help="The folder of the ratings.")] = Path("ml-100k"),
    fetch: Annotated[bool, typer.Option("--fetch", help="If they aren't there, download them with pip.")] = False,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training ratings.")] = 2,
    batch: Annotated[int, typer.Option(min=1, help="Ratings in a step, over all ranks.")] = 512,
    points: Annotated[int, typer.Option(min=1, help="How often the AUC is measured.")] = 8,
    device: Annotated[str | None, typer.Option(help="cpu or cuda.", show_default="a GPU if there is one")] = None,
    seed: Annotated[int, typer.Option(help="For the first weights, the order and the rounding.")] = 0,
    out: Annotated[Path, typer.Option(help="Write OUT.png and OUT.json.")] = Path("halfwide-movielens"),
):
    launched = dist.is_torchelastic_launched()
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    rank, local_rank = (int(os.environ[name]) if launched else 0 for name in ("RANK", "LOCAL_RANK"))
    ranks = int(os.environ["WORLD_SIZE"]) if launched else 1
    build = model.build
    absent = [name for name in data.FILES if not (folder / name).is_file()]
    if absent and not fetch:
        raise typer.BadParameter(f"{folder} has no {absent[0]}; --fetch downloads 2 MB", param_hint="--data")
    if not out.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {out.parent}", param_hint="--out")
    if batch % ranks:
        raise typer.BadParameter(f"{ranks} ranks can't share {batch} ratings evenly", param_hint="--batch")
    if absent and local_rank == 0:
        data.fetch(folder)
    has_fbgemm = importlib.util.find_spec("fbgemm_gpu") is not None
    runs = {name: run for name, run in model.RUNS.items() if has_fbgemm or not run.fbgemm}
    if launched:
        if not has_fbgemm:
            provide_fbgemm_gpu()  # before TorchRec is imported
        from examples.movielens.sharded import build

        if place.type == "cuda":
            place = torch.device("cuda", local_rank)
            torch.cuda.set_device(place)
        dist.init_process_group("nccl" if place.type == "cuda" else "gloo")
        dist.barrier()  # the files are there
    ratings = data.load(folder)
    if batch > len(ratings.training.labels):
        raise typer.BadParameter(f"there are only {len(ratings.training.labels)} ratings", param_hint="--batch")

    results = compare(ratings, runs, build, batch, epochs, points, seed, place, rank, ranks)
    if launched:
        dist.destroy_process_group()
    if rank == 0:
        hardware = torch.cuda.get_device_name(place) if place.type == "cuda" else place.type.upper()
        where = {"device": hardware, "torchrec": launched, "ranks": ranks, "torch": torch.__version__}
        settings = {"halfwide": hw.__version__, "epochs": epochs, "batch": batch, "seed": seed}
        report = {"version": 1, **where, **settings, "data": data.CREDIT, "runs": results}
        Path(f"{out}.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        console = Console()
        show(console, results)
        console.print(f"{data.CREDIT}\nWrote {out}.json")
        if importlib.util.find_spec("matplotlib"):
            plot(report, f"{out}.png")
            console.print(f"Wrote {out}.png")
        else:
            console.print("There is no plot, since matplotlib is not installed.")


if __name__ == "__main__":
    app()
