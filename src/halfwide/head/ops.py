"""Running a pass over a head's logits through its cached plan, directly or as a `torch.library` operator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat, hardware
from halfwide.dispatch import library, plans, toolchain
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.options import decode
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.head import statistics, sweeps
from halfwide.head.problem import LOW_CAP, MainGrad, Operands, Problem, Request, Saved, Wanted, describe
from halfwide.head.routes import LOGPROBS
from halfwide.tiling.operands import rounded_rows

_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor? low, Tensor? up, Tensor targets"
_BACKWARD = f"{_OPERANDS}, Tensor[] saved, Tensor[] upstream, bool[] wanted"
_REQUEST = (
    "str options, float scale, float? softcap, int ignore_index, SymInt first, SymInt columns, SymInt vocabulary, "
    "bool entropy, bool mean_logprob, bool log_collision, bool batch_invariant, bool keeps"
)
_COUNT = len(Operands._fields)


def _problem(operands: Operands, request: Request, backward: bool) -> Problem:
    planned = hardware.to_plan_for(operands.hidden.device, decode(request.options).target)
    return describe(operands, request, backward, planned)


@functools.lru_cache(maxsize=256)
def _request_key(request: Request) -> Request:
    """Of the scale and the cap, only their kind decides a plan."""
    return request._replace(scale=request.scale == 1, softcap=request.softcap and 1 + (request.softcap <= LOW_CAP))


def _run(operands: Operands, request: Request, backward: bool, *arguments: Any) -> Any:
    hidden, weight, bias, _, up, _ = operands
    key = (
        "logprobs",
        backward,
        rounded_rows(hidden.shape[0]),
        tensor_key(weight),
        bias is None,
        None if up is None else (up.shape[1], up.dtype),
        _request_key(request),
        hidden.is_cpu and (toolchain.interpreting(), toolchain.driver_arch()),
    )
    call, launch = plans.cache.get(key) or plans.remember(
        key, plans.make(LOGPROBS, _problem(operands, request, backward), request.options)
    )
    with _compat.autocast_off():  # autocast's `cat` and `index_copy` refuse the other 16-bit type
        result = launch(operands, *arguments, request)
    if open_traces:
        record(call)
    return result


def _forward(*arguments: Any) -> list[Tensor]:
    found: list[Tensor] = _run(
        Operands(*arguments[:_COUNT]), Request(*arguments[_COUNT + 1 :]), False, arguments[_COUNT]
    )
    return found


def _fake_forward(*arguments: Any) -> list[Tensor]:
    (hidden, *_, targets), request = arguments[:_COUNT], Request(*arguments[_COUNT + 1 :])
    dtypes = torch.float32, torch.float32, torch.bool, *[torch.float32] * len(request.asked)
    outputs = [targets.new_empty(targets.shape, dtype=dtype) for dtype in dtypes]
    return [statistics.new_sums(hidden), *sweeps.new_kept(hidden, request), *outputs]


def _explain(*arguments: Any) -> Call:
    request = Request(*arguments[_COUNT + 1 :])
    return plans.explain(LOGPROBS, _problem(Operands(*arguments[:_COUNT]), request, False), request.options)


def _backward(*arguments: Any) -> list[Tensor]:
    operands, (saved, upstream, wanted, *fields) = Operands(*arguments[:_COUNT]), arguments[_COUNT:]
    found: list[Tensor] = _run(operands, Request(*fields), True, Saved(*saved), upstream, False, None, Wanted(*wanted))
    return found


def _backward_into(*arguments: Any) -> list[Tensor]:
    operands, (saved, upstream, wanted, buffer, overwritten, *fields) = (
        Operands(*arguments[:_COUNT]),
        arguments[_COUNT:],
    )
    given = Saved(*saved), upstream, False, MainGrad(buffer, overwritten), Wanted(*wanted)
    found: list[Tensor] = _run(operands, Request(*fields), True, *given)
    return found


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return sweeps.new_gradients(Operands(*arguments[:_COUNT]), Wanted(*arguments[_COUNT + 2]))


_logprobs = library.define(
    f"logprobs({_OPERANDS}, Tensor temperatures, {_REQUEST}) -> Tensor[]",
    _forward,
    _fake_forward,
    _explain,
)
_logprobs_backward = library.define(
    f"logprobs_backward({_BACKWARD}, {_REQUEST}) -> Tensor[]", _backward, _fake_backward
)
_logprobs_backward_into = library.define(
    f"logprobs_backward_into({_BACKWARD}, Tensor(a!) main_grad, bool overwritten, {_REQUEST}) -> Tensor[]",
    _backward_into,
    _fake_backward,
)


def _outputs(parts: Tensor, counts: list[int], temperatures: Tensor, counted: Tensor, asked: str) -> list[Tensor]:
    sums = parts[0].clone() if len(counts) == 1 else statistics.merged(parts, counts, statistics.rates_of(temperatures))
    return [sums, *statistics.outputs(sums, temperatures, counted, sum(counts), tuple(asked.split()))]


# An operator of its own: a compiler would round this arithmetic differently, and a trainer would lose a sampler's bits.
_logprob_outputs = library.define(
    "logprob_outputs(Tensor parts, SymInt[] counts, Tensor temperatures, Tensor counted, str asked) -> Tensor[]",
    _outputs,
    lambda parts, counts, *rest: _outputs(parts, [1], *rest),
)


def outputs_of(
    parts: Tensor, counts: Sequence[int], temperatures: Tensor, counted: Tensor, asked: tuple[str, ...]
) -> list[Tensor]:
    """The sums of all ranks' `parts`, and then `statistics.outputs`."""
    run = _outputs if library.unobserved(parts, temperatures, counted) else _logprob_outputs
    found: list[Tensor] = run(parts, list(counts), temperatures, counted, " ".join(asked))
    return found


def forward_of(operands: Operands, temperatures: Tensor, request: Request) -> tuple[list[Tensor], Saved]:
    """The outputs and the sums are over this rank's rows."""
    run = _forward if library.unobserved(*operands, temperatures) else _logprobs
    found = run(*operands, temperatures, *request)
    return found[3:], Saved(temperatures, *found[:3])


def gradients_of(
    operands: Operands,
    saved: Saved,
    upstream: list[Tensor],
    main_grad: MainGrad | None,
    wanted: Wanted,
    request: Request,
) -> list[Tensor]:
    """No operator spends what was kept: only plain eager code does."""
    if library.unobserved(*operands, *saved, *upstream, main_grad and main_grad.buffer):
        is_last = not _compat.keeps_graph()
        found: list[Tensor] = _run(operands, request, True, saved, upstream, is_last, main_grad, wanted)
    elif main_grad is None:
        found = _logprobs_backward(*operands, list(saved), upstream, list(wanted), *request)
    else:
        found = _logprobs_backward_into(*operands, list(saved), upstream, list(wanted), *main_grad, *request)
    return found
