"""Running each embedding op through its cached plan."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat, hardware
from halfwide.dispatch import plans, toolchain
from halfwide.dispatch.buffers import Allocator
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.options import decode as decode_options
from halfwide.dispatch.routes import Op
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.embedding import bounds, layout, optimizers
from halfwide.embedding.batch import Batch, check_inputs, measure
from halfwide.embedding.problem import (
    Host,
    Inputs,
    Lookups,
    Problem,
    Result,
    SampleInputs,
    State,
    check_host,
    check_moments,
    check_tables,
)
from halfwide.embedding.routes import FLUSH, FORWARD, PREFETCH, SAMPLE_GRAD, UPDATE

Update = Callable[[Tensor], None]  # takes the output's gradient

_UNREPORTED = bounds.Faults()


class Request(NamedTuple):
    """All that a call is given besides tensors. Records travel as strings."""

    batch_sizes: list[int] | None
    layout: str
    rule: str
    bounds: str
    handle: int  # the module's number
    options: str


def _problem(weights: Tensor, request: Request, lookups: int, **traits: Any) -> Problem:
    card = hardware.to_plan_for(weights.device, decode_options(request.options).target)
    return Problem(layout.decode(request.layout), weights.dtype, _ceiling(lookups), card, weights.device, **traits)


def _ceiling(lookups: int) -> int:
    return 1 << max(lookups - 1, 1023).bit_length()


def _plan(
    op: Op[Problem],
    key: Hashable,
    describe: Callable[[], Problem],
    request: Request,
    weights: Tensor,
    host: Host | None,
) -> plans.Plan:
    """`key` holds all else that would change the problem or a compiled kernel. On a miss, `describe` validates."""
    stand_in = weights.is_cpu and (toolchain.interpreting(), toolchain.driver_arch())
    on_host = None if host is None else tuple(tensor is not None and tensor_key(tensor) for tensor in host[:3])
    key = op.name, request.layout, request.options, tensor_key(weights), key, stand_in, on_host
    if plan := plans.cache.get(key):
        return plan
    problem = describe()
    check_host(problem.layout, host, weights.dtype, weights.device)
    return plans.remember(key, plans.make(op, problem, request.options))


def _run(weights: Tensor, call: Call | None, launch: Callable[..., Any], *args: Any) -> Any:
    """Launch with the tables' device current, and record the call."""
    if weights.is_cuda and weights.get_device() != _compat.current_gpu():
        with torch.cuda.device(weights.device):
            return _run(weights, call, launch, *args)
    result = launch(*args)
    if open_traces and call:
        record(call)
    return result


def measure_inputs(inputs: Inputs, request: Request) -> Batch:
    shape = layout.decode(request.layout)
    check_inputs(shape, inputs.weights.device, inputs.indices, inputs.offsets, inputs.sample_weights)
    return measure(shape, inputs.indices.numel(), inputs.offsets.numel(), request.batch_sizes)


@functools.lru_cache(maxsize=32)
def _measure_even(encoded_layout: str, lookups: int, offsets: int) -> tuple[Batch, Hashable]:
    return _with_key(measure(layout.decode(encoded_layout), lookups, offsets, None))


def _with_key(batch: Batch) -> tuple[Batch, Hashable]:
    """With all of the batch that a forward plan depends on."""
    return batch, (_ceiling(batch.lookups), batch.length, batch.source_dtype, batch.sizes is None)


def _forward_problem(inputs: Inputs, batch: Batch, request: Request, training: bool) -> Problem:
    check_tables(layout.decode(request.layout), inputs.weights, inputs.directory)
    return _problem(inputs.weights, request, batch.lookups, length=batch.length, training=training)


def explain_forward(inputs: Inputs, request: Request, training: bool) -> Call:
    problem = _forward_problem(inputs, measure_inputs(inputs, request), request, training)
    return plans.explain(FORWARD, problem, request.options)


def prefetch(inputs: Inputs, request: Request, sorted_keys: Tensor | None = None) -> None:
    weights, batch = inputs.weights, measure_inputs(inputs, request)
    stochastic = optimizers.decode(request.rule).stochastic
    key = _ceiling(batch.lookups), stochastic, inputs.indices.dtype, inputs.offsets.dtype, batch.sizes is None

    def describe() -> Problem:
        return _problem(weights, request, batch.lookups, stochastic=stochastic)

    _run(weights, *_plan(PREFETCH, key, describe, request, weights, inputs.host), inputs, batch, sorted_keys)


def flush(host: Host | None, directory: Tensor, request: Request, reread: bool) -> None:
    """Write the dirty lines back. With `reread`, also refill the clean ones."""
    assert host is not None
    weights, stochastic = host.weights, optimizers.decode(request.rule).stochastic
    describe = functools.partial(_problem, weights, request, 0, stochastic=stochastic)
    _run(weights, *_plan(FLUSH, stochastic, describe, request, weights, host), host, directory, reread)


def forward(inputs: Inputs, faults: Tensor, request: Request, training: bool) -> Result:
    weights, directory, indices, offsets, sample_weights, learning_rate, host, held, _ = inputs
    if request.batch_sizes is None:
        check_inputs(layout.decode(request.layout), weights.device, indices, offsets, sample_weights)
        batch, batch_key = _measure_even(request.layout, indices.numel(), offsets.numel())
    else:
        batch, batch_key = _with_key(measure_inputs(inputs, request))
    alarm, reports, mode = None, _UNREPORTED, request.bounds
    if mode != "ignore":
        alarm = bounds.alarm_of(request.handle)
        if alarm.code.value:  # of an earlier call
            alarm.report(mode, request.layout, weights)
        reports = bounds.Faults(faults, alarm.word_for(weights), training and mode == "fatal")
    absent = sample_weights is None, learning_rate is None
    key = batch_key, training, directory.get_device(), indices.dtype, offsets.dtype, absent, mode
    plan = _plan(FORWARD, key, lambda: _forward_problem(inputs, batch, request, training), request, weights, host)
    bring_in = None if held is None else functools.partial(prefetch, inputs, request)  # it shares the forward's sort
    result: Result = _run(weights, *plan, inputs, batch, reports, bring_in)
    if alarm is not None and not weights.is_cuda:
        alarm.report(mode, request.layout, weights)
    return result


def _aligned(values: Tensor) -> Tensor:
    """Autograd hands out views: expanded ones from a sum, and slices from a concatenation."""
    values = values.contiguous()
    return values.clone() if values.data_ptr() % 16 else values


def prepare_update(
    state: State, directory: Tensor, lookups: Lookups, request: Request, scratch: Allocator | None = None
) -> Update:
    """Do all that needs no gradient. The result takes the gradient, and updates."""
    weights, first, second = state[:3]
    rule, count = optimizers.decode(request.rule), lookups.order.numel()

    def describe() -> Problem:
        check_moments(layout.decode(request.layout), rule.name, state)
        clips = rule.max_gradient is not None
        return _problem(weights, request, count, rule=rule.name, clips=clips, stochastic=rule.stochastic)

    moments = first is not None and tensor_key(first), second is not None and tensor_key(second)
    absent = lookups.scales is None, lookups.halt is None, rule.max_gradient is None
    zeros = not rule.decay, not rule.l2, not rule.max_norm
    key = _ceiling(count), rule.name, rule.stochastic, lookups.sources.dtype, moments, absent, zeros
    call, prepare = _plan(UPDATE, key, describe, request, weights, state.host)
    update, device = _run(weights, None, prepare, state, directory, lookups, rule, scratch), weights.get_device()

    def run(values: Tensor) -> None:
        if not values.is_contiguous() or values.data_ptr() % 16:
            values = _aligned(values)
        if open_traces or (device >= 0 and device != _compat.current_gpu()):
            _run(weights, call, update, values)
        else:
            update(values)

    return run


def sample_grad(inputs: SampleInputs, request: Request) -> Tensor:
    weights, host, _, values, keys, offsets = inputs
    rule = optimizers.decode(request.rule)
    batch = measure(layout.decode(request.layout), keys.numel(), offsets.numel(), request.batch_sizes)
    clips = rule.max_gradient is not None

    def describe() -> Problem:
        return _problem(weights, request, batch.lookups, length=batch.length, clips=clips)

    key = _ceiling(batch.lookups), batch.length, clips, batch.sizes is None
    plan = _plan(SAMPLE_GRAD, key, describe, request, weights, host)
    dots: Tensor = _run(weights, *plan, inputs._replace(values=_aligned(values)), batch, rule)
    return dots
