"""examples/movielens: on made-up ratings, and under `make test-torchrec` on the real ones."""

import importlib.util
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import pad
from typer.testing import CliRunner

from examples.movielens import __main__ as example
from examples.movielens import data, model, training
from tests.support.ranks import LOOPBACK

pytestmark = pytest.mark.usefixtures("stock_torch", "one_thread")

ROOT = Path(__file__).parent.parent
HALF = "FP16, BF16 gradients, cache"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def made_up(folder, flipped=()):
    """Forty users rate thirty movies each, and like the odd ones. `flipped` names places in each user's timeline."""
    choose = random.Random(0)
    ratings = [
        (user, movie, 5 if movie % 2 != (time in flipped) else 2, time)
        for user in range(40)
        for time, movie in enumerate(choose.sample(range(120), 30))
    ]
    users = [(user, 20 + user, "MF"[user % 2], "writer", f"{user}000") for user in range(40)]
    movies = [(movie, f"The Part{movie}", 1990, "Drama Comedy") for movie in range(120)]
    for name, rows in zip(data.FILES, (choose.sample(ratings, len(ratings)), users, movies), strict=True):
        lines = ["header", *("\t".join(map(str, row)) for row in rows)]
        (folder / name).write_text("\n".join(lines), encoding="utf-8")
    return folder


def report_of(*arguments, out):
    result = CliRunner().invoke(example.app, [*map(str, arguments), "--out", str(out)], catch_exceptions=False)
    assert result.exit_code == 0
    assert "GroupLens" in result.output
    return written(out)


def report_under_torchrun(*arguments, out):
    command = [*TORCHRUN, "--nproc-per-node=2", "-m", "examples.movielens", *map(str, arguments), "--out", out]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    report = written(out)
    assert (report["torchrec"], report["ranks"]) == (True, 2)
    return report


def written(out):
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    return json.loads(out.with_suffix(".json").read_text(encoding="utf-8"))


def check(runs, floor, route="torch"):
    assert runs["FP32"]["auc"] > floor
    assert runs["frozen tables"]["auc"] < runs["FP32"]["auc"] - 0.1
    for name in {"FP32", "FBGEMM"} & set(runs):
        assert abs(runs[HALF]["auc"] - runs[name]["auc"]) <= 0.002
    assert {f"embedding_forward: {route}", f"embedding_update: {route}"} <= set(runs["FP32"]["routes"])
    assert {*runs["FP32"]["routes"], f"embedding_prefetch: {route}"} <= set(runs[HALF]["routes"])
    assert runs.get("FBGEMM", {"routes": []})["routes"] == []
    assert runs[HALF]["cache"]["written_rows"] > runs[HALF]["cache"]["lines"]  # so it evicted


def test_it_learns_made_up_ratings(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "RUNS", {name: run for name, run in model.RUNS.items() if not run.fbgemm})
    report = report_of("--data", made_up(tmp_path), "--batch", 64, "--device", "cpu", out=tmp_path / "out")
    check(report["runs"], floor=0.95)
    saved = json.loads((ROOT / "docs" / "results" / "movielens.json").read_text(encoding="utf-8"))
    assert (report.keys(), report["runs"][HALF].keys()) == (saved.keys(), saved["runs"][HALF].keys())


def test_the_half_run_is_in_16_bits_and_starts_where_fp32_does(tmp_path):
    start = model.first_weights(data.load(made_up(tmp_path)).rows, seed=0)
    full, half = (model.build(model.RUNS[name], start, 0, torch.device("cpu"))[0] for name in ("FP32", HALF))
    pooled = half.tables(torch.zeros(7, dtype=torch.int64), torch.arange(8))
    assert (half.tables.host_weights.dtype, pooled.dtype) == (torch.float16, torch.bfloat16)
    both = [[*each.tables.table_weights(), *each.top.parameters()] for each in (half, full)]
    torch.testing.assert_close(*both, rtol=0, atol=0, check_dtype=False)


def test_no_label_reaches_its_own_features_or_earlier_ones(tmp_path):
    plain, late = data.load(made_up(tmp_path)), data.load(made_up(tmp_path, flipped=range(24, 30)))
    assert torch.equal(late.held_out.labels, 1 - plain.held_out.labels)
    torch.testing.assert_close((late.training, late.held_out.bags), (plain.training, plain.held_out.bags))

    changed = data.load(made_up(tmp_path, flipped=[10])).training
    assert (changed.labels != plain.training.labels).view(40, 24).all(0).nonzero().tolist() == [[10]]
    for feature, bags in changed.bags.items():
        padded = [
            pad(each, (0, data.HISTORY - each.shape[1]), value=-1) for each in (bags, plain.training.bags[feature])
        ]
        same = torch.eq(*padded).view(40, 24, -1).all(2).all(0)
        assert same[:11].all()
        assert same[11] == (feature not in ("liked", "disliked"))


def test_auc_counts_pairs():
    scores, labels = torch.randint(6, (50,)).float(), torch.randint(2, (50,))
    gaps = scores[labels == 1][:, None] - scores[labels == 0]
    assert training.auc(scores, labels) == pytest.approx(float((gaps.sign() + 1).mean() / 2))


def test_nothing_is_fetched_unasked_and_bad_flags_are_named(tmp_path, monkeypatch):
    monkeypatch.delattr(data, "fetch")
    for arguments, words in [
        (["--data", tmp_path / "absent"], "--fetch downloads"),
        (["--data", made_up(tmp_path), "--out", tmp_path / "absent" / "out"], "there is no folder"),
        (["--data", tmp_path, "--fetch", "--batch", 961], "only 960 ratings"),
    ]:
        result = CliRunner().invoke(example.app, list(map(str, arguments)))
        assert result.exit_code == 2
        assert words in result.output


@pytest.mark.torchrec
def test_the_real_ratings_on_one_process_and_under_torchrun(tmp_path):
    pytest.importorskip("torchrec", reason="TorchRec level: run make test-torchrec")
    arguments = ["--data", str(tmp_path / "ml-100k"), "--fetch", "--device", "cpu"]
    arguments += ["--epochs", "1", "--batch", "1024", "--points", "1"]
    alone = report_of(*arguments, out=tmp_path / "alone")
    sharded = report_under_torchrun(*arguments, out=tmp_path / "sharded")
    for report in (alone, sharded):
        assert list(report["runs"]) == list(model.RUNS)
        check(report["runs"], floor=0.77)
    for name in model.RUNS:
        assert abs(sharded["runs"][name]["auc"] - alone["runs"][name]["auc"]) <= 1e-4  # it is the same model


@pytest.mark.without_fbgemm
def test_under_torchrun_without_fbgemm(tmp_path, monkeypatch):
    if "REAL_FBGEMM" not in os.environ:
        pytest.skip("run make test-without-fbgemm")
    arguments = ["--data", made_up(tmp_path), "--device", "cpu", "--batch", 64, "--points", 3]
    sharded = report_under_torchrun(*arguments, out=tmp_path / "sharded")["runs"]
    assert list(sharded) == ["FP32", HALF, "frozen tables"]
    check(sharded, floor=0.95)
    monkeypatch.setattr(model, "RUNS", {"FP32": model.RUNS["FP32"]})
    alone = report_of(*arguments, out=tmp_path / "alone")["runs"]
    torch.testing.assert_close(sharded["FP32"]["curve"], alone["FP32"]["curve"], rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="there is no TorchRec here")
def test_on_one_gpu_without_fbgemm(tmp_path):
    hiding_fbgemm = "import sys; sys.modules['fbgemm_gpu'] = None; from examples.movielens.__main__ import app; app()"
    arguments = ["--data", made_up(tmp_path), "--device", "cuda", "--batch", 64, "--out", tmp_path / "out"]
    command = [*TORCHRUN, "--nproc-per-node=1", "--no-python", sys.executable, "-c", hiding_fbgemm]
    variables = os.environ | {"NCCL_SOCKET_IFNAME": LOOPBACK}
    subprocess.run([*command, *map(str, arguments)], cwd=ROOT, env=variables, check=True, timeout=500)
    report = json.loads((tmp_path / "out.json").read_text(encoding="utf-8"))
    assert report["torchrec"]
    assert list(report["runs"]) == ["FP32", HALF, "frozen tables"]
    check(report["runs"], floor=0.95, route="triton")
    assert "jagged_offsets: triton" in report["runs"]["FP32"]["routes"]
