"""The embedding ops as `torch.library` operators, which plain eager code skips.

Tables in host memory go through no operator, so that no compiler can make a copy of them on the device.
"""

from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import library
from halfwide.embedding import calls, layout, passes
from halfwide.embedding.calls import Request
from halfwide.embedding.problem import Gradient, Inputs, Lookups, Result, SampleInputs, State, check_tables

_REQUEST = "SymInt[]? batch_sizes, str layout, str rule, str bounds, int handle, str options"
# `faults` is added to, but nothing in a graph depends on it. As a declared write, it would make each lookup invalidate
# every earlier one that a compiled checkpoint has yet to run again.
_FORWARD = (
    "Tensor weights, Tensor directory, Tensor indices, Tensor offsets, Tensor? sample_weights, Tensor? learning_rate, "
    f"Tensor faults, {_REQUEST}"
)


def _split(args: tuple[Any, ...]) -> tuple[Inputs, Tensor, Request]:
    return Inputs(*args[:6]), args[6], Request(*args[7:])


def _present(inputs: Inputs, request: Request, mean: bool) -> tuple[bool, ...]:
    """Which fields of `Lookups` are tensors. An operator must return all of them, so the others go empty."""
    scaled = mean or inputs.sample_weights is not None
    return True, True, True, scaled, inputs.learning_rate is not None, request.bounds == "fatal"


def _forward(args: tuple[Any, ...], training: bool) -> Result:
    inputs, faults, request = _split(args)
    if ledger := passes.ledgers.get(request.handle):
        ledger.note_read(repeats=training)  # a CUDA graph of the compiler's replays it with no Python
    return calls.forward(inputs, faults, request, training)


def _run_training(*args: Any) -> tuple[Tensor, ...]:
    out, lookups, keys, offsets, _ = _forward(args, training=True)
    assert lookups is not None
    fields = keys, offsets, *lookups._replace(halt=None if lookups.halt is None else lookups.halt[:1])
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
        (*by_lookup, ((), torch.float32), ((1,), torch.int32)),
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
    lambda *args: _forward(args, training=False).out,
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


def _hand_over(token: Tensor, values: Tensor, *rest: Any) -> None:
    count = len(Lookups._fields)
    lookups, is_used, request = Lookups(*rest[:count]), rest[count], Request(*rest[count + 1 :])
    ledger = passes.ledgers.get(request.handle)
    if ledger is not None and (module := ledger.module()) is not None:
        module._receive_traced(Gradient(values, lookups), is_used, request)


_hand_over_op = library.define(
    "embedding_hand_over(Tensor(a!) token, Tensor values, Tensor sorted_keys, Tensor order, Tensor sources, "
    f"Tensor? scales, Tensor? learning_rate, Tensor? halt, Tensor is_used, {_REQUEST}) -> ()",
    _hand_over,
    lambda *args: None,
    tags=(torch.Tag.cudagraph_unsafe,),  # a replay would run none of its Python
)
_sample_grad_op = library.define(
    "embedding_sample_grad(Tensor weights, Tensor directory, Tensor values, Tensor keys, Tensor offsets, "
    f"{_REQUEST}) -> Tensor",
    lambda weights, directory, values, keys, offsets, *fields: calls.sample_grad(
        SampleInputs(weights, None, directory, values, keys, offsets), Request(*fields)
    ),
    lambda weights, directory, values, keys, *rest: keys.new_empty(keys.shape, dtype=torch.float32),
)


def is_direct(inputs: Inputs) -> bool:
    """Whether a forward pass can skip its operator."""
    return inputs.host is not None or library.unobserved(
        inputs.weights, inputs.indices, inputs.offsets, inputs.sample_weights
    )


def look_up(inputs: Inputs, faults: Tensor, request: Request) -> Tensor:
    """The forward pass, with no backward to come."""
    if is_direct(inputs):
        return calls.forward(inputs, faults, request, training=False).out
    out: Tensor = _forward_op(*inputs[:6], faults, *request)
    return out


def look_up_for_training(inputs: Inputs, faults: Tensor, request: Request, mean: bool) -> Result:
    if is_direct(inputs):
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
    dots: Tensor = _sample_grad_op(inputs.weights, *inputs[2:], *request)
    return dots
