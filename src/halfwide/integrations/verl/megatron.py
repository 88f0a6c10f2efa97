"""verl's Megatron engine, whose model returns its output layer's operands in place of the logits.

verl then packs the labels and the temperatures as it packed the tokens, and hands all three to its logits processor.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import MEGATRON, VERL
from halfwide.integrations.megatron.output_layer import OutputLayer, batch_first, check_layer, read_output_layer
from halfwide.integrations.verl.engine import LEAST_TEMPERATURE, Engine, model_outputs, wanted_outputs

_PROCESSOR_TAKES = (
    "self",
    "logits",
    "label",
    "temperature",
    "calculate_sum_pi_squared",
    "calculate_entropy",
    "distillation_use_topk",
    "distillation_only",
    "logits_processor_func",
    "batch",
    "data_format",
)


def _postprocess(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs | {"output_processor": read_output_layer})


def _defer_output_layer(chunk: Any) -> None:
    """Sets the `output_processor` below `forward`, since a vision-language model may not pass one on."""
    kind = MEGATRON.find("models.gpt.gpt_model", "GPTModel")
    models = [module for module in chunk.modules() if isinstance(module, kind)]
    if len(models) != 1:
        raise TypeError(f"halfwide serves a Megatron model that holds one GPTModel, and this one holds {len(models)}")
    (model,) = models
    stock = MEGATRON.read(model, "_postprocess")
    MEGATRON.check_takes(stock, "output_processor")
    if model.post_process:
        check_layer(model.output_layer, model.config)
        model._postprocess = functools.partial(_postprocess, stock)


def _own_logits(layer: OutputLayer, batch_invariant: bool) -> Tensor:
    """This rank's FP32 logits, [batch, sequence, its rows]."""
    hidden = layer.hidden
    if layer.keywords.get("reduce_hidden_grad"):
        copy = MEGATRON.find("tensor_parallel.mappings", "copy_to_tensor_model_parallel_region")
        hidden = copy(hidden, group=layer.keywords["group"])
    return hw.logits(
        hidden.transpose(0, 1),
        layer.weight,
        scale=layer.keywords["scale"],
        softcap=layer.keywords["softcap"],
        batch_invariant=batch_invariant or layer.is_invariant,
    )


class MegatronEngine(Engine):
    """Top-k distillation reads the logits themselves, so it keeps verl's own code, on FP32 logits."""

    @staticmethod
    def check_stock(stock: Any) -> None:
        VERL.check_signature(VERL.read(stock, "initialize"), ("self",))
        VERL.check_signature(VERL.read(stock, "_lm_head_logits_processor"), _PROCESSOR_TAKES)

    def initialize(self) -> None:
        if VERL.read(self.model_config, "mtp").enable:
            raise ValueError(
                "halfwide can't serve model.mtp.enable, under which verl skips Megatron's output_processor"
            )
        if VERL.read(self.engine_config, "use_megatron_fsdp"):
            raise ValueError("halfwide can't serve use_megatron_fsdp, which frees the weight before verl reads it")
        base: Any = super()
        base.initialize()
        for chunk in self.module:
            _defer_output_layer(chunk)

    def _lm_head_logits_processor(self, logits: Any, label: Tensor, temperature: Tensor, **asked: Any) -> Any:
        if not isinstance(logits, OutputLayer):
            raise TypeError(
                "this model computes its logits without GPTModel's _postprocess, so halfwide can't serve it"
            )
        settings = self.halfwide_settings
        if asked["distillation_use_topk"]:
            base: Any = super()
            own = _own_logits(logits, settings.batch_invariant)
            return base._lm_head_logits_processor(own, label, temperature, **asked)
        found = logits.run(
            hw.token_statistics,
            label,
            temperature.clamp(min=LEAST_TEMPERATURE),  # the padding between sequences has zeros
            outputs=wanted_outputs(asked["calculate_entropy"], asked["calculate_sum_pi_squared"]),
            **settings._asdict(),
        )
        return {name: batch_first(values) for name, values in model_outputs(found).items()}
