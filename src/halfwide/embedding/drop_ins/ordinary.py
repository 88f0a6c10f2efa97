"""Lookups in a weight that is an ordinary parameter.

The module owns nothing but that parameter, as torch's does. So it may be tied, sharded, resized or parametrized, and
each call goes by the tensor that it finds. One that the ops can't take is left to torch's own function.
"""

from typing import Any

import torch
from torch import Tensor, nn

from halfwide import _compat
from halfwide.dispatch import options
from halfwide.dispatch.library import computes, outside_graph
from halfwide.dispatch.routes import RouteError
from halfwide.dispatch.trace import Call as TracedCall
from halfwide.dispatch.trace import record
from halfwide.embedding import bounds, gradients, layout, ops, optimizers
from halfwide.embedding.autograd import Call, LookUp, look_up_for_export
from halfwide.embedding.calls import Request
from halfwide.embedding.drop_ins import layouts
from halfwide.embedding.problem import Inputs

_RULE = optimizers.encode(optimizers.rule_of(None))


def _is_transformed() -> bool:
    return _compat.in_func_transform() or _compat.dual_level() >= 0 or _compat.in_jit_trace()


def refusal(module: nn.Module, weight: Tensor) -> str | None:
    """Why this call is left to torch."""
    if not torch.compiler.is_compiling() and _is_transformed():
        return "halfwide's lookups don't train under torch.func, forward-mode autograd or torch.jit.trace"
    if type(weight) not in (nn.Parameter, Tensor):
        return f"the weight is a {type(weight).__name__}, which may define its own lookup"
    if weight.dim() != 2 or not weight.is_contiguous():
        return "the weight is not a contiguous matrix"
    if module.sparse and module.padding_idx is not None:
        return "a sparse gradient must have no entry for padding, so its size depends on the indices"
    if _compat.REPLICA_MARK in module.__dict__:
        return "a DataParallel replica is gone before it could report a bad index"
    return layouts.refusal(weight.dtype, weight.shape[1])


def note_left_to_torch(weight: Tensor, reason: str) -> None:
    """Tell open traces, or raise if the options rule the `torch` route out. Compiled code holds no op of ours."""
    if torch.compiler.is_compiling():
        return
    settings = options.decode(options.active.key)
    if ("embedding_forward", "triton") in settings.route or ("embedding_forward", "torch") in settings.avoid:
        raise RouteError(f"the options rule out the torch route, and only torch can make this lookup: {reason}", reason)
    why = "torch's own function takes what halfwide's ops can't"
    problem = f"a weight of shape {weight.shape}, {weight.dtype}"
    record(TracedCall("embedding", "torch", why, refused={"triton": reason}, config=None, problem=problem))


class OrdinaryTable:
    """What the ops need besides the weight. It follows from the weight's shape and device, and is never saved."""

    def __init__(self) -> None:
        self._handle = bounds.new_handle(self)
        self._shape: tuple[int, ...] | None = None
        self._device: torch.device | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OrdinaryTable, ()

    @torch.inference_mode(False)
    def follow(self, weight: Tensor) -> None:
        """Get ready for this weight. That copies to its device and pins memory, which no CUDA graph's capture may."""
        if weight.dim() != 2 or (weight.shape, weight.device) == (self._shape, self._device):
            return
        rows, width = weight.shape
        if layouts.refusal(torch.float32, width) or isinstance(weight, _compat.FakeTensor):  # left to torch
            return
        self._layouts = layouts.of_table(rows, width)
        self._layout = self._layouts["none"][torch.float32]
        shape = layout.decode(self._layout)
        self._metadata = layout.metadata(shape, weight.device)
        self._compact_metadata = layout.metadata(gradients.compact_layout(shape), weight.device)
        self._faults = torch.zeros((), dtype=torch.int64, device=weight.device)
        if computes(self._metadata, self._metadata):
            bounds.alarm_of(self._handle).word_for(self._metadata)
        self._shape = rows, width
        self._device = weight.device

    def look_up(
        self,
        weight: Tensor,
        is_sparse: bool,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        pooling: str,
        out_dtype: torch.dtype,
    ) -> Tensor:
        if weight.shape != self._shape or weight.device != self._device:
            outside_graph(self.follow, weight)
        request = Request(None, self._layouts[pooling][out_dtype], _RULE, "fatal", self._handle, options.active.key)
        wants_samples = sample_weights is not None and sample_weights.requires_grad
        if not (torch.is_grad_enabled() and (weight.requires_grad or wants_samples)):
            inputs = Inputs(weight.detach(), self._metadata, indices, offsets, sample_weights, None)
            return ops.look_up(inputs, self._faults, request)
        inputs = Inputs(weight, self._metadata, indices, offsets, None, None)
        call = Call(inputs, self._faults, request, pooling == "mean")
        if _compat.in_export():
            return look_up_for_export(weight, sample_weights, call)
        guards = wants_samples  # otherwise the rows may be written to before the backward pass, as in torch
        if is_sparse:  # a compiled graph can't hold a sparse tensor
            out: Tensor = outside_graph(
                LookUp.apply, weight, sample_weights, call, self._compact_metadata, None, guards
            )
        else:
            out = LookUp.apply(weight, sample_weights, call, None, None, guards)
        return out

    def check_bounds(self) -> None:
        if self._shape is not None and computes(self._metadata, self._metadata):
            bounds.alarm_of(self._handle).report("fatal", self._layout, self._metadata, wait=True)
