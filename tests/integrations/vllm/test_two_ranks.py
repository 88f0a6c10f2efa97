"""Tensor parallelism: each process loads the plugin for itself, as vLLM's workers do."""

import pytest
import torch
import torch.multiprocessing as mp

from tests.integrations.vllm import sampler_scenarios, scenarios
from tests.integrations.vllm.support import ENVIRONMENT, load_plugins, make_head, tensor_parallel

pytestmark = pytest.mark.vllm


def _worker(rank, store):
    torch.set_num_threads(1)
    load_plugins(pytest.MonkeyPatch())
    with tensor_parallel(rank, 2, store):
        assert make_head()[0].tp_size == 2
        for scenario in scenarios.SCENARIOS:
            torch.manual_seed(0)
            scenario()
        sampler_scenarios.run_all()


def test_every_scenario(tmp_path, monkeypatch):
    """They share one pair of processes, since importing vLLM takes longer than all of them."""
    # With no GPU visible vLLM keeps its Triton kernels, and the interpreter runs them.
    interpreted = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    for name, value in (ENVIRONMENT | interpreted).items():
        monkeypatch.setenv(name, value)
    mp.spawn(_worker, (tmp_path / "store",), nprocs=2)
