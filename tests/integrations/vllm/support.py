"""Real vLLM layers on gloo, with no engine around them."""

import contextlib
import datetime
from types import SimpleNamespace

import torch

from halfwide.integrations.vllm import dependency

# Padded to 256, so that the last rank's shard ends in padding.
VOCABULARY, FEATURES = 203, 96

# Without an address of its own, vLLM looks for its route to the internet.
ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


def load_plugins(patch, on_gpu=True):
    """As each vLLM process does. The one pretence is that the CPU is a platform that the plugin serves."""
    import vllm.plugins

    if on_gpu:
        patch.setattr(dependency, "is_served", lambda platform: True)
    patch.setattr(vllm.plugins, "plugins_loaded", False)
    vllm.plugins.load_general_plugins()


@contextlib.contextmanager
def configured(head_dtype=None):
    """vLLM has a config while it builds a model, and none while it serves."""
    from vllm.config import VllmConfig, set_current_vllm_config

    config = VllmConfig()
    if head_dtype is not None:
        config.model_config = SimpleNamespace(head_dtype=head_dtype)
    with set_current_vllm_config(config):
        yield


@contextlib.contextmanager
def tensor_parallel(rank, ranks, store):
    from vllm.distributed import parallel_state

    with configured():
        timeout = datetime.timedelta(seconds=60)
        parallel_state.init_distributed_environment(ranks, rank, store.as_uri(), rank, "gloo", timeout)
        parallel_state.initialize_model_parallel(ranks)
    yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def make_processor(head_dtype=torch.float32, kind=None, **keywords):
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    with configured(head_dtype):
        return (kind or LogitsProcessor)(VOCABULARY, **keywords)


def make_head(dtype=torch.bfloat16, bias=False, **keywords):
    """This rank's shard, filled by vLLM's loader, and the whole weight and bias in float64."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    with configured():
        head = ParallelLMHead(VOCABULARY, FEATURES, bias=bias, params_dtype=dtype, **keywords)
    weight = torch.randn(VOCABULARY, FEATURES).to(dtype)
    offsets = torch.randn(VOCABULARY).to(dtype)
    head.weight_loader(head.weight, weight)
    if bias:
        head.weight_loader(head.bias, offsets)
    head.cpu_linear = torch.nn.functional.linear  # vLLM's own choice for a 16-bit head needs its binaries
    return head, weight.double(), offsets.double() * bias


def states(*rows, dtype=torch.bfloat16):
    return torch.randn(*rows, FEATURES).to(dtype)
