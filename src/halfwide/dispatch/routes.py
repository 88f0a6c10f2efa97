"""What routes and backends are, and how one of each is chosen for a problem."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from halfwide.dispatch import tables
from halfwide.dispatch.options import Options
from halfwide.dispatch.trace import Call
from halfwide.hardware import Hardware


class _Problem(Protocol):
    @property
    def hardware(self) -> Hardware: ...

    @property
    def device(self) -> torch.device: ...


P = TypeVar("P", bound=_Problem)


class RouteError(RuntimeError):
    """A forced route or backend refused a call, every route did, or a call would have fallen back under `strict`."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message  # the route's own words, without the problem


class FallbackWarning(UserWarning):
    """The fastest route refused a call, and a slower one runs."""


class Preference(NamedTuple):
    """An op's routes from fastest to slowest on one problem, and the reason for the first."""

    order: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class Backend(Generic[P]):
    """One family of kernels within a `triton` route.

    `refuse` says why it can't run a problem. `loses` says why a later backend is faster; forcing overrules that.
    """

    name: str
    configure: Callable[[P], Any]
    build: Callable[[P, Any], Callable[..., Any]]
    refuse: Callable[[P], str | None] = lambda problem: None
    loses: Callable[[P], str | None] = lambda problem: None
    alternatives: Callable[[P], Sequence[Any]] = lambda problem: ()  # the configs that a tuning table may name


def pick_backend(backends: Mapping[str, Backend[P]], problem: P) -> Backend[P]:
    """The first that neither refuses nor loses. The route has not refused, so one of them can run the problem."""
    willing = [backend for backend in backends.values() if not backend.refuse(problem)]
    return next((backend for backend in willing if not backend.loses(problem)), willing[-1])


@dataclass(frozen=True)
class Route(Generic[P]):
    """`refuse` and `probe` say what the route can't do, with the remedy; they never judge speed.

    `probe` may run something on the device, so only the route about to be chosen is asked.
    """

    name: str
    build: Callable[[P, Any], Callable[..., Any]]
    refuse: Callable[[P], str | None] = lambda problem: None
    configure: Callable[[P], Any] = lambda problem: None
    probe: Callable[[P], str | None] = lambda problem: None
    alternatives: Callable[[P], Sequence[Any]] = lambda problem: ()  # the configs that a tuning table may name
    backends: Mapping[str, Backend[P]] = field(default_factory=dict)
    table_may_choose: Callable[[P], bool] = lambda problem: True  # not where device time alone would misjudge it


@dataclass(frozen=True)
class Op(Generic[P]):
    name: str
    routes: Mapping[str, Route[P]]
    prefer: Callable[[P], Preference]
    tuning_key: Callable[[P], str]
    keeps_route: Callable[[P], bool]  # a table may change this problem's config, but not its route
    calibrated: Callable[[P, Preference], Preference] = lambda problem, rule: rule  # where no table has an entry


def ranked_op(name: str, routes: Sequence[Route[P]], why: str, tuning_key: Callable[[P], str]) -> Op[P]:
    """An op whose `routes` go from fastest to slowest on any GPU, for the reason `why`, and the other way elsewhere."""
    order = tuple(route.name for route in routes)

    def prefer(problem: P) -> Preference:
        if problem.hardware.is_gpu:
            return Preference(order, why)
        return Preference(order[::-1], f"{order[-1]} is the route for the {problem.hardware.name}")

    return Op(name, {route.name: route for route in routes}, prefer, tuning_key, keeps_route=lambda problem: True)


def _preference(op: Op[P], problem: P, measured: tables.Tuned | None) -> Preference:
    rule = op.prefer(problem)
    if op.keeps_route(problem):
        return rule
    if measured is None:
        calibrated = op.calibrated(problem, rule)
        return rule if op.routes[calibrated.order[0]].refuse(problem) else calibrated
    if measured.route is None or measured.route not in op.routes:
        return rule
    route = op.routes[measured.route]
    if route.refuse(problem) or not route.table_may_choose(problem):  # measured with another build, or edited
        return rule
    others = (name for name in rule.order if name != measured.route)
    return Preference((measured.route, *others), f"{measured.route} measured fastest, says {measured.source}")


def _config(
    op: Op[P], route: Route[P], problem: P, measured: tables.Tuned | None, forced: str | None
) -> tuple[Any, str | None]:
    """The config, and the table that chose it, if one did.

    A table only picks among the configs of the route, or of the forced backend: no file can make a kernel wrong.
    """
    source: Route[P] | Backend[P] = route
    if forced and forced in route.backends:
        source = route.backends[forced]
        if reason := source.refuse(problem):
            raise RouteError(f"{op.name} is forced to the {forced} backend, which refuses {problem}: {reason}", reason)
    if measured and measured.route == route.name:
        for config in source.alternatives(problem):
            if config.tunable() == measured.config:
                return config, measured.source
    return source.configure(problem), None


def _other_backends(route: Route[P], problem: P, chosen: str | None, forced: str | None) -> dict[str, str]:
    """Why each of the route's other backends does not run."""

    def reason(backend: Backend[P]) -> str:
        if refusal := backend.refuse(problem):
            return refusal
        if forced:
            return f"not chosen: {forced} is forced by the backend option or HALFWIDE_BACKEND"
        if pick_backend(route.backends, problem).name != chosen:
            return f"not chosen: {chosen} measured fastest, says a tuning table"
        return f"not chosen: {backend.loses(problem) or f'{chosen} is written for this GPU'}"

    return {name: reason(backend) for name, backend in route.backends.items() if name != chosen}


def _first_willing(op: Op[P], problem: P, names: list[str], refused: dict[str, str]) -> str | None:
    """Probe the routes that have not refused yet, in order, and note in `refused` those that do."""
    for name in names:
        if name not in refused:
            reason = op.routes[name].probe(problem)
            if reason is None:
                return name
            refused[name] = reason
    return None


def choose(
    op: Op[P], problem: P, options: Options, failed: Mapping[str, str] | None = None, tuned: bool = True
) -> tuple[Call, str | None]:
    """Pick a route. Return the record and, if a faster route refused, the warning that is due.

    `failed` holds routes that accepted this problem and then could not get their buffers. Without `tuned`, the
    rule alone decides.
    """
    failed = failed or {}
    measured = tables.lookup(problem.hardware, op.name, op.tuning_key(problem)) if tuned else None
    order, why = _preference(op, problem, measured) if tuned else op.prefer(problem)
    avoided = [route for name, route in options.avoid if name == op.name]
    refused = dict.fromkeys(avoided, "it is avoided by the avoid option or HALFWIDE_AVOID")
    refused |= {name: reason for name in order if (reason := failed.get(name) or op.routes[name].refuse(problem))}

    forced = dict(options.route).get(op.name)
    if failed:  # memory is short, and the vendor's call needs no buffers
        candidates = [*failed, "blas", *order]
    elif forced:
        candidates, why = [forced], f"{forced} is forced by the route option or HALFWIDE_ROUTE"
    else:
        candidates = [name for name in order if name not in avoided]

    name, warning = _first_willing(op, problem, candidates, refused), None
    if name is None and candidates == [forced]:
        reason = refused[candidates[0]]
        raise RouteError(f"{op.name} is forced to the {forced} route, which refuses {problem}: {reason}", reason)
    if name is None:
        reasons = "".join(f"\n  {route}: {reason}" for route, reason in refused.items())
        raise RouteError(f"no route of {op.name} takes {problem}:{reasons}")
    if name != (wanted := candidates[0]):
        if options.strict:
            raise RouteError(f"strict is set, and the {wanted} route of {op.name} refuses {problem}: {refused[wanted]}")
        warning = f"{op.name} runs on {name} because {wanted} refused: {refused[wanted]}"
    if warning or name not in (order[0], forced):
        why = f"{name} is the fastest of the routes that are left"
    others = {other: refused.get(other, f"not chosen: {why}") for other in order if other != name}

    route, forced_backend = op.routes[name], dict(options.backend).get(op.name)
    config, table = _config(op, route, problem, measured, forced_backend)
    if table and not why.endswith(table):
        why += f"; this config measured fastest, says {table}"
    backend = config.backend if route.backends else None
    call = Call(
        op=op.name,
        route=name,
        why=why,
        refused=others,
        config=config,
        problem=problem,
        backend=backend,
        other_backends=_other_backends(route, problem, backend, forced_backend),
    )
    return call, warning


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned.add(message)
