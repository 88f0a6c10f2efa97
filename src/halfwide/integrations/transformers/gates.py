"""Which of halfwide's fused activations a layer of experts computes between its GEMMs, if any.

The answer is read from the layer on every call and is never kept on it, so a later change takes effect at once, and
`torch.compile` guards on what was read. A function is known by where its code was written, which neither a patch nor
`functools.wraps` can copy, and by the names that its body uses: a release that makes it read a further setting changes
those.
"""

import functools
import math
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide import _compat


class _Known(NamedTuple):
    kind: str
    names: str  # the attributes and globals that the body uses


_CLAMPED_NAMES = "clamp torch sigmoid"
_MAY_CLAMP = _Known("act_fn(gate) * up, if limit is None", "chunk act_fn limit clamp")
_KNOWN = {
    "transformers.integrations.moe._default_apply_gate": _Known("act_fn(gate) * up", "chunk act_fn"),
    "transformers.models.beam.modeling_beam.BeamExperts._apply_gate": _Known(
        "act_fn(gate) * up", "chunk act_fn float to dtype"
    ),
    "transformers.models.bailing_hybrid.modeling_bailing_hybrid.BailingHybridExperts._apply_gate": _MAY_CLAMP,
    "transformers.models.step3p7.modeling_step3p7.Step3p7Experts._apply_gate": _MAY_CLAMP,
    "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate": _Known(
        "clamped, interleaved", f"{_CLAMPED_NAMES} alpha limit"
    ),
    "transformers.models.openai_privacy_filter.modeling_openai_privacy_filter.OpenAIPrivacyFilterExperts._apply_gate": (
        _Known("clamped", f"{_CLAMPED_NAMES} chunk alpha limit")
    ),
    "transformers.models.minimax_m3_vl.modeling_minimax_m3_vl.MiniMaxM3VLExperts._apply_gate": _Known(
        "clamped by swiglu_limit", f"{_CLAMPED_NAMES} chunk swiglu_alpha swiglu_limit"
    ),
    "transformers.activations.SiLUActivation.forward": _Known("silu", "nn functional silu"),
    "transformers.activations.NewGELUActivation.forward": _Known("gelu_tanh", "torch tanh math sqrt pi pow"),
    "transformers.activations.FastGELUActivation.forward": _Known("gelu_tanh", "torch tanh"),
    "transformers.activations.ReLUSquaredActivation.forward": _Known("relu2", "nn functional relu torch square"),
    "transformers.activations.GELUActivation.forward": _Known("act", "act"),
    "transformers.activations.GELUTanh.forward": _Known("act", "act"),
    "torch.nn.modules.activation.SiLU.forward": _Known("silu", "F silu inplace"),
    "torch.nn.modules.activation.GELU.forward": _Known("gelu by approximate", "F gelu approximate"),
}

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_UNGATED = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2": "relu2"}


@functools.cache
def _kind_of_code(module: str | None, code: CodeType) -> str:
    known = _KNOWN.get(f"{module}.{code.co_qualname}")
    return known.kind if known and set(known.names.split()) == set(code.co_names) else ""


@_compat.constant_in_graphs
def _kind_of_function(function: FunctionType) -> str:
    return _kind_of_code(function.__globals__.get("__name__"), function.__code__)


def _kind_of_method(owner: Any, method: Any) -> str:
    """The `kind` in `_KNOWN`, or an empty string. A method of another object would read that object's settings."""
    if isinstance(method, MethodType) and method.__self__ is owner and isinstance(method.__func__, FunctionType):
        return _kind_of_function(method.__func__)
    return ""


def _curve_of_function(function: Any) -> str | None:
    if function is F.silu:
        return "silu"
    if function is F.gelu:
        return "gelu"
    if isinstance(function, functools.partial) and function.func is F.gelu and not function.args:
        return _GELUS.get(function.keywords.get("approximate", "none"))
    return None


def _curve_of(act_fn: Any) -> str | None:
    """The name of the function of one number that `act_fn` is. A hook has to see its input, so it can't be fused."""
    if not isinstance(act_fn, torch.nn.Module):
        return _curve_of_function(act_fn)
    if type(act_fn).__call__ is not torch.nn.Module.__call__ or _compat.all_hooks(act_fn):
        return None
    module: Any = act_fn
    kind = _kind_of_method(module, module.forward)
    if kind == "act":
        return _curve_of_function(module.act)
    return _GELUS.get(module.approximate) if kind == "gelu by approximate" else kind


_cached_activation = functools.lru_cache(maxsize=64)(hw.Activation)


def _clamped(alpha: Any, limit: Any, interleaved: bool) -> hw.Activation | None:
    """A setting that is a tensor may be trained, or differ by feature."""
    if not (isinstance(alpha, (int, float)) and isinstance(limit, (int, float))):
        return None
    if not (abs(alpha) < math.inf and limit > 0):
        return None
    make = hw.Activation if torch.compiler.is_compiling() else _cached_activation
    return make("clamped_swiglu", interleaved, alpha, limit)


def fused_activation(experts: Any) -> str | hw.Activation | None:
    """The `activation` of `hw.moe` that these experts compute now. None unless that is certain."""
    if not getattr(experts, "has_gate", True):
        return _UNGATED.get(_curve_of(experts.act_fn) or "")
    kind = _kind_of_method(experts, experts._apply_gate)
    if kind == "act_fn(gate) * up" or (kind == _MAY_CLAMP.kind and experts.limit is None):
        return _GATED.get(_curve_of(experts.act_fn) or "")
    if kind in ("clamped", "clamped, interleaved"):
        return _clamped(experts.alpha, experts.limit, interleaved=kind != "clamped")
    if kind == "clamped by swiglu_limit":
        return _clamped(experts.swiglu_alpha, experts.swiglu_limit, interleaved=False)
    return None
