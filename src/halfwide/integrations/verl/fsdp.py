"""verl's FSDP engine, whose transformers model gets a stand-in for its head during each microbatch.

The statistics are computed inside the model's forward and between the head's hooks, where FSDP has gathered the weight.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import VERL
from halfwide.integrations.transformers import wrapping
from halfwide.integrations.transformers.deferred import DeferredLogits, LogitTransform, unsupported
from halfwide.integrations.transformers.head import check_not_rounded, head_of, places_of, use_fp32_head
from halfwide.integrations.transformers.layers import Outputs, read_head
from halfwide.integrations.verl.engine import LEAST_TEMPERATURE, Engine, Settings, model_outputs, wanted_outputs

_IGNORED = -100


class _Request:
    """What one microbatch asks of the head. It is no tuple or dataclass, whose tensors FSDP would round to 16 bits."""

    def __init__(self, labels: Tensor, temperature: float | Tensor, outputs: list[str], settings: Settings) -> None:
        self.labels = labels
        self.keywords = {"temperature": temperature, "outputs": outputs, **settings._asdict()}


class _Output(NamedTuple):
    """What the model returns. verl reads the first two fields as it does from its own fused kernels."""

    log_probs: Tensor
    entropy: Tensor | None = None
    sum_pi_squared: Tensor | None = None


class _DeferringHead(wrapping.ModuleStandIn):
    """Takes the head's place during a call."""

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        head = read_head(self._module)
        return DeferredLogits(head, hidden, head.base.out_features, LogitTransform.of(head), options={})


def _statistics(logits: DeferredLogits, request: _Request) -> _Output:
    def compute(*operands: Any, **keywords: Any) -> Outputs:
        found = hw.token_statistics(*operands, **keywords)
        return tuple(_Output(**model_outputs(found)))

    return _Output._make(logits.run(functools.partial(compute, **request.keywords), request.labels))


def _forward(forward: Callable[..., Any], model: Any, parent: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    request = kwargs.pop("halfwide_request", None)
    if request is None:
        return forward(*args, **kwargs)
    check_not_rounded(model)
    head = _DeferringHead(parent._modules[name])
    logits = wrapping.standing_in(parent, name, head, lambda: forward(*args, **kwargs)).logits
    if not isinstance(logits, DeferredLogits):
        raise unsupported(f"its logits do not come from calling {name}")
    return _statistics(logits, request)


def _setting(micro_batch: Any, key: str, default: bool = False) -> bool:
    return bool(VERL.find("utils.tensordict_utils", "get_non_tensor_data")(micro_batch, key, default))


def _with_settings(micro_batch: Any, **settings: bool) -> Any:
    """A copy that shares the tensors."""
    copy = micro_batch.copy()
    VERL.find("utils.tensordict_utils", "assign_non_tensor")(copy, **settings)
    return copy


def _labels_and_temperatures(micro_batch: Any, inputs: dict[str, Any], output_args: Any) -> tuple[Tensor, Tensor]:
    """Both in the shape of this rank's tokens. verl has already shifted them, and sliced them for Ulysses."""
    labels = output_args["input_ids_rmpad_rolled"]
    if _setting(micro_batch, "use_remove_padding", default=True):
        return labels[None], output_args["temperature_rmpad"][None]
    padded = inputs["input_ids"]
    lengths = micro_batch["input_ids"].offsets().diff()
    is_token = torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]
    labels = torch.full_like(padded, _IGNORED).masked_scatter(is_token, labels)
    return labels, output_args["temperature"][:, None].expand(padded.shape)


class FSDPEngine(Engine):
    """Top-k distillation reads the logits themselves, so it keeps verl's own code, on FP32 logits."""

    @staticmethod
    def check_stock(stock: Any) -> None:
        outputs = ("self", "output", "output_args", "micro_batch", "logits_processor_func")
        VERL.check_signature(VERL.read(stock, "_build_module"), ("self",))
        VERL.check_signature(VERL.read(stock, "prepare_model_inputs"), ("self", "micro_batch"))
        VERL.check_signature(VERL.read(stock, "prepare_model_outputs"), outputs)

    def _build_module(self) -> Any:
        base: Any = super()
        model = base._build_module()
        head = head_of(model)
        read_head(head)  # refuses now what a microbatch would
        use_fp32_head(model, batch_invariant=self.halfwide_settings.batch_invariant)
        parent, name = places_of(head, model)[0]
        wrapping.make_wrappable(parent)
        wrapping.wrap_forward(model, _forward, parent, name)
        return model

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        base: Any = super()
        inputs, output_args = base.prepare_model_inputs(_with_settings(micro_batch, use_fused_kernels=False))
        if _setting(micro_batch, "distillation_use_topk"):
            return inputs, output_args
        labels, temperatures = _labels_and_temperatures(micro_batch, inputs, output_args)
        given = micro_batch["temperature"]
        is_uniform = not isinstance(given, Tensor)
        temperature = max(given, LEAST_TEMPERATURE) if is_uniform else temperatures.clamp(min=LEAST_TEMPERATURE)
        outputs = wanted_outputs(
            entropy=_setting(micro_batch, "calculate_entropy"),
            sum_pi_squared=_setting(micro_batch, "calculate_sum_pi_squared"),
        )
        request = _Request(labels, temperature, outputs, self.halfwide_settings)
        return inputs | {"halfwide_request": request}, output_args

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: Any, logits_processor_func: Any
    ) -> dict[str, Any]:
        base: Any = super()

        def unpack(values: Any, **settings: bool) -> dict[str, Any]:
            """verl's own gather over Ulysses' ranks, and its split into sequences."""
            batch = _with_settings(micro_batch, **settings)
            unpacked: dict[str, Any] = base.prepare_model_outputs(values, output_args, batch, logits_processor_func)
            return unpacked

        if not isinstance(output, _Output):
            return unpack(output, use_fused_kernels=False)
        fused = {"use_fused_kernels": True, "calculate_sum_pi_squared": False}
        results = unpack(output, **fused)
        if output.sum_pi_squared is not None:  # verl's fused branch has no place for it, so it passes for log-probs
            alone = _Output(log_probs=output.sum_pi_squared)
            unpacked = unpack(alone, **fused, calculate_entropy=False, distillation_only=False)
            results["sum_pi_squared"] = unpacked["log_probs"]
        return results
