"""`halfwide bench models`, `prompt` and `curves`: each row is right, and each check can fail."""

import functools
import json
import math
import sys
import weakref

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.bench.models import curves, decode, dlrm, mixed, moe, policy, prompt, qwen, rows
from halfwide.grouped import ops as grouped_ops
from halfwide.testing import judging
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("one_thread")

CPU = torch.device("cpu")


def bench(section, folder, status=0):
    """What it printed, and the rows that it saved, by workload."""
    result = run("bench", section, "--small", "--save", folder / "run.json", status=status)
    report = json.loads((folder / "run.json").read_text())
    return result, {row["workload"]: row for row in report[section]["rows"]}


def failed(workload):
    """The errors of a workload's first row that pass their bounds."""
    row = next(workload(CPU, True, []))
    found = {of for of, error in row["ways"]["halfwide"]["errors"].items() if not error <= row["bounds"][of]}
    assert row["right"] == (not found)
    return found


def spoil_result(monkeypatch, owner, name, change):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(sound(*args, **kwargs)))


def rounded(tensor):
    return tensor.bfloat16().to(tensor.dtype)


def with_gradient_times(factor):
    """The value stays as it is, so only a check of gradients can see it."""
    return lambda tensor: tensor.detach() + (tensor - tensor.detach()) * factor


def overwrite_main_grad(monkeypatch):
    write = grouped_ops.write_wgrad
    monkeypatch.setattr(
        grouped_ops, "write_wgrad", lambda operands, request: write(operands, request._replace(accumulate=False))
    )


def scale_the_tables_rate(monkeypatch, factor):
    sound = hw.optim.SGD
    monkeypatch.setattr(hw.optim, "SGD", lambda lr: sound(lr * factor))


def test_each_step_is_checked_and_timed_beside_its_baselines(tmp_path, monkeypatch):
    build, built = qwen.build, []

    def build_alone(*arguments):
        assert not any(weight() is not None for weight in built), "two of the full models would not fit in 80 GB"
        model = build(*arguments)
        built.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(qwen, "build", build_alone)
    result, found = bench("models", tmp_path)
    on_gpu = hardware.default_device().type == "cuda"
    decoding = [f"Decode, batch {batch}, {how}" for batch in (1, 32) for how in ("eager", "CUDA graph")[: 1 + on_gpu]]
    ops = {name: {"mm"} for name in decoding} | {
        "Policy gradient": {"logprobs"},
        "Mixture of experts": {"moe", "logprobs"},
        **{f"DLRM, batch {size}": {"embedding_forward", "embedding_update"} for size in (32, 256)},
    }
    assert list(found) == list(ops)
    for workload, row in found.items():
        ours, *stock = row["ways"].values()
        assert f"{workload}: right" in result.stdout
        assert ours["routes"].keys() >= ops[workload]
        assert stock
        assert not any(variant["routes"] for variant in stock)
        assert all(variant["microseconds"] > 0 and bool(variant["peak_bytes"]) == on_gpu for variant in (ours, *stock))
        for name, variant in row["ways"].items():  # one that did less would be no baseline
            assert all(error < 0.02 for error in variant["errors"].values()), name
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_decode_step_is_the_last_of_a_whole_forward_pass():
    model = qwen.build(qwen.QWEN3_8B, True, CPU, torch.float32).eval()
    tokens, cache = qwen.random_tokens(model, 2, 6), decode.FullCache(model, 2, 6)
    with torch.no_grad():
        whole = model(tokens, use_cache=True)
    for (keys, values), layer in zip(cache.layers, whole[1].layers, strict=True):
        keys[:, :, :-1], values[:, :, :-1] = layer.keys[:, :, :-1], layer.values[:, :, :-1]
    torch.testing.assert_close(decode.stepper(model, tokens[:, -1:], cache)()[1], whole.logits[:, -1])


def test_rounded_logits_fail_decode(monkeypatch):
    spoil_result(monkeypatch, hw.nn.LMHead, "forward", rounded)
    assert failed(decode.measure) == {"logits"}


@pytest.mark.parametrize(
    ("change", "seen_in"),
    [(lambda found: found + 1e-3, {"log-probs"}), (with_gradient_times(1.03), {"head's gradient", "body's gradient"})],
)
def test_wrong_logprobs_fail_the_policy_gradient(monkeypatch, change, seen_in):
    spoil_result(monkeypatch, hw, "logprobs", change)
    assert failed(policy.measure) == seen_in


def test_a_lost_microbatch_or_a_wrong_gemm_fails_the_mixture(monkeypatch):
    overwrite_main_grad(monkeypatch)
    assert failed(moe.measure) == {"gradients"}
    spoil_result(monkeypatch, hw, "moe", lambda result: result * 1.02)
    assert "output" in failed(moe.measure)


def test_the_full_mixture_adds_into_main_grad_on_hoppers_fused_kernels():
    model = qwen.build(qwen.QWEN3_MOE, False, torch.device("meta"))
    mixed.make_masters(model)
    block = moe.our_model(model).model.layers[0].mlp
    hidden = torch.empty(1, 4096, 2048, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with hw.options(target="sm_90"):
        forward = hw.explain(block, hidden)
        backward = hw.explain(block(hidden).backward, hidden)
    for call in (forward, backward):
        assert (call.op, call.route, call.config.backend) == ("moe", "triton", "sm90")
    assert backward.problem.wanted.gate_up.accumulate
    assert backward.problem.wanted.down.accumulate


@pytest.mark.parametrize("ours", [False, True], ids=["stock", "ours"])
@pytest.mark.stress
def test_the_compiled_mixtures_layers_share_their_graphs(ours, monkeypatch):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record))
    stock = qwen.build(qwen.QWEN3_MOE, True, CPU)
    stock.set_experts_implementation(moe.STOCK)
    optimizer = torch.optim.SGD(mixed.make_masters(stock))
    model = moe.our_model(stock) if ours else stock
    variant = moe.compiled_variant(model, optimizer, qwen.random_tokens(stock, 2, 1, 32), 0)
    assert max(variant.check().values()) < 1e-3
    variant.step()
    assert sum("scaled_dot_product_attention" in graph.code for graph in graphs) == 1
    assert any("grouped_mm" in graph.code for graph in graphs) != ours
    assert all(weight.main_grad.any() for weight in stock.parameters())


def test_a_wrong_update_or_rounded_bags_fail_dlrm(monkeypatch):
    scale_the_tables_rate(monkeypatch, 1.01)
    assert failed(dlrm.measure) == {"update"}
    spoil_result(monkeypatch, hw.nn.EmbeddingBags, "forward", rounded)
    assert "pooled" in failed(dlrm.measure)


def test_a_prompt_is_read_with_widen_on_and_off(tmp_path, monkeypatch):
    result, found = bench("prompt", tmp_path)
    assert list(found) == ["Prompt, BF16", "Prompt, FP16"]
    for row in found.values():
        on, off = row["ways"][prompt.ON], row["ways"][prompt.OFF]
        assert on["routes"] == {"mm": ["widen"]}
        assert "widen" not in off["routes"]["mm"]
        assert on["tokens_per_second"] == pytest.approx(4 * 32 / on["microseconds"] * 1e6)
        assert f"widen on it runs at {off['microseconds'] / on['microseconds']:.2f}x" in result.stdout

    spoil_result(monkeypatch, hw.nn.Linear, "forward", rounded)
    assert [row["right"] for row in bench("prompt", tmp_path, status=1)[1].values()] == [True, False]


def test_the_models_have_their_published_sizes():
    def billions(sizes):
        return sum(weight.numel() for weight in qwen.build(sizes, False, torch.device("meta")).parameters()) / 1e9

    assert billions(qwen.QWEN3_8B) == pytest.approx(8.19, abs=0.01)
    assert billions(qwen.QWEN3_1_7B) == pytest.approx(1.72, abs=0.01)
    assert 12 * billions(qwen.QWEN3_MOE) == pytest.approx(30.5, abs=0.05)


@pytest.mark.stress
def test_training_follows_the_reference(tmp_path):
    _, found = bench("curves", tmp_path)
    ops = {"Language model": "logprobs", "Mixture of experts": "moe", "DLRM": "embedding_update"}
    assert list(found) == list(ops)
    for workload, row in found.items():
        ours, reference = row["ways"]["halfwide"], row["ways"]["FP32"]
        assert row["right"]
        assert ops[workload] in ours["routes"]
        assert not reference["routes"]
        assert len(ours["losses"]) == curves.STEPS
        assert curves.fall(reference["losses"]) > 0.2 * reference["losses"][0]


@pytest.mark.parametrize(
    ("workload", "plant", "seen_in"),
    [
        ("Language model", lambda patch: spoil_result(patch, hw, "cross_entropy", with_gradient_times(0.9)), "curve"),
        ("Mixture of experts", overwrite_main_grad, "weights"),
        ("DLRM", lambda patch: scale_the_tables_rate(patch, 0.9), "curve"),
    ],
)
@pytest.mark.stress
def test_a_planted_fault_leaves_the_reference(monkeypatch, workload, plant, seen_in):
    plant(monkeypatch)
    assert seen_in in failed(curves.WORKLOADS[workload])


@pytest.mark.parametrize(("error", "routes"), [(math.nan, {"mm": ["widen"]}), (0.0, {})])
def test_a_nan_or_a_variant_that_never_called_halfwide_is_wrong(error, routes):
    variant = {"errors": {"logits": judging.worst([0.0, error, 0.0])}, "routes": routes}
    assert not rows.make("Decode", "", {"halfwide": variant}, {"logits": 1.0})["right"]


def test_without_transformers_only_dlrm_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert [row["workload"] for row in curves.run(CPU, True, {}, [])["rows"]] == ["DLRM"]
    assert "pip install" in run("bench", "prompt", "--save", tmp_path / "run.json", status=2).stderr


def test_a_model_that_does_not_fit_is_skipped(monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(qwen, "build", too_large)
    skipped = []
    assert not prompt.run(CPU, True, {}, skipped)["rows"]
    assert skipped == ["Prompt, BF16", "Prompt, FP16"]


@pytest.mark.parametrize(("errors", "right"), [({"a": 0, "b": 0}, True), ({"a": 0}, False), ({}, False)])
def test_a_variant_that_leaves_out_an_error_is_not_right(errors, right):
    variants = {"halfwide": {"errors": errors, "routes": {"mm": ["widen"]}}}
    assert rows.make("a model", "", variants, {"a": 1, "b": 1})["right"] == right


@pytest.mark.parametrize(("suite", "package"), [("trainers", "trl"), ("engine", "vllm")])
def test_a_suite_without_its_library_is_skipped(suite, package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in run("bench", suite, "--save", tmp_path / "run.json", status=2).stderr
