"""Calls at the shapes of real models, and the GEMM-shaped kernels that they compile.

The tensors are never touched, so they take no memory.
"""

import functools
from collections.abc import Callable
from dataclasses import astuple
from unittest import mock

import torch

import halfwide as hw
from halfwide.bench.layers.workloads import LAYERS
from halfwide.dispatch import plans
from halfwide.moe.launch import rows
from tests.support.stand_in import Launch, stand_in_gpu

KERNELS = "matmul", "logit_tiles", "gradient_gemm", "grouped_matmul", "grouped_wgrad", "moe_matmul"


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _logits(tokens: int, features: int, classes: int, dtype: torch.dtype = torch.bfloat16) -> None:
    hw.logits(_empty(tokens, features, dtype=dtype), _empty(classes, features, dtype=dtype))


def _logprobs(tokens: int, features: int, classes: int) -> None:
    """The forward kernel comes in three forms: plain, keeping its exponentials, and storing some of its logits."""
    hidden = _empty(tokens, features).requires_grad_()
    weight = _empty(classes, features).requires_grad_()
    targets = torch.zeros(tokens, dtype=torch.int64)
    torch.autograd.grad(hw.logprobs(hidden, weight, targets).sum(), (hidden, weight))
    hw.logprobs_at(hidden, weight, targets[:, None])


def _experts(experts: int, tokens: int, features_in: int, features_out: int) -> None:
    x = _empty(tokens, features_in)
    y = _empty(tokens, features_out)
    weight = _empty(experts, features_out, features_in)
    sizes = torch.full((experts,), tokens // experts)
    hw.grouped_mm(x, weight, sizes)
    hw.grouped_mm(y, weight, sizes, transposed=True)
    hw.grouped_wgrad(y, x, sizes, out=_empty(*weight.shape, dtype=torch.float32))


def _layer(name: str, as_gpt_oss: bool = False) -> None:
    """SwiGLU with no biases, as `halfwide bench` has it, or with the activation, biases and layout of gpt-oss."""
    tokens, hidden, inner, experts, top_k = astuple(LAYERS[name])
    x = _empty(tokens, hidden).requires_grad_()
    ids = torch.zeros(tokens, top_k, dtype=torch.int64)
    weights = _empty(tokens, top_k, dtype=torch.float32).requires_grad_()
    if as_gpt_oss:
        gate_up = _empty(experts, hidden, 2 * inner)
        down = _empty(experts, inner, hidden)
        settings = {
            "activation": hw.Activation("clamped_swiglu", interleaved=True),
            "gate_up_bias": _empty(experts, 2 * inner),
            "down_bias": _empty(experts, hidden),
            "transposed": True,
        }
    else:
        gate_up = _empty(experts, 2 * inner, hidden)
        down = _empty(experts, hidden, inner)
        settings = {}
    # The kernels around the GEMMs are not measured, so they need not be compiled.
    with mock.patch.object(rows, "make_launcher"), mock.patch.dict(plans.cache, clear=True):
        out = hw.moe(x, gate_up.requires_grad_(), down.requires_grad_(), ids, weights, **settings)
        torch.autograd.grad(out, (x, gate_up, down, weights), torch.empty_like(out))


WORKLOADS: dict[str, Callable[[], None]] = {
    "decode": functools.partial(_logits, tokens=1, features=4096, classes=151936),
    "gemm": functools.partial(_logits, tokens=8192, features=2560, classes=10240),
    "gemm_fp16": functools.partial(_logits, tokens=8192, features=2560, classes=10240, dtype=torch.float16),
    "logprobs": functools.partial(_logprobs, tokens=8192, features=4096, classes=151936),
    # Gemma 3's head, whose weight passes 2 GiB and whose offsets take 64 bits.
    "logprobs_large": functools.partial(_logprobs, tokens=8192, features=5376, classes=262144),
    "qwen3": functools.partial(_experts, experts=128, tokens=65536, features_in=2048, features_out=1536),
    "deepseek": functools.partial(_experts, experts=32, tokens=32768, features_in=7168, features_out=4096),
    "qwen3_layer": functools.partial(_layer, "qwen3-30b"),
    "fine_layer": functools.partial(_layer, "fine-grained 7b"),
    "wide_layer": functools.partial(_layer, "gpt-oss-20b"),
    "gpt_oss_layer": functools.partial(_layer, "gpt-oss-20b", as_gpt_oss=True),
}


def argument(launch: Launch, name: str) -> object:
    return launch.arguments[launch.kernel.arg_names.index(name)]


def role_of(launch: Launch) -> str:
    """Which of its op's GEMMs a launch makes."""
    if launch.name == "logit_tiles":
        return "dlogits" if argument(launch, "FLAGS").backward else "forward"
    if launch.name == "gradient_gemm":
        return "wgrad" if argument(launch, "WGRAD") else "dgrad"
    if launch.name == "moe_matmul":
        return str(argument(launch, "STEP"))
    if launch.name == "grouped_matmul":
        return "forward" if argument(launch, "column_stride") == 1 else "dgrad"
    return "wgrad" if launch.name == "grouped_wgrad" else "forward"


def tile_of(launch: Launch) -> str:
    return "x".join(str(argument(launch, name)) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K"))


def compile_workload(name: str, target: str) -> list[Launch]:
    """One launch of each binary, on the `triton` route."""
    with stand_in_gpu(target) as gpu:
        WORKLOADS[name]()
    return list({launch.binary: launch for launch in gpu.launches if launch.name in KERNELS}.values())
