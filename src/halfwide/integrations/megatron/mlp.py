"""Megatron's `TEGroupedMLP`, with one call of `hw.grouped_mlp` in place of its two layers and its activation.

The layers still own the parameters, so names, attributes and checkpoints are theirs. Each call decides anew whether it
can be fused, and otherwise runs Megatron's own forward, which calls the layers.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide.adapters import HALF_TYPES, autocasting
from halfwide.integrations.dependencies import MEGATRON
from halfwide.integrations.megatron.hooks import await_parameters, other_hooks
from halfwide.integrations.megatron.layers import ColumnParallelGroupedLinear, RowParallelGroupedLinear

# Each of these settings asks for a step that only Megatron's forward takes. Not every release has them all.
_UNFUSED_SETTINGS = (
    "activation_func_fp8_input_store",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "fine_grained_activation_offloading",
    "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size",
    "moe_paged_stash",
    "moe_use_grouped_tensor",
    "use_te_activation_func",
)

_QUICK_GELU_ALPHA = 1.702


def _is_known_release() -> bool:
    """Another release's forward may follow a setting that is not listed here, which fusing would silently ignore."""
    series = str(MEGATRON.installed()).split(".")[:2]
    return any(version.split(".")[:2] == series for version in MEGATRON.in_ci)


def _can_be_bypassed(layer: Any, kind: type[torch.nn.Module]) -> bool:
    """Not if it is an adapter or a subclass, has a forward of its own, or queues its weight gradients."""
    if type(layer) is not kind or "forward" in vars(layer) or vars(layer)["delay_wgrad_compute"]:
        return False
    return not other_hooks(layer)


@functools.lru_cache(maxsize=64)
def _quick_geglu(limit: float | None) -> hw.Activation:
    return hw.Activation("clamped_swiglu", alpha=_QUICK_GELU_ALPHA, limit=math.inf if limit is None else limit)


class _Fused:
    """The first base of the experts' class. The second is `TEGroupedMLP`, which is imported only when it is needed."""

    config: Any
    activation_func: Any
    linear_fc1: Any
    linear_fc2: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._may_fuse = _is_known_release()
        if self._may_fuse:
            self._quick_gelu = MEGATRON.find("transformer.moe.experts", "quick_gelu")
            self._squared_relu = MEGATRON.find("transformer.moe.experts", "squared_relu")

    def _fused_activation(self) -> str | hw.Activation | None:
        """The `activation` of `hw.grouped_mlp` that the config asks for, if there is one."""
        config = self.config
        function = self.activation_func
        if function is not config.activation_func or any(getattr(config, name, None) for name in _UNFUSED_SETTINGS):
            return None
        if not config.gated_linear_unit:
            return "gelu" if function is F.gelu else "relu2" if function is self._squared_relu else None
        limit = config.activation_func_clamp_value
        if function is self._quick_gelu and config.glu_linear_offset == 1:  # gpt-oss's
            return _quick_geglu(limit)
        if limit is not None or config.glu_linear_offset:
            return None
        return "swiglu" if function is F.silu else "geglu" if function is F.gelu else None

    def _can_fuse(self, x: Tensor) -> bool:
        return (
            self._may_fuse
            and (x.dtype in HALF_TYPES or autocasting(x))
            and x.dim() == 2
            and _can_be_bypassed(self.linear_fc1, ColumnParallelGroupedLinear)
            and _can_be_bypassed(self.linear_fc2, RowParallelGroupedLinear)
        )

    def forward(
        self,
        permuted_local_hidden_states: Tensor,
        tokens_per_expert: Any,
        permuted_probs: Tensor,
        *buffers: Any,
        **named_buffers: Any,
    ) -> Any:
        """Return each row's probability times its expert's output, and None for the bias, which is added already."""
        x = permuted_local_hidden_states
        has_buffers = any(buffer is not None for buffer in (*buffers, *named_buffers.values()))
        activation = self._fused_activation() if not has_buffers and self._can_fuse(x) else None
        if activation is None:
            return super().forward(x, tokens_per_expert, permuted_probs, *buffers, **named_buffers)  # type: ignore[misc]

        gate_up = self.linear_fc1
        down = self.linear_fc2
        await_parameters(gate_up)
        await_parameters(down)
        if permuted_probs.dtype == torch.float64:  # from `moe_router_dtype`. The kernels apply them in FP32.
            permuted_probs = permuted_probs.float()
        is_on_host = isinstance(tokens_per_expert, Tensor) and tokens_per_expert.is_cpu
        out = hw.grouped_mlp(
            x,
            gate_up.operand("weight"),
            down.operand("weight"),
            tokens_per_expert.tolist() if is_on_host else tokens_per_expert,
            permuted_probs,
            activation=activation,
            gate_up_bias=gate_up.operand("bias"),
            down_bias=down.operand("bias"),
            main_grad=(gate_up.adds_to_main_grad(), down.adds_to_main_grad()),
        )
        return out, None


@functools.cache
def _fused_class(stock: type) -> Any:
    return type("FusedGroupedMLP", (_Fused, stock), {"__module__": __name__})


def build_experts(*args: Any, **kwargs: Any) -> torch.nn.Module:
    """Take the arguments of `TEGroupedMLP`, and return an instance of its fused subclass."""
    experts: torch.nn.Module = _fused_class(MEGATRON.find("transformer.moe.experts", "TEGroupedMLP"))(*args, **kwargs)
    return experts
