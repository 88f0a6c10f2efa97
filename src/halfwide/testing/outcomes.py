"""Running every op's cases on every route, against float64: the work of `halfwide check`."""

import collections
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

import halfwide as hw
from halfwide.dispatch.options import ROUTES_OF_OP
from halfwide.testing.embedding import cases as bag_cases
from halfwide.testing.gemm import cases as gemm_cases
from halfwide.testing.grouped import cases as expert_cases
from halfwide.testing.head import cases as logprob_cases
from halfwide.testing.isolation import IN_PROCESS, Died, Runner
from halfwide.testing.judging import Verdict
from halfwide.testing.moe import cases as layer_cases

# The embedding ops are reported as one: a case runs them all, and they have the same routes.
ROUTES = {**ROUTES_OF_OP, bag_cases.FAMILY: ROUTES_OF_OP["embedding_forward"]}

_MOST_DEATHS = 5  # of one op on one route: each costs a new process, and more would say nothing new


class Check(NamedTuple):
    """One case on one route."""

    op: str
    route: str
    case: str
    verify: Callable[[], Verdict]


def checks(device: torch.device) -> Iterator[Check]:
    """Every case that suits the device, by op and then by route."""

    def cases_of(module: Any) -> tuple[Any, ...]:
        return *module.CASES, *(module.GPU_CASES if device.type == "cuda" else ())

    modules = {
        "mm": gemm_cases,
        logprob_cases.OP: logprob_cases,
        bag_cases.FAMILY: bag_cases,
        layer_cases.OP: layer_cases,
    }
    for op, module in modules.items():
        for route, case in itertools.product(ROUTES[op], cases_of(module)):
            yield Check(op, route, str(case), functools.partial(module.verify, case, device))
    for op in expert_cases.OPS:
        own = [case for case in cases_of(expert_cases) if case.op_name == op]
        for route, case in itertools.product(ROUTES[op], own):
            yield Check(op, route, str(case), functools.partial(expert_cases.verify_on, route, case, device))


def _row(check: Check) -> dict[str, Any]:
    return {"op": check.op, "route": check.route, "case": check.case, "config": None, "error": None, "detail": None}


def outcome(check: Check) -> dict[str, Any]:
    """A row of the report. Its status is right, wrong, crashed, refused, or skipped for want of memory.

    Only the route is forced here. If the caller forces a backend, the `triton` route runs that one, and the cases that
    it can't take count as refused.
    """
    row = _row(check)
    try:
        with hw.options(route=check.route, strict=True):
            verdict = check.verify()
    except hw.RouteError as refusal:
        return row | {"status": "refused", "detail": refusal.reason}
    except torch.OutOfMemoryError:
        return row | {"status": "skipped", "detail": "not enough device memory"}
    except Exception:  # a crash is a finding, and the report is where it belongs
        return row | {"status": "crashed", "detail": traceback.format_exc(limit=-3)}
    return row | {
        "status": "wrong" if verdict.fault else "right",
        "config": " / ".join(dict.fromkeys(str(call.config) for call in verdict.calls if call.config)) or None,
        "error": None if verdict.fault else verdict.error,
        "detail": verdict.fault,
    }


def _outcome_unless_lost(check: Check) -> dict[str, Any]:
    """After a fault on the device every later call fails too. This then raises, so that a worker starts afresh."""
    row = outcome(check)
    if row["status"] == "crashed" and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return row


def run(chosen: Iterable[Check], runner: Runner = IN_PROCESS) -> Iterator[dict[str, Any]]:
    """The outcome of each check. With a `Worker`, one whose process dies has crashed, and the next one still runs."""
    deaths: collections.Counter[tuple[str, str]] = collections.Counter()
    for check in chosen:
        if deaths[check.op, check.route] == _MOST_DEATHS:
            yield _row(check) | {"status": "skipped", "detail": f"{_MOST_DEATHS} earlier cases ended their process"}
            continue
        try:
            yield runner.call(outcome if runner is IN_PROCESS else _outcome_unless_lost, check)
        except Died as death:
            deaths[check.op, check.route] += 1
            yield _row(check) | {
                "status": "crashed",
                "detail": f"The process {death.how}.\n{death.output}",
                "how": death.how,
            }


def failures(outcomes: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in outcomes if row["status"] in ("wrong", "crashed")]


def title(row: dict[str, Any]) -> str:
    return f"{row['op']} on {row['route']}, {row['case']}"
