"""Running the embedding ops through their cached plans, directly or as `torch.library` operators."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import hardware
from halfwide.dispatch import library, plans, toolchain
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.options import decode as decode_options
from halfwide.dispatch.routes import Op, choose
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.embedding import bounds, layout, optimizers
from halfwide.embedding.batch import Batch, check_inputs, measure
from halfwide.embedding.problem import Gradient, Inputs, Lookups, Problem, State, check_moments, check_tables
from halfwide.embedding.routes import FORWARD, SAMPLE_GRAD, UPDATE


class Request(NamedTuple):
    """All that a call is given besides tensors. Records travel as strings."""

    batch_sizes: list[int] | None
    layout: str
    rule: str
    bounds: str
    watch: int
    options: str


_REQUEST = "SymInt[]? batch_sizes, str layout, str rule, str bounds, int watch, str options"


def _problem(weights: Tensor, request: Request, lookups: int, **traits: Any) -> Problem:
    card = hardware.to_plan_for(weights.device, decode_options(request.options).target)
    return Problem(layout.decode(request.layout), weights.dtype, _ceiling(lookups), card, weights.device, **traits)


def _ceiling(lookups: int) -> int:
    return 1 << max(lookups - 1, 1023).bit_length()


def _run(
    op: Op[Problem], key: Hashable, describe: Callable[[], Problem], request: Request, weights: Tensor, *args: Any
) -> Any:
    """`key` holds all else that would change the problem or a compiled kernel. On a miss, `describe` validates."""
    if weights.is_cuda and weights.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(weights.device):
            return _run(op, key, describe, request, weights, *args)
    stand_in = weights.is_cpu and (toolchain.interpreting(), toolchain.driver_arch())
    key = op.name, request.layout, request.options, tensor_key(weights), key, stand_in
    call, launch = plans.cache.get(key) or plans.remember(key, plans.make(op, describe(), request.options))
    result = launch(*args)
    if open_traces:
        record(call)
    return result


def _measure(inputs: Inputs, request: Request) -> Batch:
    shape = layout.decode(request.layout)
    check_inputs(shape, inputs.weights.device, inputs.indices, inputs.offsets, inputs.sample_weights)
    return measure(shape, inputs.indices.numel(), inputs.offsets.numel(), request.batch_sizes)


def _forward_problem(inputs: Inputs, batch: Batch, request: Request, training: bool) -> Problem:
    check_tables(layout.decode(request.layout), inputs.weights, inputs.directory)
    return _problem(inputs.weights, request, batch.lookups, short_bags=batch.short, training=training)


def _forward(inputs: Inputs, faults: Tensor, request: Request, training: bool) -> tuple[Tensor, Lookups | None]:
    weights, directory, indices, offsets, sample_weights, learning_rate = inputs
    batch, mode = _measure(inputs, request), request.bounds
    counted: Tensor | None = None
    if mode != "ignore":
        bounds.before_call(request.watch, mode)
        counted = torch.zeros_like(faults) if mode == "fatal" else faults
    absent = sample_weights is None, learning_rate is None, batch.sizes is None, counted is None
    types = indices.dtype, offsets.dtype, batch.source_dtype
    key = _ceiling(batch.lookups), batch.short, training, directory.get_device(), types, absent
    out, lookups = _run(
        FORWARD,
        key,
        lambda: _forward_problem(inputs, batch, request, training),
        request,
        weights,
        inputs,
        batch,
        counted,
    )
    if counted is not None:
        if counted is not faults:
            faults.add_(counted)
            lookups = lookups and lookups._replace(halt=counted)
        bounds.after_call(request.watch, mode, faults)
    return out, lookups


def _aligned(values: Tensor) -> Tensor:
    """Autograd hands out views: expanded ones from a sum, and slices from a concatenation."""
    values = values.contiguous()
    return values.clone() if values.data_ptr() % 16 else values


def _update(state: State, directory: Tensor, gradient: Gradient, request: Request) -> None:
    weights, first, second = state[:3]
    rule, lookups = optimizers.decode(request.rule), gradient.order.numel()
    if (values := _aligned(gradient.values)) is not gradient.values:
        gradient = gradient._replace(values=values)

    def describe() -> Problem:
        check_moments(layout.decode(request.layout), rule.name, state)
        clips = rule.max_gradient is not None
        return _problem(weights, request, lookups, rule=rule.name, clips=clips, stochastic=rule.stochastic)

    moments = first is not None and tensor_key(first), second is not None and tensor_key(second)
    absent = gradient.scales is None, gradient.halt is None, rule.max_gradient is None
    zeros = not rule.decay, not rule.l2, not rule.max_norm
    key = _ceiling(lookups), rule.name, rule.stochastic, gradient.sources.dtype, moments, absent, zeros
    _run(UPDATE, key, describe, request, weights, state, directory, gradient, rule)


def _sample_grad(
    weights: Tensor, directory: Tensor, values: Tensor, keys: Tensor, offsets: Tensor, *fields: Any
) -> Tensor:
    request = Request(*fields)
    rule = optimizers.decode(request.rule)
    batch = measure(layout.decode(request.layout), keys.numel(), offsets.numel(), request.batch_sizes)
    clips = rule.max_gradient is not None

    def describe() -> Problem:
        return _problem(weights, request, batch.lookups, short_bags=batch.short, clips=clips)

    key = _ceiling(batch.lookups), batch.short, clips, batch.sizes is None
    args = weights, directory, _aligned(values), keys, offsets, batch, rule
    dots: Tensor = _run(SAMPLE_GRAD, key, describe, request, weights, *args)
    return dots


def _split(args: tuple[Any, ...]) -> tuple[Inputs, Tensor, Request]:
    return Inputs(*args[:6]), args[6], Request(*args[7:])


def _present(inputs: Inputs, request: Request, scaled: bool) -> tuple[bool, ...]:
    """Which fields of `Lookups` are tensors. An operator must return all of them, so the others go empty."""
    optional = scaled or inputs.sample_weights is not None, inputs.learning_rate is not None, request.bounds == "fatal"
    return True, True, True, *optional, True, True


def _run_training(*args: Any) -> tuple[Tensor, ...]:
    out, lookups = _forward(*_split(args), training=True)
    return out, *(out.new_empty(0, dtype=torch.float32) if field is None else field for field in lookups or ())


def _fake_forward(*args: Any) -> Tensor:
    inputs, _, request = _split(args)
    check_tables(layout.decode(request.layout), inputs.weights, inputs.directory)
    return inputs.weights.new_empty(_measure(inputs, request).out_shape, dtype=layout.decode(request.layout).out_dtype)


def _fake_training(*args: Any) -> tuple[Tensor, ...]:
    inputs, _, request = _split(args)
    batch, shape = _measure(inputs, request), layout.decode(request.layout)
    each = (batch.lookups,)
    fields = (
        (each, shape.key_dtype),
        (each, torch.int64),
        (each, batch.source_dtype),
        (each, torch.float32),
        ((), torch.float32),
        ((), torch.int64),
        (each, shape.key_dtype),
        ((batch.bags + 1,), torch.int32),
    )
    present = _present(inputs, request, shape.pooling == "mean")
    shapes = (field if there else ((0,), torch.float32) for field, there in zip(fields, present, strict=True))
    return _fake_forward(*args), *(inputs.weights.new_empty(size, dtype=dtype) for size, dtype in shapes)


def _explain(args: tuple[Any, ...], training: bool) -> Call:
    inputs, _, request = _split(args)
    batch, weights = _measure(inputs, request), inputs.weights
    problem = _forward_problem(inputs, batch, request, training)
    if weights.is_meta or problem.hardware.arch != hardware.from_device(weights.device).arch:
        problem = replace(problem, device=torch.device("meta"))
    return choose(FORWARD, problem, decode_options(request.options))[0]


_FORWARD_ARGUMENTS = (
    "Tensor weights, Tensor directory, Tensor indices, Tensor offsets, Tensor? sample_weights, Tensor? learning_rate, "
    f"Tensor(a!) faults, {_REQUEST}"
)
_forward_op = library.define(
    f"embedding_forward({_FORWARD_ARGUMENTS}) -> Tensor",
    lambda *args: _forward(*_split(args), training=False)[0],
    _fake_forward,
    lambda *args: _explain(args, training=False),
)
_training_op = library.define(
    f"embedding_forward_training({_FORWARD_ARGUMENTS}) -> (Tensor{', Tensor' * len(Lookups._fields)})",
    _run_training,
    _fake_training,
    lambda *args: _explain(args, training=True),
)
_update_op = library.define(
    "embedding_update(Tensor(a!) weights, Tensor(b!)? first_moment, Tensor(c!)? second_moment, Tensor(d!)? steps, "
    "Tensor? seed, Tensor directory, Tensor values, Tensor sorted_keys, Tensor order, Tensor sources, Tensor? scales, "
    f"Tensor? learning_rate, Tensor? halt, {_REQUEST}) -> ()",
    lambda *args: _update(State(*args[:5]), args[5], Gradient(*args[6:13]), Request(*args[13:])),
    lambda *args: None,
)
_sample_grad_op = library.define(
    "embedding_sample_grad(Tensor weights, Tensor directory, Tensor values, Tensor keys, Tensor offsets, "
    f"{_REQUEST}) -> Tensor",
    _sample_grad,
    lambda weights, directory, values, keys, *rest: keys.new_empty(keys.shape, dtype=torch.float32),
)


def look_up(inputs: Inputs, faults: Tensor, request: Request) -> Tensor:
    """The forward pass, with no backward to come."""
    if library.unobserved(inputs.weights, inputs.indices):
        return _forward(inputs, faults, request, training=False)[0]
    out: Tensor = _forward_op(*inputs, faults, *request)
    return out


def look_up_for_training(inputs: Inputs, faults: Tensor, request: Request, mean: bool) -> tuple[Tensor, Lookups]:
    if library.unobserved(inputs.weights, inputs.indices):
        return _forward(inputs, faults, request, training=True)  # type: ignore[return-value]
    out, *fields = _training_op(*inputs, faults, *request)
    present = _present(inputs, request, mean)
    return out, Lookups(*[field if there else None for field, there in zip(fields, present, strict=True)])  # type: ignore[arg-type]


def update(state: State, directory: Tensor, gradient: Gradient, request: Request) -> None:
    if library.unobserved(state.weights, gradient.values):
        _update(state, directory, gradient, request)
    else:
        _update_op(*state, directory, *gradient, *request)


def sample_grad(weights: Tensor, directory: Tensor, values: Tensor, lookups: Lookups, request: Request) -> Tensor:
    """The gradient of the per-sample weights."""
    run = _sample_grad if library.unobserved(weights, values) else _sample_grad_op
    return run(weights, directory, values, lookups.keys, lookups.offsets, *request)
