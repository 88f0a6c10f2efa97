"""Running a pass over a head's logits through its cached plan, directly or as a `torch.library` operator."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import assertions, library, plans, recording
from halfwide.dispatch.buffers import recorders
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.head import losses, schedule, sharding, statistics
from halfwide.head.blocking import Sizes
from halfwide.head.passes import draws, early
from halfwide.head.passes import forward as forward_pass
from halfwide.head.passes.backward import Outlet, new_gradients
from halfwide.head.problem import (
    DEFAULT_SCRATCH,
    FAST_TANH_MAX_CAP,
    STATISTICS,
    TOP,
    Operands,
    Request,
    Wanted,
    describe,
)
from halfwide.head.routes import LOGPROBS
from halfwide.head.settings import Settings
from halfwide.head.sharding import Shards
from halfwide.head.steps import Saved
from halfwide.tiling.operands import rounded_rows

REPLAYED = "its launches are replayed from an earlier call's"  # in the trace

# An operator's arguments are the fields of Operands, then its own, and then the fields of Request. Exported programs
# store the names in these schemas, so they stay even where the records call a field otherwise.
_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor? low, Tensor? up, Tensor targets"
_BACKWARD = "Tensor[] saved, Tensor[] upstream, bool[] wanted"
_MAIN_GRAD = "Tensor(a!) main_grad, bool overwritten"
_SHARDS = "str? group, SymInt[] counts"
# Each setting of `sample` is a tensor, or else the number that follows it.
_SETTINGS = (
    "Tensor? temperatures, float temperature, Tensor? top_ps, float top_p, Tensor? min_ps, float min_p, "
    "Tensor? top_ks, SymInt top_k, Tensor? seeds, SymInt seed, Tensor? positions, SymInt position, bool shares_seed"
)
_REQUEST = (
    "str options, float scale, float? softcap, int ignore_index, SymInt first, SymInt columns, SymInt vocabulary, "
    "bool entropy, bool mean_logprob, bool log_collision, bool batch_invariant, bool keeps, "
    f'SymInt max_scratch={DEFAULT_SCRATCH}, str task="{STATISTICS}", str trained="", '
    "SymInt kept_in_gradient=0, SymInt kept_in_scratch=0, bool early=False, "
    'str reduction="", float label_smoothing=0., float z_loss=0., SymInt top=0, str logprobs_mode=""'
)


@functools.lru_cache(maxsize=256)
def _request_key(request: Request) -> tuple[Any, ...]:
    """Of the scale and the cap, only their kind decides a plan. Nor do the numbers of a schedule or of a loss."""
    cap_kind = request.softcap and 1 + (request.softcap <= FAST_TANH_MAX_CAP)
    flags = *request.optional_outputs, request.batch_invariant, request.saves_exp
    return request.task, request.scale == 1, cap_kind, *flags


def _with_schedule(call: Call, operands: Operands, request: Request) -> Call:
    name, why = schedule.describe(Sizes.of(operands, request), request)
    return dataclasses.replace(call, schedule=name, schedule_why=why)


def _record_replay(call: Call) -> None:
    if open_traces:
        record(call)


def _tell_recorder(recorder: recording.Recorder, call: Call) -> None:
    """The torch route makes tensors whose shapes follow the targets' values, which no tape can hold."""
    if call.route == "triton":
        recorder.add(_record_replay, dataclasses.replace(call, schedule_why=f"{call.schedule_why}; {REPLAYED}"))
    else:
        recorder.give_up()


def _run(backward: bool, operands: Operands, request: Request, *arguments: Any) -> Any:
    """One of `passes`, on the steps of the planned route."""
    if backward and assertions.pending:  # on ROCm: spare the gradients, if a bad target is known by now
        assertions.report()
    hidden, weight, bias, _, lora_b, _ = operands
    lora_key = None if lora_b is None else (lora_b.shape[1], lora_b.dtype)
    key = backward, rounded_rows(hidden.shape[0]), tensor_key(weight), bias is None, lora_key, _request_key(request)
    call, launch = plans.lookup(LOGPROBS, key, request.options_key, hidden, describe, operands, request, backward)
    if recorders and (recorder := recording.current()):
        _tell_recorder(recorder, _with_schedule(call, operands, request))
    with _compat.autocast_off():  # autocast's `cat` and `index_copy` refuse the other 16-bit type
        results = launch(operands, request, *arguments)
    if open_traces:
        record(_with_schedule(call, operands, request))
    return results


def _explain(operands: Operands, request: Request, *_: Any) -> Call:
    call = plans.explain(LOGPROBS, describe(operands, request, backward=False), request.options_key)
    return _with_schedule(call, operands, request)


def _define(name: str, own_arguments: str, *functions: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    """`library.define`, for functions of Operands, a Request, and then the operator's own arguments."""
    start = len(Operands._fields)
    end = start + len(own_arguments.split(","))  # torch leaves out the last arguments if they have their defaults

    def with_records(function: Callable[..., Any]) -> Any:
        return lambda *flat: function(Operands(*flat[:start]), Request(*flat[end:]), *flat[start:end])

    return library.define(
        f"{name}({_OPERANDS}, {own_arguments}, {_REQUEST}) -> Tensor[]", *map(with_records, functions)
    )


def _named(shards: Shards | None) -> tuple[str | None, list[int]]:
    """As an operator takes them. One that works on stored logits exchanges them with the other ranks itself."""
    return (None, []) if shards is None else (shards.group.group_name, list(shards.counts))


def _resolved(group_name: str | None, counts: list[int]) -> Shards | None:
    return None if group_name is None else Shards(_compat.group_named(group_name), tuple(counts))


def _fake_forward(operands: Operands, request: Request, temperatures: Tensor) -> list[Tensor]:
    saved = (early if request.early else forward_pass).new_saved(operands, temperatures, request)
    outputs = [temperatures.new_empty(temperatures.shape) for _ in request.differentiable]
    if request.is_reduced:
        outputs[0] = temperatures.new_empty(())
    elif not request.reduction:
        outputs.insert(2, temperatures.new_empty(temperatures.shape, dtype=torch.bool))  # is_top
    return forward_pass.results(saved, outputs)


_forward = functools.partial(_run, False)
_logprobs = _define("logprobs", "Tensor temperatures", _forward, _fake_forward, _explain)
# An operator of its own: a compiler would round this arithmetic differently, and a trainer would lose a sampler's bits.
_logprob_outputs = library.define(
    "logprob_outputs(Tensor parts, SymInt[] counts, Tensor temperatures, Tensor counted, str asked) -> Tensor[]",
    statistics.merge_ranks,
    lambda parts, counts, *rest: statistics.merge_ranks(parts, [1], *rest),
)


def _unpacked(found: Sequence[Tensor], request: Request, temperatures: Tensor) -> tuple[list[Tensor], Saved]:
    sums, saved_exp, saved_max, *rest = found
    return rest[: request.result_count], Saved(temperatures, sums, saved_exp, saved_max, rest[request.result_count :])


def forward(
    operands: Operands, request: Request, temperatures: Tensor, shards: Shards | None
) -> tuple[list[Tensor], Saved]:
    """`losses.results`, and what backward needs. All are over every rank's classes."""
    if library.unobserved(*operands, temperatures):
        results, saved = _unpacked(_forward(operands, request, temperatures), request, temperatures)
    else:
        results, saved = _unpacked(_logprobs(*operands, temperatures, *request), request, temperatures)
    if shards is None:
        return results, saved
    parts = sharding.all_gather(saved.sums, shards.group)
    is_live = operands.targets != request.ignore_index
    merge = statistics.merge_ranks if library.unobserved(parts, temperatures, is_live) else _logprob_outputs
    sums, *outputs = merge(parts, list(shards.counts), temperatures, is_live, " ".join(request.optional_outputs))
    results = losses.results(statistics.named(outputs, request.optional_outputs), operands.targets, request)
    return results, Saved(temperatures, sums, saved.exp, saved.max, saved.more)


def forward_at(operands: Operands, request: Request, temperature: float) -> tuple[list[Tensor], Saved]:
    """`forward` with one launch fewer, for one temperature, one rank and no early schedule, in plain eager code."""
    temperatures = operands.hidden.new_empty(operands.targets.shape, dtype=torch.float32)
    return _unpacked(_forward(operands, request, temperatures, temperature), request, temperatures)


def _listed(operands: Operands, request: Request, temperatures: Tensor, ids: Tensor | None, *shards: Any) -> Any:
    return _forward(operands, request, temperatures, ids, _resolved(*shards))


def _fake_listed(operands: Operands, request: Request, temperatures: Tensor, ids: Tensor | None, *_: Any) -> Any:
    tokens = temperatures.shape[0]
    shape = tokens, request.top if ids is None else ids.shape[1]
    found_ids = temperatures.new_empty(shape if ids is None else 0, dtype=torch.int64)
    sums = temperatures.new_empty(tokens, len(statistics.Sums._fields))
    return [temperatures.new_empty(shape), found_ids, temperatures.new_empty(shape), sums]


_listed_logprobs = _define(
    "listed_logprobs", f"Tensor temperatures, Tensor? ids, {_SHARDS}", _listed, _fake_listed, _explain
)


def forward_listed(
    operands: Operands, request: Request, temperatures: Tensor, ids: Tensor | None, shards: Shards | None
) -> tuple[list[Tensor], Saved]:
    """The values at `ids`, or for TOP the largest and their ids; and what backward needs."""
    if library.unobserved(*operands, temperatures, ids):
        values, found_ids, logits, sums = _forward(operands, request, temperatures, ids, shards)
    else:
        values, found_ids, logits, sums = _listed_logprobs(*operands, temperatures, ids, *_named(shards), *request)
    saved = Saved(temperatures, sums, sums.new_empty(0), sums.new_empty(0), [found_ids if ids is None else ids, logits])
    return [values, found_ids] if request.task == TOP else [values], saved


def _as_tensors(gradients: Sequence[Tensor | None], operands: Operands) -> list[Tensor]:
    return [operands.hidden.new_empty(0) if gradient is None else gradient for gradient in gradients]


def _backward(operands: Operands, request: Request, saved: Any, upstream: Any, wanted: Any, *main_grad: Any) -> Any:
    gradients = _run(True, operands, request, Saved.of(saved), upstream, Wanted(*wanted), Outlet(*main_grad))
    return _as_tensors(gradients, operands)


def _fake_backward(operands: Operands, request: Request, saved: Any, upstream: Any, wanted: Any, *_: Any) -> Any:
    return _as_tensors(new_gradients(operands, Wanted(*wanted)), operands)


_logprobs_backward = _define("logprobs_backward", _BACKWARD, _backward, _fake_backward)
_logprobs_backward_into = _define("logprobs_backward_into", f"{_BACKWARD}, {_MAIN_GRAD}", _backward, _fake_backward)


def backward(
    operands: Operands, request: Request, saved: Saved, upstream: list[Tensor], wanted: Wanted, *main_grad: Any
) -> Sequence[Tensor | None]:
    """A gradient for each field of Wanted. Only plain eager code writes over `saved`: no operator declares that."""
    buffer, overwrite = main_grad or (None, False)
    gradients: Sequence[Tensor | None]
    if library.unobserved(*operands, *saved.flat(), *upstream, buffer):
        outlet = Outlet(buffer, overwrite, may_reuse_saved=not _compat.keeps_graph())
        gradients = _run(True, operands, request, saved, upstream, wanted, outlet)
    else:
        operator = _logprobs_backward_into if main_grad else _logprobs_backward
        gradients = operator(*operands, saved.flat(), upstream, list(wanted), *main_grad, *request)
    return gradients


def _draw(operands: Operands, request: Request, *arguments: Any) -> Any:
    *pairs, shares_seed, group_name, counts = arguments
    values = [number if tensor is None else tensor for tensor, number in zip(pairs[::2], pairs[1::2], strict=True)]
    return _forward(operands, request, Settings(*values, shares_seed), _resolved(group_name, counts))  # type: ignore[call-arg]


def _fake_draw(operands: Operands, request: Request, *_: Any) -> list[Tensor]:
    return draws.new_results(operands.hidden, request)


_sample = _define("sample", f"{_SETTINGS}, {_SHARDS}", _draw, _fake_draw, _explain)


def sample(operands: Operands, request: Request, settings: Settings, shards: Shards | None) -> list[Tensor]:
    """The fields of a `Sample`, or of a `RankedSample`."""
    *values, shares_seed = settings
    results: list[Tensor]
    if library.unobserved(*operands, *[value for value in values if isinstance(value, Tensor)]):
        results = _forward(operands, request, settings, shards)
    else:
        pairs = [(value, 0) if isinstance(value, Tensor) else (None, value) for value in values]
        results = _sample(*operands, *[each for pair in pairs for each in pair], shares_seed, *_named(shards), *request)
    return results
