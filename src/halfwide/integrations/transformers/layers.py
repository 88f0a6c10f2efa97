"""Reading a model's head, with any PEFT wrappers around it, as the operands of halfwide's loss functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide import _compat
from halfwide._compat import disable_dynamo
from halfwide.adapters import HALF_TYPES, autocasting, is_dtensor
from halfwide.integrations.transformers.dependency import check_adapter
from halfwide.integrations.transformers.head import own_forward, unserved_weight
from halfwide.integrations.transformers.parallel import acts_as_whole_layer, is_tensor_parallel, split_by_vocabulary

Outputs = tuple[Tensor | None, ...]


class Head(NamedTuple):
    """A head as it would run now. Adapters are switched on and off between calls, so it is read for each."""

    base: Any  # the linear layer
    wrappers: tuple[Any, ...] = ()  # outermost first
    lora: Any = None  # PEFT's LoRA layer, if it has something to add
    tokens: Any = None  # PEFT's layer of trainable tokens, likewise
    adapters: tuple[str, ...] = ()  # the names of the active, unmerged adapters in that layer

    def layers(self) -> list[Any]:
        """Every module that the head's own forward would call."""
        loras = () if self.lora is None else self.adapters
        factors = [factor[name] for name in loras for factor in (self.lora.lora_A, self.lora.lora_B)]
        return [*self.wrappers, self.base, *factors]


_OTHER_SHARDING = (
    "it is sharded by something other than FSDP2, ZeRO-3, or a tp_plan of transformers 5.17 or newer that gathers its "
    'output; plan it as "colwise_gather_output", or use use_fp32_head alone'
)


def _refuse(what: str) -> TypeError:
    return TypeError(f"halfwide can't compute this head without its logits: {what}")


def _is_linear(layer: Any) -> bool:
    # By its forward, since FSDP2 gives a layer a subclass, and quantised layers are subclasses too.
    forward = type(layer).forward
    return forward is torch.nn.Linear.forward or forward is hw.nn.LMHead.forward or forward is hw.nn.Linear.forward


def _unmerged(layer: Any, known: Any) -> tuple[str, ...]:
    """The names of those of a PEFT layer's `known` adapters that its forward would add to the base layer."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as its forward would
    if layer.disable_adapters or layer.merged:
        return ()
    return tuple([name for name in layer.active_adapters if name in known])


def _unwrap(layer: Any) -> Head:
    if _is_linear(layer):
        return Head(layer)
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    if kind.startswith("peft.") and not torch.compiler.is_compiling():  # Dynamo can't follow importlib
        check_adapter(layer)
    if not hasattr(layer, "active_adapters"):
        raise _refuse(f"it is a {kind}, whose forward is not torch.nn.Linear's; leave the head plain and unquantised")
    from peft.tuners.lora import Linear as LoraLinear
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    wrapper: Any = layer
    if isinstance(layer, ModulesToSaveWrapper):
        names = [] if wrapper.disable_adapters else wrapper.active_adapters
        saved = len(names) > 0 and all(name in wrapper.modules_to_save for name in names)
        head = _unwrap(wrapper.modules_to_save[names[0]] if saved else wrapper.original_module)
    elif isinstance(layer, TrainableTokensWrapper):
        head = _unwrap(wrapper.token_adapter)
    elif isinstance(layer, TrainableTokensLayer) and _is_linear(wrapper.base_layer):
        names = _unmerged(wrapper, wrapper.trainable_tokens_delta)
        head = Head(wrapper.base_layer, tokens=wrapper if names else None, adapters=names)
    elif type(layer).forward is LoraLinear.forward and _is_linear(wrapper.base_layer):
        names = _unmerged(wrapper, wrapper.lora_A)
        _check_lora(wrapper, names)
        head = Head(wrapper.base_layer, lora=wrapper if names else None, adapters=names)
    else:
        raise _refuse(f"it has a {kind} on it; use a plain LoRA or modules_to_save there, or merge the adapter")
    return Head(head.base, (wrapper, *head.wrappers), head.lora, head.tokens, head.adapters)


def _check_lora(lora: Any, names: Sequence[str]) -> None:
    for name in names:
        for factor in (lora.lora_A[name], lora.lora_B[name]):
            if not _is_linear(factor):  # FSDP1 gathers a unit's weight, and averages its gradient, only around a call
                what = f"a factor of its adapter {name!r} is a {type(factor).__name__}"
                raise _refuse(f"{what}; under FSDP1, leave the head out of the LoRA or use FSDP2")
        if name in lora.lora_variant:
            variant = type(lora.lora_variant[name]).__name__
            raise _refuse(f"its adapter {name!r} is a {variant}; use a plain LoRA there, or merge the adapter")
        if len(names) > 1 and not isinstance(lora.lora_dropout[name], torch.nn.Identity):
            raise _refuse(f"{len(names)} LoRAs are active on it, and {name!r} has dropout; activate one, or merge")


def _check_forward(layer: Any, base: Any) -> None:
    forward = own_forward(layer)
    if is_tensor_parallel(forward):
        if not (is_dtensor(base.weight) and acts_as_whole_layer(forward)):
            raise _refuse(_OTHER_SHARDING)
    elif forward is not None:
        raise _refuse(f"the forward of its {type(layer).__name__} has been replaced")
    # Up to 5.7 at least, transformers marks a layer and leaves it a plain shard.
    elif "_hf_tp_plan" in layer.__dict__:
        raise _refuse(_OTHER_SHARDING)


def read_head(module: Any) -> Head:
    """Raises a TypeError for a head that computes anything but what `run_head` would."""
    head = _unwrap(module)
    for layer in head.layers():
        _check_forward(layer, head.base)
    if fault := unserved_weight(head.base):
        raise _refuse(f"its weight {fault}")
    if getattr(head.base, "group", None) is not None:
        raise _refuse("its vocabulary is sharded over a group; call LMHead.logprobs or LMHead.cross_entropy instead")
    return head


def is_opaque(module: Any) -> bool:
    """Whether a head has no adapter on it, and yet only its own forward knows its logits, as when it is quantised."""
    if any(hasattr(layer, "active_adapters") for layer in module.modules()):
        return False
    forward = own_forward(module)
    is_replaced = forward is not None and not is_tensor_parallel(forward)
    return is_replaced or not _is_linear(module) or unserved_weight(module) is not None


def is_full_precision(operand: Tensor) -> bool:
    """Whether a GEMM with this operand runs in FP32 as it is, so that there is nothing to widen."""
    return operand.dtype == torch.float32 and not autocasting(operand)


def _low_rank(head: Head, hidden: Tensor, bias: Tensor | None) -> tuple[hw.LoRA, Tensor | None]:
    """The active LoRAs as one, and the head's bias with theirs added."""
    lora = head.lora
    for name in head.adapters:
        if lora.lora_B[name].bias is not None:
            extra = lora.lora_B[name].bias.float() * lora.scaling[name]
            bias = extra if bias is None else bias + extra
    if len(head.adapters) > 1:
        a = torch.cat([lora.lora_A[name].weight.float() for name in head.adapters])
        b = torch.cat([lora.lora_B[name].weight.float() * lora.scaling[name] for name in head.adapters], dim=1)
        return hw.LoRA(a, b), bias
    (name,) = head.adapters
    dropout = lora.lora_dropout[name]
    dropped = dropout(hidden) if dropout.training and not isinstance(dropout, torch.nn.Identity) else None
    return hw.LoRA(lora.lora_A[name].weight, lora.lora_B[name].weight, lora.scaling[name], dropped), bias


def low_rank_input(lora: hw.LoRA, hidden: Tensor) -> Tensor:
    """What a LoRA's second factor multiplies, in FP32. Autocast must be off."""
    source = hidden if lora.input is None else lora.input
    return F.linear(source.float(), lora.a.float()) * lora.scaling


def _compute(
    head: Head, function: Callable[..., Outputs], targets: Tensor | None, takes_fp32: bool, hidden: Tensor
) -> Outputs:
    weight, bias = head.base.weight, head.base.bias
    if is_dtensor(weight):
        if own_forward(head.base) is None:  # FSDP2 would have gathered it by now
            raise _refuse(_OTHER_SHARDING)
        weight = split_by_vocabulary(weight)
    if head.tokens is not None:
        weight = head.tokens.get_merged_weights(list(head.adapters))
    if is_full_precision(weight) and not takes_fp32:
        raise _refuse("its weight is float32 and autocast is off; load the model in 16 bits, or use mixed precision")
    is_cast = weight.dtype not in HALF_TYPES and autocasting(weight)
    hidden = hidden.to(weight.device, torch.get_autocast_dtype(weight.device.type) if is_cast else weight.dtype)
    lora, bias = (None, bias) if head.lora is None else _low_rank(head, hidden, bias)
    return function(hidden, weight, None if targets is None else targets.to(weight.device), bias, lora=lora)


def _call_with_hooks(layer: Any, forward: Callable[..., Any], *args: Any) -> Any:
    """What `layer(*args)` would return with `forward` as its own. A hook may replace the arguments or the result."""
    kwargs: dict[str, Any] = {}
    for hook, takes_kwargs in _compat.forward_hooks(layer, before=True):
        if takes_kwargs:
            args, kwargs = hook(layer, args, kwargs) or (args, kwargs)
        elif (replaced := hook(layer, args)) is not None:
            args = replaced if isinstance(replaced, tuple) else (replaced,)
    if (accelerate_hook := layer.__dict__.get("_hf_hook")) is None:
        result = forward(*args, **kwargs)
    else:
        args, kwargs = accelerate_hook.pre_forward(layer, *args, **kwargs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not accelerate_hook.no_grad):
            result = forward(*args, **kwargs)
        result = accelerate_hook.post_forward(layer, result)
    for hook, takes_kwargs in _compat.forward_hooks(layer, before=False):
        given = (args, kwargs) if takes_kwargs else (args,)
        if (replaced := hook(layer, *given, result)) is not None:
            result = replaced
    return result


def _is_alias(returned: Any, computed: Tensor | None) -> bool:
    """ZeRO-3 passes each result through an autograd function, whose backward gathers the weight again."""
    if returned is computed or computed is None or not isinstance(returned, Tensor):
        return returned is computed
    return returned.dtype == computed.dtype and returned.is_set_to(computed)


@disable_dynamo  # unlike torch.compiler.disable, it imports no compiler until it is called
def inside_hooks(layer: Any, compute: Callable[[Tensor], Outputs], hidden: Tensor) -> Outputs:
    """Run `compute` between a layer's hooks, which gather or load its parameters, and release them."""
    computed: list[Tensor | None] = []

    def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Outputs:
        if args or any(value is not None for value in kwargs.values()):
            raise _refuse(f"it was given more than hidden states: {[*args, *kwargs]}")
        computed.extend(compute(hidden))
        return tuple(computed)

    returned = _call_with_hooks(layer, forward, hidden)
    if not (isinstance(returned, tuple) and len(returned) == len(computed) and all(map(_is_alias, returned, computed))):
        raise _refuse(f"a hook on its {type(layer).__name__} changes what it returns")
    return returned


def run_head(
    head: Head, function: Callable[..., Outputs], hidden: Tensor, targets: Tensor | None, *, takes_fp32: bool = False
) -> Outputs:
    """Return `function(hidden, weight, targets, bias, lora=...)`, a tuple, as if the head had computed it.

    An FP32 weight outside autocast is refused, unless the function `takes_fp32`.
    """
    compute: Callable[[Tensor], Outputs] = functools.partial(_compute, head, function, targets, takes_fp32)
    for layer in reversed(head.layers()):
        hooks = _compat.forward_hooks(layer, before=True) + _compat.forward_hooks(layer, before=False)
        if hooks or "_hf_hook" in layer.__dict__:
            compute = functools.partial(inside_hooks, layer, compute)
    return compute(hidden)
