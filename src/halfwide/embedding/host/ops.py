"""The operators by which a compiled graph uses tables in host memory.

They find the host's tables and the cache by the module's handle, so no compiler sees those, or can copy them. The
device's tables are an argument, even if there are none: autograd then knows of each update, by their version.

Lookups and prefetches claim to write to the module's `_host_token`. So a compiler keeps each of them, and in their
order, which is what matches a forward pass with its prefetch.
"""

from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library
from halfwide.embedding import calls, ops
from halfwide.embedding.calls import Request
from halfwide.embedding.host.schedule import Visit
from halfwide.embedding.problem import Inputs, Result, SampleInputs
from halfwide.embedding.training import passes

_TAGS = (torch.Tag.cudagraph_unsafe,)  # a replay would run none of their Python


def _module_of(request: Request) -> Any:
    ledger = passes.ledgers.get(request.handle)
    if ledger is None or (module := ledger.module()) is None:
        raise RuntimeError(
            "a compiled graph needs the host tables of a module that is gone; keep the module until its backward pass"
        )
    return module


def _forward(args: tuple[Any, ...], training: bool, may_be_recomputed: bool) -> Result:
    inputs, faults, request = ops.unpack(args)
    module = _module_of(request)
    module._ledger.note_read(repeats=training)
    if may_be_recomputed:
        # A checkpoint saves the token, and autograd would refuse it after a later graph's write. So later graphs get
        # an alias, which has a version of its own.
        module._host_token = module._host_token.data
    inputs = inputs._replace(host=module._host)

    def look_up(visit: Visit | None) -> Result:
        result = calls.forward(inputs._replace(held=None if visit is None else visit.held), faults, request, training)
        if visit is not None and result.lookups is not None:
            for saved in (result.keys, result.lookups.sorted_keys):  # for the per-sample weights, and for the update
                module._cache.tie(visit.hold, saved)
        return result

    result: Result = module._through_cache(inputs, request, look_up)
    return result


def _sample_grad(
    weights: Tensor, metadata: Tensor, values: Tensor, keys: Tensor, offsets: Tensor, *fields: Any
) -> Tensor:
    request = Request(*fields)
    module = _module_of(request)
    inputs = SampleInputs(weights, module._host, metadata, values, keys, offsets)
    if module._cache is None:
        return calls.sample_grad(inputs, request)
    with module._cache.update(inputs.host, metadata, request):
        dots = calls.sample_grad(inputs, request)
    module._cache.untie(keys)
    return dots


def _prefetch(token: Tensor, indices: Tensor, offsets: Tensor, *fields: Any) -> None:
    request = Request(*fields)
    _module_of(request)._prefetch(indices, offsets, request, None)


_forward_op = library.define(
    f"embedding_host_forward(Tensor(a!) token, bool records, {ops.FORWARD}) -> Tensor",
    lambda token, records, *args: _forward(args, training=False, may_be_recomputed=records).out,
    lambda token, records, *args: ops.fake_forward(*args),
    tags=_TAGS,
)
_training_op = library.define(
    f"embedding_host_forward_training(Tensor(a!) token, {ops.FORWARD}) -> {ops.TRAINING_RESULTS}",
    lambda token, *args: ops.flatten_result(_forward(args, training=True, may_be_recomputed=True)),
    lambda token, *args: ops.fake_training(*args),
    tags=_TAGS,
)
_sample_grad_op = library.define(
    f"embedding_host_sample_grad({ops.SAMPLE_GRAD}) -> Tensor", _sample_grad, ops.fake_sample_grad, tags=_TAGS
)
_prefetch_op = library.define(
    f"embedding_prefetch(Tensor(a!) token, Tensor indices, Tensor offsets, {ops.REQUEST}) -> ()",
    _prefetch,
    lambda *args: None,
    tags=_TAGS,
)


def look_up(token: Tensor, inputs: Inputs, faults: Tensor, request: Request) -> Tensor:
    """The forward pass, with no backward of its own to come. A checkpoint around it may still repeat it."""
    out: Tensor = _forward_op(token, torch.is_grad_enabled(), *ops.pack(inputs, faults, request))
    return out


def look_up_for_training(token: Tensor, inputs: Inputs, faults: Tensor, request: Request, mean: bool) -> Result:
    return ops.unflatten_result(_training_op(token, *ops.pack(inputs, faults, request)), inputs, request, mean)


def sample_grad(inputs: SampleInputs, request: Request) -> Tensor:
    """The gradient of the per-sample weights."""
    dots: Tensor = _sample_grad_op(
        inputs.weights, inputs.metadata, inputs.values, inputs.keys, inputs.offsets, *request
    )
    return dots


def prefetch(token: Tensor, indices: Tensor, offsets: Tensor, request: Request) -> None:
    _prefetch_op(token, indices, offsets, *request)
