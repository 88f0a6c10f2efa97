"""halfwide under TRL's fused head.

TRL's own fused forward still runs the backbone, shifts and masks. It hands the head's weight to one kernel, so it is
given a handle in the head's place, and `Kernel` takes the place of the kernel.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from halfwide.integrations.dependencies import DEEPSPEED, TRL
from halfwide.integrations.transformers import use_fp32_head, use_fused_sampling, wrapping
from halfwide.integrations.transformers.deferred import LogitTransform
from halfwide.integrations.transformers.dependency import forward_name
from halfwide.integrations.transformers.head import check_not_rounded, head_of, places_of, why_not_fp32
from halfwide.integrations.transformers.layers import (
    Head,
    Outputs,
    inside_hooks,
    is_full_precision,
    is_opaque,
    read_head,
    run_head,
)
from halfwide.integrations.transformers.parallel import gathered
from halfwide.integrations.trl import own_logits, statistics
from halfwide.integrations.trl.statistics import OUTPUTS, KernelCall

KERNEL = "_ChunkedLogProbFunction"

log = logging.getLogger("halfwide.integrations.trl")


class Settings(NamedTuple):
    batch_invariant: bool
    recompute: bool | None
    parent: Any = None  # the module that holds the head, once these settings belong to one model
    head_name: str = ""  # the head's attribute there
    max_scratch: int | None = None
    fused_sampling: bool = True
    is_cast: bool = False  # by `cast_lm_head_to_fp32`, under which TRL's own head has FP32 logits


class _Handle(torch.nn.Module):
    """What TRL's forward takes for the head and for its weight. It is no tensor, so only our kernel can use it.

    TRL walks it as a module, and must find nothing in it: the head's own hooks load the weight.
    """

    bias = None

    def __init__(self, module: torch.nn.Module, settings: Settings, device: torch.device) -> None:
        super().__init__()
        self.is_opaque = is_opaque(module)
        self.head = Head(module) if self.is_opaque else read_head(module)
        self.settings = settings
        self.device = device
        self.used = False

    @property
    def weight(self) -> "_Handle":
        return self

    @property
    def ds_status(self) -> Any:
        """Tells TRL that there is nothing for it to gather under ZeRO-3."""
        return DEEPSPEED.find("runtime.zero.partition_parameters", "ZeroParamStatus").AVAILABLE

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("this model has lost TRL's fused head, as pickling does; give it to a trainer again")


class Kernel:
    """Takes the place of TRL's ChunkedLogProbFunction, and stays after `restore_trl` for the models that need it."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.takes = tuple(inspect.signature(stock.forward).parameters)[1:]
        self.refuses_stock = True  # until `restore_trl`

    def apply(self, *arguments: Any) -> Any:
        call = KernelCall(*arguments)
        if isinstance(handle := call.weight, _Handle):
            handle.used = True
            found = self._results(handle, call)
            return found if "score_ids" in self.takes else found[: 1 + len(OUTPUTS)]
        if self.refuses_stock and not is_full_precision(call.hidden):
            raise RuntimeError(
                "this model got TRL's own fused head, which rounds its logits: call use_fp32_logprobs() before "
                "building the trainer, or restore_trl() to run without halfwide"
            )
        return self.stock.apply(*arguments)

    def _results(self, handle: _Handle, call: KernelCall) -> Outputs:
        head = handle.head
        if handle.is_opaque:
            forward = getattr(head.base, forward_name(head.base))
            return inside_hooks(head.base, functools.partial(own_logits.compute, forward, call), call.hidden)
        settings = handle.settings
        transform = LogitTransform.of(head).then(call.logit_scale, call.final_logit_softcapping).keywords()
        batch_invariant = settings.batch_invariant or getattr(head.base, "batch_invariant", False)

        def compute(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, lora: Any) -> Outputs:
            own = call._replace(hidden=hidden, weight=weight, bias=bias, targets=targets)
            if is_full_precision(weight):
                if batch_invariant or lora is not None:
                    raise TypeError(
                        "the head's weight is float32 and autocast is off, which leaves it to TRL's own kernel. That "
                        "has no batch_invariant and no LoRA: load the model in 16 bits, or use mixed precision"
                    )
                return self._in_fp32(own, **transform)
            keywords = {
                "temperature": call.temperature,
                "vocab_size": call.vocab_size,
                "batch_invariant": batch_invariant,
                "max_scratch": settings.max_scratch or statistics.scratch_under_stock(own),
                "lora": lora,
                **transform,
            }
            return statistics.compute(own, keywords, settings.recompute)

        return run_head(head, compute, call.hidden, call.targets, takes_fp32=True)

    def _in_fp32(self, call: KernelCall, scale: float, softcap: float | None = None) -> Outputs:
        """With FP32 operands, TRL's own kernel rounds no logit."""
        call = call._replace(
            weight=gathered(call.weight),
            bias=gathered(call.bias),
            logit_scale=scale,
            final_logit_softcapping=softcap,
            support_ids=None if call.support_ids is None else call.support_ids.to(call.hidden.device),
            score_ids=None if call.score_ids is None else call.score_ids.to(call.hidden.device),
        )
        found: Outputs = self.stock.apply(*call[: len(self.takes)])
        return found


def _forward(forward: Callable[..., Any], model: Any, settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    parent, name = settings.parent, settings.head_name
    is_served = isinstance(wrapping.stand_in_for(parent, name), _Handle)  # by a wrapped forward further out
    if not kwargs.get("fused_lm_head") or settings.is_cast or is_served:
        return forward(*args, **kwargs)
    check_not_rounded(model)
    # An offloaded weight is not where it will be used, so the hidden states move only once the head's hooks have run.
    labels = kwargs["labels" if kwargs.get("labels") is not None else "shift_labels"]
    handle = _Handle(parent._modules[name], settings, labels.device)
    output = wrapping.standing_in(parent, name, handle, lambda: forward(*args, **kwargs))
    if not handle.used:
        raise TRL.changed(f"the fused forward does not give get_output_embeddings().weight to {KERNEL}")
    return output


def _copyable(fused: Any, plain: Any, model: Any) -> Any:
    """TRL's forward, such that unwrapping the model keeps it, and a deep copy does not run the original's weights."""
    if not isinstance(fused, MethodType) or not isinstance(plain, MethodType):
        return fused

    @functools.wraps(fused.__func__)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self is model or kwargs.get("fused_lm_head"):
            return fused.__func__(self, *args, **kwargs)
        kwargs.pop("fused_lm_head", None)
        return plain.__func__(self, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(forward)
    del forward.__wrapped__  # accelerate unwraps to the end of this chain
    return MethodType(forward, model)


def _check_cast(module: Any, settings: Settings) -> None:
    if settings.batch_invariant:
        raise ValueError("an FP32 weight's GEMM can't keep batch_invariant; set cast_lm_head_to_fp32=False")
    if hasattr(module, "base_layer"):  # TRL's own check is off, since we serve adapters
        raise ValueError("TRL's FP32 head would leave out the adapter on lm_head; set cast_lm_head_to_fp32=False")


def _prepare_generation(model: Any, settings: Settings) -> None:
    """Raise if the head can't be served, and otherwise give `generate` the logits that training will have."""
    module = head_of(model)
    if settings.is_cast:
        _check_cast(module, settings)
        use_fp32_head(model)  # or else autocast would round the logits of `generate`
    elif is_opaque(module):
        what = f"the head is a {type(module).__name__} whose logits only its own forward can compute"
        if settings.batch_invariant:
            raise TypeError(f"{what}, which can't keep batch_invariant; leave it plain and unquantised")
        is_rounded = why_not_fp32(module) is not None
        log.warning("%s, so they are %s, and stored a block at a time", what, "its own" if is_rounded else "FP32")
        if not is_rounded:
            use_fp32_head(model)
    else:
        # Generation runs a LoRA's factors in the vendor's SGEMM, which can't promise invariance.
        invariant = read_head(module).lora is None and settings.batch_invariant
        use = use_fused_sampling if settings.fused_sampling and model.can_generate() else use_fp32_head
        use(model, batch_invariant=invariant)


def add_head(
    stock: Callable[..., None],
    settings: Settings,
    model: Any,
    temperature: float = 1.0,
    cast_lm_head_to_fp32: bool = False,
    outputs: tuple[str, ...] = ("log_probs",),
) -> None:
    """TRL's `add_fused_lm_head`, with halfwide under it, and FP32 logits for generation."""
    if unknown := set(outputs) - {"log_probs", *OUTPUTS}:
        raise TRL.changed(f"a trainer asks for {sorted(unknown)}")
    settings = settings._replace(is_cast=cast_lm_head_to_fp32)
    _prepare_generation(model, settings)
    wrapping.make_wrappable(model)
    plain = model.forward
    stock(model, temperature=temperature, cast_lm_head_to_fp32=cast_lm_head_to_fp32, outputs=outputs)
    fused = wrapping.unwrapped(model.forward)
    if "fused_lm_head" not in inspect.signature(getattr(fused, "__func__", fused), follow_wrapped=False).parameters:
        raise TRL.changed("add_fused_lm_head gives the model no forward that takes fused_lm_head")
    model.forward = _copyable(fused, plain, model)
    parent, name = places_of(head_of(model), model)[0]
    wrapping.make_wrappable(parent)
    wrapping.wrap_forward(model, _forward, settings._replace(parent=parent, head_name=name))
