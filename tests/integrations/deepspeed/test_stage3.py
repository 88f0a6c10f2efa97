"""ZeRO stage 3 on two gloo ranks, each with a batch of its own, against an unsharded model with a float64 head."""

import functools
import importlib.util
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import halfwide as hw
from halfwide.integrations.transformers import check_fp32_head, use_fp32_router, use_fused_loss, use_fused_sampling
from halfwide.integrations.trl import use_fp32_logprobs
from halfwide.testing.judging import relative_error
from tests.integrations.transformers.exact import exact_loss, tasks_of
from tests.integrations.trl.ranks import pass_for_gpus, train_beside
from tests.integrations.trl.trainers import build
from tests.support.fp32_head import GRADIENT_TOLERANCE, assert_close_as_vectors, batch, gradients, small_model
from tests.support.ranks import run_on_two

pytestmark = [
    pytest.mark.deepspeed,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="run `make test-deepspeed`"),
]

# No weight is so small that it stays gathered, and none is kept for its next use: each is freed after its layer's call.
ZERO = {
    "stage": 3,
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 0,
    "reduce_bucket_size": 10**5,
}
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "zero_optimization": ZERO,
    "zero_allow_untested_optimizer": True,
    "gradient_clipping": 0.0,
}


def prepare():
    os.environ.update(DS_ACCELERATOR="cpu")
    importlib.import_module("huggingface_hub.constants").HF_HUB_DISABLE_TELEMETRY = True
    # It would compile a C++ all-reduce, where gloo's will do.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def engine_of(model):
    import deepspeed

    pass_for_gpus()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(trained, lr=0.0), config=CONFIG)
    return engine


def sharded_gradients(model):
    from deepspeed.utils import safe_get_full_grad

    return {name: safe_get_full_grad(weight) for name, weight in model.named_parameters() if weight.requires_grad}


def with_lora(model):
    torch.manual_seed(1)
    config = LoraConfig(r=4, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return get_peft_model(model, config).bfloat16()  # as the engine would cast it


def fused_loss(make_model, schedule, folder, **settings):
    """The first step records the order of the layers, and the later ones fetch by that record."""
    model = use_fused_sampling(use_fused_loss(make_model(), **settings))
    reference = make_model()
    engine = engine_of(model)
    head = model.get_output_embeddings()
    for step in range(3):
        batches = [batch(seed=2 * step + rank, length=9 + rank) for rank in range(2)]
        with hw.trace() as calls:
            output = engine(**batches[dist.get_rank()])
            assert head.weight.numel() == 0
            engine.backward(output.loss)
        assert [call.problem.backward for call in calls if call.op == "logprobs"] == [False, True]
        assert schedule in {call.schedule for call in calls}
        assert output.logits is None
        wanted = exact_loss(reference, batches)[dist.get_rank()]
        torch.testing.assert_close(output.loss.double(), wanted, rtol=1e-5, atol=0)
        assert_close_as_vectors(sharded_gradients(model), gradients(reference), GRADIENT_TOLERANCE)
        engine.step()
    # An external parameter would stay gathered for the whole of a pass.
    assert not any(own is head.weight for module in model.modules() for own in module._external_params.values())

    engine.eval()
    check_fp32_head(engine.module)
    prompts = batch(seed=dist.get_rank())["input_ids"]
    with torch.no_grad():
        assert relative_error(engine(input_ids=prompts).logits, reference(input_ids=prompts).logits) < 1e-6
    greedy = {"max_new_tokens": 3 + dist.get_rank(), "do_sample": False, "eos_token_id": None}  # one rank ends first
    with hw.trace() as calls:
        drawn = model.generate(input_ids=prompts, synced_gpus=True, **greedy)
    assert tasks_of(calls) == ["sample"] * 3
    assert torch.equal(drawn, reference.generate(input_ids=prompts, synced_gpus=False, **greedy))


def untied():
    return small_model("phi", vocab_size=8192)


def tied():
    return small_model(tie_word_embeddings=True)


def adapted():
    return with_lora(small_model())


def trainer_step(name, make_model, folder, **settings):
    """From its arguments on, transformers builds each model under `zero.Init`, as it does the reference model."""
    pass_for_gpus()
    use_fp32_logprobs()
    model, reference = make_model(), make_model()
    config = CONFIG | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    trainer = build(name, model, folder, deepspeed=config, use_cpu=False, max_steps=1, max_grad_norm=0.0, **settings)
    got = {}

    def keep_gradients(engine):
        got.update(sharded_gradients(trainer.model))

    with mock.patch("deepspeed.DeepSpeedEngine.step", keep_gradients):
        wanted = {name: grad.float() / 2 for name, grad in train_beside(trainer, reference).items()}
    unset_hf_deepspeed_config()
    assert trainer.model_wrapped.zero_optimization_stage() == 3
    for grad in wanted.values():
        dist.all_reduce(grad)
    assert_close_as_vectors(got, wanted, GRADIENT_TOLERANCE)


def after_zero_init(folder):
    """It leaves a function of its own in the place of `F.linear`, where adapters and routers would round."""
    import deepspeed

    pass_for_gpus()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        pass
    assert torch.nn.functional.linear.__module__.startswith("deepspeed.")
    fused_loss(adapted, "keep all", folder)
    router = use_fp32_router(small_model("mixtral", num_local_experts=4)).model.layers[0].mlp.gate
    hidden = torch.randn(10, 32).bfloat16()
    logits, _, _ = router(hidden)
    assert relative_error(logits.detach(), hidden.double() @ router.weight.detach().double().T) < 1e-6


SCENARIOS = {
    "untied loss": functools.partial(fused_loss, untied, "keep some", max_scratch=2**17),
    "tied loss, recomputed": functools.partial(fused_loss, tied, "recompute", recompute=True),
    "loss with a LoRA, after zero.Init": after_zero_init,
    "SFT": functools.partial(trainer_step, "SFT", untied),
    "GRPO with a reference model": functools.partial(trainer_step, "GRPO", tied),
    "GRPO with a LoRA": functools.partial(trainer_step, "GRPO", adapted, ds3_gather_for_generation=False),
}


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    return run_on_two(prepare, SCENARIOS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, passed):
    passed(name)
