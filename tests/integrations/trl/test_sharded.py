"""TRL on two gloo ranks: FSDP2, and transformers' tensor parallelism."""

import functools
import importlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback

import halfwide as hw
from halfwide.integrations.trl import use_fp32_logprobs
from tests.integrations.transformers.exact import tasks_of
from tests.integrations.transformers.test_loss import check_under_fsdp2
from tests.integrations.transformers.test_sharded import loaded_in_parallel
from tests.integrations.trl.ranks import pass_for_gpus, train_beside
from tests.integrations.trl.trainers import add_reference_head, build
from tests.support.fp32_head import GRADIENT_TOLERANCE, VOCABULARY, assert_close_as_vectors, gradients, small_model
from tests.support.ranks import run_on_two

pytestmark = pytest.mark.trl

GREEDY = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}


def under_fsdp2(folder):
    """trl#4867. accelerate has no FSDP on the CPU, so this shards the model as it would."""
    from trl.trainer import utils

    mesh = init_device_mesh("cpu", (2,))
    rank = dist.get_rank()
    use_fp32_logprobs()
    tokens = torch.randint(VOCABULARY, (2, 2, 8), generator=torch.Generator().manual_seed(0))
    for tied, units in [
        (True, lambda model: []),
        (True, lambda model: [[model.model.norm, model.model.embed_tokens, model.lm_head]]),
        (False, lambda model: [[model.model.norm, model.lm_head]]),
        (False, lambda model: [model.lm_head]),
    ]:
        sharded, reference = (small_model(tie_word_embeddings=tied) for _ in range(2))
        utils.add_fused_lm_head(sharded)
        add_reference_head(reference)
        for unit in [*sharded.model.layers, *units(sharded), sharded]:
            fully_shard(unit, mesh=mesh)
        wanted = torch.stack([reference(ids, labels=ids, fused_lm_head=True).log_probs for ids in tokens])
        wanted.sum().backward()
        for _ in range(2):  # the second pass starts from what the first left behind
            got = sharded(tokens[rank], labels=tokens[rank], fused_lm_head=True).log_probs
            got.sum().backward()
        torch.testing.assert_close(got, wanted[rank])
        assert_close_as_vectors(gradients(sharded), gradients(reference), 2**-6)
        with hw.trace() as calls:
            drawn = sharded.generate(tokens[rank], **GREEDY)
        assert tasks_of(calls) == ["sample"] * 2
        assert torch.equal(drawn, reference.generate(tokens[rank], **GREEDY))
        assert (sharded.lm_head.weight is sharded.model.embed_tokens.weight) == tied
        assert {p.dtype for p in sharded.parameters()} == {torch.bfloat16}
    check_under_fsdp2(mesh)


def tensor_parallel(name, tied, folder, **settings):
    pass_for_gpus()
    use_fp32_logprobs()
    model = loaded_in_parallel(folder, small_model(tie_word_embeddings=tied), None)
    trainer = build(name, model, folder, use_cpu=False, max_steps=1, max_grad_norm=0.0, **settings)
    got = {}
    keeper = TrainerCallback()
    keeper.on_pre_optimizer_step = lambda *args, **kwargs: got.update(gradients(model))
    trainer.add_callback(keeper)
    wanted = train_beside(trainer, small_model(tie_word_embeddings=tied))
    assert len(model.lm_head.weight.to_local()) == VOCABULARY // 2
    assert_close_as_vectors(got, wanted, GRADIENT_TOLERANCE)


SCENARIOS = {
    "FSDP2": under_fsdp2,
    "tensor-parallel SFT": functools.partial(tensor_parallel, "SFT", False),
    "tensor-parallel GRPO": functools.partial(tensor_parallel, "GRPO", True, beta=0.0),
}


def prepare():
    importlib.import_module("huggingface_hub.constants").HF_HUB_DISABLE_TELEMETRY = True


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    pytest.importorskip("trl", reason="run `make test-trl`")
    return run_on_two(prepare, SCENARIOS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, passed):
    passed(name)
