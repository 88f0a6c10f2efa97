"""The parts of the plugin that need no vLLM: its absence, and the warm-up."""

import subprocess
import sys

import pytest
import torch

import halfwide as hw
from halfwide.integrations.vllm import warm_up
from tests.support.checks import no_waiting, rand, runs_on


@pytest.fixture(autouse=True)
def cold(monkeypatch):
    monkeypatch.setattr(warm_up, "_warm", set())


def test_importing_loads_no_vllm_and_registering_without_it_is_silent():
    program = (
        "import sys; from halfwide.integrations.vllm import register\n"
        "assert not {'vllm', 'triton'} & set(sys.modules)\n"
        "sys.modules['vllm'] = None; register()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
    assert "halfwide" not in result.stderr


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_sweep_misses_no_kernel(target, batch_invariant):
    weight = torch.empty(151936 // 8, 4096, dtype=torch.bfloat16, device="meta")

    def kernel(rows):
        call = hw.explain(hw.logits, weight.new_empty(rows, 4096), weight, batch_invariant=batch_invariant)
        return call.route, call.config

    with hw.options(target=target):
        warmed = [kernel(rows) for rows in warm_up.first_rows(weight, None, batch_invariant, 700)]
        assert len(warmed) == len(set(warmed)) > 2
        assert set(warmed) == {kernel(rows) for rows in range(1, 701)}


@pytest.mark.compiler
def test_no_batch_needs_a_new_binary_after_the_warm_up():
    from tests.support.stand_in import stand_in_gpu

    weight = rand(256, 128)
    with stand_in_gpu("gfx1201") as gpu, runs_on("triton"):
        warm_up.warm_up(rand(2, 128), weight, None, True)
        warmed = {launch.binary for launch in gpu.launches}
        gpu.launches.clear()
        for rows in (1, 2, 8, 16, 17, 64, 65, 1000, 1024):
            hw.logits(rand(rows, 128), weight, batch_invariant=True)
    assert {launch.binary for launch in gpu.launches} == warmed


def test_the_warm_up_is_bounded_by_memory_but_covers_the_first_call(monkeypatch):
    limits = []
    monkeypatch.setattr(warm_up, "first_rows", lambda *arguments: limits.append(arguments[-1]) or [])
    for vocabulary, rows in ((64, 1), (2**18, 1), (2**19, 600)):
        weight = torch.empty(vocabulary, 8, dtype=torch.bfloat16, device="meta")
        warm_up.warm_up(weight.new_empty(rows, 8), weight, None, False)
    assert limits == [8192, 1024, 600]


@pytest.mark.gpu
@pytest.mark.usefixtures("stock_torch")
def test_a_graph_captures_a_new_batch_size_and_none_of_the_warm_up(monkeypatch):
    monkeypatch.setattr(warm_up, "MOST_ROWS", 32)
    weight, hidden = rand(1024, 128, device="cuda"), rand(23, 128, device="cuda")
    warm_up.warm_up(hidden[:1], weight, None, True)
    warm_up._warm.clear()
    graph = torch.cuda.CUDAGraph()
    with runs_on("triton") as calls, torch.cuda.graph(graph):
        warm_up.warm_up(hidden, weight, None, True)
        captured = hw.logits(hidden, weight, batch_invariant=True)
    assert len(calls) == 1
    weight.neg_()
    with no_waiting():
        graph.replay()
        warm_up.warm_up(hidden, weight, None, True)
    assert torch.equal(captured, hw.logits(hidden, weight, batch_invariant=True))
