"""The embedding ops as `torch.library` operators, which plain eager code skips.

Tables in host memory go through no operator, so that no compiler can make a copy of them on the device.
"""

from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library
from halfwide.embedding import calls, layout
from halfwide.embedding.calls import Request
from halfwide.embedding.problem import Gradient, Inputs, Lookups, Result, SampleInputs, State, check_tables

_REQUEST = "SymInt[]? batch_sizes, str layout, str rule, str bounds, int watch, str options"
_FORWARD = (
    "Tensor weights, Tensor directory, Tensor indices, Tensor offsets, Tensor? sample_weights, Tensor? learning_rate, "
    f"Tensor(a!) faults, {_REQUEST}"
)


def _split(args: tuple[Any, ...]) -> tuple[Inputs, Tensor, Request]:
    return Inputs(*args[:6]), args[6], Request(*args[7:])


def _present(inputs: Inputs, request: Request, mean: bool) -> tuple[bool, ...]:
    """Which fields of `Lookups` are tensors. An operator must return all of them, so the others go empty."""
    scaled = mean or inputs.sample_weights is not None
    return True, True, True, scaled, inputs.learning_rate is not None, request.bounds == "fatal"


def _run_training(*args: Any) -> tuple[Tensor, ...]:
    out, lookups, keys, offsets = calls.forward(*_split(args), training=True)
    fields = keys, offsets, *(lookups or ())
    return out, *(out.new_empty(0, dtype=torch.float32) if field is None else field for field in fields)


def _fake_forward(*args: Any) -> Tensor:
    inputs, _, request = _split(args)
    shape = layout.decode(request.layout)
    check_tables(shape, inputs.weights, inputs.directory)
    return inputs.weights.new_empty(calls.measure_inputs(inputs, request).out_shape, dtype=shape.out_dtype)


def _fake_training(*args: Any) -> tuple[Tensor, ...]:
    inputs, _, request = _split(args)
    batch, shape = calls.measure_inputs(inputs, request), layout.decode(request.layout)
    by_lookup = [
        ((batch.lookups,), dtype) for dtype in (shape.key_dtype, torch.int64, batch.source_dtype, torch.float32)
    ]
    lookups = zip(
        (*by_lookup, ((), torch.float32), ((), torch.int64)),
        _present(inputs, request, shape.pooling == "mean"),
        strict=True,
    )
    fields = (
        by_lookup[0],
        ((batch.bags + 1,), torch.int32),
        *(field if there else ((0,), torch.float32) for field, there in lookups),
    )
    return _fake_forward(*args), *(inputs.weights.new_empty(size, dtype=dtype) for size, dtype in fields)


_forward_op = library.define(
    f"embedding_forward({_FORWARD}) -> Tensor",
    lambda *args: calls.forward(*_split(args), training=False).out,
    _fake_forward,
    lambda *args: calls.explain_forward(*_split(args)[::2], training=False),
)
_training_op = library.define(
    f"embedding_forward_training({_FORWARD}) -> (Tensor, Tensor, Tensor{', Tensor' * len(Lookups._fields)})",
    _run_training,
    _fake_training,
    lambda *args: calls.explain_forward(*_split(args)[::2], training=True),
)
_update_op = library.define(
    "embedding_update(Tensor(a!) weights, Tensor(b!)? first_moment, Tensor(c!)? second_moment, Tensor(d!)? steps, "
    "Tensor? seed, Tensor directory, Tensor values, Tensor sorted_keys, Tensor order, Tensor sources, Tensor? scales, "
    f"Tensor? learning_rate, Tensor? halt, {_REQUEST}) -> ()",
    lambda *args: calls.prepare_update(State(*args[:5]), args[5], Lookups(*args[7:13]), Request(*args[13:]))(args[6]),
    lambda *args: None,
)
_sample_grad_op = library.define(
    "embedding_sample_grad(Tensor weights, Tensor directory, Tensor values, Tensor keys, Tensor offsets, "
    f"{_REQUEST}) -> Tensor",
    lambda weights, directory, values, keys, offsets, *fields: calls.sample_grad(
        SampleInputs(weights, None, directory, values, keys, offsets), Request(*fields)
    ),
    lambda weights, directory, values, keys, *rest: keys.new_empty(keys.shape, dtype=torch.float32),
)


def look_up(inputs: Inputs, faults: Tensor, request: Request) -> Tensor:
    """The forward pass, with no backward to come."""
    if inputs.host or library.unobserved(inputs.weights, inputs.indices):
        return calls.forward(inputs, faults, request, training=False).out
    out: Tensor = _forward_op(*inputs[:6], faults, *request)
    return out


def look_up_for_training(inputs: Inputs, faults: Tensor, request: Request, mean: bool) -> Result:
    if inputs.host or library.unobserved(inputs.weights, inputs.indices):
        return calls.forward(inputs, faults, request, training=True)
    out, keys, offsets, *fields = _training_op(*inputs[:6], faults, *request)
    present: list[Any] = [
        field if there else None for field, there in zip(fields, _present(inputs, request, mean), strict=True)
    ]
    return Result(out, Lookups(*present), keys, offsets)


def update(state: State, directory: Tensor, gradient: Gradient, request: Request) -> None:
    if state.host or library.unobserved(state.weights, gradient.values):
        calls.prepare_update(state, directory, gradient.lookups, request)(gradient.values)
    else:
        _update_op(*state[:5], directory, gradient.values, *gradient.lookups, *request)


def sample_grad(inputs: SampleInputs, request: Request) -> Tensor:
    """The gradient of the per-sample weights."""
    if inputs.host or library.unobserved(inputs.weights, inputs.values):
        return calls.sample_grad(inputs, request)
    dots: Tensor = _sample_grad_op(inputs.weights, *inputs[2:], *request)
    return dots
