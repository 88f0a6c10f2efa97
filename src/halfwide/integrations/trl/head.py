"""halfwide under TRL's fused head.

TRL's own fused forward still runs the backbone, shifts and masks. It hands the head's weight to one kernel, so it is
given a handle in the head's place, and `Kernel` takes the place of the kernel.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import TRL
from halfwide.integrations.transformers import wrapping
from halfwide.integrations.transformers.deferred import LogitTransform
from halfwide.integrations.transformers.head import check_not_rounded, head_of, places_of, use_fp32_head
from halfwide.integrations.transformers.layers import Head, Outputs, read_head, run_head
from halfwide.integrations.trl.scores import logits_at

KERNEL = "_ChunkedLogProbFunction"
# TRL's optional outputs in the order of its kernel's results, each with the one of ours that it needs.
OUTPUTS = {"entropy": "entropy", "log_sum_sq_probs": "log_collision", "mean_logits": "mean_logprob", "is_top1": None}

_STOCK_TILE_TOKENS = 4096
_LEAST_SCRATCH = 32 * 2**20


class Settings(NamedTuple):
    batch_invariant: bool
    recompute: bool | None
    parent: Any = None  # the module that holds the head, once these settings belong to one model
    head_name: str = ""  # the head's attribute there
    max_scratch: int | None = None


class KernelCall(NamedTuple):
    """The arguments of TRL's kernel, in its order."""

    hidden: Tensor
    weight: Any
    bias: Any
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: Sequence[str]
    support_ids: Tensor | None = None  # from 1.17
    score_ids: Tensor | None = None  # from 1.17, when the kernel also has one more result
    vocab_size: int | None = None  # from 1.21


class _Handle(torch.nn.Module):
    """What TRL's forward takes for the head and for its weight. It is no tensor, so only our kernel can use it.

    TRL walks it as a module, and must find nothing in it: the head's own hooks load the weight.
    """

    bias = None

    def __init__(self, head: Head, settings: Settings, device: torch.device) -> None:
        super().__init__()
        self.head = head
        self.settings = settings
        self.device = device
        self.used = False

    @property
    def weight(self) -> "_Handle":
        return self

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("this model has lost TRL's fused head, as pickling does; give it to a trainer again")


def _scratch_under_stock(hidden: Tensor, weight: Tensor, chunk_size: int) -> int:
    """A `max_scratch` under what TRL's own backward takes: a tile of 16-bit logits, and each gradient in FP32."""
    tokens = _STOCK_TILE_TOKENS if torch.compiler.is_compiling() else len(hidden)  # one graph serves any count
    tile_bytes = 2 * min(tokens, _STOCK_TILE_TOKENS) * chunk_size
    gradient_rows = tokens + (len(weight) if weight.requires_grad else 0)
    # Half of the tile is left for what our kernels take beside the bound.
    scratch = tile_bytes // 2 + 4 * gradient_rows * weight.shape[1]
    return min(max(scratch, _LEAST_SCRATCH), hw.DEFAULT_SCRATCH)


def _statistics(handle: _Handle, call: KernelCall) -> Outputs:
    """All six of the results that TRL's kernel has from 1.17."""
    if call.support_ids is not None:
        raise ValueError(
            "halfwide normalizes over the whole vocabulary, and takes no support_ids; sample without top_p, top_k and "
            "min_p, or call restore_trl() before building the trainer"
        )
    transform = LogitTransform.of(handle.head).then(call.logit_scale, call.final_logit_softcapping)
    options = {
        "outputs": tuple([ours for theirs, ours in OUTPUTS.items() if ours is not None and theirs in call.outputs]),
        "temperature": call.temperature,
        "vocab_size": call.vocab_size,
        "batch_invariant": handle.settings.batch_invariant or getattr(handle.head.base, "batch_invariant", False),
        "recompute": handle.settings.recompute,
        **transform.keywords(),
    }

    def compute(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, lora: Any) -> Outputs:
        max_scratch = handle.settings.max_scratch or _scratch_under_stock(hidden, weight, call.chunk_size)
        found = hw.token_statistics(hidden, weight, targets, bias, lora=lora, max_scratch=max_scratch, **options)
        # TRL promises these two without a gradient.
        collision = None if found.log_collision is None else found.log_collision.detach()
        mean_logit = None if found.mean_logprob is None else (found.mean_logprob + found.logsumexp).detach()
        scores = None
        if call.score_ids is not None:
            ids = call.score_ids.to(weight.device)
            logits = logits_at(hidden, weight, ids.clamp(min=0), bias, lora, transform) / call.temperature
            scores = (logits - found.logsumexp[:, None]).masked_fill(ids < 0, 0)
        is_top = found.is_top if "is_top1" in call.outputs else None
        return found.logprob, found.entropy, collision, mean_logit, is_top, scores

    return run_head(handle.head, compute, call.hidden, call.targets)


class Kernel:
    """Takes the place of TRL's ChunkedLogProbFunction, and stays after `restore_trl` for the models that need it."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.has_scores = "score_ids" in inspect.signature(stock.forward).parameters
        self.refuses_stock = True  # until `restore_trl`

    def apply(self, *arguments: Any) -> Any:
        call = KernelCall(*arguments)
        if isinstance(call.weight, _Handle):
            found = _statistics(call.weight, call)
            call.weight.used = True
            return found if self.has_scores else found[:-1]  # the scores come last
        if self.refuses_stock:
            raise RuntimeError(
                "this model got TRL's own fused head, which rounds its logits: call use_fp32_logprobs() before "
                "building the trainer, or restore_trl() to run without halfwide"
            )
        return self.stock.apply(*arguments)


def _forward(forward: Callable[..., Any], model: Any, settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    parent, name = settings.parent, settings.head_name
    if not kwargs.get("fused_lm_head") or isinstance(wrapping.stand_in_for(parent, name), _Handle):
        return forward(*args, **kwargs)
    check_not_rounded(model)
    # An offloaded weight is not where it will be used, so the hidden states move only once the head's hooks have run.
    labels = kwargs["labels" if kwargs.get("labels") is not None else "shift_labels"]
    handle = _Handle(read_head(parent._modules[name]), settings, labels.device)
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


def add_head(
    stock: Callable[..., None],
    settings: Settings,
    model: Any,
    temperature: float = 1.0,
    cast_lm_head_to_fp32: bool = False,
    outputs: tuple[str, ...] = ("log_probs",),
) -> None:
    """TRL's `add_fused_lm_head`, with halfwide under it, and FP32 logits for generation."""
    if cast_lm_head_to_fp32:
        raise ValueError("use_fp32_logprobs gives FP32 logits from the 16-bit head; set cast_lm_head_to_fp32=False")
    if unknown := set(outputs) - {"log_probs", *OUTPUTS}:
        raise TRL.changed(f"a trainer asks for {sorted(unknown)}")
    head = read_head(head_of(model))
    # Generation runs a LoRA's factors in the vendor's SGEMM, which can't promise invariance.
    use_fp32_head(model, batch_invariant=settings.batch_invariant and head.lora is None)
    plain = model.forward
    stock(model, temperature=temperature, outputs=outputs)
    fused = wrapping.unwrapped(model.forward)
    if "fused_lm_head" not in inspect.signature(getattr(fused, "__func__", fused), follow_wrapped=False).parameters:
        raise TRL.changed("add_fused_lm_head gives the model no forward that takes fused_lm_head")
    model.forward = _copyable(fused, plain, model)
    parent, name = places_of(head_of(model), model)[0]
    wrapping.make_wrappable(parent)
    wrapping.wrap_forward(model, _forward, settings._replace(parent=parent, head_name=name))
