"""Running a pass over a head's logits through its cached plan, directly or as a `torch.library` operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide import hardware
from halfwide.dispatch import library, plans, toolchain
from halfwide.dispatch.launcher import tensor_key
from halfwide.dispatch.options import decode
from halfwide.dispatch.trace import Call, open_traces, record
from halfwide.gemm.problem import rounded_rows
from halfwide.head import statistics, sweeps
from halfwide.head.problem import LOW_CAP, Kept, MainGrad, Operands, Problem, Request, Wanted, describe
from halfwide.head.routes import LOGPROBS

_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor? low, Tensor? up, Tensor targets"
_REQUEST = (
    "str options, float scale, float? softcap, int ignore_index, SymInt first, SymInt columns, SymInt vocabulary, "
    "bool entropy, bool mean_logprob, bool log_collision, bool batch_invariant, bool keeps"
)
_COUNT = len(Operands._fields)


class Saved(NamedTuple):
    """What a backward pass needs besides the operands."""

    temperatures: Tensor
    sums: Tensor  # over all ranks
    exponentials: Tensor
    tops: Tensor


def asked_by(request: Request) -> tuple[str, ...]:
    return tuple([name for name in statistics.OPTIONAL if getattr(request, name)])


def _problem(operands: Operands, request: Request, backward: bool) -> Problem:
    planned = hardware.to_plan_for(operands.hidden.device, decode(request.options).target)
    return describe(operands, request, backward, planned)


def _run(operands: Operands, request: Request, backward: bool, *arguments: Any) -> Any:
    hidden, weight, bias, _, up, _ = operands
    key = (
        "logprobs",
        backward,
        rounded_rows(hidden.shape[0]),
        tensor_key(weight),
        bias is None,
        None if up is None else (up.shape[1], up.dtype),
        request._replace(scale=request.scale == 1, softcap=request.softcap and 1 + (request.softcap <= LOW_CAP)),
        hidden.is_cpu and (toolchain.interpreting(), toolchain.driver_arch()),
    )
    call, launch = plans.cache.get(key) or plans.remember(
        key, plans.make(LOGPROBS, _problem(operands, request, backward), request.options)
    )
    result = launch(operands, *arguments, request)
    if open_traces:
        record(call)
    return result


def _require(sound: Tensor, values: Tensor, rule: str) -> None:
    """Reading a GPU's answer would wait for it. There a breach is a device-side assertion, as in torch's own loss."""
    if not sound.is_cpu:
        torch._assert_async(sound.all(), rule)
    elif not sound.all():
        token = int(sound.int().argmin())
        raise ValueError(f"{rule}, got {values[token].item()} for token {token}")


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    operands, request = Operands(*arguments[:_COUNT]), Request(*arguments[_COUNT + 1 :])
    targets, temperatures, vocabulary = operands.targets, arguments[_COUNT], request.vocabulary
    ignored = targets == request.ignore_index
    rule = f"targets must be in [0, {vocabulary}) or be ignore_index={request.ignore_index}"
    _require(ignored | (targets.clamp(0, vocabulary - 1) == targets), targets, rule)
    _require(ignored | (temperatures.log().abs() < torch.inf), temperatures, "temperature must be positive and finite")
    sums, kept = _run(operands, request, False, statistics.rates_of(temperatures))
    return sums, kept.exponentials, kept.tops


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    hidden, request = arguments[0], Request(*arguments[_COUNT + 1 :])
    sums = hidden.new_empty(hidden.shape[0], len(statistics.Sums._fields), dtype=torch.float32)
    return sums, *sweeps.new_kept(hidden, request)


def _explain(*arguments: Any) -> Call:
    request = Request(*arguments[_COUNT + 1 :])
    return plans.explain(LOGPROBS, _problem(Operands(*arguments[:_COUNT]), request, False), request.options)


def _gradients(
    operands: Operands, saved: Saved, upstream: Sequence[Tensor], wanted: Wanted, request: Request, *writes: Any
) -> list[Tensor]:
    """`writes` says whether the kept exponentials may be overwritten, and gives `main_grad`."""
    temperatures, sums, exponentials, tops = saved
    names = ["logprob", "logsumexp", *asked_by(request)]
    counted, by_name = operands.targets != request.ignore_index, dict(zip(names, upstream, strict=True))
    slopes = statistics.slopes(sums, temperatures, counted, request.vocabulary, request.scale, by_name)
    found: list[Tensor] = _run(operands, request, True, slopes, Kept(exponentials, tops), *writes, wanted)
    return found


def _backward(*arguments: Any) -> list[Tensor]:
    saved, upstream, wanted, *fields = arguments[_COUNT:]
    operands = Operands(*arguments[:_COUNT])
    return _gradients(operands, Saved(*saved), upstream, Wanted(*wanted), Request(*fields), False, None)


_logprobs = library.define(
    f"logprobs({_OPERANDS}, Tensor temperatures, {_REQUEST}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    _explain,
)
_logprobs_backward = library.define(
    f"logprobs_backward({_OPERANDS}, Tensor[] saved, Tensor[] upstream, bool[] wanted, {_REQUEST}) -> Tensor[]",
    _backward,
    lambda *arguments: sweeps.new_gradients(Operands(*arguments[:_COUNT]), Wanted(*arguments[_COUNT + 2])),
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
    run = _outputs if library.unobserved(parts, counted) else _logprob_outputs
    found: list[Tensor] = run(parts, list(counts), temperatures, counted, " ".join(asked))
    return found


def sums_of(operands: Operands, temperatures: Tensor, request: Request) -> tuple[Tensor, Kept]:
    run = _forward if library.unobserved(operands.hidden, operands.weight) else _logprobs
    sums, exponentials, tops = run(*operands, temperatures, *request)
    return sums, Kept(exponentials, tops)


def gradients_of(
    operands: Operands,
    saved: Saved,
    upstream: list[Tensor],
    main_grad: MainGrad | None,
    wanted: Wanted,
    request: Request,
) -> list[Tensor]:
    """No operator mutates: only eager code spends what was kept, and a call with `main_grad` is never compiled."""
    if main_grad is not None or library.unobserved(operands.hidden, operands.weight):
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        return _gradients(operands, saved, upstream, wanted, request, is_last, main_grad)
    found: list[Tensor] = _logprobs_backward(*operands, list(saved), upstream, list(wanted), *request)
    return found
