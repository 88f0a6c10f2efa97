"""Reading Megatron's output layer, as an `output_processor` is handed it, into the operands of halfwide's head."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.integrations.dependencies import MEGATRON
from halfwide.integrations.megatron.hooks import await_parameters, other_hooks

# What Megatron's hook must pass for the layer to be read.
_NEEDED = ("hidden_states", "output_layer", "output_weight", "scale_logits", "config")

# Logits on which `scale_logits` is tried. The first shows the scale, the second the cap, and the rest confirm both.
_TINY = 2.0**-60
_PROBES = (_TINY, math.inf, -1e4, -37.0, -0.6, 0.0, 2.3, 11.0, 300.0)


@dataclasses.dataclass(frozen=True)  # no tuple, which Megatron's `Float16Module` would unpack and cast
class OutputLayer:
    """One call of the output layer that is yet to be computed."""

    hidden: Tensor  # [sequence, batch, features], the same on every tensor-parallel rank
    weight: Tensor  # this rank's rows
    keywords: dict[str, Any]  # of `hw.logprobs`
    is_invariant: bool  # whether Megatron's config asks for batch invariance

    def run(
        self, op: Callable[..., Any], labels: Tensor, temperature: float | Tensor, batch_invariant: bool, **options: Any
    ) -> Any:
        """Call an op of the head. `labels` and `temperature` are [batch, sequence], and the results are transposed."""
        sequence, batch, _ = self.hidden.shape
        for name, value in {"labels": labels, "temperature": temperature}.items():
            if isinstance(value, Tensor) and value.shape != (batch, sequence):
                raise ValueError(f"{name} must be [batch, sequence] = {[batch, sequence]}, got {list(value.shape)}")
        return op(
            self.hidden,
            self.weight,
            labels.t(),
            temperature=temperature.t() if isinstance(temperature, Tensor) else temperature,
            batch_invariant=batch_invariant or self.is_invariant,
            **self.keywords,
            **options,
        )


def batch_first(values: Tensor) -> Tensor:
    """[sequence, batch] as the [batch, sequence] that Megatron's models return."""
    return values.t().contiguous()


def _refuse(cause: str) -> TypeError:
    return TypeError(f"halfwide can't compute this output layer without its logits: {cause}")


def check_layer(layer: Any, config: Any) -> None:
    """Raise unless the layer is a plain GEMM over whole rows, whose weight gradient may be made at once."""
    if type(layer) is not MEGATRON.find("tensor_parallel.layers", "ColumnParallelLinear"):
        raise _refuse(f"it is a {type(layer).__name__}, not a plain ColumnParallelLinear")
    if "forward" in vars(layer):
        raise _refuse("its forward has been replaced")
    if hooks := other_hooks(layer):
        raise _refuse(f"it has the hook {getattr(hooks[0], '__qualname__', hooks[0])}")
    if layer.bias is not None:
        raise _refuse("it has a bias")
    if getattr(layer, "gtp_remat_size", 1) > 1:
        raise ValueError("halfwide's output layer can't run with gtp_weight_remat_size above 1")
    if MEGATRON.read(config, "defer_embedding_wgrad_compute"):
        raise ValueError(
            "halfwide's output layer can't run with defer_embedding_wgrad_compute, which keeps the gradient of the "
            "logits until the pipeline's flush; turn it off"
        )


def _scale_and_cap(scale_logits: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The `scale` and `softcap` that do what the model's function does. It runs on the CPU, so nothing waits."""
    probes = torch.tensor(_PROBES, dtype=torch.float64, device="cpu")
    found = scale_logits(probes.clone())
    if found.requires_grad:
        raise _refuse("the model's _scale_logits has a parameter")
    at_tiny, at_infinity, *_ = values = found.tolist()
    scale = at_tiny / _TINY
    cap = abs(at_infinity) if math.isfinite(at_infinity) and at_infinity else None
    expected = [scale * probe if cap is None else cap * math.tanh(scale * probe / cap) for probe in _PROBES]
    if not all(math.isclose(*pair, rel_tol=1e-12) for pair in zip(values, expected, strict=True)):
        raise _refuse("the model's _scale_logits is more than a constant scale and a soft cap")
    return {"scale": scale, "softcap": cap}


def _adds_to_main_grad(layer: Any, weight: Any, config: Any, is_tied: bool) -> bool:
    """Whether the weight's gradient goes straight to `main_grad`. If not, Megatron's DDP adds it from `grad`."""
    if not (MEGATRON.read(layer, "gradient_accumulation_fusion") and weight.requires_grad and torch.is_grad_enabled()):
        return False
    buffer = getattr(weight, "main_grad", None)
    if buffer is None or buffer.dtype == torch.float32:
        return buffer is not None
    # Once a multi-token prediction head has added to the buffer, DDP drops `grad` unless the weight has this mark.
    if MEGATRON.read(config, "mtp_num_layers") and not getattr(weight, "zero_out_wgrad", False):
        if is_tied:  # the embedding has already run, and chose its backward pass by the mark
            raise ValueError(
                f"halfwide's output layer can't share a tied {buffer.dtype} main_grad with multi-token prediction "
                "in a pipeline; set grad_reduce_in_fp32, or turn gradient_accumulation_fusion off"
            )
        weight.zero_out_wgrad = True
    return False


def read_output_layer(**given: Any) -> OutputLayer:
    """An `output_processor` that does all that precedes the layer's GEMM. Every tensor-parallel rank must call it."""
    if missing := [name for name in _NEEDED if name not in given]:
        raise MEGATRON.changed(f"an output_processor is given no {', '.join(missing)}")
    layer = given["output_layer"]
    config = given["config"]
    hidden = given["hidden_states"]
    is_tied = given["output_weight"] is not None
    weight = given["output_weight"] if is_tied else layer.weight
    check_layer(layer, config)
    if hasattr(weight, "__fsdp_param__"):
        raise _refuse("Megatron's FSDP has sharded its weight; use its DistributedDataParallel")
    keywords = _scale_and_cap(given["scale_logits"])
    keywords["main_grad"] = _adds_to_main_grad(layer, weight, config, is_tied)

    await_parameters(layer)
    group = MEGATRON.read(layer, "tp_group")
    ranks = 1 if group is None else group.size()
    if ranks > 1:
        keywords["group"] = group
        keywords["shard_sizes"] = [len(weight)] * ranks
        # False under sequence parallelism, where the gather's backward pass sums the gradient as a reduce-scatter.
        keywords["reduce_hidden_grad"] = bool(MEGATRON.read(layer, "allreduce_dgrad"))
    if MEGATRON.read(layer, "sequence_parallel"):
        gather = MEGATRON.find("tensor_parallel.mappings", "gather_from_sequence_parallel_region")
        hidden = gather(hidden, tensor_parallel_output_grad=True, group=group)
    return OutputLayer(hidden, weight, keywords, is_invariant=bool(MEGATRON.read(config, "batch_invariant_mode")))
