"""The embedding ops as `torch.library` operators, which plain eager code skips.

Tables in host memory are no operator's argument, so that no compiler can copy them: see `host/ops.py`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library
from halfwide.dispatch.trace import Call
from halfwide.embedding import calls, layout
from halfwide.embedding.calls import Request
from halfwide.embedding.problem import Gradient, Inputs, Lookups, Result, SampleInputs, State, check_tables
from halfwide.embedding.training import passes

# A saved exported program has the arguments' names, so these stay as they are. `directory` is the table metadata.
_LOOKUPS = "Tensor sorted_keys, Tensor order, Tensor sources, Tensor? scales, Tensor? learning_rate, Tensor? halt"
REQUEST = "SymInt[]? batch_sizes, str layout, str rule, str bounds, int handle, str options"
# `faults` is added to, but nothing in a graph depends on it. As a declared write, it would make each lookup invalidate
# every earlier one that a compiled checkpoint has yet to run again.
FORWARD = (
    "Tensor weights, Tensor directory, Tensor indices, Tensor offsets, Tensor? sample_weights, Tensor? learning_rate, "
    f"Tensor faults, {REQUEST}"
)
TRAINING_RESULTS = f"(Tensor, Tensor, Tensor{', Tensor' * len(Lookups._fields)})"
SAMPLE_GRAD = f"Tensor weights, Tensor directory, Tensor values, Tensor keys, Tensor offsets, {REQUEST}"


def pack(inputs: Inputs, faults: Tensor, request: Request) -> tuple[Any, ...]:
    """The arguments of a forward operator."""
    weights, metadata, indices, offsets, sample_weights, learning_rate, *_ = inputs
    return weights, metadata, indices, offsets, sample_weights, learning_rate, faults, *request


def unpack(args: tuple[Any, ...]) -> tuple[Inputs, Tensor, Request]:
    weights, metadata, indices, offsets, sample_weights, learning_rate, faults, *request = args
    return Inputs(weights, metadata, indices, offsets, sample_weights, learning_rate), faults, Request(*request)


def _absent(inputs: Inputs, request: Request, mean: bool) -> list[str]:
    """The fields of `Lookups` that are None. An operator must return a tensor for each, so it returns empty ones."""
    scaled = mean or inputs.sample_weights is not None
    present = {"scales": scaled, "learning_rate": inputs.learning_rate is not None, "halt": request.bounds == "fatal"}
    return [name for name, is_present in present.items() if not is_present]


def _forward(args: tuple[Any, ...], training: bool) -> Result:
    inputs, faults, request = unpack(args)
    if ledger := passes.ledgers.get(request.handle):
        ledger.note_read(repeats=training)  # a CUDA graph of the compiler's replays it with no Python
    return calls.forward(inputs, faults, request, training)


def flatten_result(result: Result) -> tuple[Tensor, ...]:
    """What a training operator returns."""
    out, lookups, keys, offsets, _ = result
    assert lookups is not None
    fields = keys, offsets, *lookups._replace(halt=None if lookups.halt is None else lookups.halt[:1])
    return out, *(out.new_empty(0, dtype=torch.float32) if field is None else field for field in fields)


def unflatten_result(tensors: tuple[Tensor, ...], inputs: Inputs, request: Request, mean: bool) -> Result:
    out, keys, offsets, *fields = tensors
    absent: dict[str, Any] = dict.fromkeys(_absent(inputs, request, mean))
    return Result(out, Lookups(*fields)._replace(**absent), keys, offsets)


def fake_forward(*args: Any) -> Tensor:
    inputs, _, request = unpack(args)
    shape = layout.decode(request.layout)
    check_tables(shape, inputs.weights, inputs.metadata)
    return inputs.weights.new_empty(calls.measure_inputs(inputs, request).out_shape, dtype=shape.out_dtype)


def fake_training(*args: Any) -> tuple[Tensor | None, ...]:
    inputs, _, request = unpack(args)
    batch, shape = calls.measure_inputs(inputs, request), layout.decode(request.layout)
    new = inputs.weights.new_empty
    types = shape.key_dtype, shape.key_dtype, torch.int64, batch.source_dtype, torch.float32
    keys, sorted_keys, order, sources, scales = (new(batch.lookups, dtype=dtype) for dtype in types)
    lookups = Lookups(sorted_keys, order, sources, scales, new((), dtype=torch.float32), new(1, dtype=torch.int32))
    empty = {name: new(0, dtype=torch.float32) for name in _absent(inputs, request, shape.pooling == "mean")}
    return fake_forward(*args), keys, new(batch.bags + 1, dtype=torch.int32), *lookups._replace(**empty)


def fake_sample_grad(weights: Tensor, metadata: Tensor, values: Tensor, keys: Tensor, *rest: Any) -> Tensor:
    return keys.new_empty(keys.shape, dtype=torch.float32)


def _explain(*args: Any, training: bool) -> Call:
    inputs, _, request = unpack(args)
    return calls.explain_forward(inputs, request, training)


def _update(*args: Any) -> None:
    weights, first_moment, second_moment, steps, seed, metadata, values, *rest = args
    sorted_keys, order, sources, scales, learning_rate, halt, *request = rest
    state = State(weights, first_moment, second_moment, steps, seed)
    lookups = Lookups(sorted_keys, order, sources, scales, learning_rate, halt)
    calls.prepare_update(state, metadata, lookups, Request(*request))(values)


def _hand_over(token: Tensor, values: Tensor, *rest: Any) -> None:
    sorted_keys, order, sources, scales, learning_rate, halt, is_used, *fields = rest
    lookups, request = Lookups(sorted_keys, order, sources, scales, learning_rate, halt), Request(*fields)
    ledger = passes.ledgers.get(request.handle)
    if ledger is not None and (module := ledger.module()) is not None:
        module._receive_traced(Gradient(values, lookups), is_used, request)


def _sample_grad(
    weights: Tensor, metadata: Tensor, values: Tensor, keys: Tensor, offsets: Tensor, *request: Any
) -> Tensor:
    return calls.sample_grad(SampleInputs(weights, None, metadata, values, keys, offsets), Request(*request))


_forward_op = library.define(
    f"embedding_forward({FORWARD}) -> Tensor",
    lambda *args: _forward(args, training=False).out,
    fake_forward,
    functools.partial(_explain, training=False),
)
_training_op = library.define(
    f"embedding_forward_training({FORWARD}) -> {TRAINING_RESULTS}",
    lambda *args: flatten_result(_forward(args, training=True)),
    fake_training,
    functools.partial(_explain, training=True),
)
_update_op = library.define(
    "embedding_update(Tensor(a!) weights, Tensor(b!)? first_moment, Tensor(c!)? second_moment, Tensor(d!)? steps, "
    f"Tensor? seed, Tensor directory, Tensor values, {_LOOKUPS}, {REQUEST}) -> ()",
    _update,
    lambda *args: None,
)
_hand_over_op = library.define(
    f"embedding_hand_over(Tensor(a!) token, Tensor values, {_LOOKUPS}, Tensor is_used, {REQUEST}) -> ()",
    _hand_over,
    lambda *args: None,
    tags=(torch.Tag.cudagraph_unsafe,),  # a replay would run none of its Python
)
_sample_grad_op = library.define(f"embedding_sample_grad({SAMPLE_GRAD}) -> Tensor", _sample_grad, fake_sample_grad)


def is_direct(inputs: Inputs) -> bool:
    """Whether a forward pass can skip its operator."""
    return inputs.host is not None or library.unobserved(
        inputs.weights, inputs.indices, inputs.offsets, inputs.sample_weights
    )


def look_up(inputs: Inputs, faults: Tensor, request: Request) -> Tensor:
    """The forward pass, with no backward to come."""
    if is_direct(inputs):
        return calls.forward(inputs, faults, request, training=False).out
    out: Tensor = _forward_op(*pack(inputs, faults, request))
    return out


def look_up_for_training(inputs: Inputs, faults: Tensor, request: Request, mean: bool) -> Result:
    if is_direct(inputs):
        return calls.forward(inputs, faults, request, training=True)
    return unflatten_result(_training_op(*pack(inputs, faults, request)), inputs, request, mean)


def update(state: State, metadata: Tensor, gradient: Gradient, request: Request) -> None:
    if state.host or library.unobserved(state.weights, gradient.values):
        calls.prepare_update(state, metadata, gradient.lookups, request)(gradient.values)
    else:
        weights, first_moment, second_moment, steps, seed, _ = state
        _update_op(
            weights, first_moment, second_moment, steps, seed, metadata, gradient.values, *gradient.lookups, *request
        )


def hand_over(token: Tensor, gradient: Gradient, request: Request) -> None:
    """Give a compiled graph's gradient to its module, which knows what else the backward pass holds and was asked for.

    The operator claims to write to `token`, so that no compiler drops it. A compiled graph gets zeros as the gradient
    of an output that is in no loss, so all zeros count as no gradient.
    """
    _hand_over_op(token, gradient.values, *gradient.lookups, gradient.values.any(), *request)


def sample_grad(inputs: SampleInputs, request: Request) -> Tensor:
    """The gradient of the per-sample weights."""
    if inputs.host or library.unobserved(inputs.weights, inputs.values):
        return calls.sample_grad(inputs, request)
    dots: Tensor = _sample_grad_op(
        inputs.weights, inputs.metadata, inputs.values, inputs.keys, inputs.offsets, *request
    )
    return dots
