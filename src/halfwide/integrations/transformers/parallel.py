"""What a head must know of transformers' tensor parallelism, and of DeepSpeed's ZeRO stage 3."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide._compat import disable_dynamo
from halfwide.adapters import is_dtensor
from halfwide.integrations.dependencies import DEEPSPEED, TRANSFORMERS

_LINEAR_STYLES = ("ColwiseParallel", "RowwiseParallel")


def is_tensor_parallel(forward: Any) -> bool:
    """Whether it is the forward that transformers gives a layer of its `tp_plan`."""
    return getattr(forward, "__name__", None) == "tp_forward" and forward.__module__.startswith("transformers.")


@disable_dynamo
def acts_as_whole_layer(forward: Any) -> bool:
    """Whether such a forward takes whole inputs and returns whole outputs, as the layer on one rank would."""
    style = inspect.getclosurevars(forward).nonlocals.get("self")
    if type(style).__name__ not in _LINEAR_STYLES:
        return False
    return all(TRANSFORMERS.read(style, side).is_replicate() for side in ("input_layouts", "output_layouts"))


def is_split_by_features(weight: Any) -> bool:
    return is_dtensor(weight) and any(place.is_shard(1) for place in weight.placements)


def split_by_vocabulary(weight: Any) -> Tensor:
    """A DTensor weight as the head's ops take it. One that is split by features is exchanged between the ranks."""
    from torch.distributed.tensor import Shard

    if is_split_by_features(weight):
        weight = weight.redistribute(placements=[Shard(0) if own.is_shard(1) else own for own in weight.placements])
    split: Tensor = weight
    return split


def gathered(tensor: Any) -> Any:
    """All of a tensor that may be a DTensor."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def peek_at_weight(layer: Any) -> Any:
    """A layer's weight, for its type alone.

    During a forward pass, reading `layer.weight` makes ZeRO-3 gather it, and keep it until the whole model is done.
    """
    weight = layer._parameters.get("weight")
    return layer.weight if weight is None else weight


def rows_of(layer: Any) -> int:
    """Of a layer's whole weight. ZeRO-3 empties that outside the layer's call, and keeps the shape beside it."""
    weight = peek_at_weight(layer)
    rows: int = getattr(weight, "ds_shape", weight.shape)[0]
    return rows


def _has_zero_linear() -> bool:
    """Whether ZeRO-3 has replaced `F.linear` by an autograd function, which no `TorchFunctionMode` sees."""
    return not torch.compiler.is_compiling() and getattr(F.linear, "__name__", None) == "zero3_linear_wrap"


@contextlib.contextmanager
def _with_torchs_linear() -> Iterator[None]:
    patcher = DEEPSPEED.find("runtime.zero.partition_parameters", "InsertPostInitMethodToModuleSubClasses")
    replacement = F.linear
    F.linear = DEEPSPEED.read(patcher, "linear_bk")
    try:
        yield
    finally:
        F.linear = replacement


def torchs_linear() -> contextlib.AbstractContextManager[None]:
    """A block in which `F.linear` is torch's own."""
    return _with_torchs_linear() if _has_zero_linear() else contextlib.nullcontext()
