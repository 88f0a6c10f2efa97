"""How the call reaches a worker, and which engines it changes."""

import sys

import pytest
import torch.distributed as dist

import halfwide as hw
from halfwide.integrations.dependencies import VERL
from halfwide.integrations.verl import restore_verl, use_fp32_logprobs
from tests.integrations.verl import ranks
from tests.integrations.verl.test_fsdp import make_engine
from tests.support.dependencies import raises_changed
from tests.support.manual import run_examples

pytestmark = pytest.mark.verl

ENABLE = "halfwide.integrations.verl.enable"


def invariance_of_calls(config, **settings):
    """For each call of halfwide's head that a new engine makes on a batch, whether it is batch-invariant."""
    engine = make_engine(config, **settings)
    with engine.eval_mode(), hw.trace() as calls:
        engine.infer_batch(ranks.make_batch(ranks.random_sequences(0, ["log_probs"])))
    return [call.problem.batch_invariant for call in calls if call.op == "logprobs"]


def by_the_environment(folder):
    """The ranks were started with VERL_USE_EXTERNAL_MODULES, and this comes first."""
    assert invariance_of_calls(ranks.model_config(ranks.save_model(folder))) == [False, False]


def by_external_lib(folder):
    path = ranks.save_model(folder)
    restore_verl()
    del sys.modules[ENABLE]
    assert invariance_of_calls(ranks.model_config(path)) == []
    assert invariance_of_calls(ranks.model_config(path, external_lib=ENABLE)) == [False, False]


def by_a_config_from_the_driver(folder):
    """Only the first rank follows the manual."""
    restore_verl()
    configs = [None]
    if dist.get_rank() == 0:
        run_examples("docs/verl.md")
        configs = [ranks.model_config(ranks.save_model(folder))]
    dist.broadcast_object_list(configs)
    assert invariance_of_calls(configs[0]) == [True, True]


def other_engines(folder):
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead

    use_fp32_logprobs()
    assert EngineRegistry.get_engine_cls("value_model", "fsdp2") is FSDPEngineWithValueHead
    with pytest.raises(ValueError, match="strategies fsdp, fsdp2, megatron, got 'fsdp_turbo'"):
        EngineRegistry.get_engine_cls("language_model", "fsdp_turbo")


def a_changed_verl(folder):
    from verl.workers import engine

    use_fp32_logprobs()
    replaced = {
        "fsdp2": (engine.FSDPEngineWithLMHead, "prepare_model_inputs"),
        "megatron": (engine.MegatronEngineWithLMHead, "_lm_head_logits_processor"),
    }
    for backend, (stock, name) in replaced.items():
        with pytest.MonkeyPatch.context() as patch, raises_changed(VERL, r"takes \(self, other\)"):
            patch.setattr(stock, name, lambda self, other: None)
            engine.EngineRegistry.get_engine_cls("language_model", backend)
    restore_verl()
    with pytest.MonkeyPatch.context() as patch, raises_changed(VERL, r"takes \(key\)"):
        patch.setattr(engine.EngineRegistry, "get_engine_cls", staticmethod(lambda key: None))
        use_fp32_logprobs()
    assert engine.EngineRegistry.get_engine_cls("language_model", "fsdp2") is engine.FSDPEngineWithLMHead


SCENARIOS = {
    "the environment": by_the_environment,
    "external_lib": by_external_lib,
    "a config from the driver": by_a_config_from_the_driver,
    "other engines": other_engines,
    "a changed verl": a_changed_verl,
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, check_verl):
    check_verl(name)
