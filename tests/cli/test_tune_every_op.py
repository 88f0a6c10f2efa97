"""`halfwide tune` for the head, the grouped GEMMs, the expert layer and embedding bags. Times are made up on a CPU."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import halfwide as hw
from halfwide import hardware, saved_trace
from halfwide.bench import search
from halfwide.bench.embedding import measure as bags
from halfwide.bench.embedding import workloads as bag_workloads
from halfwide.bench.grouped import trials
from halfwide.bench.grouped import workloads as expert_workloads
from halfwide.dispatch import plans, tables
from halfwide.dispatch.options import Options
from halfwide.dispatch.routes import choose
from halfwide.head.launch import portable
from halfwide.testing.moe import cases as layer_cases
from halfwide.testing.moe import operands as layers
from tests.support.commands import run, run_json
from tests.support.tuning import bags_step, every_step, experts_step, head_step, layer_step, pretend, rand, tasks_of

DATA = Path(__file__).parents[1] / "data"
TRACE = DATA / "trace-v1-every-op.json"
TABLE = DATA / "tuning-v1-every-op.json"  # for a gfx942, with an entry for each problem of the trace
CPU, META = torch.device("cpu"), torch.device("meta")
NEWER_OPS = [op for op in search.PARTS if op != "mm"]


@pytest.fixture
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "default_device", lambda: CPU)


def as_saved(tasks, path, device=CPU):
    """Through a saved trace, for the same cards."""
    hw.save_trace([hw.Call(op, "", "", {}, None, problem) for op, problem in tasks], path)
    card = tasks[0][1].hardware
    return [(op, replace(problem, hardware=card)) for op, problem in saved_trace.load_problems(path, device)]


def planned(op, problem):
    return choose(search.PARTS[op].op, replace(problem, device=META), Options())[0]


def install(op, problem, route, config=None):
    entry = {"route": route, "config": config and config.tunable()}
    key = search.PARTS[op].op.tuning_key(problem)
    tables.merge(tables.user_path(problem.hardware), problem.hardware, {op: {key: entry}}, {})


# Traces and tables


def odd_steps():
    bias, lora = torch.randn(300), hw.LoRA(torch.randn(4, 64), torch.randn(300, 4))
    head_step(tokens=5, bias=bias, softcap=30.0, lora=lora, recompute=False)
    hw.token_statistics(
        rand(1, 24), rand(24, 130).t(), torch.tensor([3]), outputs=("entropy", "log_collision"), scale=2.0
    ).entropy.sum().backward()
    with torch.no_grad():
        matrices = [rand(24, 16), rand(16, 24).t()]
        hw.grouped_mm(rand(16, 21).t(), matrices, [20, 1], bias=rand(2, 24), out_dtype=torch.float32)
        hw.grouped_wgrad(rand(9, 24), rand(9, 16), [4, 5], out=torch.zeros(2, 16, 24).mT, precise=True)
    for case in (layer_cases.gpt_oss(5, 24, 16), layer_cases.megatron(9, 24, 16, sizes=(4, 5), weights=None, width=8)):
        layers.step(case, layers.make(case, "cpu"))
    bags_step(widths=(8, 20), optimizer=hw.optim.Adam(rowwise=True), pooling="mean", max_gradient=1.0)
    bags_step(widths=(12,), optimizer=None, pooling="none", dtype=torch.float16)


@pytest.mark.usefixtures("_on_the_cpu")
def test_a_saved_trace_gives_back_every_ops_problems_and_their_trials_pass(tmp_path, monkeypatch):
    pretend(monkeypatch, lambda candidate: 1.0)
    with hw.trace() as calls:
        odd_steps()
    hw.save_trace(calls, tmp_path / "trace.json")
    rows = run_json("tune", "--trace", tmp_path / "trace.json")["problems"]
    called = {(call.op, search.PARTS[call.op].op.tuning_key(call.problem)) for call in calls}
    assert {(row["op"], row["key"]) for row in rows} == called
    assert {row["op"] for row in rows} >= set(NEWER_OPS)
    assert [row["rejected"] for row in rows] == [{}] * len(rows)


def test_a_layer_with_the_callers_activation_is_saved_and_its_grouped_gemms_are_tuned(tmp_path):
    def step():
        x, gate_up, down = torch.randn(4, 8), torch.randn(2, 8, 8), torch.randn(2, 8, 8)
        with torch.autocast("cpu"):
            hw.grouped_mlp(x, gate_up, down, [1, 3], activation=torch.tanh)

    tasks = as_saved(tasks_of(step), tmp_path / "trace.json")
    assert {op for op, _ in tasks} == {"moe", "grouped_mm"}
    assert {op for op, _ in search.distinct(tasks).values()} == {"grouped_mm"}


def test_the_saved_samples_still_load_and_each_entry_takes_effect(monkeypatch):
    monkeypatch.setenv("HALFWIDE_TUNING", str(TABLE))
    card = hardware.from_target("gfx942")
    entries = tables.read(TABLE, card)
    assert list(entries) == NEWER_OPS
    for op, problem in saved_trace.load_problems(TRACE, CPU):
        entry = entries[op].pop(search.PARTS[op].op.tuning_key(problem))
        call = planned(op, replace(problem, hardware=card))
        assert call.config.tunable() == entry["config"]
        assert call.why.count(f"measured fastest, says {TABLE}") == 1
    assert not any(entries.values())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"fast_tanh": false', '"fast_tanh": true', "fast_tanh needs capped"),
        ('"experts": 2', '"experts": 0', "experts must be from 1"),
        ('"grouped_wgrad"', '"grouped_mm"', "call 4: .* is not one of bfloat16"),
        ('"swiglu"', '"gelu"', "do not make a layer"),
        ('"weighted": true', '"weighted": false', "the gradient of weights is wanted"),
        ('"pooling": "sum"', '"pooling": "max"', "pooling must be one of"),
        ('"lookups": 1024', '"lookups": 1000', "lookups must be a power of two"),
        ('"rowwise_adagrad"', '"muon"', "rule must be one of"),
    ],
)
def test_a_damaged_record_is_refused(old, new, cause, tmp_path):
    (tmp_path / "trace.json").write_text(TRACE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"trace\.json is corrupt: .*{cause}"):
        saved_trace.load_problems(tmp_path / "trace.json", CPU)


@pytest.mark.usefixtures("_on_the_cpu")
def test_suites_and_ops_can_be_picked(monkeypatch):
    pretend(monkeypatch, lambda candidate: 1.0)

    def tuned(*arguments):
        return [row["op"] for row in run_json("tune", *arguments)["problems"]]

    assert tuned("--first", 1) == list(search.PARTS)
    assert tuned("experts", "--op", "grouped_wgrad", "--first", 2) == ["grouped_wgrad"] * 2
    assert tuned("--trace", TRACE, "--op", "logprobs") == ["logprobs"] * 2
    assert "the ops are mm, logprobs" in run("tune", "--op", "conv", status=2).stderr
    assert "experts, layers, bags" in run("tune", "cache", status=2).stderr
    assert "no problem of mm" in run("tune", "bags", "--op", "mm", status=2).stderr


def test_the_suites_problems_have_the_keys_of_the_benchmarks_calls():
    def benchmarks():
        layer = trials.make_layer(expert_workloads.shrunk(expert_workloads.TRAINING["qwen3-30b down"]), CPU)
        for _, make_trial in trials.PARTS.values():
            make_trial(layer, False)
        bags.make_trials("", bag_workloads.shrunk(bag_workloads.WORKLOADS["one-hot dlrm"]), CPU)

    called = {title for title in search.distinct(tasks_of(benchmarks)) if "separate" not in title}
    assert len(called) == 6
    assert called <= set(search.distinct(search.problems_of(["experts", "bags"], True, CPU)))


# What a table may change


def test_no_table_changes_the_tile_of_a_batch_invariant_head():
    (op, free), _ = tasks_of(head_step, "gfx942", tokens=256)
    invariant = replace(free, batch_invariant=True)
    before = planned(op, invariant).config
    others = [own.config for own in search.candidates(search.PARTS[op].op, replace(free, device=META))]
    install(op, invariant, "triton", next(config for config in others if config != before))
    assert planned(op, invariant).config == before
    assert not search.distinct([(op, invariant)])


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_batch_invariant_grouped_mm_does_not_follow_a_plain_calls_entry(target):
    x, weight = (torch.empty(*rows, 128, dtype=torch.bfloat16, device=META) for rows in ([256], [2, 128]))
    with hw.options(target=target):
        explain = functools.partial(hw.explain, hw.grouped_mm, x, weight, [128, 128])
        by_rule = explain()
        tuned = search.PARTS["grouped_mm"].op.routes["triton"].alternatives(by_rule.problem)[-1]
        install("grouped_mm", by_rule.problem, "triton", tuned)
        assert explain().config == tuned != by_rule.config
        invariant = explain(batch_invariant=True)
    assert (invariant.config, invariant.why) == (by_rule.config, by_rule.why)


def test_no_table_changes_the_tiles_of_a_batch_invariant_layer():
    op, free = tasks_of(layer_step, "gfx942")[0]
    invariant = replace(free, batch_invariant=True)
    before = planned(op, invariant).config
    other = search.candidates(search.PARTS[op].op, replace(free, device=META))[-1].config
    for problem in (free, invariant):
        install(op, problem, "triton", other)
    assert planned(op, invariant).config == before != other
    assert planned(op, free).config == planned(op, replace(free, keeps=False)).config == other
    assert not search.distinct([(op, invariant)])


def test_an_entry_serves_the_calls_that_must_share_their_bits():
    """A head's forward pass with and without `recompute`; bags in training and not, on the device and the host."""
    (_, head), _ = tasks_of(head_step, "gfx942", tokens=256)
    (_, saving), _ = tasks_of(head_step, "gfx942", tokens=256, recompute=False)
    (_, forward), (_, update) = tasks_of(bags_step, "gfx942")
    on_host = replace(forward.layout, locations=("device", "host"))
    for op, tuned, twin in [
        ("logprobs", head, saving),
        ("embedding_forward", forward, replace(forward, training=False, layout=on_host)),
        ("embedding_update", update, replace(update, layout=on_host)),
    ]:
        config = search.candidates(search.PARTS[op].op, replace(tuned, device=META))[-1].config
        install(op, tuned, "triton", config)
        assert planned(op, twin).config.tunable() == config.tunable()


@pytest.mark.parametrize(
    ("target", "route", "on_device", "features", "taken"),
    [
        ("sm_90", "blas", True, 128, "blas"),  # one grouped call
        ("gfx942", "blas", True, 2**14, "triton"),  # it would wait for the sizes
        ("gfx942", "blas", False, 2**14, "blas"),
        ("gfx942", "blas", False, 128, "triton"),  # the host would set its pace
        ("sm_90", "torch", True, 128, "triton"),
    ],
)
def test_a_table_may_pick_only_a_grouped_route_that_the_device_paces(target, route, on_device, features, taken):
    x, weight = (torch.empty(*rows, features, dtype=torch.bfloat16, device=META) for rows in ([128], [2, features]))
    sizes = torch.empty(2, dtype=torch.int64, device=META) if on_device else [64, 64]
    with hw.options(target=target):
        explain = functools.partial(hw.explain, hw.grouped_mm, x, weight, sizes)
        install("grouped_mm", explain().problem, route)
        assert explain().route == taken


# The search


def _spoil_outputs(launch, *arguments):
    results = launch(*arguments)
    results[3 if len(results) > 5 else 1][-1] *= 2  # the log-probs, or the weight's gradient
    return results


def _lose_a_row(launch, x, y, matrices, sizes, bias):
    return launch(x, y, matrices, sizes - torch.tensor([0, 1]), bias)


def _read_another_row(launch, inputs, *rest):
    return launch(inputs._replace(indices=inputs.indices.roll(1)), *rest)


def _halve_the_gradient(launch, *arguments):
    return lambda gradient: launch(*arguments)(gradient / 2)


def _spoil_a_layer(launch, *arguments):
    """The output, or the gradient of `down`."""
    results = launch(*arguments)
    (results[0] if len(arguments) == 1 else arguments[-1]).mul_(1.1)
    return results


SPOILERS = {
    "logprobs": _spoil_outputs,
    "grouped_mm": _lose_a_row,
    "grouped_wgrad": _lose_a_row,
    "moe": _spoil_a_layer,
    "embedding_forward": _read_another_row,
    "embedding_update": _halve_the_gradient,
}


@pytest.mark.parametrize("number", range(8))
def test_a_fast_wrong_config_is_rejected(number, monkeypatch):
    op, problem = saved_trace.load_problems(TRACE, CPU)[number]
    routes = search.PARTS[op].op.routes
    right = routes["composed" if op == "moe" else "torch"]

    def build(problem, config):
        launch = right.build(problem, None)
        return functools.partial(SPOILERS[op], launch) if config == "wrong" else launch

    spoiled = replace(right, build=build, alternatives=lambda problem: ["wrong"], table_may_choose=lambda problem: True)
    monkeypatch.setitem(routes, right.name, spoiled)
    pretend(monkeypatch, lambda candidate: 0.1 if candidate.config else 1.0)
    finding = search.search(op, problem)
    assert finding.best == finding.default
    assert [(own.config, reason.split()[0]) for own, reason in finding.rejected.items()] == [("wrong", "wrong")]


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("step", "target"),
    [
        (functools.partial(head_step, tokens=3, classes=200, recompute=True), "gfx942"),
        (functools.partial(head_step, tokens=100, classes=130, features=72, recompute=True), "gfx1100"),
        (functools.partial(experts_step, sizes=(40, 20), features=72), "gfx1100"),
        (functools.partial(bags_step, widths=(96,), bags=1, dtype=torch.float16), "gfx1100"),
    ],
    ids=["decode", "head", "experts", "bags"],
)
def test_every_alternative_is_right_and_later_calls_take_the_winner(step, target, tmp_path, monkeypatch):
    tasks = search.distinct(as_saved(tasks_of(step, target), tmp_path / "trace.json"))
    for op in ("embedding_forward", "embedding_update"):  # the interpreter is slow, so their batches are cut
        fewer = replace(search.PARTS[op], stand_in=lambda problem: replace(problem, most_lookups=64))
        monkeypatch.setitem(search.PARTS, op, fewer)
    falling_times = iter(range(1000, 0, -20))
    pretend(monkeypatch, functools.cache(lambda candidate: next(falling_times)))
    rows = search.tune(tasks, tables.user_path(hardware.from_target(target)))["problems"]
    assert [row["rejected"] for row in rows] == [{}] * len(tasks)
    plans.cache.clear()
    with hw.options(target=target), hw.trace() as calls:
        step()
    assert [call.config.tunable() for call in calls] == [row["config"] for row in rows]


@pytest.mark.interpreter
def test_a_layers_other_tiles_are_right_and_later_calls_take_the_winners(tmp_path, monkeypatch):
    """Of each pass's dozens of configs, only the last, which changes both of its sets of steps."""
    tasks = search.distinct(as_saved(tasks_of(layer_step, "gfx1100"), tmp_path / "trace.json"), ["moe"])
    candidates = search.candidates

    def first_and_last(op, problem):
        default, *_, last = candidates(op, problem)
        assert not set(default.config.steps) & set(last.config.steps)
        return [default, last]

    monkeypatch.setattr(search, "candidates", first_and_last)
    falling_times = iter(range(1000, 0, -100))
    pretend(monkeypatch, functools.cache(lambda candidate: next(falling_times)))
    rows = search.tune(tasks, tables.user_path(hardware.from_target("gfx1100")))["problems"]
    assert [row["rejected"] for row in rows] == [{}, {}]
    plans.cache.clear()
    with hw.options(target="gfx1100"), hw.trace() as calls:
        layer_step()
    assert [call.config.tunable() for call in calls] == [row["config"] for row in rows]


@pytest.mark.interpreter
def test_a_tuned_gradient_tile_reaches_both_large_gradient_gemms(monkeypatch):
    step = functools.partial(head_step, tokens=70, classes=70, features=72, bias=rand(70))
    _, (op, backward) = tasks_of(step, "gfx1100")
    tuned = next(own.config for own in search.candidates(search.PARTS[op].op, backward) if "128x64x32" in str(own))
    install(op, backward, "triton", tuned)
    monkeypatch.setattr(portable, "bind_gemm", bind_gemm := mock.Mock(wraps=portable.bind_gemm))
    with hw.options(target="gfx1100"):
        step()
    tiles = [config for (_, config, *_), _ in bind_gemm.call_args_list]
    assert [tile == tuned.gradient_tile for tile in tiles] == [True, False, True]  # hidden, the bias and the weight


@pytest.mark.compiler
@pytest.mark.parametrize(("target", "number"), [("sm_90", 0), ("sm_90", 3), ("gfx942", 4), ("gfx1100", 2)])
def test_a_sample_of_the_alternatives_compiles_and_fits(target, number):
    from tests.support.stand_in import stand_in_gpu

    op, problem = saved_trace.load_problems(TRACE, CPU)[number]
    part, problem = search.PARTS[op], replace(problem, hardware=hardware.from_target(target))
    with stand_in_gpu(target) as gpu:  # Triton raises if a kernel needs too much shared memory
        _, alternative, *_ = search.candidates(part.op, problem)
        part.trial(problem).timed(part.op.routes["triton"].build(problem, alternative.config))()
    assert gpu.launches


@pytest.mark.gpu
def test_a_small_problem_of_each_op_is_tuned(tmp_path):
    with hw.trace() as calls:
        every_step("cuda")
    hw.save_trace(calls, tmp_path / "trace.json")
    rows = run_json("tune", "--trace", tmp_path / "trace.json", "--first", 1, "--no-isolate")["problems"]
    assert {row["op"]: row["rejected"] for row in rows} == {op: {} for op in search.PARTS}, json.dumps(rows)
    assert all(len(row["microseconds"]) > 1 for row in rows)
