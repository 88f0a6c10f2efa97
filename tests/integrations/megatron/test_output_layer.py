"""The output processors under Megatron's GPT model and DDP on two ranks, against an unsharded float64 model."""

import contextlib
import functools
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import halfwide as hw
from halfwide.integrations.dependencies import MEGATRON
from halfwide.integrations.megatron import logprobs_processor, loss_processor
from halfwide.testing.judging import relative_error
from tests.integrations.megatron import gpt
from tests.support.dependencies import raises_changed
from tests.support.manual import run_examples

pytestmark = pytest.mark.megatron

BATCH, SEQUENCE = 3, 6
MICROBATCHES = 2
UNPADDED = 21  # so that the second of two shards is all padding


def random_tokens(*shape):
    return torch.randint(UNPADDED, (*shape, BATCH, SEQUENCE))


def forward(model, tokens, labels, processor):
    return model(tokens, None, None, labels=labels, output_processor=processor)


def loss(model, tokens, labels, logits):
    """Like the two below, gives the model's results and float64's."""
    labels = labels.masked_fill(labels < 3, -100)
    want = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return [forward(model, tokens, labels, loss_processor())], [want]


def padded_loss(model, tokens, labels, logits):
    logits = logits[..., :UNPADDED]
    want = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none", label_smoothing=0.1)
    processor = loss_processor(vocab_size=UNPADDED, label_smoothing=0.1, z_loss=0.01)
    return [forward(model, tokens, labels, processor)], [want + 0.01 * logits.logsumexp(-1) ** 2]


def logprobs(model, tokens, labels, logits):
    temperature = torch.linspace(0.5, 1.5, labels.numel()).view(labels.shape)
    processor = logprobs_processor(temperature=temperature, return_entropy=True)
    return forward(model, tokens, labels, processor), gpt.logprobs_and_entropy(logits / temperature[..., None], labels)


def soft_cap(logits):
    return 3 * torch.tanh(logits * 0.7 / 3)


def train(folder, compute=loss, tied=False, frozen=False, capped=False, ddp=None, **settings):
    config = gpt.make_config(**settings)
    model = gpt.make_model(config, tied)
    model.output_layer.requires_grad_(not frozen)
    if capped:
        model._scale_logits = soft_cap
    transform = soft_cap if capped else lambda logits: logits * settings.get("mup_output_mult", 1)
    weights = gpt.whole_weights(tied, config.params_dtype)
    gpt.load(model, weights)
    wrapped = gpt.wrap(model, overlap_grad_reduce=True, **ddp or {})
    replicas = model.pg_collection.dp
    head = model.embedding.word_embeddings.weight if tied else model.output_layer.weight
    is_fused = config.gradient_accumulation_fusion and not frozen and head.main_grad.dtype == torch.float32

    for _ in range(2):
        wrapped.zero_grad_buffer()
        for weight in weights:
            weight.grad = None
        with hw.trace() as calls:
            for microbatch in range(MICROBATCHES):
                for replica in range(replicas.size()):
                    tokens, labels = random_tokens(2)
                    upstream = torch.randn(2, BATCH, SEQUENCE)
                    is_mine = replica == replicas.rank()
                    run = wrapped if is_mine else lambda *args, **kwargs: None
                    with contextlib.nullcontext() if microbatch == MICROBATCHES - 1 else wrapped.no_sync():
                        got, want = compute(run, tokens, labels, transform(gpt.exact_logits(weights, tokens)))
                        torch.autograd.backward(want, list(upstream[: len(want)].double()))
                        if is_mine:
                            torch.autograd.backward(got, list(upstream[: len(got)]))
                            assert all(own.dtype == torch.float32 and own.is_contiguous() for own in got)
                            assert relative_error(torch.stack(list(got)), torch.stack(list(want))) < gpt.FP32_BOUND
        wrapped.finish_grad_sync()
        assert gpt.head_passes(calls) == (MICROBATCHES, True)
        assert getattr(head, "grad_added_to_main_grad", False) == is_fused
        gpt.check_main_grads(model, weights, divisor=replicas.size())


def gather_during_forward(folder):
    """Each rank holds half of the new weights, as after an optimizer's step. Only a layer's hook fetches the rest."""
    model = gpt.make_model(gpt.make_config())
    overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True}
    wrapped = gpt.wrap(model, use_distributed_optimizer=True, bucket_size=1, **overlaps)
    wrapped.ddp_config.align_param_gather = True  # or the embedding's hook would start on the next bucket
    weights = gpt.whole_weights(tied=False)
    gpt.load(model, weights)
    for bucket in (bucket for buffer in wrapped.buffers for bucket in buffer.buckets):
        bucket.param_data.chunk(2)[1 - dist.get_rank()].fill_(torch.nan)
    assert model.output_layer.weight.isnan().any()
    tokens, labels = random_tokens(2)
    with torch.no_grad():
        got = forward(wrapped, tokens, labels, logprobs_processor())
    want, _ = gpt.logprobs_and_entropy(gpt.exact_logits(weights, tokens), labels)
    assert relative_error(got, want) < gpt.FP32_BOUND


def predict_two_tokens(folder, tied, grad_reduce_in_fp32):
    """The extra head is Megatron's own, and adds to the same `main_grad`. The reference is Megatron in float64."""
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.transformer import multi_token_prediction as mtp

    mtp.is_inference_column_parallel_linear = lambda layer: False  # Megatron's own needs TransformerEngine's classes

    def build(**settings):
        config = gpt.make_config(mtp_num_layers=1, mtp_loss_scaling_factor=1.0, normalization="RMSNorm", **settings)
        layer = mtp.get_mtp_layer_spec_for_backend(gpt.idle_layer(), LocalSpecProvider())
        return gpt.make_model(config, tied, mtp_block_spec=mtp.MultiTokenPredictionBlockSubmodules([layer]))

    tokens, labels = random_tokens(2)
    positions = torch.arange(SEQUENCE).expand(BATCH, -1)
    exact = build(dtype=torch.float64, gradient_accumulation_fusion=False).double()
    gpt.load(exact, gpt.whole_weights(tied))
    values = {name: value.detach().bfloat16() for name, value in exact.named_parameters()}
    exact.load_state_dict(values, strict=False)
    want = exact(tokens, positions, None, labels=labels)
    want.mean().backward()

    def own_part(whole, parameter):
        return whole if whole.shape == parameter.shape else whole.chunk(2)[dist.get_rank()]

    model = build(tp=2)
    model.load_state_dict({name: own_part(values[name], own) for name, own in model.named_parameters()}, strict=False)
    wrapped = gpt.wrap(model, grad_reduce_in_fp32=grad_reduce_in_fp32)
    with hw.trace() as calls:
        got = wrapped(tokens, positions, None, labels=labels, output_processor=loss_processor())
        got.mean().backward()
    wrapped.finish_grad_sync()
    assert gpt.head_passes(calls) == (1, True)
    assert relative_error(got, want.double()) < gpt.FP32_BOUND
    for name, parameter in model.named_parameters():
        assert (
            relative_error(parameter.main_grad, own_part(exact.get_parameter(name).grad, parameter))
            < gpt.GRADIENT_BOUND
        )

    if tied and not grad_reduce_in_fp32:
        del model.shared_embedding_or_output_weight().zero_out_wgrad  # as on a pipeline's last stage
        with pytest.raises(ValueError, match="set grad_reduce_in_fp32"):
            wrapped(tokens, positions, None, labels=labels, output_processor=loss_processor())


def refuse(folder):
    config = gpt.make_config(tp=2)
    tokens, labels = random_tokens(2)

    @contextlib.contextmanager
    def changed(error, match):
        model = gpt.make_model(config)
        with pytest.MonkeyPatch.context() as patch:
            yield model, patch
            with hw.trace() as calls, pytest.raises(error, match=match):
                forward(model, tokens, labels, loss_processor())
        assert not calls

    with changed(ValueError, "defer_embedding_wgrad_compute") as (model, patch):
        patch.setattr(config, "defer_embedding_wgrad_compute", True)
    with changed(ValueError, "gtp_weight_remat_size") as (model, patch):
        model.output_layer.gtp_remat_size = 2
    with changed(TypeError, "it is a Capped, not a plain") as (model, patch):
        model.output_layer.__class__ = type("Capped", (type(model.output_layer),), {})
    with changed(TypeError, "forward has been replaced") as (model, patch):
        model.output_layer.forward = model.output_layer.forward
    with changed(TypeError, "it has the hook .*lambda") as (model, patch):
        model.output_layer.register_forward_hook(lambda layer, inputs, output: output)
    with changed(TypeError, "it has a bias") as (model, patch):
        model.output_layer.bias = torch.nn.Parameter(torch.zeros(gpt.VOCABULARY // 2))
    with changed(TypeError, "Megatron's FSDP") as (model, patch):
        model.output_layer.weight.__fsdp_param__ = True
    with changed(TypeError, "more than a constant scale") as (model, patch):
        model._scale_logits = lambda logits: logits.clamp(-30, 30)
    with changed(TypeError, "has a parameter") as (model, patch):
        model._scale_logits = lambda logits: logits * torch.ones((), requires_grad=True)
    with changed(TypeError, "compute_language_model_loss of its own") as (model, patch):
        model.compute_language_model_loss = types.MethodType(lambda self, labels, logits: logits, model)

    model = gpt.make_model(config)
    with pytest.raises(ValueError, match="needs labels"):
        forward(model, tokens, None, logprobs_processor())
    with pytest.raises(ValueError, match=r"temperature must be \[batch, sequence\] = \[3, 6\], got \[6, 3\]"):
        forward(model, tokens, labels, logprobs_processor(temperature=torch.ones(SEQUENCE, BATCH)))
    with raises_changed(MEGATRON, "an output_processor is given no hidden_states"):
        logprobs_processor()(labels=labels)
    with pytest.MonkeyPatch.context() as patch, raises_changed(MEGATRON, "takes no output_processor"):
        patch.setattr(type(model), "forward", lambda self, input_ids: None)
        loss_processor()


def follow_the_manual(folder):
    names = run_examples("docs/megatron.md")
    config = gpt.make_config(tp=2)
    model = gpt.make_model(config)
    weights = gpt.whole_weights(tied=False)
    gpt.load(model, weights)
    tokens, labels = random_tokens(2)
    logits = gpt.exact_logits(weights, tokens)
    want, _ = gpt.logprobs_and_entropy(logits, labels)
    assert relative_error(names["token_losses"](model, tokens, None, labels), -want) < gpt.FP32_BOUND
    config.batch_invariant_mode = True
    with hw.trace() as calls:
        got = names["logprobs_and_entropy"](model, tokens, None, labels)
    assert [call.problem.batch_invariant for call in calls if call.op == "logprobs"] == [True]
    assert (
        relative_error(torch.stack(got), torch.stack(gpt.logprobs_and_entropy(logits / 0.7, labels))) < gpt.FP32_BOUND
    )


SEQUENCE_PARALLEL = {"tp": 2, "sequence_parallel": True}
SETTINGS = {
    "data parallel": {},
    "data parallel, tied, log-probs": {"tied": True, "compute": logprobs},
    "tensor parallel": {"tp": 2},
    "tensor parallel, tied, padded": {"tp": 2, "tied": True, "compute": padded_loss},
    "tensor parallel, frozen head": {"tp": 2, "frozen": True},
    "tensor parallel, muP": {"tp": 2, "use_mup": True, "mup_output_mult": 0.3},
    "tensor parallel, fp16, 16-bit main_grad": {"tp": 2, "dtype": torch.float16, "ddp": {"grad_reduce_in_fp32": False}},
    "sequence parallel": SEQUENCE_PARALLEL,
    "sequence parallel, tied": {**SEQUENCE_PARALLEL, "tied": True},
    "sequence parallel, tied, unfused": {**SEQUENCE_PARALLEL, "tied": True, "gradient_accumulation_fusion": False},
    "sequence parallel, capped, log-probs": {**SEQUENCE_PARALLEL, "capped": True, "compute": logprobs},
}
SCENARIOS = {
    **{f"output layer, {name}": functools.partial(train, **settings) for name, settings in SETTINGS.items()},
    "parameters that are still being gathered": gather_during_forward,
    **{
        f"multi-token prediction, {tied=}, {fp32=}": functools.partial(
            predict_two_tokens, tied=tied, grad_reduce_in_fp32=fp32
        )
        for tied in (False, True)
        for fp32 in (False, True)
    },
    "refusals": refuse,
    "the manual": follow_the_manual,
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, check_megatron):
    check_megatron(name)
