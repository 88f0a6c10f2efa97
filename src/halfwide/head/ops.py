"""Running a pass over a head's logits through its cached plan, directly or as a `torch.library` operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import assertions, library, plans
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.head import schedule, sharding, statistics
from halfwide.head.problem import FAST_TANH_MAX_CAP, Operands, Request, describe
from halfwide.head.routes import LOGPROBS
from halfwide.head.schedule import Wanted
from halfwide.head.steps import Saved
from halfwide.tiling.operands import rounded_rows

Shards = tuple[Any, tuple[int, ...]] | None  # a process group, and each rank's count of classes

# An operator's arguments are the fields of Operands, then its own, and then the fields of Request. Exported programs
# store the names in these schemas, so they stay even where the records call a field otherwise.
_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor? low, Tensor? up, Tensor targets"
_BACKWARD = "Tensor[] saved, Tensor[] upstream, bool[] wanted"
_MAIN_GRAD = "Tensor(a!) main_grad, bool overwritten"
_REQUEST = (
    "str options, float scale, float? softcap, int ignore_index, SymInt first, SymInt columns, SymInt vocabulary, "
    "bool entropy, bool mean_logprob, bool log_collision, bool batch_invariant, bool keeps"
)


@functools.lru_cache(maxsize=256)
def _request_key(request: Request) -> Request:
    """Of the scale and the cap, only their kind decides a plan."""
    cap_kind = request.softcap and 1 + (request.softcap <= FAST_TANH_MAX_CAP)
    return request._replace(scale=request.scale == 1, softcap=cap_kind)


def _run(backward: bool, operands: Operands, request: Request, *arguments: Any) -> list[Tensor]:
    """`schedule.forward` or `schedule.backward`, on the steps of the planned route."""
    if backward and assertions.pending:  # on ROCm: spare the gradients, if a bad target is known by now
        assertions.report()
    hidden, weight, bias, _, lora_b, _ = operands
    lora_key = None if lora_b is None else (lora_b.shape[1], lora_b.dtype)
    key = backward, rounded_rows(hidden.shape[0]), tensor_key(weight), bias is None, lora_key, _request_key(request)
    call, launch = plans.lookup(LOGPROBS, key, request.options_key, hidden, describe, operands, request, backward)
    with _compat.autocast_off():  # autocast's `cat` and `index_copy` refuse the other 16-bit type
        results: list[Tensor] = launch(operands, request, *arguments)
    if open_traces:
        record(call)
    return results


def _define(name: str, own_arguments: str, *functions: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    """`library.define`, for functions of Operands, a Request, and then the operator's own arguments."""
    start, end = len(Operands._fields), -len(Request._fields)

    def with_records(function: Callable[..., Any]) -> Any:
        return lambda *flat: function(Operands(*flat[:start]), Request(*flat[end:]), *flat[start:end])

    return library.define(
        f"{name}({_OPERANDS}, {own_arguments}, {_REQUEST}) -> Tensor[]", *map(with_records, functions)
    )


def _fake_forward(operands: Operands, request: Request, temperatures: Tensor) -> list[Tensor]:
    saved = schedule.new_saved(operands.hidden, temperatures, request)
    dtypes = torch.float32, torch.float32, torch.bool, *[torch.float32] * len(request.optional_outputs)
    outputs = [operands.targets.new_empty(operands.targets.shape, dtype=dtype) for dtype in dtypes]
    return [saved.sums, saved.exp, saved.max, *outputs]


def _explain(operands: Operands, request: Request, temperatures: Tensor) -> Call:
    return plans.explain(LOGPROBS, describe(operands, request, backward=False), request.options_key)


def _backward(operands: Operands, request: Request, saved: Any, upstream: Any, wanted: Any, *main_grad: Any) -> Any:
    return _run(True, operands, request, Saved(*saved), upstream, Wanted(*wanted), *main_grad)


def _fake_backward(operands: Operands, request: Request, saved: Any, upstream: Any, wanted: Any, *_: Any) -> Any:
    return schedule.new_gradients(operands, Wanted(*wanted))


_forward = functools.partial(_run, False)
_logprobs = _define("logprobs", "Tensor temperatures", _forward, _fake_forward, _explain)
_logprobs_backward = _define("logprobs_backward", _BACKWARD, _backward, _fake_backward)
_logprobs_backward_into = _define("logprobs_backward_into", f"{_BACKWARD}, {_MAIN_GRAD}", _backward, _fake_backward)


def _merge_ranks(parts: Tensor, counts: list[int], temperatures: Tensor, is_live: Tensor, names: str) -> list[Tensor]:
    """From each rank's sums over its `counts` classes, [ranks, tokens, Sums]: the merged sums, and then the outputs."""
    exp2_scales = statistics.exp2_scales(temperatures)
    sums = statistics.merge(parts, counts, exp2_scales) if len(counts) > 1 else parts[0].clone()
    return [sums, *statistics.outputs(sums, temperatures, is_live, sum(counts), names.split())]


# An operator of its own: a compiler would round this arithmetic differently, and a trainer would lose a sampler's bits.
_logprob_outputs = library.define(
    "logprob_outputs(Tensor parts, SymInt[] counts, Tensor temperatures, Tensor counted, str asked) -> Tensor[]",
    _merge_ranks,
    lambda parts, counts, *rest: _merge_ranks(parts, [1], *rest),
)


def forward(operands: Operands, request: Request, temperatures: Tensor, shards: Shards) -> tuple[list[Tensor], Saved]:
    """The outputs, and what backward needs. Both are over all ranks' classes."""
    if library.unobserved(*operands, temperatures):
        sums, saved_exp, saved_max, *outputs = _forward(operands, request, temperatures)
    else:
        sums, saved_exp, saved_max, *outputs = _logprobs(*operands, temperatures, *request)
    if shards is not None:
        group, counts = shards
        parts = sharding.all_gather(sums, group)
        is_live = operands.targets != request.ignore_index
        merge = _merge_ranks if library.unobserved(parts, temperatures, is_live) else _logprob_outputs
        sums, *outputs = merge(parts, list(counts), temperatures, is_live, " ".join(request.optional_outputs))
    return outputs, Saved(temperatures, sums, saved_exp, saved_max)


def backward(
    operands: Operands, request: Request, saved: Saved, upstream: list[Tensor], wanted: Wanted, *main_grad: Any
) -> list[Tensor]:
    """As `schedule.backward`. Only plain eager code writes over the saved exponentials: no operator declares that."""
    buffer, overwrite = main_grad or (None, False)
    if library.unobserved(*operands, *saved, *upstream, buffer):
        return _run(True, operands, request, saved, upstream, wanted, buffer, overwrite, not _compat.keeps_graph())
    operator = _logprobs_backward_into if main_grad else _logprobs_backward
    return operator(*operands, list(saved), upstream, list(wanted), *main_grad, *request)
