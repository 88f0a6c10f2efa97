"""`halfwide bench layers`: every variant is checked and timed, each check can fail, and a peer may fail too."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import halfwide as hw
from halfwide.bench import timing, variants
from halfwide.bench.layers import measure, peers, reference, training, workloads
from halfwide.bench.layers.peers import SONIC, STOCK
from halfwide.bench.layers.training import GEMMS, MAIN_GRAD, SONIC_THEN_ADD
from halfwide.bench.variants import PORTABLE
from halfwide.dispatch import options
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("one_thread")

CPU = torch.device("cpu")
LIMITS = {"read_gb_per_s": 1.0, "tflops": 1.0}
QWEN = workloads.LAYERS["qwen3-30b"]


@pytest.fixture(autouse=True)
def one_small_layer(monkeypatch):
    monkeypatch.setattr(workloads, "LAYERS", {"qwen3-30b": QWEN})
    monkeypatch.setattr(workloads, "DECODE_TOKENS", (1, 32))
    monkeypatch.setattr(timing, "host_microseconds", lambda variants, *args, **kwargs: dict.fromkeys(variants, 1.0))


def install_sonic(monkeypatch, forward):
    monkeypatch.setattr(peers, "find_sonic", lambda device: SimpleNamespace(__version__="0.1"))
    monkeypatch.setattr(peers, "sonic", forward)


def test_every_variant_is_checked_and_reported(tmp_path, monkeypatch):
    install_sonic(monkeypatch, lambda layer: peers.stock(layer)(layer))
    printed = run("bench", "layers", "--small", "--save", tmp_path / "run.json").stdout
    section = json.loads((tmp_path / "run.json").read_text())["layers"]
    (row,) = section["rows"]
    times = row["microseconds"]
    assert times.keys() >= {"halfwide", PORTABLE, SONIC, STOCK, GEMMS, MAIN_GRAD, SONIC_THEN_ADD}
    assert row["errors"].keys() == times.keys() - {GEMMS}
    assert all(0 < error < reference.BOUND for own in row["errors"].values() for error in own.values())
    speedups = {(pair["way"], pair["rival"]): pair["geomean"] for pair in section["against"]}
    assert speedups[MAIN_GRAD, SONIC_THEN_ADD] == pytest.approx(times[SONIC_THEN_ADD] / times[MAIN_GRAD])
    assert [batch["tokens"] for batch in row["decode"]] == [1, 32]
    assert all(list(batch["eager_microseconds"]) == ["halfwide", STOCK] for batch in row["decode"])
    assert "the speed of SonicMoE" in printed
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def with_wrong_gradient(name):
    def spoil(call, **given):
        operand = given[name]
        return call(**given | {name: operand.detach() + (operand - operand.detach()) * 1.05})

    return lambda call, **given: call(**given) if given["main_grad"] else spoil(call, **given)


def overwriting_main_grad(call, **given):
    for buffer in given["main_grad"] or ():
        buffer.zero_()
    return call(**given)


def wrong_when(condition):
    return lambda call, **given: call(**given) * (1.05 if condition(given) else 1)


FAULTS = {
    **{f"gradient of {name}": with_wrong_gradient(name) for name in ("x", "weights", "gate_up", "down")},
    "main_grad": overwriting_main_grad,
    "portable": wrong_when(lambda given: options.decode(options.active.key).backend),
    "one token": wrong_when(lambda given: len(given["x"]) == 1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    sound = hw.moe

    def spoiled(x, gate_up, down, ids, weights, main_grad):
        return FAULTS[fault](sound, x=x, gate_up=gate_up, down=down, ids=ids, weights=weights, main_grad=main_grad)

    monkeypatch.setattr(hw, "moe", spoiled)
    monkeypatch.setattr(peers, "makers", lambda layer: {})
    (row,) = measure.run(CPU, True, LIMITS, [])["rows"]
    assert not row["right"]


def test_a_peer_that_fails_or_is_missing_is_left_out_with_a_message(monkeypatch, caplog):
    def refuse(layer):
        raise AssertionError

    install_sonic(monkeypatch, refuse)
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(variants, "find_package", variants.find_package.__wrapped__)
    skipped = []
    (row,) = measure.run(CPU, True, LIMITS, skipped)["rows"]
    assert row["right"]
    assert list(row["microseconds"]) == ["halfwide", PORTABLE, GEMMS, MAIN_GRAD]
    assert skipped == ["SonicMoE on qwen3-30b"]
    assert "SonicMoE on qwen3-30b: AssertionError" in caplog.text
    assert "No transformers here" in caplog.text


def test_the_gemms_alone_are_those_of_a_step():
    layer = workloads.make_layer(workloads.shrunk(QWEN), CPU)
    with hw.trace() as calls:
        training.six_gemms(layer)()
    assert sorted(call.op for call in calls) == ["grouped_mm"] * 4 + ["grouped_wgrad"] * 2


def test_a_token_has_distinct_experts_and_their_loads_are_uneven():
    ids, weights = workloads.routing(QWEN)
    sizes = ids.flatten().bincount(minlength=QWEN.experts)
    assert ids.is_contiguous()
    assert ids.sort(1).values.diff(1).all()
    assert (sizes == 0).nonzero().flatten().tolist() == list(range(15, QWEN.experts, 16))
    assert sizes.max() > 5 * sizes[sizes > 0].min()
    torch.testing.assert_close(weights.float().sum(1), torch.ones(QWEN.tokens), atol=2**-7, rtol=0)
