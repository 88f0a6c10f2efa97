"""The plugin in a real vLLM engine, on a GPU: two layers under Qwen3-1.7B's head, with batch invariance."""

import contextlib
import importlib.util
import os
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide.bench.engine import measure
from halfwide.bench.engine.probe import Probe
from halfwide.bench.engine.process import MAX_REQUESTS, Engine, Request, Setup

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.usefixtures("stock_torch")]


class CompileProbe(Probe):
    def note_compiles(self):
        from triton import knobs

        self.compiled = []
        knobs.runtime.jit_cache_hook = lambda fn, **_: self.compiled.append(f"{fn.module}.{fn.name}")

    def our_compiles(self):
        return [name for name in self.compiled if name.startswith("halfwide.")]

    def compile_one(self):
        """No request takes a soft cap here."""
        weight = self.model_runner.model.lm_head.weight
        hw.sample(weight[:1], weight, seed=0, softcap=30.0)


@contextlib.contextmanager
def started(folder):
    measure.write_model(folder / "model", small=True, device=torch.device("cuda"))
    torch.cuda.empty_cache()
    arguments = {"enforce_eager": True, "worker_extension_cls": f"{__name__}.CompileProbe"}
    path = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
    setup = Setup(measure.SETUPS[measure.INVARIANT].environment | {"PYTHONPATH": path}, arguments)
    with contextlib.closing(Engine(folder / "model", setup, folder / "engine.log")) as engine:
        engine.wait_until_ready()
        yield engine


def check_seeds(engine):
    seeded = Request([5, 6, 7], {"seed": 3, "top_p": 0.9, "max_tokens": 12, "logprobs": 20})
    others = measure.requests(70, 0.7, 9)
    forced = Request([8], {"allowed_token_ids": [11], "max_tokens": 6})
    (alone,) = engine.generate([seeded]).tokens
    assert len(set(alone)) > 6
    assert engine.generate([*others, seeded]).tokens[-1] == alone
    assert "leaves to vLLM" not in engine.log.read_text()
    *_, theirs, ours = engine.generate([*others[:3], forced, seeded]).tokens
    assert (theirs, ours) == ([11] * 6, alone)
    assert engine.log.read_text().count("a request asks for allowed_token_ids") == 1
    assert engine.generate([seeded._replace(params=seeded.params | {"seed": 4})]).tokens != [alone]


def test_the_engine_has_the_trainers_bits_repeats_seeds_and_compiles_nothing(tmp_path):
    spec = importlib.util.find_spec("vllm")
    if not (spec and any(Path(spec.origin).parent.glob("*.so"))):
        pytest.skip("it needs vLLM, with its binaries")
    with started(tmp_path) as engine:
        assert "halfwide serves the head and the sampler" in engine.log.read_text()
        engine.call_probe("note_compiles")
        check_seeds(engine)
        for batch in (1, 3, 17, 64, 65, 129, MAX_REQUESTS):
            engine.generate([Request([1], {"max_tokens": 2, "top_k": 5})] * batch)
            engine.generate(measure.requests(batch, 0, 2))
        assert engine.call_probe("our_compiles") == []
        engine.call_probe("compile_one")
        assert engine.call_probe("our_compiles")  # so the hook does see a compile
        for batch, temperature in ((1, 1.0), (33, 0.7), (MAX_REQUESTS, 1.0)):
            found = measure.watch(engine, measure.requests(batch, temperature, 8))
            assert found["routes"] == {"logprobs": ["triton"]}
            assert found["gap_to_trainer"] == 0
            assert found["error"] < 2e-4
