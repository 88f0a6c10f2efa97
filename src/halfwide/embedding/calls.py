"""Running each embedding op through its cached plan.

A small batch's step is bound by the CPU, so `forward` and `prepare_update` make as few Python calls as they can.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import plans
from halfwide.dispatch.buffers import Allocator
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.routes import Op
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.embedding import bounds, layout, optimizers, problem
from halfwide.embedding.batch import Batch, check_inputs, measure
from halfwide.embedding.problem import HostTables, Inputs, Lookups, Problem, Result, SampleInputs, State
from halfwide.embedding.routes import FLUSH, FORWARD, PREFETCH, SAMPLE_GRAD, UPDATE

Update = Callable[[Tensor], None]  # takes the output's gradient

_UNREPORTED = bounds.Faults()


class Request(NamedTuple):
    """All that a call is given besides tensors. Records travel as strings."""

    batch_sizes: list[int] | None
    layout: str  # from `layout.encode`
    rule: str  # from `optimizers.encode`
    bounds: str  # one of `bounds.MODES`
    handle: int  # the module's number
    options: str  # the options key


def _ceiling(lookups: int) -> int:
    """The `most_lookups` of the plan that serves this many."""
    return 1 << (lookups - 1).bit_length() if lookups > 1024 else 1024


def _describe(weights: Tensor, request: Request, lookups: int, **traits: Any) -> Problem:
    card = plans.planned_hardware(weights.device, request.options)
    return Problem(layout.decode(request.layout), weights.dtype, _ceiling(lookups), card, weights.device, **traits)


def _problem(weights: Tensor, host: HostTables | None, request: Request, lookups: int, **traits: Any) -> Problem:
    problem.check_host(layout.decode(request.layout), host, weights.dtype, weights.device)
    return _describe(weights, request, lookups, **traits)


def _host_key(host: HostTables) -> Hashable:
    return tuple([own is not None and tensor_key(own) for own in (host.weights, host.first_moment, host.second_moment)])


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
    """The batch, and all of it that a forward plan depends on."""
    return batch, (_ceiling(batch.lookups), batch.length, batch.source_dtype, batch.sizes is None)


def _forward_problem(inputs: Inputs, batch: Batch, request: Request, training: bool) -> Problem:
    problem.check_tables(layout.decode(request.layout), inputs.weights, inputs.metadata)
    return _problem(inputs.weights, inputs.host, request, batch.lookups, length=batch.length, training=training)


def explain_forward(inputs: Inputs, request: Request, training: bool) -> Call:
    """An operator's inputs lack the tables in host memory, so those are not checked."""
    shape, batch = layout.decode(request.layout), measure_inputs(inputs, request)
    problem.check_tables(shape, inputs.weights, inputs.metadata)
    described = _describe(inputs.weights, request, batch.lookups, length=batch.length, training=training)
    return plans.explain(FORWARD, described, request.options)


def _cache_plan(
    op: Op[Problem], key: Hashable, weights: Tensor, host: HostTables | None, request: Request, lookups: int
) -> plans.Plan:
    stochastic = optimizers.decode(request.rule).stochastic
    key = request.layout, tensor_key(weights), host and _host_key(host), stochastic, key
    describe = functools.partial(_problem, stochastic=stochastic)
    return plans.lookup(op, key, request.options, weights, describe, weights, host, request, lookups)


def prefetch(inputs: Inputs, request: Request, sorted_keys: Tensor | None = None) -> None:
    """Bring a batch's rows into the cache."""
    batch = measure_inputs(inputs, request)
    key = _ceiling(batch.lookups), inputs.indices.dtype, inputs.offsets.dtype, batch.sizes is None
    plan = _cache_plan(PREFETCH, key, inputs.weights, inputs.host, request, batch.lookups)
    _run(inputs.weights, *plan, inputs, batch, sorted_keys)


def flush(host: HostTables | None, metadata: Tensor, request: Request, reread: bool) -> None:
    """Write the dirty lines back. With `reread`, also refill the clean ones."""
    assert host is not None
    _run(host.weights, *_cache_plan(FLUSH, (), host.weights, host, request, lookups=0), host, metadata, reread)


def plan_forward(inputs: Inputs, request: Request, training: bool) -> tuple[plans.Plan, Batch]:
    weights, metadata, indices, offsets, sample_weights, learning_rate, host, _, private = inputs
    if request.batch_sizes is None:
        check_inputs(layout.decode(request.layout), weights.device, indices, offsets, sample_weights)
        batch, batch_key = _measure_even(request.layout, indices.numel(), offsets.numel())
    else:
        batch, batch_key = _with_key(measure_inputs(inputs, request))
    absent, modes = (sample_weights is None, learning_rate is None), (request.bounds, private)
    tables = request.layout, tensor_key(weights), host and _host_key(host)
    key = tables, batch_key, training, metadata.get_device(), indices.dtype, offsets.dtype, absent, modes
    plan = plans.lookup(FORWARD, key, request.options, weights, _forward_problem, inputs, batch, request, training)
    return plan, batch


def fault_reports(weights: Tensor, faults: Tensor, request: Request, training: bool) -> bounds.Faults:
    """Where a forward pass reports to. This raises or warns for a fault of an earlier call."""
    mode = request.bounds
    if mode == "ignore":
        return _UNREPORTED
    alarm = bounds.alarm_of(request.handle)
    if alarm.code.value:
        alarm.report(mode, request.layout, weights)
    return bounds.Faults(faults, alarm.word_for(weights), training and mode == "fatal")


def forward(inputs: Inputs, faults: Tensor, request: Request, training: bool) -> Result:
    weights = inputs.weights
    plan, batch = plan_forward(inputs, request, training)
    reports = fault_reports(weights, faults, request, training)
    bring_in = None if inputs.held is None else functools.partial(prefetch, inputs, request)  # they share one sort
    result: Result = _run(weights, *plan, inputs, batch, reports, bring_in)
    if not weights.is_cuda:  # this call's own faults are known at once
        fault_reports(weights, faults, request, training)
    return result


def aligned(values: Tensor) -> Tensor:
    """Autograd hands out views: expanded ones from a sum, and slices from a concatenation."""
    values = values.contiguous()
    return values.clone() if values.data_ptr() % 16 else values


@functools.lru_cache(maxsize=256)
def _rule_key(encoded: str) -> str:
    """All of a rule that a plan depends on. Of most settings, that is only whether they are set."""
    rule = optimizers.decode(encoded)
    unset = rule.max_gradient is None, not rule.decay, not rule.l2, not rule.max_norm
    return str((rule.name, rule.stochastic, unset))


def _update_problem(state: State, request: Request, lookups: int) -> Problem:
    rule = optimizers.decode(request.rule)
    problem.check_moments(layout.decode(request.layout), rule.name, state)
    clips = rule.max_gradient is not None
    return _problem(
        state.weights, state.host, request, lookups, rule=rule.name, clips=clips, stochastic=rule.stochastic
    )


def plan_update(state: State, lookups: Lookups, request: Request) -> plans.Plan:
    weights, first, second, _, _, host = state
    count = lookups.sorted_keys.shape[0]
    moments = first is not None and tensor_key(first), second is not None and tensor_key(second)
    absent = lookups.order is None, lookups.scales is None, lookups.halt is None
    tables = request.layout, tensor_key(weights), host and _host_key(host)
    key = tables, _ceiling(count), _rule_key(request.rule), lookups.sources.dtype, moments, absent
    return plans.lookup(UPDATE, key, request.options, weights, _update_problem, state, request, count)


def prepare_update(
    state: State, metadata: Tensor, lookups: Lookups, request: Request, scratch: Allocator | None = None
) -> Update:
    """Do all that needs no gradient. The result takes the gradient, and updates."""
    weights, host, rule = state.weights, state.host, optimizers.decode(request.rule)
    call, prepare = plan_update(state, lookups, request)
    # Launchers and allocators find their own device. Only the code for host tables goes by the current one.
    if host is None:
        update = prepare(state, metadata, lookups, rule, scratch)
    else:
        update = _run(weights, None, prepare, state, metadata, lookups, rule, scratch)

    def run(values: Tensor) -> None:
        if not values.is_contiguous() or values.data_ptr() % 16:
            values = aligned(values)
        if open_traces or host is not None:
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
        return _problem(weights, host, request, batch.lookups, length=batch.length, clips=clips)

    tables = request.layout, tensor_key(weights), host and _host_key(host)
    key = tables, _ceiling(batch.lookups), batch.length, clips, batch.sizes is None
    plan = plans.lookup(SAMPLE_GRAD, key, request.options, weights, describe)
    dots: Tensor = _run(weights, *plan, inputs._replace(values=aligned(values)), batch, rule)
    return dots
