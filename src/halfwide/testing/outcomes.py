"""Running every op's cases on every route, against float64: the work of `halfwide check`."""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import halfwide as hw
from halfwide.dispatch.options import ROUTES_OF_OP
from halfwide.testing.embedding import cases as bag_cases
from halfwide.testing.gemm import cases as gemm_cases
from halfwide.testing.grouped import cases as expert_cases
from halfwide.testing.head import cases as logprob_cases
from halfwide.testing.judging import Verdict

# The embedding ops are reported as one: a case runs them all, and they have the same routes.
ROUTES = {**ROUTES_OF_OP, bag_cases.FAMILY: ROUTES_OF_OP["embedding_forward"]}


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

    for op, module in {"mm": gemm_cases, logprob_cases.OP: logprob_cases, bag_cases.FAMILY: bag_cases}.items():
        for route, case in itertools.product(ROUTES[op], cases_of(module)):
            yield Check(op, route, str(case), functools.partial(module.verify, case, device))
    for op in expert_cases.OPS:
        own = [case for case in cases_of(expert_cases) if case.op_name == op]
        for route, case in itertools.product(ROUTES[op], own):
            yield Check(op, route, str(case), functools.partial(expert_cases.verify_on, route, case, device))


def outcome(check: Check) -> dict[str, Any]:
    """A row of the report. Its status is right, wrong, crashed, refused, or skipped for want of memory.

    Only the route is forced here. If the caller forces a backend, the `triton` route runs that one, and the cases that
    it can't take count as refused.
    """
    row = {"op": check.op, "route": check.route, "case": check.case, "config": None, "error": None, "detail": None}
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
