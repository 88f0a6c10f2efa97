import json
from types import SimpleNamespace

import pytest
import torch

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.grouped import deepgemm, trials, workloads
from halfwide.bench.shapes import measure as shapes
from halfwide.bench.variants import PORTABLE
from halfwide.dispatch import options
from tests.support.commands import run


@pytest.fixture(autouse=True)
def one_workload(monkeypatch):
    for table in ("TRAINING", "DECODING"):
        monkeypatch.setattr(workloads, table, dict([next(iter(getattr(workloads, table).items()))]))
    monkeypatch.setattr(timing, "device_microseconds", lambda variants, *args, **kwargs: dict.fromkeys(variants, 1.0))


def test_every_gemm_of_the_experts_is_checked_and_reported(tmp_path):
    printed = run("bench", "experts", "--small", "--save", tmp_path / "run.json").stdout
    parts = json.loads((tmp_path / "run.json").read_text())["experts"]["parts"]
    assert list(parts) == ["accumulate", "forward", "dgrad", "wgrad", "decode"]
    assert all(row["right"] for part in parts.values() for row in part["rows"])
    assert [name for name, part in parts.items() if PORTABLE in part["rows"][0]["microseconds"]] == ["forward"]
    assert PORTABLE not in parts["forward"]["against"]
    assert "added into FP32" in printed
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_gradient_that_is_not_added_fails_the_run(tmp_path, monkeypatch):
    wgrad = hw.grouped_wgrad
    monkeypatch.setattr(hw, "grouped_wgrad", lambda *args, **kwargs: wgrad(*args, **kwargs | {"accumulate": False}))
    assert "WRONG" in run("bench", "experts", "--small", "--save", tmp_path / "run.json", status=1).stdout


@pytest.mark.parametrize(("suite", "function"), [("experts", "grouped_mm"), ("logprobs", "logprobs")])
def test_a_fault_of_the_portable_kernels_alone_fails_the_run(tmp_path, monkeypatch, suite, function):
    sound = getattr(hw, function)

    def spoiled(*args, **kwargs):
        is_portable = (function, "portable") in options.decode(options.active.key).backend
        return sound(*args, **kwargs) * (1.02 if is_portable else 1)

    monkeypatch.setattr(hw, function, spoiled)
    assert "WRONG" in run("bench", suite, "--small", "--save", tmp_path / "run.json", status=1).stdout


def deepgemm_nn(rows, weight, out, experts):
    """As in DeepGEMM, the first row of each block of 128 decides the block's expert."""
    assert experts.dtype == torch.int32
    out.copy_((rows.view(-1, 128, rows.shape[1]) @ weight[experts[::128]]).view_as(out))


def deepgemm_tn(grad, x, out, counts, sizes, addend):
    assert sizes.tolist() == counts
    assert not any(count % 128 for count in counts)
    pairs = zip(grad.float().split(counts), x.float().split(counts), strict=True)
    out.copy_(addend + torch.stack([own_grad.t() @ own_x for own_grad, own_x in pairs]))


@pytest.mark.parametrize("part", ["accumulate", "forward", "dgrad"])
def test_deepgemm_gets_padded_rows_and_is_dropped_if_wrong(part, monkeypatch, caplog):
    package = SimpleNamespace(
        m_grouped_bf16_gemm_nn_contiguous=deepgemm_nn,
        m_grouped_bf16_gemm_nt_contiguous=lambda rows, weight, *rest: deepgemm_nn(rows, weight.mT, *rest),
        k_grouped_bf16_gemm_tn_contiguous=deepgemm_tn,
    )
    working, name = trials.working, deepgemm.DEEPGEMM
    monkeypatch.setattr(deepgemm, "find", lambda device: package)
    monkeypatch.setattr(trials, "working", lambda makers, device: working({name: makers[name]}, torch.device("cuda")))
    layer = trials.make_layer(workloads.Workload(16, 1500, 16, 24), torch.device("cpu"))
    _, make_trial = trials.PARTS[part]
    assert name in make_trial(layer, True).variants

    monkeypatch.setattr(deepgemm.Padding, "apply", lambda pad, rows: rows.new_ones(len(pad.experts), rows.shape[1]))
    assert name not in make_trial(layer, True).variants
    assert "its result is wrong" in caplog.text


def test_the_loss_is_checked_and_reported(tmp_path, monkeypatch):
    printed = run("bench", "logprobs", "--small", "--save", tmp_path / "run.json").stdout
    first, second = json.loads((tmp_path / "run.json").read_text())["logprobs"]["rows"]
    assert first["right"]
    assert second["right"]
    assert "halfwide, ten times the tokens" in first["ways"]
    assert PORTABLE in first["forward_microseconds"]
    assert "half the tokens ignored" in printed
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    logprobs = hw.logprobs
    monkeypatch.setattr(hw, "logprobs", lambda *args, **kwargs: logprobs(*args, **kwargs).bfloat16().float())
    assert "WRONG" in run("bench", "logprobs", "--small", "--save", tmp_path / "run.json", status=1).stdout


@pytest.mark.parametrize(
    ("family", "function"),
    [("mm", "logits"), ("logprobs", "logprobs"), ("grouped", "grouped_mm"), ("bags", None)],
)
def test_other_shapes_are_checked_and_set_beside_their_baselines(tmp_path, monkeypatch, family, function):
    whole = shapes.FAMILIES[family]
    monkeypatch.setattr(shapes, "FAMILIES", {family: whole._replace(shapes=dict([next(iter(whole.shapes.items()))]))})
    run("bench", "shapes", "--save", tmp_path / "run.json")
    rows = json.loads((tmp_path / "run.json").read_text())["shapes"]["rows"]
    assert all(row["right"] and row["floor_microseconds"] > 0 for row in rows)
    assert family != "grouped" or "blas route" in rows[0]["microseconds"]
    assert not any(PORTABLE in row["microseconds"] for row in rows), "it is ours too, and so no baseline"

    owner, name = (hw, function) if function else (hw.nn.EmbeddingBags, "forward")
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: sound(*args, **kwargs) * 1.02)
    assert "WRONG" in run("bench", "shapes", "--save", tmp_path / "run.json", status=1).stdout


def test_the_loads_are_uneven():
    sizes = workloads.uneven_sizes(workloads.Workload(32, 32768, 64, 64))
    assert [expert for expert, size in enumerate(sizes) if not size] == [15, 31]
    assert max(sizes) > 5 * min(filter(None, sizes))
    assert sum(sizes) == pytest.approx(32768, rel=0.01)
