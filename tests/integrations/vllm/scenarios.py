"""What must hold at any number of ranks, against float64. Every rank draws the same numbers."""

import contextlib

import pytest
import torch

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.integrations.vllm.support import FEATURES, VOCABULARY, configured, make_head, make_processor, states


@contextlib.contextmanager
def served(head, rows, batch_invariant=False):
    """The block's last GEMM is ours, on this rank's shard. Any before it are the warm-up."""
    with hw.trace() as calls, torch.inference_mode():
        yield
    assert {(call.op, call.route) for call in calls} == {("mm", "widen")}
    problem = calls[-1].problem
    assert (problem.m, problem.n, problem.k) == (rows, *head.weight.shape)
    assert problem.batch_invariant == batch_invariant


def assert_exact(found, exact):
    assert (found.dtype, found.shape) == (torch.float32, exact.shape)
    assert relative_error(found, exact) < 1e-6


def logits():
    for dtype in (torch.bfloat16, torch.float16):
        head, weight, bias = make_head(dtype, bias=True)
        hidden = states(2, 5, dtype=dtype)
        with served(head, 10):
            found = make_processor()(head, hidden, head.bias)
        assert_exact(found, hidden.double() @ weight.T + bias)


def cap_then_scale():
    head, weight, _ = make_head()
    hidden = states(7)
    with served(head, 7):
        found = make_processor(scale=0.25, soft_cap=9.0)(head, hidden)
    assert_exact(found, 0.25 * 9 * torch.tanh(hidden.double() @ weight.T / 9))


def the_whole_padded_shard():
    head, _, _ = make_head()
    hidden = states(7)
    with served(head, 7):
        found, again = (make_processor()(head, hidden, skip_gather=True) for _ in range(2))
    assert found.shape == (7, 256 // head.tp_size)
    assert found.is_contiguous()
    assert found.data_ptr() != again.data_ptr()  # callers write into it
    assert_exact(found, hidden.double() @ head.weight.double().T)


def top_tokens():
    head, weight, _ = make_head()
    hidden = states(33)
    exact = (hidden.double() @ weight.T).log_softmax(1).topk(4)
    with served(head, 33):
        best = make_processor().get_top_tokens(head, hidden)
    with served(head, 33):
        tokens, logprobs = make_processor().get_top_k_tokens(head, hidden, 4, return_log_probs=True)
    assert torch.equal(best, exact.indices[:, 0])
    assert torch.equal(tokens, exact.indices)
    assert_exact(logprobs, exact.values)


def batch_invariant():
    head, weight, _ = make_head()
    hidden = states(70)
    processor = make_processor()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        with served(head, 70, batch_invariant=True):
            together = processor(head, hidden)
        with served(head, 1, batch_invariant=True):
            alone = torch.cat([processor(head, row) for row in hidden.split(1)])
    assert torch.equal(alone, together)
    assert_exact(together, hidden.double() @ weight.T)


def lora():
    """vLLM's own wrapper and adapter kernels, with two adapters and a request that has none."""
    from vllm.config.lora import LoRAConfig
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.lora.utils import from_layer_logits_processor

    head, weight, _ = make_head()
    hidden = states(5)
    adapters = [1, 0, 2, 2, 1]
    a = torch.randn(2, 8, FEATURES).bfloat16()
    b = torch.randn(2, VOCABULARY, 8).bfloat16()
    config = LoRAConfig(max_lora_rank=8, max_loras=2, lora_dtype=torch.bfloat16)
    with configured():
        layer = from_layer_logits_processor(make_processor(scale=0.5), head, 2, config)
    punica = PunicaWrapperCPU(5, 5, "cpu")
    punica.update_metadata(LoRAMapping(adapters, adapters), [1, 2], 2, VOCABULARY)
    layer.set_mapping(punica)
    for slot in range(2):
        layer.set_lora(slot, a[slot], b[slot])

    with served(head, 5):
        found = layer(head, hidden)
    merged = torch.stack([weight, *(weight + b.double() @ a.double())])[adapters]
    assert_exact(found, 0.5 * torch.einsum("tf,tvf->tv", hidden.double(), merged))


def new_weights():
    """An RL trainer sends new weights between steps, in place or as a new tensor."""
    head, weight, _ = make_head()
    hidden = states(3)
    processor = make_processor()
    processor(head, hidden)
    head.weight.data.mul_(2)
    with served(head, 3):
        assert_exact(processor(head, hidden), 2 * hidden.double() @ weight.T)
    head.weight = torch.nn.Parameter(-head.weight.data, requires_grad=False)
    with served(head, 3):
        assert_exact(processor(head, hidden), -2 * hidden.double() @ weight.T)


def left_out_of_a_quantised_model():
    """Such a head has a linear layer's method, and a weight of vLLM's own tensor subclass."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    with configured():
        method = UnquantizedLinearMethod()
    head, weight, _ = make_head(quant_method=method)
    hidden = states(4)
    assert type(head.weight) is not torch.nn.Parameter
    with served(head, 4):
        assert_exact(make_processor()(head, hidden), hidden.double() @ weight.T)


SCENARIOS = [
    logits,
    cap_then_scale,
    the_whole_padded_shard,
    top_tokens,
    batch_invariant,
    lora,
    new_weights,
    left_out_of_a_quantised_model,
]
